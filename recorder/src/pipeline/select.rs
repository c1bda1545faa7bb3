//! The select stage: skips the samples outside the time ranges and the thread that the user chose.
//! Skipped samples do not count as filtered, so the ledger does not change.

use std::ops::RangeInclusive;

use crate::format::Tid;
use crate::format::event_kind::SampleRole;
use crate::format::sample::Sample;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    /// Ranges of time by the recording's clock, sorted by their starts. They may overlap.
    ranges: Vec<RangeInclusive<u64>>,
    /// `None` selects every thread.
    thread: Option<Tid>,
}

impl Selection {
    pub fn new(mut ranges: Vec<RangeInclusive<u64>>, thread: Option<Tid>) -> Self {
        ranges.sort_by_key(|range| *range.start());
        Self { ranges, thread }
    }

    pub fn ranges(&self) -> &[RangeInclusive<u64>] {
        &self.ranges
    }

    pub fn thread(&self) -> Option<Tid> {
        self.thread
    }

    /// `None` unless it is one range of all threads.
    pub fn start_of_only_range(&self) -> Option<u64> {
        (self.ranges.len() == 1 && self.thread.is_none()).then(|| *self.ranges[0].start())
    }

    /// The end of the last range.
    pub fn end(&self) -> u64 {
        self.ranges.iter().map(|range| *range.end()).max().unwrap_or(0)
    }

    /// What `selection` has up to `time`.
    pub fn until(selection: Option<&Self>, time: u64) -> Self {
        let Some(Self { ranges, thread }) = selection else {
            return Self::new(vec![0..=time], None);
        };
        let begun = ranges.iter().filter(|range| *range.start() <= time);
        Self::new(begun.map(|range| *range.start()..=time.min(*range.end())).collect(), *thread)
    }

    pub fn has_thread(&self, tid: Tid) -> bool {
        self.thread.is_none_or(|chosen| chosen == tid)
    }

    pub fn contains(&self, time: u64) -> bool {
        self.ranges.iter().any(|range| range.contains(&time))
    }

    /// Intersects the ranges with the interval of `length` that ends at `end`. Returns the end of
    /// the intersection and its total length, or `None` if it is empty.
    pub fn clip(&self, end: u64, length: u64) -> Option<(u64, u64)> {
        let mut reached = end.saturating_sub(length);
        let mut total = 0;
        for range in &self.ranges {
            let (from, to) = (reached.max(*range.start()), end.min(*range.end()));
            if from < to {
                reached = to;
                total += to - from;
            }
        }
        (total > 0).then_some((reached, total))
    }
}

pub struct SelectStage {
    /// `None` selects every sample.
    selection: Option<Selection>,
    has_selected: bool,
}

impl SelectStage {
    pub fn new(selection: Option<Selection>) -> Self {
        Self { selection, has_selected: false }
    }

    pub fn has_selection(&self) -> bool {
        self.selection.is_some()
    }

    /// Whether there is a selection, and no sample so far was in it.
    pub fn has_missed_all(&self) -> bool {
        self.selection.is_some() && !self.has_selected
    }

    /// Whether a sample is selected, going by its time alone. See [`Self::clip`] for samples that
    /// cover an interval.
    #[inline]
    pub fn includes(&mut self, sample: &Sample) -> bool {
        let Some(selection) = &self.selection else { return true };
        let is_selected = selection.has_thread(sample.tid) && selection.contains(sample.time);
        self.has_selected |= is_selected;
        is_selected
    }

    /// Returns the sample if it is selected. A sample that covers an interval, such as a wait, is
    /// shortened to its time within the selection.
    pub fn clip<'a>(&mut self, sample: &Sample<'a>) -> Option<Sample<'a>> {
        let Some(selection) = &self.selection else { return Some(*sample) };
        // A waker always passes here. The waker stage discards it if its wait is not selected.
        if sample.attr.role() == SampleRole::Cause {
            return Some(*sample);
        }
        if !sample.is_interval() || !selection.has_thread(sample.tid) {
            return self.includes(sample).then_some(*sample);
        }
        let mut clipped = *sample;
        (clipped.time, clipped.period) = selection.clip(sample.time, sample.period)?;
        self.has_selected = true;
        Some(clipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_counts_once_for_the_time_that_it_shares_with_the_ranges() {
        let ranges = Selection::new(vec![30..=50, 0..=10, 40..=60], None);
        let clipped = [(100, 95), (45, 10), (25, 10)].map(|(end, length)| ranges.clip(end, length));
        assert_eq!(clipped, [Some((60, 35)), Some((45, 10)), None]);
    }
}
