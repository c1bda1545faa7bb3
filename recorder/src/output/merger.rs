//! Counts samples for `--aggregate` once their stacks are worked out, as the kernel counts others.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use foldhash::HashMap;

use crate::format::attr::Attr;
use crate::format::merged::{Merged, pair};
use crate::format::record::Mode;
use crate::format::sample::Sample;
use crate::machine::ThreadView;

/// Past this, what has gathered is written before its time.
const MAX_BYTES: usize = 4 << 20;
/// The words of a key that come before the call chain.
const KEY_HEAD: usize = 8;

pub struct Merger {
    interval: Duration,
    /// When the oldest cell was made.
    since: Option<Instant>,
    /// Each with its event.
    cells: HashMap<Box<[u64]>, (usize, Merged)>,
    bytes: usize,
    key: Vec<u64>,
}

impl Merger {
    pub fn new(interval: Duration) -> Self {
        Self { interval, since: None, cells: HashMap::default(), bytes: 0, key: Vec::new() }
    }

    /// The thread's name and the state of its mappings are part of the key, so the names at the
    /// time of the first sample are right for all.
    pub fn add(&mut self, sample: &Sample, thread: &ThreadView) {
        let (mode, cpu) = (sample.mode(), sample.cpu.unwrap_or(0));
        let head: [u64; KEY_HEAD] = [
            pair(sample.event as u32, sample.marks.put_into(mode as u16).into()),
            pair(sample.pid.0 as u32, sample.tid.0 as u32),
            pair(cpu, thread.comm.number()),
            thread.version(Mode::User).get(),
            thread.version(Mode::Kernel).get(),
            sample.ip,
            sample.state() as u64,
            if sample.period < sample.attr.least_unmerged_period() { 0 } else { sample.time },
        ];
        self.key.clear();
        self.key.extend(head.into_iter().chain(sample.callchain.iter().map(|entry| entry.get())));
        if let Some((_, cell)) = self.cells.get_mut(&self.key[..]) {
            (cell.count, cell.period) = (cell.count + 1, cell.period.saturating_add(sample.period));
            // So that it is written before it can overflow.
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

    /// Writes a sample for each cell, and starts afresh. `attrs` has the layout of each event.
    pub fn put(&mut self, attrs: &[Option<Attr>], out: &mut BytesMut) {
        let mut cells: Vec<_> = self.cells.drain().collect();
        cells.sort_unstable_by_key(|(_, (_, cell))| cell.time);
        for (key, (event, cell)) in cells {
            if let Some(attr) = &attrs[event] {
                cell.put(attr, key[KEY_HEAD..].iter().copied(), out);
            }
        }
        (self.since, self.bytes) = (None, 0);
    }
}
