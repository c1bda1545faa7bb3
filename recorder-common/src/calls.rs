//! The structures with which the kernel follows calls for `--calls`.
//!
//! Probes on a function's first instruction, and on the instructions that leave it, keep a table of
//! the call that each thread is in. Every event's program looks the sampled thread up there, and
//! drops the samples outside any call. A call is reported when it gets its first sample, and again
//! when it ends if it was slow or had a sample.
//!
//! A call can end without passing a probe. So samples, probes and `sched_switch` all check that a
//! call in the table is still going on: the stack pointer must not be above where it was at the
//! start, and on x86-64 the return address must still be in place.
//!
//! A call can also begin without passing a probe, before the probes are in place. Userspace finds
//! such calls on the threads' stacks and adds them to the table. Until it has looked at a new thread
//! or at newly mapped code, the programs keep all of its samples, and userspace decides.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::lengths::BUCKETS;

/// How often `--calls` may be given.
pub const MAX_SUBJECTS: u32 = 8;
/// How many entries the table has room for, for each subject.
pub const MAX_CALLERS: u32 = 1 << 15;
/// Used in place of a clause number, for a sample that is dropped because its thread is in no call.
pub const OUTSIDE_CALLS: u32 = u32::MAX;

/// What `--calls` follows. Each subject is a function, or a span from one probe to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Following {
    pub subjects: u16,
    /// A bit for each subject that is a function, whose calls have stack frames.
    pub functions: u16,
    /// A bit for each subject whose spans lie within one entry into the kernel.
    pub in_kernel: u16,
    /// Whether any subject needs uprobes, and so depends on the code that a process has mapped.
    pub has_uprobes: u8,
    /// Whether a call counts only if no other begins inside it. Otherwise the outermost counts.
    pub is_innermost: u8,
}

impl Following {
    pub const NOTHING: Self =
        Self { subjects: 0, functions: 0, in_kernel: 0, has_uprobes: 0, is_innermost: 0 };

    #[inline(always)]
    pub fn is_on(self) -> bool {
        self.subjects != 0
    }
}

/// One of a thread's entries in the table. It has two for each subject: one for a call whose start
/// a probe saw, and one for a call that was found in progress. An entry's key is the address of the
/// thread's `task_struct` plus its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot(pub u64);

impl Slot {
    #[inline(always)]
    pub fn seen(subject: u32) -> Self {
        Self(2 * u64::from(subject))
    }

    #[inline(always)]
    pub fn found(subject: u32) -> Self {
        Self(2 * u64::from(subject) + 1)
    }

    pub fn of_key(key: u64) -> Self {
        Self(key % u64::from(2 * MAX_SUBJECTS))
    }

    #[inline(always)]
    pub fn subject(self) -> u32 {
        (self.0 / 2) as u32 % MAX_SUBJECTS
    }

    #[inline(always)]
    pub fn is_found(self) -> bool {
        self.0 % 2 == 1
    }
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Returned,
    /// An exception left the call, and was caught outside it.
    Thrown,
    /// The call was found to be over, but passed no exit probe.
    Unseen,
    ThreadExited,
    /// The recording ended first.
    Open,
}

impl Ending {
    pub const ALL: [Self; 5] =
        [Self::Returned, Self::Thrown, Self::Unseen, Self::ThreadExited, Self::Open];
}

/// The values of [`Report::outcome`] besides those of [`Ending`].
pub mod outcome {
    /// The call is going on.
    pub const ONGOING: u16 = 5;
    /// It turned out to be no call, or with `--innermost` to enclose another.
    pub const DISCARDED: u16 = 6;
    /// The table had no room, so from now on the process's calls are not known.
    pub const UNTRACKED: u16 = 7;
    /// A call has returned that the table had given up, so the process switches between stacks, and
    /// nothing that the table says of it is certain.
    pub const RESUMED: u16 = 8;
}

/// How a call came into the table. Only for the first is its start known.
pub mod origin {
    pub const PROBE: u16 = 0;
    /// It was on the thread's stack when the probes were attached.
    pub const STACK: u16 = 1;
    /// The process was forked inside it.
    pub const PARENT: u16 = 2;
    /// The thread's stack did not show whether it is in a call.
    pub const UNKNOWN: u16 = 3;
}

