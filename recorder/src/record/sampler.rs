//! Has a command preload the sampler, from a file that lasts just as long as it is needed.
//!
//! A descriptor or a path under /proc would not reach the children that close their descriptors or
//! change their user. So the sampler is a file in a temporary folder. It must stay while any process
//! could pass `LD_PRELOAD` on, or another user could put a library of their own at that path. A *keeper*
//! process therefore removes it if recorder is killed, or if a daemon outlives the recording.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use log::info;
use recorder_common::allocations::INTERVAL_VARIABLE;
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::jit::Variable;
use crate::format::Pid;
use crate::host::procfs;
use crate::host::programs::find_program;
use crate::plan::options::{Options, Tasks};
use crate::source::{SAMPLER, has_sampler};

const FILE_NAME: &str = "librecorder-sampler.so";
/// How often the keeper looks whether a process still needs the file.
const KEEPER_PAUSE: Duration = Duration::from_millis(200);

pub struct SamplerFile {
    pub path: PathBuf,
    keeper: Child,
}

/// The sampler's file if the command needs one, and the variables for the command's environment.
pub fn prepare(options: &Options) -> Result<(Option<SamplerFile>, Vec<Variable>)> {
    if !options.records_allocations() || !matches!(options.target.tasks, Tasks::Command) {
        return Ok((None, Vec::new()));
    }
    let mut variables = Vec::new();
    let file =
        (!has_sampler(&find_program(&options.command[0])?)).then(SamplerFile::write).transpose()?;
    if let Some(file) = &file {
        let own = std::env::var_os("LD_PRELOAD");
        let libraries = Vec::from_iter([file.path.clone().into()].into_iter().chain(own));
        variables.push(("LD_PRELOAD", libraries.join(":".as_ref())));
    }
    if let Some(interval) = options.alloc_interval {
        variables.push((INTERVAL_VARIABLE.to_str()?, interval.to_string().into()));
    }
    // Otherwise Python takes its small objects from pools that it maps for itself.
    if std::env::var_os("PYTHONMALLOC").is_none() {
        variables.push(("PYTHONMALLOC", OsString::from("malloc")));
    }
    let settings = variables.iter().map(|(name, value)| format!("{name}={}", value.display()));
    if !variables.is_empty() {
        info!("to sample its allocations, the command gets {}", Vec::from_iter(settings).join(" "));
    }
    Ok((file, variables))
}

/// Whether libraries can be loaded from a folder, and `LD_PRELOAD` can name it.
fn is_usable(folder: &Path) -> bool {
    folder.is_absolute()
        && !folder.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte))
        && statvfs(folder).is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

impl SamplerFile {
    fn write() -> Result<Self> {
        let parents = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into(), "/dev/shm".into()];
        let create = |parent| tempfile::Builder::new().prefix("recorder-").tempdir_in(parent).ok();
        let folder = parents.iter().filter(|it| is_usable(it)).find_map(create).context(
            "no temporary folder can hold the sampler; set TMPDIR to one that is not mounted noexec",
        )?;
        let path = folder.path().canonicalize()?.join(FILE_NAME);
        fs::write(&path, SAMPLER).with_context(|| format!("cannot write {}", path.display()))?;
        // The command may change its user.
        for path in [&path, folder.path()] {
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
        let mut keeper = Command::new("/proc/self/exe");
        keeper.arg0("recorder").args(["sampler", "--remove-when-unused", "-o"]).arg(&path);
        keeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let keeper = keeper.current_dir("/").process_group(0).spawn();
        let keeper = keeper.context("cannot start a process; check `ulimit -u`")?;
        _ = folder.keep();
        Ok(Self { path, keeper })
    }
}

impl Drop for SamplerFile {
    fn drop(&mut self) {
        if let Some(user) = find_user(&self.path) {
            info!(
                "{} stays until process {} and the others that preload it have ended",
                self.path.display(),
                user.0
            );
            return;
        }
        remove(&self.path);
        let _ = self.keeper.kill().and_then(|()| self.keeper.wait());
    }
}

/// A static program has the path only in its environment, and a server may have overwritten that.
fn uses(pid: Pid, path: &Path) -> bool {
    let mentions =
        |text: Vec<u8>| memchr::memmem::find(&text, path.as_os_str().as_bytes()).is_some();
    procfs::maps(&procfs::threads(pid)).is_some_and(mentions)
        || procfs::environment(pid).is_some_and(mentions)
}

/// The latest processes come first, since they are the likeliest.
fn find_user(path: &Path) -> Option<Pid> {
    procfs::processes().into_iter().rev().find(|&pid| pid != Pid::own() && uses(pid, path))
}

fn remove(path: &Path) {
    let _ = fs::remove_file(path);
    let _ = path.parent().map(fs::remove_dir);
}

/// The keeper's work. It begins when recorder's end closes the standard input.
pub fn remove_when_unused(path: &Path) -> Result<()> {
    ensure!(path.ends_with(FILE_NAME), "{} is no sampler; name one", path.display());
    let _ = std::io::stdin().read_to_end(&mut Vec::new());
    // A process can fork and end while the list is searched, so it is searched twice.
    while let Some(user) = find_user(path).or_else(|| find_user(path)) {
        while !procfs::has_ended(user) {
            std::thread::sleep(KEEPER_PAUSE);
        }
    }
    remove(path);
    Ok(())
}
