//! Child processes that a test talks to, and that never outlive it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{iter, thread};

pub use rustix::process::Signal;
use rustix::process::{Pid, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

use crate::turn::Turn;

/// The timeout that turns a hang into a failure. It is long enough for an emulated machine.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Makes children start one at a time. Until its exec, a child holds the open files of all tests,
/// so running a program that a test has just written could fail with ETXTBSY.
static SPAWNING: Mutex<()> = Mutex::new(());

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// A child that leads a new process group. The whole group is killed when this is dropped.
pub struct Running {
    line: String,
    child: Child,
    stdout: Receiver<String>,
    stderr: File,
    _turn: Option<Arc<Turn>>,
}

impl Running {
    pub(crate) fn spawn(line: &str, command: &mut Command, turn: Option<Arc<Turn>>) -> Self {
        let stderr = tempfile::tempfile().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone().unwrap());
        let spawning = SPAWNING.lock().unwrap_or_else(PoisonError::into_inner);
        let mut child = command.process_group(0).spawn().unwrap();
        drop(spawning);
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let (sender, stdout) = mpsc::channel();
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { line: line.to_owned(), child, stdout, stderr, _turn: turn }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn read_line(&mut self) -> String {
        match self.stdout.recv_timeout(TIMEOUT) {
            Ok(line) => line,
            Err(_) => panic!("no output: {}\n{}", self.read_stderr(), self.line),
        }
    }

    pub fn send_line(&mut self) {
        self.send("");
    }

    pub fn send(&mut self, line: &str) {
        self.child.stdin.as_ref().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Signals the whole process group, as a terminal does.
    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns the value of `key` in each thread's `/proc` status file.
    pub fn thread_status(&self, key: &str) -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        let files = threads.flat_map(|thread| fs::read_to_string(thread.path().join("status")));
        let value = |line: &str| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().to_owned());
        files.filter_map(|status| status.lines().find_map(value)).collect()
    }

    /// The process's peak resident memory, in MiB.
    pub fn peak_memory(&self) -> u64 {
        self.thread_status("VmHWM")[0].trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
    }

    /// Waits until all threads are in a state: `S` for asleep, `T` for stopped.
    #[track_caller]
    pub fn wait_for_state(&self, state: char) {
        wait_until(&format!("`{}` is in state {state}", self.line), || {
            assert!(!self.has_exited(), "`{}` ended early", self.line);
            self.thread_status("State").iter().all(|actual| actual.starts_with(state))
        });
    }

    /// Checks for an exit without reaping the process, so that its pid cannot be reused before the
    /// group is killed.
    pub fn has_exited(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).map_or(true, |it| it.is_some())
    }

    /// Waits for the process to exit, leaving its stdin open.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        wait_until(&format!("`{}` exits", self.line), || self.has_exited());
        let status = self.kill_and_reap();
        let lines = iter::from_fn(|| self.stdout.recv_timeout(TIMEOUT).ok());
        let stdout = lines.map(|line| line + "\n").collect();
        Outcome { line: self.line.clone(), status, stdout, stderr: self.read_stderr() }
    }

    /// Closes the process's stdin, and waits for it to exit.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        self.child.stdin = None;
        self.wait()
    }

    fn kill_and_reap(&mut self) -> ExitStatus {
        let group = Pid::from_child(&self.child);
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if waitid(WaitId::Pid(group), options).is_ok() {
            let _ = kill_process_group(group, Signal::KILL);
        }
        self.child.wait().unwrap()
    }

    pub fn read_stderr(&self) -> String {
        // The process shares this file's offset, so read without moving it.
        let mut bytes = vec![0; self.stderr.metadata().unwrap().len() as usize];
        self.stderr.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill_and_reap();
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub line: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits_with(self, code: i32) -> Self {
        let Self { line, status, stderr, .. } = &self;
        assert_eq!(status.code(), Some(code), "{line}\n{status}\n{stderr}");
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits_with(0)
    }

    /// Checks that the standard error contains each phrase.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        for phrase in phrases {
            assert!(
                self.stderr.contains(phrase),
                "{}\nlacks {phrase:?}:\n{}",
                self.line,
                self.stderr
            );
        }
        self
    }
}
