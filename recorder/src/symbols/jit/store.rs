//! Stores the entries of one process's map and dump, within memory budgets that all processes
//! share. If the entries do not fit, it falls back to [`SampledPages`].

use std::ops::Range;

use super::sampled::SampledPages;
use super::table::{Era, JitTable, era_shift};
use crate::symbols::budget::{Budget, Lease};

/// The name for code that was moved from a page whose entries are not kept.
const MOVED_CODE: &[u8] = b"[moved code]";

/// The memory budgets for the JIT names of all processes.
#[derive(Clone)]
pub struct Budgets {
    /// For processes whose entries are all kept.
    whole: Budget,
    /// For the sampled pages of the other processes.
    sampled: Budget,
}

impl Budgets {
    pub fn new(whole: usize, sampled: usize) -> Self {
        Self { whole: Budget::new(whole), sampled: Budget::new(sampled) }
    }

    pub fn while_recording() -> Self {
        Self::new(96 << 20, 32 << 20)
    }

    /// A view looks up each address only once, so it has no use for sampled pages.
    pub fn while_reading() -> Self {
        Self::new(2 << 30, 0)
    }
}

#[derive(Default)]
pub struct Store {
    pub table: JitTable,
    /// `None` while every entry is kept.
    sampled: Option<SampledPages>,
    /// `None` until a file has been found. Its owner is charged for the memory.
    leases: Option<Leases>,
    /// The most memory that the table may take during the current read.
    max_bytes: usize,
}

struct Leases {
    whole: Lease,
    sampled: Lease,
}

impl Store {
    /// Entries may be added between this and [`Self::end_reading`].
    pub fn begin_reading(&mut self, budgets: &Budgets, owner: u32) {
        let leases = self.leases.get_or_insert_with(|| Leases {
            whole: budgets.whole.account(owner).empty_lease(),
            sampled: budgets.sampled.account(owner).empty_lease(),
        });
        let lease = if self.sampled.is_some() { &leases.sampled } else { &leases.whole };
        self.max_bytes = lease.ceiling();
    }

    /// If some entries did not fit, all are dropped, since the missing entries might have replaced
    /// any of the others.
    pub fn end_reading(&mut self) {
        let is_full = self.is_full();
        let Some(leases) = &mut self.leases else { return };
        match &mut self.sampled {
            None if is_full => {
                self.sampled = Some(SampledPages::in_place_of(&self.table));
                // Reuses that were already taken stay in the process's mappings, so their memory
                // stays leased.
                leases.whole.resize(self.table.bytes_of_taken_reuses());
                self.table = JitTable::default();
            }
            None => leases.whole.resize(self.table.bytes()),
            Some(pages) => {
                if is_full {
                    pages.keep_none();
                    self.table = JitTable::default();
                }
                leases.sampled.resize(self.table.bytes());
            }
        }
    }

    fn is_full(&self) -> bool {
        self.table.bytes() > self.max_bytes
    }

    /// Whether all entries are kept, and not just those of sampled pages.
    pub fn is_whole(&self) -> bool {
        self.sampled.is_none()
    }

    /// Reports an offset that has no name. If only sampled pages are kept, the next read includes
    /// the offset's page.
    pub fn note_unnamed(&self, offset: u64) {
        if let Some(pages) = &self.sampled {
            pages.want(offset % era_shift(1));
        }
    }

    pub fn wants_more_pages(&self) -> bool {
        self.sampled.as_ref().is_some_and(SampledPages::are_more_wanted)
    }

    /// Empties the table before the files are read again from their start.
    pub fn clear(&mut self) {
        self.table = JitTable::default();
        if let Some(pages) = &mut self.sampled {
            pages.keep_wanted();
        }
    }

    /// The era of the last function loaded at an address. `None` if nothing was loaded there.
    pub fn latest_era(&self, address: u64) -> Option<Era> {
        self.sampled.as_ref().map_or_else(|| self.table.latest_era(address), |it| Some(it.era()))
    }

    /// See [`JitTable::load`].
    pub fn load(&mut self, addresses: Range<u64>, name: &[u8], time: Option<u64>) {
        if self.is_full() {
            return;
        }
        match &self.sampled {
            Some(pages) => pages.add(&mut self.table, addresses, name, self.max_bytes),
            None => self.table.load(addresses, name, time),
        }
    }

    /// Records that the function at `from` was moved to `to`.
    pub fn load_moved(&mut self, from: u64, to: Range<u64>, time: Option<u64>) {
        let name = match &self.sampled {
            Some(pages) => {
                let found = self.table.pieces.at(from.wrapping_add(era_shift(pages.era())));
                Some(found.map_or(MOVED_CODE, |(_, it)| self.table.text.get(it.name)))
            }
            None => self.table.latest_at(from).map(|(_, name)| name),
        };
        if let Some(name) = name.map(Vec::from) {
            self.load(to, &name, time);
        }
    }

    /// Adds an entry of a map without times. It replaces the map's earlier entries, but not a
    /// dump's.
    pub fn add(&mut self, addresses: Range<u64>, name: &[u8]) {
        if self.sampled.is_some() {
            self.load(addresses, name, None);
        } else if !self.is_full() && self.table.latest_era(addresses.start).is_none() {
            self.table.add(addresses.clone(), addresses, name, None);
        }
    }
}
