//! What the programs that time waits share with userspace.
//!
//! A wait lasts from a thread's switch-out to its next switch-in. The thread's stack does not
//! change meanwhile. So the filter is evaluated at the end, by the resume hook, which runs in the
//! thread itself, and only then is a stack taken. On a kernel without such a hook, the stack is
//! sent when the wait begins, and userspace pairs beginnings with ends.
//!
//! A long wait can be reported in pieces. Userspace takes all but the last piece while the thread
//! is still waiting, with an iterator over tasks.

use core::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::kernel::MAX_FRAMES;
use crate::lengths::BUCKETS;
use crate::names::SCATTER;
use crate::tasks::{PidLayout, UserState};
use crate::wait_sampling::{Limits, Sampler};

/// What a thread is doing, as the term `state` numbers it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum State {
    #[default]
    Running,
    Sleeping,
    Io,
    Preempted,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Running, Self::Sleeping, Self::Io, Self::Preempted];

    pub const fn name(self) -> &'static str {
        ["running", "sleeping", "io", "preempted"][self as usize]
    }

    /// The state whose number is in the lowest two bits of `number`.
    pub fn numbered(number: u32) -> Self {
        Self::ALL[number as usize % 4]
    }

    /// The state of a task that is off its CPU, from the `__state` of its `task_struct`.
    #[inline(always)]
    pub fn of_task(state: u64) -> Self {
        const UNINTERRUPTIBLE: u64 = 2;
        // An idle kernel thread is uninterruptible too, but also has this bit.
        const NO_LOAD: u64 = 0x400;
        // `ps` shows a frozen task, and one that waits for a lock of PREEMPT_RT, as uninterruptible.
        const RTLOCK_WAIT: u64 = 0x1000;
        const FROZEN: u64 = 0x8000;
        match state as u32 {
            0 => Self::Preempted,
            _ if state & (RTLOCK_WAIT | FROZEN) != 0 => Self::Io,
            _ if state & (UNINTERRUPTIBLE | NO_LOAD) == UNINTERRUPTIBLE => Self::Io,
            _ => Self::Sleeping,
        }
    }
}

/// The [`Thread::since`] of a wait that began before its thread was added to the table.
pub const ALREADY_WAITING: u64 = 1;

/// An entry of the table of threads, whose keys are the addresses of `task_struct`s.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Thread {
    /// When the thread's wait began. 0 while it runs, or is outside the target.
    pub since: u64,
    /// The time up to which pieces of the wait have been reported.
    pub reported: u64,
    /// The `reported` of the last wait that left a claimed piece out as it ended.
    pub honoured: u64,
    /// For a command that has yet to start, its `self_exec_id` plus 1, and otherwise 0. Its waits
    /// are not timed until an exec changes that id.
    pub awaited_exec: u64,
    /// The key for which `is_outside` is cached: the task's `css_set` XOR the target's cgroup id.
    pub cgroups: u64,
    /// Whether the thread is outside the target's cgroup.
    pub is_outside: u16,
    /// One of [`stack_outcome`].
    pub stack_outcome: u16,
    pub state: u32,
}

/// A slot in the array part of the table of threads, which is indexed by a hash of the task. The
/// first task that hashes to a slot gets it, and the others go in a hash map.
#[repr(C)]
pub struct ThreadSlot {
    /// 0 if the slot is free.
    pub task: u64,
    /// Whether some task ever found the slot taken, and so had its entry put in the hash map.
    pub had_collision: u64,
    pub thread: Thread,
}

const _: () = assert!(size_of::<ThreadSlot>().is_multiple_of(64));

pub const THREAD_SLOTS: u32 = 4096;

#[inline(always)]
pub fn slot_index(task: u64) -> u32 {
    (task.wrapping_mul(SCATTER) >> (u64::BITS - THREAD_SLOTS.ilog2())) as u32
}

/// Without a resume hook: what happened to a wait's stack when the wait began.
pub mod stack_outcome {
    pub const SENT: u16 = 0;
    pub const DROPPED: u16 = 1;
    pub const LOST: u16 = 2;
}

