//! Merges equal samples for `--aggregate` in userspace. This is for samples whose stacks must be
//! unwound first. The kernel merges the others, in its histograms.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use foldhash::HashMap;

use crate::format::attr::Attr;
use crate::format::merged::{Merged, pair};
use crate::format::record::Mode;
use crate::format::sample::Sample;
use crate::format::sample::as_words;
use crate::machine::ThreadView;
use zerocopy::IntoBytes;

/// Once the cells take this much memory, they are written before the interval is over.
const MAX_BYTES: usize = 4 << 20;
/// The number of words in a key before its call chain, of which the last is the chain's length. The
/// sample's labels come after the chain.
const KEY_HEAD: usize = 9;

pub struct Merger {
    interval: Duration,
    /// When the oldest cell was made.
    since: Option<Instant>,
    /// For each key, the event's index and the merged sample.
    cells: HashMap<Box<[u64]>, (usize, Merged)>,
    bytes: usize,
    /// A buffer for building keys, reused to avoid an allocation for each sample.
    key: Vec<u64>,
}

impl Merger {
    pub fn new(interval: Duration) -> Self {
        Self { interval, since: None, cells: HashMap::default(), bytes: 0, key: Vec::new() }
    }

    /// Counts a sample in its cell. The key includes the thread's name and the versions of its
    /// mappings, so what a reader finds at the time of a cell's first sample is right for all of
    /// its samples.
    pub fn add(&mut self, sample: &Sample, thread: &ThreadView) {
        let mode = sample.mode();
        let cpu = sample.cpu.unwrap_or(0);
        let head: [u64; KEY_HEAD] = [
            pair(sample.event as u32, sample.marks.put_into(mode as u16).into()),
            pair(sample.pid.0 as u32, sample.tid.0 as u32),
            pair(cpu, thread.comm.number()),
            thread.version(Mode::User).get(),
            thread.version(Mode::Kernel).get(),
            sample.ip,
            sample.state() as u64,
            // A wait of at least `--off-cpu-thresh` gets a key of its own, and so stays unmerged.
            if sample.period < sample.attr.least_unmerged_period() { 0 } else { sample.time },
            sample.callchain.len() as u64,
        ];
        self.key.clear();
        self.key.extend(head.into_iter().chain(sample.callchain.iter().map(|entry| entry.get())));
        self.key
            .extend(as_words(sample.labels().unwrap_or_default()).iter().map(|word| word.get()));
        if let Some((_, cell)) = self.cells.get_mut(&self.key[..]) {
            cell.count += 1;
            cell.period = cell.period.saturating_add(sample.period);
            // A very large count makes the merger fill up, so it is written before it overflows.
            self.bytes += usize::from(cell.count > u32::MAX / 2);
            return;
        }
        let Sample { id, marks, ip, pid, tid, time, period, .. } = *sample;
        let state = sample.state();
        let cell = Merged { id, mode, marks, state, ip, pid, tid, cpu, time, count: 1, period };
        self.bytes += size_of_val(&self.key[..]) + size_of_val(&cell);
        self.cells.insert(self.key[..].into(), (sample.event, cell));
        self.since.get_or_insert_with(Instant::now);
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    pub fn is_due(&self) -> bool {
        self.is_full() || self.since.is_some_and(|since| since.elapsed() >= self.interval)
    }

    /// Writes a sample for each cell, and empties the merger. `attrs` has each event's layout.
    pub fn put(&mut self, attrs: &[Option<Attr>], out: &mut BytesMut) {
        let mut cells: Vec<_> = self.cells.drain().collect();
        cells.sort_unstable_by_key(|(_, (_, cell))| cell.time);
        for (key, (event, cell)) in cells {
            if let Some(attr) = &attrs[event] {
                let (chain, labels) = key[KEY_HEAD..].split_at(key[KEY_HEAD - 1] as usize);
                cell.put(attr, chain.iter().copied(), labels.as_bytes(), out);
            }
        }
        self.since = None;
        self.bytes = 0;
    }
}
