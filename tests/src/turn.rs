//! Keeps tests that record out of each other's way, and lets all other work overlap with them.
//!
//! A recorder that has to wait for a CPU loses samples, and `-a` sees every test's workload. So a
//! sandbox holds a [`Turn`] while it is recording or has any process in the background.
//!
//! Everything else, such as compiling a workload or reading a recording, needs no turn. It runs
//! under SCHED_IDLE, and so takes only the CPU time that the test with the turn leaves.

use std::sync::{Condvar, Mutex};

use rustix::thread::{CapabilitySet, capabilities};

/// The recorder and perf subcommands that take samples.
const SAMPLING_COMMANDS: [&str; 5] = ["record", "serve", "top", "flamegraph", "doctor"];

/// How much other work may run at the same time as a test.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    /// One other such test may record at the same time. This suits a test that records only its own
    /// processes, at a low rate or into a ring that holds everything. It must not probe a workload
    /// that the other may run too: that would be a bystander, and can make the probes late.
    Paired,
    /// No other test records at the same time.
    Exclusive,
    /// No other test runs at all. Even idle work uses the disk and causes context switches, which
    /// distorts waits and latencies.
    Alone,
}

/// A semaphore in which each holder says how many holders there may be.
struct Limiter {
    /// The number of holders, and the limit that they all asked for.
    state: Mutex<(usize, usize)>,
    released: Condvar,
}

pub struct Permit(&'static Limiter);

impl Limiter {
    const fn new() -> Self {
        Self { state: Mutex::new((0, 0)), released: Condvar::new() }
    }

    fn acquire(&'static self, limit: usize) -> Permit {
        let is_closed = |&mut (holders, their_limit): &mut (usize, usize)| {
            holders > 0 && (their_limit != limit || holders == limit)
        };
        let mut state = self.released.wait_while(self.state.lock().unwrap(), is_closed).unwrap();
        *state = (state.0 + 1, limit);
        Permit(self)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.state.lock().unwrap().0 -= 1;
        self.0.released.notify_all();
    }
}

/// Blocks until a test with this isolation may create its sandbox.
pub fn admit(isolation: Isolation) -> Permit {
    static SANDBOXES: Limiter = Limiter::new();
    SANDBOXES.acquire(if isolation == Isolation::Alone { 1 } else { usize::MAX })
}

/// The permission to record.
pub struct Turn {
    _permit: Permit,
}

impl Turn {
    pub fn take(isolation: Isolation) -> Self {
        static RECORDINGS: Limiter = Limiter::new();
        set_idle(false);
        Self { _permit: RECORDINGS.acquire(if isolation == Isolation::Paired { 2 } else { 1 }) }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        set_idle(true);
    }
}

/// Whether a command line, or a script, may start a recording.
pub fn may_record(text: &str) -> bool {
    text.split(|c: char| !c.is_alphanumeric()).any(|word| SAMPLING_COMMANDS.contains(&word))
}

/// Whether a thread can leave SCHED_IDLE again. That needs CAP_SYS_NICE, which even root may lack
/// in a container.
pub fn can_idle() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_NICE))
}

/// Sets the scheduling policy of the calling thread.
#[expect(unsafe_code, reason = "a system call")]
pub fn set_idle(is_idle: bool) {
    if !can_idle() {
        return;
    }
    let policy = if is_idle { libc::SCHED_IDLE } else { libc::SCHED_OTHER };
    // SAFETY: the parameter outlives the call.
    let status =
        unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 }) };
    assert_eq!(status, 0, "cannot set the scheduling policy: {}", std::io::Error::last_os_error());
}
