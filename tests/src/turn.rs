//! Keeps tests that record out of each other's way, and lets all other work overlap with them.
//!
//! Two recordings must not run at once. While a CPU is inside a BPF map system call, the kernel
//! discards samples uncounted, and a recorder that has to wait for a CPU loses some. So a sandbox
//! has the one [`Turn`] for as long as it has a recording, or any process in the background.
//!
//! Everything else, such as compiling a workload or reading a recording, needs no turn. It runs
//! under SCHED_IDLE, and so takes only the CPU time that the test with the turn leaves.
//!
//! That work still uses the disk and causes context switches. So a test that measures waits or
//! latencies has the machine to itself: see [`Presence`].

use std::sync::{Condvar, Mutex, PoisonError};

use rustix::thread::{CapabilitySet, capabilities};

/// The commands of recorder and of perf that sample.
const SAMPLING_COMMANDS: [&str; 5] = ["record", "serve", "top", "flamegraph", "doctor"];

/// The next ticket to give out, and the one whose turn it is.
static TICKETS: Mutex<(u64, u64)> = Mutex::new((0, 0));
static TURN_ENDED: Condvar = Condvar::new();

pub struct Turn(());

impl Turn {
    /// Waits for all who asked earlier.
    pub fn take() -> Self {
        set_idle(false);
        let mut tickets = TICKETS.lock().unwrap_or_else(PoisonError::into_inner);
        let own = tickets.0;
        tickets.0 += 1;
        drop(TURN_ENDED.wait_while(tickets, |(_, current)| *current != own));
        Self(())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        TICKETS.lock().unwrap_or_else(PoisonError::into_inner).1 += 1;
        TURN_ENDED.notify_all();
        set_idle(true);
    }
}

/// How many tests have a sandbox, and whether that is one test which has to be alone.
static PRESENT: Mutex<(usize, bool)> = Mutex::new((0, false));
static TEST_LEFT: Condvar = Condvar::new();

/// Held by each sandbox. Unlike an `RwLock`, it lets a test have two shared ones at once.
pub struct Presence(());

impl Presence {
    /// Waits until no test is alone.
    pub fn shared() -> Self {
        let present = PRESENT.lock().unwrap();
        TEST_LEFT.wait_while(present, |(_, is_alone)| *is_alone).unwrap().0 += 1;
        Self(())
    }

    /// Waits until no other test has a sandbox, and keeps them all out.
    pub fn alone() -> Self {
        let present = PRESENT.lock().unwrap();
        *TEST_LEFT.wait_while(present, |(count, _)| *count > 0).unwrap() = (1, true);
        Self(())
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let mut present = PRESENT.lock().unwrap();
        *present = (present.0 - 1, false);
        TEST_LEFT.notify_all();
    }
}

/// Whether a command line, or a script, may start a recording.
pub fn may_record(text: &str) -> bool {
    text.split(|c: char| !c.is_alphanumeric()).any(|word| SAMPLING_COMMANDS.contains(&word))
}

/// Whether a thread can go back from SCHED_IDLE, which in a container even root may not.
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
