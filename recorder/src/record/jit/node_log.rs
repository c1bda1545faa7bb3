//! Keeps V8's log out of a Node program's output.
//!
//! From version 24 on, a Node that writes a perf map also starts a log in its working directory. If
//! it cannot write there, it prints the log on standard output, mixed with the program's own. Only
//! a command-line argument can redirect the log; `NODE_OPTIONS` cannot.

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
/// To V8, `+` means an unnamed temporary file.
const ARGUMENTS: [&str; 2] = ["--logfile=+", "--no-logfile-per-isolate"];

fn is_writable(dir: &Path) -> bool {
    accessat(CWD, dir, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
}

/// Node's major version. A program with any other name is not run: it may be a packaged
/// application, which would take our arguments as its own.
fn version_of(program: &Path) -> Option<u32> {
    if !matches!(program.file_name()?.to_str()?, "node" | "nodejs") {
        return None;
    }
    let output = Command::new(program).arg("--version").env_remove("NODE_OPTIONS").output().ok()?;
    str::from_utf8(&output.stdout).ok()?.strip_prefix('v')?.split('.').next()?.parse().ok()
}

/// Returns the command, with [`ARGUMENTS`] added if it is a Node that would print its log.
pub fn with_log_redirected(command: &[OsString]) -> Vec<OsString> {
    let version = || version_of(&find_program(&command[0]).ok()?);
    let mut command = command.to_vec();
    if !is_writable(".".as_ref()) && version().is_some_and(|it| it >= FIRST_VERSION) {
        info!("Node cannot write its log here, so it gets {}", ARGUMENTS.join(" "));
        command.splice(1..1, ARGUMENTS.map(OsString::from));
    }
    command
}

/// Warns, once, about a Node that the command has started, whose arguments we cannot change.
pub fn warn_if_printed(pid: Pid, tmp: &Tmp, dir: &Path) {
    static WARNING: Once = Once::new();
    if tmp.user.act(|| Ok(is_writable(dir))).is_ok_and(|is_writable| !is_writable) {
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
