//! The page's data for `heap`. What is in use depends on where a range of time ends, so the page gets
//! the freed blocks too, summed by the cells in which they began and ended.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Cells, TimedSample, Varints};
use crate::pipeline::heap::Lifetime;
use crate::profile::histogram::Weight;
use crate::views::export::ChosenEvent;

/// The times that the page must cover.
pub fn times(blocks: &[(TimedSample, Lifetime)]) -> impl Iterator<Item = u64> + Clone {
    blocks.iter().flat_map(|(sample, lifetime)| [sample.time].into_iter().chain(lifetime.end))
}

impl Cells<'_> {
    /// Writes the sums, and returns the other facts about the heap. They are null if there is none.
    pub(super) fn put_blocks(
        &mut self,
        blocks: &[(TimedSample, Lifetime)],
        chosen: &ChosenEvent,
        out: &mut Varints,
    ) -> Value {
        let mut sums = BTreeMap::<_, Weight>::new();
        for (sample, Lifetime { end, is_in_use, is_earlier }) in blocks {
            // Cells count from 1 here. 0 is before the first, and the one after the last is never.
            let first = if *is_earlier { 0 } else { 1 + self.grid.cell(sample.time) };
            let last = 1 + end.map_or(self.grid.cells, |end| self.grid.cell(end));
            let [node, thread] = self.key(sample);
            *sums.entry([first, last, (*is_in_use).into(), node, thread]).or_default() +=
                sample.weight;
        }
        out.put([sums.len() as u64]);
        for (key, Weight { samples, period }) in sums {
            out.put(key);
            out.put([samples, period]);
        }
        let Some(history) = &chosen.heap_history else { return Value::Null };
        let resident = history.resident.iter().filter(|(time, _)| *time < self.grid.end());
        let by_cell =
            BTreeMap::from_iter(resident.map(|&(time, bytes)| (self.grid.cell(time), bytes)));
        let own = blocks.iter().filter(|(_, lifetime)| !lifetime.is_earlier);
        let last_allocation = own.map(|(sample, _)| self.grid.cell(sample.time)).max();
        json!({ "resident": Vec::from_iter(by_cell), "lastAllocation": last_allocation })
    }
}
