//! Asks a running JVM for its map, over the socket that `jcmd` uses.
//!
//! A JVM opens that socket when it gets SIGQUIT and finds a trigger file. jcmd itself is not run:
//! it signals whatever it is given, again and again.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use log::{info, warn};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::sigquit;
use super::tmp::Tmp;
use crate::format::Pid;
use crate::host::privileges::remedy;
use crate::host::procfs;
use crate::text::printable;

const PATIENCE: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The protocol's version, the operation and its three arguments.
const REQUEST: &[u8] = b"1\0jcmd\0Compiler.perfmap\0\0\0";
const MAX_ANSWER_BYTES: u64 = 400;

pub struct Jvm {
    pid: Pid,
    tmp: Tmp,
    /// Whether it may yet be signalled: once, and only if the user named it.
    may_signal: bool,
    has_warned: bool,
    /// Whether its map is there only because it was asked.
    owns_map: bool,
}

impl Jvm {
    /// `None` if the process is none.
    pub fn named(pid: Pid) -> Option<Self> {
        sigquit::has_jvm(pid).then_some(())?;
        info!("asking the JVM {} for the names of its code", pid.0);
        let mut jvm = Self::launched(pid, Tmp::of(pid)?);
        jvm.may_signal = true;
        Some(jvm)
    }

    /// It opens its socket by itself, soon after its start.
    pub fn launched(pid: Pid, tmp: Tmp) -> Self {
        Self { pid, tmp, may_signal: false, has_warned: false, owns_map: false }
    }

    /// Returns whether it is worth keeping.
    pub fn ask_for_map(&mut self) -> bool {
        if !sigquit::has_jvm(self.pid) {
            return self.owns_map;
        }
        let outcome = match self.connect() {
            Ok(stream) => self.ask(stream),
            Err(_) if self.may_signal => self.start_listener().and_then(|stream| self.ask(stream)),
            Err(_) => Ok(()),
        };
        if let Err(error) = outcome
            && sigquit::has_jvm(self.pid)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            warn!("the JVM {} gave no names: {error:#}", self.pid.0);
        }
        true
    }

    fn connect(&self) -> io::Result<UnixStream> {
        let path = self.tmp.path(&format!(".java_pid{}", self.tmp.inner_pid.0));
        let stream = self.tmp.user.act(|| UnixStream::connect(&path))?;
        let listener = rustix::net::sockopt::socket_peercred(&stream)?.pid;
        if listener.as_raw_nonzero().get() != self.pid.0 {
            return Err(io::Error::other("the socket is another process's"));
        }
        Ok(stream)
    }

    fn start_listener(&mut self) -> Result<UnixStream> {
        // With this, the signal cannot reach a later process that has the pid.
        let pid = rustix::process::Pid::from_raw(self.pid.0).context("it has no pid")?;
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        let trigger = format!(".attach_pid{}", self.tmp.inner_pid.0);
        if let Err(reason) = sigquit::starts_listener(self.pid, &trigger) {
            bail!(
                "it is not signalled, since {reason}; start it with -XX:+StartAttachListener, or if \
                 you know that SIGQUIT does it no harm, run `jcmd {} VM.version` once",
                self.pid.0
            );
        }
        self.tmp.create(&trigger).with_context(|| {
            format!("cannot write to its /tmp; {}", remedy("CAP_SETUID and CAP_SETGID"))
        })?;
        self.may_signal = false;
        let signalled = pidfd_send_signal(&process, Signal::QUIT);
        let deadline = Instant::now() + PATIENCE;
        let mut connected = self.connect();
        while connected.is_err() && signalled.is_ok() && !procfs::has_ended(self.pid) {
            // The trigger then stays: without it, the JVM would print its threads when it wakes.
            ensure!(Instant::now() < deadline, "it has not answered in {PATIENCE:?}");
            std::thread::sleep(POLL_INTERVAL);
            connected = self.connect();
        }
        self.tmp.remove(&self.tmp.path(&trigger));
        signalled.with_context(|| format!("cannot signal it; {}", remedy("CAP_KILL")))?;
        Ok(connected?)
    }

    fn ask(&mut self, mut stream: UnixStream) -> Result<()> {
        if fs::symlink_metadata(self.tmp.map()).is_err() {
            self.owns_map = true;
        }
        let name = format!("/tmp/perf-{}.map", self.tmp.inner_pid.0);
        self.tmp.make_map_private().with_context(|| format!("cannot write {name}; remove it"))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(REQUEST)?;
        let mut answer = Vec::new();
        (stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer))
            .context("it does not answer; check that it is not stopped")?;
        // The first line is the status.
        ensure!(
            answer.starts_with(b"0\n"),
            "it says `{}`; it needs to be of version 17 or later",
            printable(
                answer.splitn(2, |&byte| byte == b'\n').last().unwrap_or_default().trim_ascii()
            )
        );
        Ok(())
    }
}

impl Drop for Jvm {
    fn drop(&mut self) {
        if self.owns_map {
            self.tmp.remove(&self.tmp.map());
        }
    }
}
