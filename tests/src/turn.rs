//! Keeps tests that record out of each other's way, and lets all other work overlap with them.
//!
//! Two recordings must not run at once. While a CPU is inside a BPF map system call, the kernel
//! discards samples uncounted, and a recorder that has to wait for a CPU loses some. So a sandbox
//! has the one [`Turn`] for as long as it has a recording, or any process in the background.
//!
//! Everything else, such as compiling a workload or reading a recording, needs no turn. It runs
//! under SCHED_IDLE, and so takes only the CPU time that the test with the turn leaves.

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
