//! A map from disjoint ranges to values, in which a new range overwrites what it overlaps.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each range's end and value, keyed by its start.
#[derive(Clone)]
pub struct RangeMap<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone> RangeMap<T> {
    /// Sets the value of `range`. Older ranges that overlap it are trimmed, split or removed.
    pub fn insert(&mut self, range: Range<u64>, value: T) {
        if range.is_empty() {
            return;
        }
        if let Some((old, rest)) = self.at(range.end).map(|(old, rest)| (old, rest.clone())) {
            self.0.insert(range.end, (old.end, rest));
        }
        if let Some((_, (end, _))) = self.0.range_mut(..range.start).next_back() {
            *end = range.start.min(*end);
        }
        self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.0.insert(range.start, (range.end, value));
    }

    pub fn at(&self, address: u64) -> Option<(Range<u64>, &T)> {
        let (&start, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    /// The ranges that overlap `range`, clipped to it, in ascending order.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &T)> {
        let Range { start: low, end: high } = range;
        let first = self.at(low).map_or(low, |(piece, _)| piece.start);
        let pieces = self.0.range(first..).take_while(move |(start, _)| **start < high);
        pieces.map(move |(&start, (end, value))| (start.max(low)..high.min(*end), value))
    }

    /// All ranges, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = (Range<u64>, &T)> {
        self.0.iter().map(|(&start, (end, value))| (start..*end, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_value_of_each_address_wins() {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut pieces = RangeMap::default();
        let mut model = [None; 64];
        for value in 0..500 {
            let start = rng.u64(..64);
            let range = start..(start + rng.u64(..12)).min(64);
            pieces.insert(range.clone(), value);
            range.for_each(|address| model[address as usize] = Some(value));
            assert!((0..64).map(|address| pieces.at(address).map(|found| *found.1)).eq(model));
            let ranges = Vec::from_iter(pieces.iter().map(|(range, _)| range));
            assert!(ranges.array_windows().all(|[low, high]| low.end <= high.start));
        }
    }
}
