//! From version 24 on, a Node that writes a map also starts a log in its working folder. Where it
//! cannot, it prints the log on standard output, among the program's own. Only an argument can send
//! the log elsewhere: `NODE_OPTIONS` may not.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::sync::Once;

use log::{info, warn};
use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::tmp::Tmp;
use crate::format::Pid;
use crate::host::programs::find_program;

const FIRST_VERSION: u32 = 24;
/// `+` stands for a temporary file without a name.
const ARGUMENTS: [&str; 2] = ["--logfile=+", "--no-logfile-per-isolate"];

fn is_writable(folder: &Path) -> bool {
    accessat(CWD, folder, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
}

/// Under any other name it may be a packaged application, which would take the arguments for its own.
fn version_of(program: &Path) -> Option<u32> {
    matches!(program.file_name()?.to_str()?, "node" | "nodejs").then_some(())?;
    let output = Command::new(program).arg("--version").env_remove("NODE_OPTIONS").output().ok()?;
    str::from_utf8(&output.stdout).ok()?.strip_prefix('v')?.split('.').next()?.parse().ok()
}

/// The command, with those arguments if it is a Node that needs them.
pub fn diverted(command: &[OsString]) -> Vec<OsString> {
    let version = || version_of(&find_program(&command[0]).ok()?);
    let mut command = command.to_vec();
    if !is_writable(".".as_ref()) && version().is_some_and(|it| it >= FIRST_VERSION) {
        info!("Node cannot write its log here, so it gets {}", ARGUMENTS.join(" "));
        command.splice(1..1, ARGUMENTS.map(OsString::from));
    }
    command
}

/// For a Node that the command has started, and whose arguments are therefore not ours to change.
pub fn warn_if_printed(pid: Pid, tmp: &Tmp, folder: &Path) {
    static WARNING: Once = Once::new();
    if tmp.user.act(|| Ok(is_writable(folder))).is_ok_and(|is_writable| !is_writable) {
        WARNING.call_once(|| {
            warn!(
                "Node {} cannot write to its working folder, so from version {FIRST_VERSION} on it \
                 prints V8's log on standard output; give it {}",
                pid.0,
                ARGUMENTS.join(" ")
            );
        });
    }
}
