//! The command being recorded. It is forked early, and paused before its exec until the events are
//! ready.

#![expect(unsafe_code, reason = "fork and exec")]

use std::ffi::{CStr, CString, OsString, c_char};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, Signal, WaitOptions, kill_process, pidfd_open, waitpid};

use super::jit::Variable;
use super::sampler::SamplerFile;
use crate::format::Pid;
use crate::host::programs::find_program;
use crate::host::sys::{check, restore_default_action};

const SHELL: &CStr = c"/bin/sh";

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessExit {
    Exited(u8),
    Killed(i32),
}

pub struct Workload {
    pid: rustix::process::Pid,
    /// Readable once the process has ended.
    pub exit: OwnedFd,
    pub program: PathBuf,
    /// Set if the command preloads the sampler.
    pub sampler: Option<SamplerFile>,
    /// Writing a byte lets the child exec. If the pipe closes first, for any reason, the child
    /// exits.
    gate: Option<PipeWriter>,
    /// The child writes its errno here if the exec fails. A successful exec closes the pipe.
    exec_error: PipeReader,
}

impl Workload {
    /// Forks the command, which waits for [`Self::release`]. It gets our environment plus
    /// `variables`. If `stdout_is_taken`, its standard output goes to our standard error.
    pub fn fork_paused(
        command: &[OsString],
        variables: &[Variable],
        stdout_is_taken: bool,
    ) -> Result<Self> {
        let program = find_program(&command[0])?;
        let path = CString::new(program.as_os_str().as_bytes())?;
        let words = c_strings(command.iter().cloned())?;
        let inherited =
            std::env::vars_os().filter(|(name, _)| variables.iter().all(|it| name != it.0));
        let set = variables.iter().map(|(name, value)| (name.into(), value.clone()));
        let settings =
            c_strings(inherited.chain(set).map(|(name, value)| [name, value].join("=".as_ref())))?;
        let argv = pointers(&words);
        let environment = pointers(&settings);
        // As in a shell, a file of no known executable format is run as a script.
        let as_script = [&[SHELL.as_ptr(), path.as_ptr()], &argv[1..]].concat();
        let (gate_out, gate) = io::pipe()?;
        let (exec_error, error_in) = io::pipe()?;
        // If we inherited SIGCHLD as ignored, the kernel would discard the exit status.
        restore_default_action(Signal::CHILD);

        // SAFETY: the child only makes system calls, on what was prepared above. It neither
        // allocates nor locks, so it does not matter what other threads were doing.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            drop(gate);
            restore_default_action(Signal::PIPE);
            if stdout_is_taken {
                let _ = rustix::stdio::dup2_stdout(rustix::stdio::stderr());
            }
            if rustix::io::retry_on_intr(|| rustix::io::read(&gate_out, &mut [0])) == Ok(1) {
                // SAFETY: the lists are null-terminated, and their strings are still alive.
                let failed = unsafe {
                    match check(libc::execve(path.as_ptr(), argv.as_ptr(), environment.as_ptr())) {
                        Err(Errno::NOEXEC) => check(libc::execve(
                            SHELL.as_ptr(),
                            as_script.as_ptr(),
                            environment.as_ptr(),
                        )),
                        failed => failed,
                    }
                };
                let errno = failed.map_or_else(Errno::raw_os_error, |_| 0);
                let _ = rustix::io::write(&error_in, &errno.to_ne_bytes());
            }
            // SAFETY: ends the child without running the parent's destructors.
            unsafe { libc::_exit(127) };
        }
        let pid = rustix::process::Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error);
        let pid = pid.context("cannot fork the command; check `ulimit -u`")?;
        let exit = pidfd_open(pid, PidfdFlags::empty()).context("cannot watch the command")?;
        Ok(Self { pid, exit, program, sampler: None, gate: Some(gate), exec_error })
    }

    pub fn pid(&self) -> Pid {
        Pid(self.pid.as_raw_nonzero().get())
    }

    /// Lets the command exec, and returns once it has done so.
    pub fn release(&mut self) -> Result<()> {
        if let Some(mut gate) = self.gate.take() {
            gate.write_all(&[1]).context("the command was killed before it started")?;
        }
        let mut errno = [0; 4];
        if self.exec_error.read_exact(&mut errno).is_err() {
            return Ok(());
        }
        self.wait();
        let error = io::Error::from_raw_os_error(i32::from_ne_bytes(errno));
        bail!(
            "cannot run {}: {error}; check its format and its interpreter",
            self.program.display()
        )
    }

    pub fn signal(&self, signal: Signal) {
        // This fails only if the process has changed its user. We then wait until it exits by
        // itself.
        let _ = kill_process(self.pid, signal);
    }

    pub fn wait(&self) -> ProcessExit {
        let waited = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()));
        let status = waited.ok().flatten().map(|(_, status)| status);
        match status.and_then(|status| status.terminating_signal()) {
            Some(signal) => ProcessExit::Killed(signal),
            None => ProcessExit::Exited(
                status.and_then(|status| status.exit_status()).unwrap_or(1) as u8,
            ),
        }
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        if self.gate.take().is_some() {
            self.wait();
        }
    }
}

fn c_strings(texts: impl Iterator<Item = OsString>) -> Result<Vec<CString>> {
    texts.map(|text| Ok(CString::new(text.as_bytes())?)).collect()
}

/// The null-terminated array of pointers that `execve` takes.
fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}
