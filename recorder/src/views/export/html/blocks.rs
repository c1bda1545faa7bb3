//! The page's data for `heap`. What is in use depends on where a range of time ends, so the page gets
//! the freed blocks too, summed by the cells in which they began and ended.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::Numbers;
use super::grid::Grid;
use super::history::TimedSample;
use crate::format::heap::HeapHistory;
use crate::pipeline::heap::Lifetime;
use crate::profile::histogram::Weight;

type Blocks = [(TimedSample, Lifetime)];

pub fn last_allocation(blocks: &Blocks) -> Option<u64> {
    blocks.iter().filter(|(_, lifetime)| !lifetime.is_earlier).map(|(sample, _)| sample.time).max()
}

pub fn write(
    out: &mut Numbers<impl Write>,
    blocks: &Blocks,
    grid: &Grid,
    group_of_source: &[u32],
) -> io::Result<()> {
    let mut sums = BTreeMap::<_, Weight>::new();
    for (sample, Lifetime { end, is_in_use, is_earlier }) in blocks {
        // Cells count from 1 here. 0 is before the first, and the one after the last is never.
        let first = if *is_earlier { 0 } else { 1 + grid.cell(sample.time) };
        let last = 1 + end.map_or(grid.cells, |end| grid.cell(end));
        let group = group_of_source[sample.source as usize].into();
        *sums.entry([first, last, (*is_in_use).into(), group]).or_default() += sample.weight;
    }
    out.put([sums.len() as u64])?;
    sums.into_iter()
        .try_for_each(|(key, it)| out.put(key.into_iter().chain([it.samples, it.period])))
}

/// The other facts about the heap.
pub fn facts(history: &HeapHistory, blocks: &Blocks, grid: &Grid) -> Value {
    let resident = history.resident.iter().filter(|(time, _)| *time < grid.end());
    let by_cell = BTreeMap::from_iter(resident.map(|&(time, bytes)| (grid.cell(time), bytes)));
    let last_allocation = last_allocation(blocks).map(|time| grid.cell(time));
    json!({ "resident": Vec::from_iter(by_cell), "lastAllocation": last_allocation })
}
