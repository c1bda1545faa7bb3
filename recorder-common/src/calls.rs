//! The structures with which the kernel follows calls for `--calls`.
//!
//! Probes on a function's first instruction, and on the instructions that leave it, keep a table of
//! each thread's outermost call. Every event's program looks the sampled thread up there, and drops
//! the samples outside any call. A call is reported when it ends, if it was slow or had a sample.
//!
//! A call can end without passing a probe. So samples, probes and `sched_switch` all check that a
//! call in the table is still going on: the stack pointer must not be above where it was at the
//! start, and on x86-64 the return address must still be in place.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::lengths::BUCKETS;

/// How many threads the table has room for.
pub const MAX_CALLERS: u32 = 1 << 15;
/// Used in place of a clause number, for a sample that is dropped because its thread is in no call.
pub const OUTSIDE_CALLS: u32 = u32::MAX;

/// What `--calls` follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u64)]
pub enum Following {
    Nothing,
    /// The calls of a function. Each has a stack frame.
    Function,
    /// Spans from a start probe to an end probe, for `--calls START..END`.
    Spans,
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

/// A thread's entry in the table of calls.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Caller {
    pub pid: u32,
    pub tid: u32,
    /// When the thread's outermost call began. 0 if the thread is in no call.
    pub start: u64,
    /// The last time at which the call was seen to be going on.
    pub last_seen: u64,
    /// The stack pointer at the start of the call.
    pub stack_pointer: u64,
    /// On x86-64, the word that `stack_pointer` pointed to at the start of the call.
    pub return_address: u64,
    /// How many spans have begun inside the outermost span, and not yet ended.
    pub depth: u32,
    pub was_sampled: u16,
    /// Set while a probe updates the entry. A program that interrupts the probe must not end the
    /// call.
    pub is_changing: u16,
}

/// What the kernel sends to userspace about one call.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Report {
    pub pid: u32,
    pub tid: u32,
    pub start: u64,
    pub length: u64,
    /// When the call was known to be over. All its samples are earlier than this.
    pub closed_at: u64,
    /// An index into [`Ending::ALL`].
    pub ending: u64,
}

/// The totals over all calls. Userspace maps this.
#[repr(C)]
pub struct CallCounts {
    /// A call of at least this length is slow. If it is 0, no call is reported.
    pub threshold_ns: u64,
    /// The calls that were not followed, because the table was full or the thread's id was unknown.
    pub untracked: u64,
    pub lost_reports: u64,
    pub endings: [u64; Ending::ALL.len()],
    /// For each bucket of [`crate::lengths`], the number of calls and their total nanoseconds.
    pub lengths: [[u64; 2]; BUCKETS],
}

/// Controls the programs of one set of probes. Userspace maps this.
#[repr(C)]
pub struct ProbeControl {
    pub is_on: u64,
    /// Set if the probes also fire for tasks outside the target, so that the programs must look
    /// each task up in `MEMBERS`.
    pub checks_members: u64,
    pub hits: u64,
}