/// Values of [`Wait::kind`].
pub mod kind {
    /// A wait that has ended, with its own stack.
    pub const WHOLE: u32 = 0;
    /// Without a resume hook, the stack comes when the wait begins and the times when it ends.
    pub const BEGINNING: u32 = 1;
    pub const END: u32 = 2;
    /// The stack of a thread that wakes another.
    pub const WAKING: u32 = 3;
    /// Like [`WAKING`], for a waker that is not one of the target's threads.
    pub const WAKING_FROM_OUTSIDE: u32 = 4;
}

/// A wait or a piece of one. It is the raw data of a relayed sample.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Wait {
    pub kind: u32,
    pub state: u32,
    /// Together, `task` and `since` identify a wait.
    pub task: u64,
    pub since: u64,
    /// `time` is the end of this piece, `period` the piece's length, and `length` the length of the
    /// wait up to `time`. If the wait stands for others that were sampled out, `period` is its
    /// weight instead, which is more than `length`.
    pub time: u64,
    pub period: u64,
    pub length: u64,
    /// Where the thread left user space. For a kernel thread, an address in the scheduler.
    pub ip: u64,
    pub in_user_space: u32,
    /// For a waker, the tid of the thread that is woken.
    pub woken: u32,
    /// The uid, gid and cgroup are set only where userspace has to test them.
    pub uid: u32,
    pub gid: u32,
    pub cgroup: u64,
}

impl Wait {
    /// Sets the times, for the piece of a thread's wait that lies in `times`. `None` if it is empty.
    #[inline(always)]
    pub fn measure(&mut self, thread: &Thread, control: &Control, times: Range<u64>) -> Option<()> {
        let start = thread.since.max(control.floor);
        (self.since, self.state) = (thread.since, thread.state);
        self.time = times.end.min(control.ceiling);
        self.period = self.time.saturating_sub(start.max(times.start));
        self.length = self.time.wrapping_sub(start);
        (self.period > 0).then_some(())
    }
}

/// Controls the programs. Userspace maps this.
#[derive(FromBytes)]
#[repr(C)]
pub struct Control {
    /// Only the time from `floor` to `ceiling` is counted, so starting or stopping is a mere store.
    pub floor: u64,
    pub ceiling: u64,
    /// Without a resume hook: whether stacks are sent as waits begin.
    pub sends_beginnings: u64,
    /// The id of the cgroup that the target is confined to.
    pub cgroup: u64,
    /// The nesting level of the recorder's pid namespace. The [`pass::ENROL`] pass sets it.
    pub namespace_level: u64,
    /// How often the table of threads had no room.
    pub untracked: u64,
    /// What the iterator over tasks does: one of [`pass`].
    pub pass: u64,
    /// The iterator takes pieces up to `time`, of the waits that are at least `least_length` long
    /// by then.
    pub time: u64,
    pub least_length: u64,
}

/// The jobs of the iterator over tasks. Userspace first looks at the waiting threads and reads
/// their stacks. It then claims their time, which succeeds only for threads that are still waiting.
pub mod pass {
    /// Enters the target's threads into the table.
    pub const ENROL: u64 = 0;
    /// Outputs an [`OpenWait`](super::OpenWait) for each thread that is waiting.
    pub const LOOK: u64 = 1;
    /// Outputs only the [`Wait`](super::Wait).
    pub const CONFIRM: u64 = 2;
    /// The same, and marks that piece as reported.
    pub const CLAIM: u64 = 3;
    /// Outputs a `Wait` for each thread that woke just as its piece was claimed. Its wait was
    /// reported whole, so the piece must not be counted.
    pub const VERIFY: u64 = 4;
}

/// In the maps of the target's ids, a process's key is its pid with this bit set. A thread's key is
/// its tid.
pub const WHOLE_PROCESS: u64 = 1 << 32;

/// The wait programs' state on one CPU. Userspace maps this.
#[repr(C)]
pub struct WaitCpu {
    /// Set from the switch to a thread until the resume hook has dealt with `ended`.
    pub is_pending: u16,
    /// Set while the resume hook runs, since an interrupt may run the waker's program meanwhile.
    pub is_resuming: u16,
    pub stack_outcome: u32,
    /// The incoming task of the last switch that the program saw.
    pub last_incoming: u64,
    /// The wait that the latest switch-in ended.
    pub ended: Wait,
    /// The record of a [`kind::BEGINNING`] or a [`kind::WAKING`].
    pub other: Wait,
    /// For each bucket of [`crate::lengths`], the number of pieces and their total nanoseconds.
    pub lengths: [[u64; 2]; BUCKETS],
    /// These two are for turning a task's pointer into a number.
    pub scratch: u64,
    pub forked: u64,
    /// The bucket of `ended` in `lengths`.
    pub ended_bucket: u64,
    padding: [u64; 3],
    pub sampler: Sampler,
}

