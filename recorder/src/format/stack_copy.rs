//! Copies of user stacks. They can be larger than any record, so they travel beside their samples.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::interpreted::InterpretedStack;
use super::{Pid, Tid};

/// Samples share the pieces that did not change between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub address: u64,
    pub bytes: Arc<[u8]>,
}

#[derive(Clone, Debug, Default)]
pub struct StackCopy {
    /// By address.
    pub pieces: Vec<Piece>,
    /// Whether it is certain to hold every frame.
    pub is_complete: bool,
    /// Whether the stack may go on beyond what may be copied.
    pub reaches_limit: bool,
    pub unwound: Option<Unwound>,
    /// `None` unless its process was known to run an interpreter.
    pub interpreted: Option<Box<InterpretedStack>>,
}

/// A whole stack that was worked out before its sample's turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unwound {
    /// The version of its process's mappings, which must still be that.
    pub version: NonZeroU64,
    pub addresses: Vec<u64>,
}

/// Tells which sample a copy belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    pub time: u64,
    pub pid: Pid,
    pub tid: Tid,
    pub event: usize,
}

/// Copies on their way from the rings.
#[derive(Default)]
pub struct StackCopies {
    pub copies: Vec<(Owner, StackCopy)>,
    /// The memory that they take besides what earlier ones took.
    pub bytes: usize,
}

/// The copies whose samples are still being put in order.
#[derive(Default)]
pub struct WaitingCopies {
    /// With a serial number, since a coarse clock can give two samples one time.
    copies: BTreeMap<(Owner, u64), StackCopy>,
    added: u64,
}

impl WaitingCopies {
    pub fn add(&mut self, stack_copies: StackCopies) {
        for (owner, copy) in stack_copies.copies {
            self.copies.insert((owner, self.added), copy);
            self.added += 1;
        }
    }

    pub fn take(&mut self, owner: Owner) -> Option<StackCopy> {
        let (&key, _) = self.copies.range((owner, 0)..=(owner, u64::MAX)).next()?;
        self.copies.remove(&key)
    }

    /// For those whose samples were given up.
    pub fn forget_before(&mut self, time: u64) {
        while let Some(first) = self.copies.first_entry().filter(|it| it.key().0.time < time) {
            first.remove();
        }
    }
}
