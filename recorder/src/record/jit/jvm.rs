//! Asks a running JVM to write its perf map, over the attach socket that `jcmd` uses.
//!
//! A JVM opens that socket when it gets SIGQUIT and finds a trigger file. `jcmd` itself is not run,
//! because it repeatedly signals whatever process it is given.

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

const TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The protocol's version, the operation and its three arguments.
const REQUEST: &[u8] = b"1\0jcmd\0Compiler.perfmap\0\0\0";
const MAX_ANSWER_BYTES: u64 = 400;

pub struct Jvm {
    pid: Pid,
    tmp: Tmp,
    /// Whether we may still send it SIGQUIT. That is done at most once, and only to a `-p` process.
    may_signal: bool,
    has_warned: bool,
    /// Whether its map exists only because we asked for it, so that we must remove it.
    owns_map: bool,
}

impl Jvm {
    /// For a process that the user named with `-p`. `None` if it is not a JVM.
    pub fn named(pid: Pid) -> Option<Self> {
        if !sigquit::has_jvm(pid) {
            return None;
        }
        info!("asking the JVM {} for the names of its code", pid.0);
        let mut jvm = Self::launched(pid, Tmp::of(pid)?);
        jvm.may_signal = true;
        Some(jvm)
    }

    /// For a JVM that was started with our options. It opens its socket by itself soon after it
    /// starts.
    pub fn launched(pid: Pid, tmp: Tmp) -> Self {
        Self { pid, tmp, may_signal: false, has_warned: false, owns_map: false }
    }

    /// Returns false once this value can be dropped: the JVM has exited, and we have no map to
    /// remove.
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
            && !self.has_warned
        {
            self.has_warned = true;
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
        // With a pidfd, the signal cannot reach a later process that has reused the pid.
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
        let deadline = Instant::now() + TIMEOUT;
        let mut connected = self.connect();
        while connected.is_err() && signalled.is_ok() && !procfs::has_ended(self.pid) {
            // On a timeout the trigger file stays, or the JVM would print a thread dump when it
            // wakes.
            ensure!(Instant::now() < deadline, "it has not answered in {TIMEOUT:?}");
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
        stream.set_read_timeout(Some(TIMEOUT))?;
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
