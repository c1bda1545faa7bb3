//! Passes on only the samples that the user chose.

use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::Result;

use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::{Header, Visitor};
use crate::profile::sieve::Sieve;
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

pub struct Selected<'a, V> {
    time: Option<&'a TimeRanges>,
    pub sieve: Sieve,
    /// Whether the sieve has work, and for how many events that was decided.
    sifts: (bool, usize),
    inner: &'a mut V,
}

impl<'a, V: Visitor> Selected<'a, V> {
    pub fn new(time: Option<&'a TimeRanges>, mut sieve: Sieve, inner: &'a mut V) -> Self {
        sieve.unwinds = inner.wants_stacks();
        Self { time, sieve, sifts: (false, 0), inner }
    }

    #[inline]
    fn sifts(&mut self, header: &Header) -> bool {
        if self.sifts.1 != header.events.len() {
            self.sifts = (self.sieve.is_needed(header), header.events.len());
        }
        self.sifts.0
    }
}

impl<V: Visitor> Visitor for Selected<'_, V> {
    #[inline]
    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        if self.time.is_some_and(|ranges| !ranges.contains(sample.time)) {
            Ok(())
        } else if self.sifts(header) {
            self.sieve.sift(header, sample, |sample| self.inner.sample(header, sample))
        } else {
            self.inner.sample(header, sample)
        }
    }

    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        if self.sifts(header) {
            self.sieve.observe(header, record);
        }
        self.inner.record(header, record)
    }
}
