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
        let ranges: Option<Vec<_>> =
            text.replace(", ", ",").split_whitespace().map(range).collect();
        ranges
            .filter(|ranges| !ranges.is_empty())
            .map(Self)
            .ok_or("give START,STOP in seconds, such as 120.5,121".into())
    }
}
