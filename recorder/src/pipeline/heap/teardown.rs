//! Tells whether a program has freed most of its heap as it ended, and when that began.

use crate::format::heap::{GRACE_BYTES, HeapFigure, HeapFigures};

/// A smaller heap is not worth a warning.
const MIN_BYTES: u64 = 4 << 20;

/// Allocated bytes are counted in rounds of [`GRACE_BYTES`]. A teardown allocates less than that.
#[derive(Default)]
pub struct Teardown {
    round: u64,
    /// The most bytes in use and their time, in this round and in the one before.
    peaks: [(u64, u64); 2],
}

impl Teardown {
    /// Takes the totals just after an allocation.
    pub fn note(&mut self, allocated: u64, in_use: u64, time: u64) {
        let round = allocated / GRACE_BYTES;
        match round.wrapping_sub(std::mem::replace(&mut self.round, round)) {
            0 => {}
            1 => self.peaks = [(0, 0), self.peaks[0]],
            _ => self.peaks = Default::default(),
        }
        self.peaks[0] = self.peaks[0].max((in_use, time));
    }

    /// All 0 unless two thirds were freed.
    pub fn figures(&self, in_use_at_end: u64) -> HeapFigures {
        let ((bytes, time), mut figures) =
            (self.peaks[0].max(self.peaks[1]), HeapFigures::default());
        if bytes >= MIN_BYTES && bytes / 3 > in_use_at_end {
            figures.add(HeapFigure::BeforeEndBytes, bytes);
            figures.add(HeapFigure::BeforeEndTime, time);
        }
        figures
    }
}
