//! What the programs that time waits share with userspace.
//!
//! A wait lasts from a thread's switch-out to its next switch-in. Its stack does not change
//! meanwhile, so the filter is asked at the end, in the thread itself, and only then is a stack
//! taken. A long wait can be reported in pieces, of which all but the last are taken from outside.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::kernel::MAX_FRAMES;
use crate::lengths::BUCKETS;
use crate::names::SCATTER;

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

    /// By the lowest two bits.
    pub fn numbered(number: u32) -> Self {
        Self::ALL[number as usize % 4]
    }

    /// Of a task that is on no CPU, by the scheduler's word for it.
    #[inline(always)]
    pub fn of_task(state: u64) -> Self {
        const UNINTERRUPTIBLE: u64 = 2;
        // An idle kernel thread has this as well.
        const NO_LOAD: u64 = 0x400;
        match state as u32 {
            0 => Self::Preempted,
            _ if state & (UNINTERRUPTIBLE | NO_LOAD) == UNINTERRUPTIBLE => Self::Io,
            _ => Self::Sleeping,
        }
    }
}

/// The [`Thread::since`] of a wait that was going on when its thread was entered into the table.
pub const BEFOREHAND: u64 = 1;

/// An entry of the table of threads, whose keys are the addresses of tasks.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Thread {
    /// When its wait began. 0 while it runs, or is no part of the target.
    pub since: u64,
    /// The time up to which pieces were taken.
    pub reported: u64,
    /// For a command that has yet to start: one more than the execs that it has made.
    pub held_at: u64,
    /// Which cgroups `is_outside` was worked out for.
    pub cgroups: u64,
    pub is_outside: u16,
    /// Of [`fate`].
    pub fate: u16,
    pub state: u32,
}

/// A place in the table of threads that is found without a search. The first task to want it has it.
#[repr(C)]
pub struct Seat {
    /// 0 if it is free.
    pub task: u64,
    /// Whether some task ever found it taken, and had its entry put in a hash map.
    pub was_contested: u64,
    pub thread: Thread,
    padding: u64,
}

const _: () = assert!(size_of::<Seat>().is_multiple_of(64));

pub const SEATS: u32 = 4096;

#[inline(always)]
pub fn seat_number(task: u64) -> u32 {
    (task.wrapping_mul(SCATTER) >> (u64::BITS - SEATS.ilog2())) as u32
}

/// Without a hook at switch-in: what became of a wait's stack when it began.
pub mod fate {
    pub const SENT: u16 = 0;
    pub const DROPPED: u16 = 1;
    pub const LOST: u16 = 2;
}

/// Values of [`Wait::kind`].
pub mod kind {
    /// A wait that has ended, with its own stack.
    pub const WHOLE: u32 = 0;
    /// Without a hook at switch-in, the stack comes at the beginning and the times at the end.
    pub const BEGINNING: u32 = 1;
    pub const END: u32 = 2;
    /// The stack of a thread that wakes another.
    pub const WAKING: u32 = 3;
    /// A piece that was claimed of a thread which is in none of the calls that are followed.
    pub const OUTSIDE_CALLS: u32 = 4;
}

/// The raw data of a relayed sample.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Wait {
    pub kind: u32,
    pub state: u32,
    /// These two tell one wait from all others.
    pub task: u64,
    pub since: u64,
    /// The end of this piece, its length, and the length of the wait up to then.
    pub time: u64,
    pub period: u64,
    pub length: u64,
    /// Where the thread left user space. For one that has none, the scheduler.
    pub ip: u64,
    pub in_user_space: u32,
    /// For [`kind::WAKING`], the tid of the thread that is woken.
    pub woken: u32,
    /// These are set only where userspace has to test them.
    pub uid: u32,
    pub gid: u32,
    pub cgroup: u64,
}

impl Wait {
    /// Sets the times, for a piece up to `time`. `None` if there is nothing left to report.
    #[inline(always)]
    pub fn measure(&mut self, thread: &Thread, control: &Control, time: u64) -> Option<()> {
        let start = thread.since.max(control.floor);
        (self.since, self.state) = (thread.since, thread.state);
        self.time = time.min(control.ceiling);
        self.period = self.time.saturating_sub(start.max(thread.reported));
        self.length = self.time.wrapping_sub(start);
        (self.period > 0).then_some(())
    }
}

