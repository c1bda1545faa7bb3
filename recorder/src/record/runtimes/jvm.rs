//! Asks a running JVM for its map, through `jcmd`.
//!
//! jcmd wakes a JVM with SIGQUIT, which ends any other process. So it is run only for one that is
//! seen to be ready for that.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use log::{info, warn};
use rustix::fs::{AtFlags, statat, unlinkat};

use crate::format::Pid;
use crate::host::procfs;
use crate::record::workload::find_program;
use crate::symbols::jit::Runtime;
use crate::text::printable;

const PATIENCE: Duration = Duration::from_secs(15);
const MAX_ANSWER_BYTES: u64 = 400;

pub struct Jvm {
    pid: Pid,
    /// Whether the user named it. Any other is asked only if that takes no signal.
    is_named: bool,
    /// Once asking has failed, it is left alone.
    is_refused: bool,
    /// Its /tmp and the name of its map, unless that was there before.
    to_remove: Option<(File, String)>,
}

impl Jvm {
    /// `None` if the process is none.
    pub fn named(pid: Pid) -> Option<Self> {
        library_of(pid)?;
        info!("asking the JVM {} for the names of its code, with jcmd", pid.0);
        let name = format!("perf-{}.map", procfs::status(pid.main_thread())?.innermost_pid.0);
        let folder = File::open(format!("/proc/{}/root/tmp", pid.0)).ok();
        let folder = folder.filter(|it| statat(it, &name, AtFlags::SYMLINK_NOFOLLOW).is_err());
        Some(Self {
            pid,
            is_named: true,
            is_refused: false,
            to_remove: folder.map(|folder| (folder, name)),
        })
    }

    pub fn launched(pid: Pid) -> Self {
        Self { pid, is_named: false, is_refused: false, to_remove: None }
    }

    /// Returns whether it is worth keeping.
    pub fn ask_for_map(&mut self) -> bool {
        let (Some(library), Some(status)) =
            (library_of(self.pid), procfs::status(self.pid.main_thread()))
        else {
            return self.to_remove.is_some();
        };
        let socket = format!("/proc/{}/root/tmp/.java_pid{}", self.pid.0, status.innermost_pid.0);
        let takes_signal = status.caught_signals & 1 << (libc::SIGQUIT - 1) != 0;
        if self.is_refused || !(Path::new(&socket).exists() || self.is_named && takes_signal) {
            return true;
        }
        if let Err(error) = self.find_jcmd(&library, &status).and_then(|jcmd| self.run(&jcmd))
            && library_of(self.pid).is_some()
        {
            warn!("the JVM {} gave no names: {error:#}", self.pid.0);
            self.is_refused = true;
        }
        true
    }

    /// The one of its own JDK is run only if that gives the JVM's owner nothing new.
    fn find_jcmd(&self, library: &Path, status: &procfs::Status) -> Result<PathBuf> {
        let mounts = |process: &str| fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
        let is_ours = status.effective_user == rustix::process::geteuid().as_raw()
            && status.real_user == status.effective_user
            && mounts(&self.pid.0.to_string()) == mounts("self");
        let own = library.ancestors().nth(3).map(|home| home.join("bin/jcmd"));
        let own = own.filter(|path| is_ours && path.is_file());
        own.or_else(|| find_program("jcmd".as_ref()).ok())
            .context("there is no jcmd; install a JDK, 17 or later, or add its bin folder to PATH")
    }

    fn run(&self, jcmd: &Path) -> Result<()> {
        let (answer, writer) = std::io::pipe()?;
        let mut child = Command::new(jcmd)
            .args([&self.pid.0.to_string(), "Compiler.perfmap"])
            .env_remove("JAVA_TOOL_OPTIONS")
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            // Ctrl-C is what leads to the last request, and must not end one.
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot run {}", jcmd.display()))?;
        let deadline = Instant::now() + PATIENCE;
        let status = loop {
            match child.try_wait()? {
                Some(status) => break status,
                None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
                None => {
                    let _ = child.kill().and_then(|()| child.wait());
                    bail!("jcmd got no answer in {PATIENCE:?}; check that the JVM is not stopped");
                }
            }
        };
        let mut text = Vec::new();
        answer.take(MAX_ANSWER_BYTES).read_to_end(&mut text)?;
        let complaint = text
            .split(|&byte| byte == b'\n')
            .find(|line| line.windows(9).any(|it| it == b"Exception"));
        ensure!(
            status.success() && complaint.is_none(),
            "jcmd says `{}`; it needs a JVM of version 17 or later that lets tools attach",
            printable(complaint.unwrap_or(&text).trim_ascii())
        );
        Ok(())
    }
}

impl Drop for Jvm {
    fn drop(&mut self) {
        if let Some((folder, name)) = &self.to_remove {
            let _ = unlinkat(folder, name, AtFlags::empty());
        }
    }
}

/// The path of its libjvm.so, if the process is a JVM.
fn library_of(pid: Pid) -> Option<PathBuf> {
    let maps = procfs::maps(&procfs::threads(pid))?;
    let mut mappings =
        maps.split(|&byte| byte == b'\n').filter_map(|it| procfs::parse_map(it, pid));
    let found = mappings
        .find(|it| it.is_executable() && Runtime::of_binary(it.path) == Some(Runtime::Java))?;
    Some(OsStr::from_bytes(found.path).into())
}