/// An entry of the table of calls. See [`Slot`].
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Caller {
    pub pid: u32,
    pub tid: u32,
    /// When the call began, or was first known to be going on. 0 if the thread is in no call.
    pub start: u64,
    /// The last time at which the call was seen to be going on.
    pub last_seen: u64,
    /// The stack pointer at the start of the call.
    pub stack_pointer: u64,
    /// On x86-64, the word that `stack_pointer` pointed to at the start of the call.
    pub return_address: u64,
    /// The highest stack pointer at which the thread has hit a probe during the survey `survey`. No
    /// call that began before that survey can still have a frame there or below.
    pub highest_hit: u64,
    /// The highest stack pointer of a call that has ended unseen, or has begun inside another. Such a
    /// call may really be suspended, while the thread runs on another stack.
    pub highest_abandoned: u64,
    pub survey: u32,
    /// How many calls have begun inside this one, and have not been seen to end.
    pub depth: u16,
    /// One of [`origin`].
    pub origin: u16,
    /// 0 if the call has had no sample. Otherwise, 1 more than [`CallControl::lost_reports`] when
    /// it was last reported as going on.
    pub announced: u32,
    /// Whether calls were being counted when it began.
    pub is_counted: u16,
    /// Set while a probe updates the entry. A program that interrupts the probe must not end the
    /// call.
    pub is_changing: u16,
}

/// What the kernel sends to userspace about one call.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Report {
    pub pid: u32,
    pub tid: u32,
    pub start: u64,
    pub length: u64,
    /// When the call was known to be over, which is after all its samples. `u64::MAX` if it is not.
    pub closed_at: u64,
    /// The value of [`CallControl::lost_reports`] at the time.
    pub losses: u32,
    pub slot: u16,
    /// An index into [`Ending::ALL`], or one of [`outcome`].
    pub outcome: u16,
    pub origin: u16,
    /// Whether the call is in the figures, since it overlapped a time of sampling.
    pub is_counted: u16,
    pub padding: u32,
}

impl Report {
    /// A report that the call of `caller` is going on.
    #[inline(always)]
    pub fn ongoing(caller: &Caller, slot: Slot, losses: u64) -> Self {
        Self {
            pid: caller.pid,
            tid: caller.tid,
            start: caller.start,
            length: 0,
            closed_at: u64::MAX,
            losses: losses as u32,
            slot: slot.0 as u16,
            outcome: outcome::ONGOING,
            origin: caller.origin,
            is_counted: caller.is_counted,
            padding: 0,
        }
    }

    pub fn slot(&self) -> Slot {
        Slot(self.slot.into())
    }

    pub fn ending(&self) -> Option<Ending> {
        Ending::ALL.get(usize::from(self.outcome)).copied()
    }
}

/// What all subjects share. Userspace maps this.
#[repr(C)]
pub struct CallControl {
    /// Whether calls are counted. They are followed regardless, so that it is known which threads
    /// are in one when sampling starts.
    pub is_counting: u64,
    /// A call of at least this length is slow. If it is 0, none is.
    pub threshold_ns: u64,
    /// Whether the table has ever had an entry for a call that was found in progress.
    pub has_found_calls: u64,
    /// The number of the latest survey of stacks. See [`Caller::highest_hit`].
    pub survey: u64,
    pub lost_reports: u64,
}

/// The totals over one subject's calls whose start a probe saw. Userspace maps this.
#[repr(C)]
pub struct CallCounts {
    /// The calls that were not followed, because the table was full.
    pub untracked: u64,
    /// The calls that did not count because they were inside another, or with `--innermost` around
    /// one.
    pub nested: u64,
    /// See [`outcome::RESUMED`].
    pub resumed: u64,
    pub endings: [u64; Ending::ALL.len()],
    /// For each bucket of [`crate::lengths`], the number of calls and their total nanoseconds.
    pub lengths: [[u64; 2]; BUCKETS],
}
