//! The select stage: passes over the samples outside the times and the thread that the user chose.
//! They stay in the ledger as they are.

use std::ops::RangeInclusive;

use crate::format::Tid;
use crate::format::event_kind::SampleRole;
use crate::format::sample::Sample;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    /// By the recording's clock, in the order of their starts.
    ranges: Vec<RangeInclusive<u64>>,
    /// `None` for all.
    thread: Option<Tid>,
}

impl Selection {
    pub fn new(mut ranges: Vec<RangeInclusive<u64>>, thread: Option<Tid>) -> Self {
        ranges.sort_by_key(|range| *range.start());
        Self { ranges, thread }
    }

    pub fn has_thread(&self, tid: Tid) -> bool {
        self.thread.is_none_or(|chosen| chosen == tid)
    }

    pub fn contains(&self, time: u64) -> bool {
        self.ranges.iter().any(|range| range.contains(&time))
    }

    /// Of the `length` before `end`: where the last part that lies in the ranges ends, and how long
    /// all those parts are.
    pub fn clip(&self, end: u64, length: u64) -> Option<(u64, u64)> {
        let (mut reached, mut total) = (end.saturating_sub(length), 0);
        for range in &self.ranges {
            let (from, to) = (reached.max(*range.start()), end.min(*range.end()));
            if from < to {
                (reached, total) = (to, total + (to - from));
            }
        }
        (total > 0).then_some((reached, total))
    }
}

pub struct SelectStage {
    /// `None` for everything.
    selection: Option<Selection>,
    has_selected: bool,
}

impl SelectStage {
    pub fn new(selection: Option<Selection>) -> Self {
        Self { selection, has_selected: false }
    }

    /// Whether there is a selection, and no sample so far was in it.
    pub fn has_missed_all(&self) -> bool {
        self.selection.is_some() && !self.has_selected
    }

    /// For a sample of one moment.
    #[inline]
    pub fn includes(&mut self, sample: &Sample) -> bool {
        let Some(selection) = &self.selection else { return true };
        let is_selected = selection.has_thread(sample.tid) && selection.contains(sample.time);
        self.has_selected |= is_selected;
        is_selected
    }

    /// For any sample. One that covers an interval counts only for its time within the selection.
    pub fn clip<'a>(&mut self, sample: &Sample<'a>) -> Option<Sample<'a>> {
        let Some(selection) = &self.selection else { return Some(*sample) };
        // A waker is selected if the sample that it caused is.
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
