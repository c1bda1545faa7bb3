//! The stretches of a recording that the user chose.

use std::ops::RangeInclusive;

use crate::format::Tid;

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