const _: () = assert!(size_of::<WaitCpu>().is_multiple_of(64));

/// A thread that is still waiting, as the iterator over tasks reports it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct OpenWait {
    pub wait: Wait,
    pub pid: u32,
    pub tid: u32,
    pub cpu: u32,
    pub depth: u32,
    pub user: UserState,
    /// The kernel frames, from which the kernel leaves out the scheduler's own functions.
    pub frames: [u64; MAX_FRAMES],
    /// The innermost words of the kernel stack, in which userspace finds the scheduler's frames.
    pub kernel_words: [u64; 128],
}

/// What the wait programs need to know about the target, and the byte offsets of the kernel's
/// struct members that they read.
#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WaitSettings {
    pub follows_everyone: u64,
    pub follows_children: u64,
    pub has_cgroup: u64,
    /// Whether the filter tests cgroups of a version 1 hierarchy, which no helper knows.
    pub tests_legacy_cgroups: u64,
    /// The filter drops every shorter wait. `u64::MAX` if the filter can change.
    pub least_kept_ns: u64,
    /// Whether such a wait is dropped at the switch, by one comparison.
    pub drops_early: u64,
    /// `--aggregate` never merges a wait of at least this length with others.
    pub own_sample_ns: u64,
    pub sampling: Limits,
    /// An address in the scheduler.
    pub scheduler: u64,
    pub possible_cpus: u64,
    /// In `task_struct`.
    pub state: u64,
    pub on_cpu: u64,
    pub cpu: u64,
    pub exit_state: u64,
    pub exec_count: u64,
    pub saved_stack_pointer: u64,
    pub credentials: u64,
    pub cgroups: u64,
    pub pids: PidLayout,
    /// In `cred`.
    pub uid: u64,
    pub gid: u64,
    /// In `css_set`: the pointer to the task's node (its `cgroup_subsys_state`) in the hierarchy
    /// that perf events belong to.
    pub own_node: u64,
    /// In a node, its parent and its cgroup. In `cgroup`, its directory, a `kernfs_node`. In that,
    /// the id.
    pub node_parent: u64,
    pub node_cgroup: u64,
    pub cgroup_directory: u64,
    pub directory_id: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(since: u64, reported: u64, [floor, ceiling]: [u64; 2], now: u64) -> Option<[u64; 3]> {
        let thread = Thread { since, ..Thread::default() };
        let control = Control { floor, ceiling, ..zerocopy::FromZeros::new_zeroed() };
        let mut wait = Wait::default();
        wait.measure(&thread, &control, reported..now)
            .map(|()| [wait.time, wait.period, wait.length])
    }

    #[test]
    fn a_piece_is_what_lies_in_the_recording_and_was_not_reported() {
        assert_eq!(piece(20, 0, [10, u64::MAX], 50), Some([50, 30, 30]));
        assert_eq!(piece(1, 0, [10, 40], 50), Some([40, 30, 30]));
        assert_eq!(piece(20, 45, [10, u64::MAX], 50), Some([50, 5, 30]));
        assert_eq!(piece(20, 40, [10, 40], 50), None);
        assert_eq!(piece(45, 0, [10, 40], 50), None);
    }

    #[test]
    fn an_idle_kernel_thread_sleeps() {
        let states = [0, 1, 2, 0x102, 0x402, 4].map(State::of_task).map(State::name);
        assert_eq!(states, ["preempted", "sleeping", "io", "io", "sleeping", "sleeping"]);
    }

    #[test]
    fn frozen_tasks_and_realtime_lock_waits_are_io_but_freezable_sleeps_are_not() {
        let states = [0x8000, 0x1000, 0x2001].map(State::of_task).map(State::name);
        assert_eq!(states, ["io", "io", "sleeping"]);
    }
}
