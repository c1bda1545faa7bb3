//! Copies of user stacks. A copy can be larger than any record, so from the drain on it is passed
//! separately from its sample, and matched with it after sorting.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::interpreted::InterpretedStack;
use super::{Pid, Tid};

/// A range of stack memory. Samples share the pieces that did not change between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub address: u64,
    pub bytes: Arc<[u8]>,
}

#[derive(Clone, Debug, Default)]
pub struct StackCopy {
    /// Sorted by address.
    pub pieces: Vec<Piece>,
    /// Whether the copy is certain to contain every frame.
    pub is_complete: bool,
    /// Whether the copy stopped at the size limit, so that the stack may go on beyond it.
    pub reaches_limit: bool,
    pub unwound: Option<Unwound>,
    /// The interpreter's frames. `None` unless the process was known to run an interpreter.
    pub interpreted: Option<Box<InterpretedStack>>,
}

/// A complete stack that was unwound ahead of time, before its sample reached the pipeline.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unwound {
    /// The version of the process's mappings that was used. The result is valid only for that
    /// version.
    pub version: NonZeroU64,
    pub addresses: Vec<u64>,
}

/// Identifies the sample that a copy belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SampleKey {
    pub time: u64,
    pub pid: Pid,
    pub tid: Tid,
    pub event: usize,
}

/// A batch of copies on their way from the rings to the pipeline.
#[derive(Default)]
pub struct StackCopies {
    pub copies: Vec<(SampleKey, StackCopy)>,
    /// The memory that the copies take, not counting pieces shared with earlier copies.
    pub bytes: usize,
}

/// The copies whose samples are still being sorted.
#[derive(Default)]
pub struct WaitingCopies {
    /// The key has a serial number, since a coarse clock can give two samples the same time.
    copies: BTreeMap<(SampleKey, u64), StackCopy>,
    added: u64,
}

impl WaitingCopies {
    pub fn add(&mut self, stack_copies: StackCopies) {
        for (owner, copy) in stack_copies.copies {
            self.copies.insert((owner, self.added), copy);
            self.added += 1;
        }
    }

    pub fn take(&mut self, owner: SampleKey) -> Option<StackCopy> {
        let (&key, _) = self.copies.range((owner, 0)..=(owner, u64::MAX)).next()?;
        self.copies.remove(&key)
    }

    /// Drops the copies from before `time`, whose samples were discarded without taking them.
    pub fn forget_before(&mut self, time: u64) {
        while let Some(first) = self.copies.first_entry().filter(|it| it.key().0.time < time) {
            first.remove();
        }
    }
}
