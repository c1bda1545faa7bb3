//! What the program that picks a target's samples out of a whole CPU's shares with userspace.
//!
//! A movable event is open both on the target's tasks and on each CPU, and one of the two sets is
//! disabled. The program keeps a CPU's sample only if the running task has a disabled copy of the
//! event. So the kernel's own inheritance decides who is in the target, and a task is never sampled
//! twice or not at all while the event moves.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most events of a task that the program looks at, which includes those of other tools.
pub const MAX_TASK_EVENTS: usize = 512;

#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TargetTest {
    /// The privilege levels whose samples are left out. The program does that in the kernel's
    /// place, so that a clock's count still includes them.
    pub excludes_user: u64,
    pub excludes_kernel: u64,
    /// The rest are byte offsets. In `task_struct`: the pointer to its `perf_event_context`.
    pub context: u64,
    /// In that: the head of the list of its events.
    pub event_list: u64,
    /// In `perf_event`: its node in that list.
    pub event_entry: u64,
    pub pmu: u64,
    pub parent: u64,
    pub owner: u64,
    pub state: u64,
    /// When a clock's timer was due. 0 if the event is no clock.
    pub timer_expiry: u64,
}

/// The program's counts on one CPU. Userspace maps this.
#[repr(C)]
pub struct TargetCounts {
    /// The target's part of the event's count.
    pub count: u64,
    /// The ticks of a clock that were missed while the target ran.
    pub missed_ticks: u64,
    /// The samples that the event took of the target, and of all tasks.
    pub target_samples: u64,
    pub all_samples: u64,
    /// The samples of tasks with more than [`MAX_TASK_EVENTS`] events, which may be the target's.
    pub unsure_samples: u64,
    padding: [u64; 3],
}
