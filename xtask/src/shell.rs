//! Running other programs, and the folders they work in.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Runs a command, and returns an error unless it exits successfully.
pub trait Run {
    fn run(&mut self) -> Result<()>;
    /// Returns the standard output, trimmed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| cannot_start(self))?;
        ensure!(status.success(), "{self:?} failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output().with_context(|| cannot_start(self))?;
        ensure!(output.status.success(), "{self:?} failed ({})", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}", command.get_program().display())
}

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// A folder under the user's cache for tools that outlive one checkout.
pub fn cache_dir(name: &str) -> Result<PathBuf> {
    let base = match env::var_os("XDG_CACHE_HOME") {
        Some(base) => base.into(),
        None => env::home_dir().context("set HOME or XDG_CACHE_HOME")?.join(".cache"),
    };
    let dir = base.join(name);
    std::fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir)
}

pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(workspace());
    command
}

/// Builds the binary in a profile other than `dev`, and returns its path.
pub fn build_recorder(profile: &str) -> Result<PathBuf> {
    cargo().args(["build", "--profile", profile, "--locked", "--package", "recorder"]).run()?;
    Ok(target_dir().join(profile).join("recorder"))
}

/// Compiles `tests/workloads/NAME.c` with frame pointers and returns the program's path.
pub fn build_workload(name: &str) -> Result<PathBuf> {
    let program = target_dir().join("xtask-workloads").join(name);
    std::fs::create_dir_all(target_dir().join("xtask-workloads"))?;
    Command::new("cc")
        .args(["-O1", "-g", "-fno-omit-frame-pointer", "-pthread", "-Wl,--build-id", "-o"])
        .arg(&program)
        .arg(workspace().join(format!("tests/workloads/{name}.c")))
        .run()?;
    Ok(program)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A command that runs as root, through sudo unless this process is root already.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    eprintln!("xtask: running {} with sudo", program.as_ref().display());
    let mut command = Command::new("sudo");
    command.arg(program);
    command
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|path| path.is_file())
}