/// What userspace steers the programs by. It maps this.
#[derive(FromBytes)]
#[repr(C)]
pub struct Control {
    /// Only the time between these is counted.
    pub floor: u64,
    pub ceiling: u64,
    /// Without a hook at switch-in: whether stacks are sent as waits begin.
    pub sends_beginnings: u64,
    /// The id of the cgroup that the target is confined to.
    pub cgroup: u64,
    /// How deep the recorder's pid namespace lies. The first pass finds it out.
    pub namespace_level: u64,
    /// How often the table of threads had no room.
    pub untracked: u64,
    /// For a walk over all tasks: one of [`pass`].
    pub pass: u64,
    /// It takes pieces up to `time`, of the waits that are `least_length` long by then.
    pub time: u64,
    pub least_length: u64,
}

pub mod pass {
    /// Enters the target's threads into the table.
    pub const ENROL: u64 = 0;
    /// Gives an [`OpenWait`](super::OpenWait) for each thread that waits.
    pub const LOOK: u64 = 1;
    /// Gives the [`Wait`](super::Wait) alone, and marks it as reported.
    pub const CLAIM: u64 = 2;
}

/// In the table of ids to enrol, a process's key has this bit, and a thread's is its tid.
pub const WHOLE_PROCESS: u64 = 1 << 32;

/// A CPU's part of the work. Userspace maps it.
#[repr(C)]
pub struct WaitCpu {
    /// Set from the switch to a thread until the hook in that thread has dealt with `ended`.
    pub is_pending: u16,
    /// Set while that hook runs, which an interrupt can strike.
    pub is_resuming: u16,
    pub fate: u32,
    /// The task that the last switch to be seen went to.
    pub arrival: u64,
    pub ended: Wait,
    /// For a beginning or a waking.
    pub other: Wait,
    /// For each bucket of lengths, the number of pieces and their nanoseconds.
    pub lengths: [[u64; 2]; BUCKETS],
    padding: [u64; 6],
}

const _: () = assert!(size_of::<WaitCpu>().is_multiple_of(64));

/// The most words that `pt_regs` starts with for a user's registers.
pub const REGISTER_WORDS: usize = 34;

/// A thread that is waiting still, as seen from outside.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct OpenWait {
    pub wait: Wait,
    pub pid: u32,
    pub tid: u32,
    pub cpu: u32,
    pub depth: u32,
    /// Where its process's main stack ends, and where its own storage is.
    pub main_stack_top: u64,
    pub thread_pointer: u64,
    pub registers: [u64; REGISTER_WORDS],
    /// The kernel leaves the scheduler's own functions out of these.
    pub frames: [u64; MAX_FRAMES],
    /// The innermost part of its kernel stack, which has those.
    pub kernel_words: [u64; 128],
}

/// What the programs need to know of the target, and of the kernel as byte offsets.
#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WaitSettings {
    pub follows_everyone: u64,
    pub follows_children: u64,
    pub has_cgroup: u64,
    /// Whether the filter tests cgroups of a version 1 hierarchy, which no helper knows.
    pub tests_legacy_cgroups: u64,
    /// The filter drops every wait that is shorter, so it need not be asked.
    pub least_kept_ns: u64,
    /// A wait of this length is never merged with others.
    pub own_sample_ns: u64,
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
    pub own_pid: u64,
    pub leader: u64,
    pub credentials: u64,
    pub cgroups: u64,
    /// In `pid`, which ends with a number for each level.
    pub pid_level: u64,
    pub pid_numbers: u64,
    pub pid_number_bytes: u64,
    /// In `cred`.
    pub uid: u64,
    pub gid: u64,
    /// In `css_set`: the `cgroup_subsys_state` of the hierarchy that perf events belong to.
    pub own_node: u64,
    /// From that to its parent, to its cgroup, on to that one's folder, and to the folder's id.
    pub node_parent: u64,
    pub node_cgroup: u64,
    pub cgroup_folder: u64,
    pub folder_id: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(since: u64, reported: u64, [floor, ceiling]: [u64; 2], now: u64) -> Option<[u64; 3]> {
        let thread = Thread { since, reported, ..Thread::default() };
        let control = Control { floor, ceiling, ..zerocopy::FromZeros::new_zeroed() };
        let mut wait = Wait::default();
        wait.measure(&thread, &control, now).map(|()| [wait.time, wait.period, wait.length])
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
}
