//! When a recording's filter was changed, and to what.

use std::collections::VecDeque;

use bytes::BytesMut;

use super::note::{MAX_TEXT_BYTES, Note};

/// When the changes take more memory than this, the oldest are dropped. They are still counted.
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilterChange {
    pub time: u64,
    /// The new filter. Empty if the filter was removed.
    pub text: String,
}

impl FilterChange {
    pub fn new(time: u64, text: &[u8]) -> Self {
        Self { time, text: String::from_utf8_lossy(text).into() }
    }

    /// This change, combined with `filters` that were applied to the recording afterwards and so
    /// hold at all times. The text is truncated to fit in a note.
    pub fn narrowed(&self, filters: &[String]) -> Self {
        let own = Some(&self.text).filter(|text| !text.is_empty());
        let mut text =
            Vec::from_iter(own.into_iter().chain(filters).map(String::as_str)).join(", ");
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        Self { time: self.time, text }
    }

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
    /// The most recent changes, oldest first.
    pub latest: VecDeque<FilterChange>,
    bytes: usize,
}

impl FilterChanges {
    pub fn add(&mut self, change: FilterChange) {
        self.count += 1;
        self.bytes += change.bytes();
        self.latest.push_back(change);
        while let Some(oldest) = self.latest.pop_front_if(|_| self.bytes > MAX_BYTES) {
            self.bytes -= oldest.bytes();
        }
    }

    /// Applies [`FilterChange::narrowed`] to every change.
    pub fn narrow(&mut self, filters: &[String]) {
        let Self { count, latest, .. } = std::mem::take(self);
        for change in &latest {
            self.add(change.narrowed(filters));
        }
        self.count = count;
    }

    /// Writes only the last change, for a file that starts after all the changes.
    pub fn put_last(&self, out: &mut BytesMut) {
        if let Some(change) = self.latest.back() {
            change.put(out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_changes_are_dropped_but_still_counted() {
        let mut changes = FilterChanges::default();
        for time in 1..=100 {
            changes.add(FilterChange { time, text: "x".repeat(50_000) });
        }
        let times = Vec::from_iter(changes.latest.iter().map(|change| change.time));
        assert_eq!((changes.count, times), (100, Vec::from_iter(81..=100)));
    }

    #[test]
    fn a_narrowed_change_still_fits_a_note() {
        let mut changes = FilterChanges::default();
        for text in ["", "a", &"é".repeat(30_000)] {
            changes.add(FilterChange::new(1, text.as_bytes()));
        }
        changes.narrow(&["b".into(), "é".repeat(30_000)]);
        let texts = Vec::from_iter(changes.latest.iter().map(|it| &it.text));
        assert!(texts[0].starts_with("b, é") && texts[1].starts_with("a, b, é"));
        assert_eq!((changes.count, texts[2].len()), (3, MAX_TEXT_BYTES - 1));
    }
}
