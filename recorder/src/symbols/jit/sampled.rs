//! The fallback for a map or a dump that is too large to keep: only the entries of pages that have
//! samples are kept. When a sample falls in another page, the file is read again.
//!
//! Times are not kept, so all samples at an address get the name of its last entry.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use super::table::{Era, JitTable, era_shift};

const PAGE_BYTES: u64 = 4096;
const MAX_PAGES: usize = 1 << 14;

pub struct SampledPages {
    /// The numbers of the pages whose entries are kept.
    kept: BTreeSet<u64>,
    /// The pages that were looked up since the last read, and are not kept yet.
    wanted: RefCell<BTreeSet<u64>>,
    /// The era of all entries. It is later than every era of the table that was dropped, since the
    /// process's mappings and the recording still use those.
    era: Era,
    /// When `era` began.
    since: Option<u64>,
}

impl SampledPages {
    pub fn in_place_of(table: &JitTable) -> Self {
        let (era, since) = table.next_era();
        Self { kept: BTreeSet::new(), wanted: RefCell::default(), era, since }
    }

    pub fn era(&self) -> Era {
        self.era
    }

    pub fn want(&self, address: u64) {
        let page = address / PAGE_BYTES;
        let mut wanted = self.wanted.borrow_mut();
        if !self.kept.contains(&page) && wanted.len() < MAX_PAGES {
            wanted.insert(page);
        }
    }

    pub fn are_more_wanted(&self) -> bool {
        !self.wanted.borrow().is_empty()
    }

    /// Adds the wanted pages to the kept pages. The files must then be read from their start.
    pub fn keep_wanted(&mut self) {
        let wanted = self.wanted.get_mut();
        if self.kept.len() + wanted.len() > MAX_PAGES {
            self.kept.clear();
        }
        self.kept.append(wanted);
    }

    pub fn keep_none(&mut self) {
        self.kept.clear();
    }

    /// Adds the parts of a function that lie in the kept pages.
    pub fn add(&self, table: &mut JitTable, addresses: Range<u64>, name: &[u8], max_bytes: usize) {
        if addresses.is_empty() || addresses.end >= era_shift(1) {
            return;
        }
        let offsets = |it: Range<u64>| it.start + era_shift(self.era)..it.end + era_shift(self.era);
        let pages = addresses.start / PAGE_BYTES..addresses.end.div_ceil(PAGE_BYTES);
        for start in self.kept.range(pages).map(|page| page * PAGE_BYTES) {
            if table.bytes() > max_bytes {
                return;
            }
            let piece = addresses.start.max(start)..addresses.end.min(start + PAGE_BYTES);
            table.add(offsets(piece), offsets(addresses.clone()), name, self.since);
        }
    }
}
