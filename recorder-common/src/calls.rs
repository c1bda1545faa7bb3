//! How calls are followed in the kernel.
//!
//! Probes on a function's first instruction and on those that leave it keep a table of the call that
//! each thread is in. Every event's program looks its samples up there, and drops those outside any
//! call. A call is reported when it ends, if it was slow or had a sample.
//!
//! A call can end without passing a probe. So whoever finds one in the table first checks that its
//! frame is still on the stack.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::lengths::BUCKETS;

/// How many threads the table has room for.
pub const MAX_CALLERS: u32 = 1 << 15;
/// In place of the number of a clause, for a sample that is dropped for being in no call.
pub const OUTSIDE_CALLS: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u64)]
pub enum Following {
    Nothing,
    /// The calls of a function, each of which has a frame.
    Function,
    /// The time from one probe to another.
    Stretches,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Returned,
    /// By an exception that was caught outside it.
    Thrown,
    /// It was found to be over, having passed no probe.
    Unseen,
    ThreadExited,
    /// The recording ended first.
    Open,
}

impl Ending {
    pub const ALL: [Self; 5] =
        [Self::Returned, Self::Thrown, Self::Unseen, Self::ThreadExited, Self::Open];
}

/// A thread's entry in the table.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Caller {
    pub pid: u32,
    pub tid: u32,
    /// Of its outermost call. 0 if it is in none.
    pub start: u64,
    /// When that was last found to be going on.
    pub last_seen: u64,
    /// As it was at the start.
    pub stack_pointer: u64,
    /// On x86-64, the word that it pointed to.
    pub return_address: u64,
    /// How many stretches have begun within the outermost one, and not ended.
    pub depth: u32,
    pub was_sampled: u16,
    /// Whether a probe is at work on the entry, so that what interrupts it must leave it alone.
    pub is_changing: u16,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Report {
    pub pid: u32,
    pub tid: u32,
    pub start: u64,
    pub length: u64,
    /// When it was known to be over. All its samples are from before then.
    pub closed_at: u64,
    /// An index into [`Ending::ALL`].
    pub ending: u64,
}

/// Userspace maps this.
#[repr(C)]
pub struct CallCounts {
    /// From this length on a call is slow. With 0, none is reported.
    pub threshold_ns: u64,
    /// The calls that were not followed, for lack of room or of their thread's id.
    pub untracked: u64,
    pub lost_reports: u64,
    pub endings: [u64; Ending::ALL.len()],
    /// For each bucket, the number of calls and their nanoseconds.
    pub lengths: [[u64; 2]; BUCKETS],
}

/// What steers the programs of one set of probes. Userspace maps it.
#[repr(C)]
pub struct ProbeControl {
    pub is_on: u64,
    /// Whether the probes also fire for tasks that are no part of the target.
    pub checks_members: u64,
    pub hits: u64,
}
