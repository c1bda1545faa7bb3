//! The stretches of a recording that the user chose.

use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::quantity;

/// perf's `--time`: `START,STOP` in seconds, either optional, several separated by spaces.
#[derive(Clone, Debug)]
pub struct TimeRanges(Vec<RangeInclusive<u64>>);

impl TimeRanges {
    pub fn contains(&self, time: u64) -> bool {
        self.0.iter().any(|range| range.contains(&time))
    }

    /// Of the `length` before `end`: where the last part that lies in the ranges ends, and how long
    /// all those parts are.
    pub fn clip(&self, end: u64, length: u64) -> Option<(u64, u64)> {
        let (mut reached, mut total) = (end.saturating_sub(length), 0);
        for range in &self.0 {
            let (from, to) = (reached.max(*range.start()), end.min(*range.end()));
            if from < to {
                (reached, total) = (to, total + (to - from));
            }
        }
        (total > 0).then_some((reached, total))
    }
}

impl FromStr for TimeRanges {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('%') {
            return Err("percentages are not supported; give START,STOP in seconds, as `recorder script` prints them".into());
        }
        let moment = |text: &str, open| {
            if text.is_empty() { Some(open) } else { quantity::scaled(text, 1_000_000_000).ok() }
        };
        let range = |text: &str| {
            let (start, stop) = text.split_once(',').unwrap_or((text, ""));
            Some(moment(start, 0)?..=moment(stop, u64::MAX)?).filter(|range| !range.is_empty())
        };
        let mut ranges: Option<Vec<_>> =
            text.replace(", ", ",").split_whitespace().map(range).collect();
        ranges.iter_mut().for_each(|ranges| ranges.sort_by_key(|range| *range.start()));
        ranges
            .filter(|ranges| !ranges.is_empty())
            .map(Self)
            .ok_or("give START,STOP in seconds, such as 120.5,121".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_counts_once_for_the_time_that_it_shares_with_the_ranges() {
        let ranges: TimeRanges =
            ".000000030,.000000050 ,.000000010 .000000040,.000000060".parse().unwrap();
        let clipped = [(100, 95), (45, 10), (25, 10)].map(|(end, length)| ranges.clip(end, length));
        assert_eq!(clipped, [Some((60, 35)), Some((45, 10)), None]);
    }
}
