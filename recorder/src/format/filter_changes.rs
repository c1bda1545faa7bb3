//! When a recording's filter was changed, and to what.

use std::collections::VecDeque;

use bytes::BytesMut;

use super::note::Note;

/// Beyond this, the oldest are only counted.
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilterChange {
    pub time: u64,
    /// Empty for none.
    pub text: String,
}

impl FilterChange {
    pub fn put(&self, out: &mut BytesMut) {
        Note::FilterChange { time: self.time, text: self.text.as_bytes() }.put(out);
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.len()
    }
}

#[derive(Clone, Debug, Default)]
pub struct FilterChanges {
    pub count: u64,
    /// In order.
    pub latest: VecDeque<FilterChange>,
    bytes: usize,
}

impl FilterChanges {
    pub fn add(&mut self, change: FilterChange) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + change.bytes());
        self.latest.push_back(change);
        while let Some(oldest) = self.latest.pop_front_if(|_| self.bytes > MAX_BYTES) {
            self.bytes -= oldest.bytes();
        }
    }

    /// For a file that starts after all of them.
    pub fn put_last(&self, out: &mut BytesMut) {
        self.latest.back().into_iter().for_each(|change| change.put(out));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_make_room_and_still_count() {
        let mut changes = FilterChanges::default();
        (1..=100).for_each(|time| changes.add(FilterChange { time, text: "x".repeat(50_000) }));
        let times = Vec::from_iter(changes.latest.iter().map(|change| change.time));
        assert_eq!((changes.count, times), (100, Vec::from_iter(81..=100)));
    }
}
