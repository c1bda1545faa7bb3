//! The second reading of a file: tells which samples of `alloc` are also samples of `heap`, and finds
//! the peak.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Index;
use crate::format::event_kind::EventKind;
use crate::format::heap::HeapHistory;
use crate::format::ledger::Ledger;
use crate::format::note::Marks;
use crate::format::sample::Sample;
use crate::pipeline::Selection;

/// What becomes of a block within the time that is shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lifetime {
    /// When it was freed or went with its process.
    pub end: Option<u64>,
    /// Whether it is a sample of `heap`. It can be despite an `end`: see `GRACE_NS`.
    pub is_in_use: bool,
    /// Whether it was allocated before the file began.
    pub is_earlier: bool,
}

pub struct Replay {
    index: Index,
    next_block: usize,
    /// That of the latest sample.
    pub lifetime: Lifetime,
    /// The end and the bytes of each kept block that has yet to end, and the bytes of all kept blocks
    /// that are in use now.
    pending: BinaryHeap<Reverse<(u64, u64)>>,
    bytes: u64,
    /// The period and the marks of each sample of `heap`, as it came to the filter.
    in_use: Vec<(u64, Marks)>,
    history: HeapHistory,
    has_selection: bool,
}

impl Replay {
    pub fn new(mut index: Index, selection: Option<&Selection>) -> Self {
        let until = selection.map(Selection::end).filter(|&end| end != u64::MAX);
        let since = selection.map_or(Some(0), Selection::start_of_only_range);
        let resident = std::mem::take(&mut index.resident);
        Self {
            index,
            next_block: 0,
            lifetime: Lifetime::default(),
            pending: BinaryHeap::new(),
            bytes: 0,
            in_use: Vec::new(),
            history: HeapHistory { since, until, resident, ..HeapHistory::default() },
            has_selection: selection.is_some(),
        }
    }

    /// Must see every sample of `alloc` and `heap`. Returns false for one of the listing that a sample
    /// of `alloc` has stood for, or that is from before the selection.
    pub fn admits(&mut self, sample: &Sample) -> bool {
        if sample.attr.event_kind() == EventKind::Heap {
            self.lifetime = Lifetime { end: None, is_in_use: true, is_earlier: true };
            let in_use = self.index.in_use.as_ref().filter(|_| !self.has_selection);
            return in_use.is_some_and(|in_use| !in_use.contains(&(sample.pid, sample.addr)));
        }
        let Index { ends, in_grace, last_allocation, .. } = &self.index;
        let until = self.history.until.unwrap_or(u64::MAX - 1);
        // The file may have grown since it was indexed.
        let end = Some(ends.get(self.next_block).copied().unwrap_or(sample.time))
            .filter(|&it| it <= until);
        let is_in_use =
            end.is_none() || until > *last_allocation && in_grace.contains(&self.next_block);
        self.lifetime = Lifetime { end, is_in_use, is_earlier: false };
        self.next_block += 1;
        true
    }

    /// Takes the latest sample as it was read, if it was selected. Returns whether it is in use.
    pub fn count(&mut self, sample: &Sample, is_kept: bool) -> bool {
        let Lifetime { end, is_in_use, is_earlier } = self.lifetime;
        self.in_use.extend(is_in_use.then_some((sample.period, sample.marks)));
        if is_kept && is_earlier {
            self.history.earlier_bytes = self.history.earlier_bytes.saturating_add(sample.period);
        } else if is_kept {
            while let Some(&Reverse((_, bytes))) =
                self.pending.peek().filter(|it| it.0.0 <= sample.time)
            {
                self.bytes = self.bytes.saturating_sub(bytes);
                self.pending.pop();
            }
            self.pending.extend(end.map(|end| Reverse((end, sample.period))));
            self.bytes = self.bytes.saturating_add(sample.period);
            if self.bytes > self.history.peak_bytes {
                (self.history.peak_bytes, self.history.peak_time) = (self.bytes, sample.time);
            }
        }
        is_in_use
    }

    /// Makes the ledger count the samples that this has made, in place of the listing's.
    pub fn conclude(&mut self, event: usize, ledger: &mut Ledger) {
        ledger.forget_kept(event);
        self.in_use.iter().for_each(|&(period, marks)| ledger.keep(event, 1, period, marks));
        ledger.heap_history = Some(Box::new(std::mem::take(&mut self.history)));
    }
}
