//! What a recording says about the heap, besides the samples of `alloc`.
//!
//! Notes tell when each sampled block was freed, so a reader can work out the heap at any time. A file
//! also ends with a *listing*: a sample of `heap` for each block that is then in use. That serves perf
//! and pipes, and it is all that a part has of the blocks from earlier parts.

use bytes::{BufMut, BytesMut};

use super::note::Counter;
use super::{Cursor, Pid};

/// A command has ended by the time its heap is shown. So the processes that ended this shortly before
/// such a recording did count as running.
pub const GRACE_NS: u64 = 1_000_000_000;
/// But not if others went on to allocate more than this. The workers of a forking server would add up,
/// although they never ran together.
pub const GRACE_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapNote {
    Freed {
        time: u64,
        pid: Pid,
        address: u64,
    },
    /// All blocks of a process are gone, since it has ended or has started another program.
    Released {
        time: u64,
        pid: Pid,
        has_ended: bool,
    },
    /// The summed resident size of the recorded processes.
    Resident {
        time: u64,
        bytes: u64,
    },
    /// A listing follows. It includes the processes that ended at `since` or later.
    Listing {
        since: u64,
    },
}

impl HeapNote {
    pub(super) fn parse(body: &mut Cursor) -> Option<Self> {
        let (kind, pid, time, value) = (body.u32()?, Pid(body.i32()?), body.u64()?, body.u64()?);
        Some(match kind {
            1 => Self::Freed { time, pid, address: value },
            2 => Self::Released { time, pid, has_ended: value != 0 },
            3 => Self::Resident { time, bytes: value },
            4 => Self::Listing { since: value },
            _ => return None,
        })
    }

    pub(super) fn put(self, out: &mut BytesMut) {
        let (kind, pid, value) = match self {
            Self::Freed { pid, address, .. } => (1, pid, address),
            Self::Released { pid, has_ended, .. } => (2, pid, has_ended.into()),
            Self::Resident { bytes, .. } => (3, Pid::NONE, bytes),
            Self::Listing { since } => (4, Pid::NONE, since),
        };
        out.put_u32_le(kind);
        out.put_i32_le(pid.0);
        out.put_u64_le(self.time().unwrap_or(0));
        out.put_u64_le(value);
    }

    pub fn time(self) -> Option<u64> {
        match self {
            Self::Freed { time, .. }
            | Self::Released { time, .. }
            | Self::Resident { time, .. } => Some(time),
            Self::Listing { .. } => None,
        }
    }
}

/// The ledger's figures about the heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapFigure {
    /// The samples whose blocks were freed.
    Freed,
    /// The samples whose blocks went with their processes, and their bytes.
    Released,
    ReleasedBytes,
    /// The samples that there was no room to follow, and their bytes. They count as freed at once.
    Unfollowed,
    UnfollowedBytes,
    /// The frees that a full ring lost.
    LostFrees,
    /// The chosen calls of an allocator that returned past all probes, as far as that is known.
    UnseenReturns,
    /// How often a process was without its probes for a while.
    Interruptions,
    /// The resident size that goes with the latest listing. A new value replaces the old one.
    Resident,
    /// These five are nonzero if the target had a Go program, a JVM, code that frees through an
    /// allocator's own interface, a process with two samplers, or a Python that has its own pools.
    Go,
    Java,
    OwnInterface,
    TwoSamplers,
    PythonPools,
    /// The most bytes in use while the last few were allocated, and when. Only if the target has
    /// ended, and has freed most of them since.
    BeforeEndBytes,
    BeforeEndTime,
    /// These three are nonzero if the target had a PHP that has its own pools, Ruby or Node.
    PhpPools,
    Ruby,
    Node,
}

const FIGURES: usize = HeapFigure::Node as usize + 1;

impl HeapFigure {
    pub fn counter(self) -> Counter {
        Counter::of_heap(self as u64)
    }
}

#[derive(Clone, Debug, Default)]
pub struct HeapFigures([u64; FIGURES]);

impl std::ops::Index<HeapFigure> for HeapFigures {
    type Output = u64;

    fn index(&self, figure: HeapFigure) -> &u64 {
        &self.0[figure as usize]
    }
}

impl HeapFigures {
    pub fn add(&mut self, figure: HeapFigure, amount: u64) {
        self.add_to(figure.counter(), amount);
    }

    /// Returns whether the counter is one of these.
    pub(super) fn add_to(&mut self, counter: Counter, amount: u64) -> bool {
        let Some(index) = (0..FIGURES).find(|&it| Counter::of_heap(it as u64) == counter) else {
            return false;
        };
        let before = if index == HeapFigure::Resident as usize { 0 } else { self.0[index] };
        self.0[index] = before.saturating_add(amount);
        true
    }

    /// Replaces the figures that are not 0 in `totals`.
    pub fn take_over(&mut self, totals: &Self) {
        for (own, &total) in self.0.iter_mut().zip(&totals.0).filter(|(_, total)| **total > 0) {
            *own = total;
        }
    }

    /// The figures that cast doubt on a listing. They hold for all later parts too.
    pub fn doubts(&self) -> Self {
        let mut doubts = self.clone();
        for figure in [
            HeapFigure::Freed,
            HeapFigure::Released,
            HeapFigure::ReleasedBytes,
            HeapFigure::Resident,
        ] {
            doubts.0[figure as usize] = 0;
        }
        doubts
    }

    pub fn put(&self, out: &mut BytesMut) {
        for (number, &amount) in (0..).zip(&self.0) {
            super::note::put_increment(out, 0, Counter::of_heap(number), amount);
        }
    }
}

/// What a reader has worked out from the notes, about the samples that it has chosen.
#[derive(Clone, Debug, Default)]
pub struct HeapHistory {
    /// The most bytes that were in use at once, and when.
    pub peak_bytes: u64,
    pub peak_time: u64,
    /// The innermost functions of the stacks that held most of the peak, each with its bytes.
    pub peak_holders: Vec<(Vec<String>, u64)>,
    /// Of the bytes in use, those that were allocated before the file began.
    pub earlier_bytes: u64,
    /// The time from which allocations are chosen. `None` unless one range of time chooses them.
    pub since: Option<u64>,
    /// The time up to which the heap is shown, unless that is the end.
    pub until: Option<u64>,
    /// The times at which the resident size changed, each with the new size.
    pub resident: Vec<(u64, u64)>,
}

impl HeapHistory {
    /// The flag that shows the chosen blocks as they were at `time`, if there is one.
    pub fn flag_for(&self, time: u64) -> Option<String> {
        let exact = |ns: u64| format!("{}.{:09}", ns / 1_000_000_000, ns % 1_000_000_000);
        let since =
            Some(self.since.filter(|&since| since <= time)?).filter(|&it| it > 0).map(exact);
        Some(format!("--time {},{}", since.unwrap_or_default(), exact(time)))
    }

    /// 0 if it is not known.
    pub fn resident_at(&self, time: u64) -> u64 {
        let known = &self.resident[..self.resident.partition_point(|it| it.0 <= time)];
        known.last().map_or(0, |it| it.1)
    }
}
