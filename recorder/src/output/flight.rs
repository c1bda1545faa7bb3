//! `--overwrite`: a flight recorder. It keeps the latest records in memory, and writes them when
//! asked. What falls out of the queue goes to a machine that trails the pipeline's, from which a
//! snapshot starts.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::BytesMut;

use super::series::{Series, finish_excerpt};
use super::{Output, OutputFile, Written};
use crate::format::ledger::Ledger;
use crate::format::note::Note;
use crate::format::record::{Kind, Record};
use crate::format::sample::Sample;
use crate::machine::Machine;

/// The queue is made of chunks, and loses a whole one at a time. There are at least this many.
const MIN_CHUNKS: usize = 16;
const MAX_CHUNK_BYTES: usize = 256 << 10;
/// Names are asked for anew no more often than this.
const NAMES_LIFETIME: Duration = Duration::from_secs(10);

pub struct Flight {
    /// The file that is written at exit.
    last: OutputFile,
    window: Window,
    snapshot_bytes: u64,
}

/// The latest records, and what a reader needs to know of those before them.
struct Window {
    series: Series,
    chunks: VecDeque<Vec<u8>>,
    queued_bytes: usize,
    capacity: usize,
    /// As of the oldest record in the queue.
    machine: Machine,
    /// From the start of the recording.
    ledger: Ledger,
    names: Names,
}

/// A name is given once, and needed for as long as it has samples in the queue. So names are asked
/// for anew whenever the queue has turned over, and the last two sets cover all of it.
struct Names {
    older: Vec<u8>,
    newer: Vec<u8>,
    /// When the newer ones began, and how many of the chunks from before then are left.
    since: Instant,
    older_chunks: usize,
    lifetime: Duration,
}

impl Flight {
    /// `machine` has seen nothing yet.
    pub fn new(last: OutputFile, series: Series, capacity: usize, machine: Machine) -> Self {
        let (chunks, ledger) = (VecDeque::new(), Ledger::default());
        let names = Names {
            older: Vec::new(),
            newer: Vec::new(),
            since: Instant::now(),
            older_chunks: 0,
            lifetime: NAMES_LIFETIME,
        };
        let window = Window { series, chunks, queued_bytes: 0, capacity, machine, ledger, names };
        Self { last, window, snapshot_bytes: 0 }
    }

    #[cfg(test)]
    pub fn with_names_lifetime(mut self, lifetime: Duration) -> Self {
        self.window.names.lifetime = lifetime;
        self
    }
}

impl Window {
    fn push(&mut self, record: &[u8]) {
        match self.chunks.back_mut() {
            Some(chunk) if chunk.len() + record.len() <= chunk.capacity() => {
                chunk.extend_from_slice(record);
            }
            _ => {
                let size = (self.capacity / MIN_CHUNKS).clamp(record.len(), MAX_CHUNK_BYTES);
                while self.queued_bytes + size > self.capacity && self.evict() {}
                let mut chunk = Vec::with_capacity(size);
                chunk.extend_from_slice(record);
                self.queued_bytes += chunk.capacity();
                self.chunks.push_back(chunk);
            }
        }
    }

    /// Returns whether there was a chunk to evict.
    fn evict(&mut self) -> bool {
        let Some(chunk) = self.chunks.pop_front() else { return false };
        self.queued_bytes -= chunk.capacity();
        self.names.older_chunks = self.names.older_chunks.saturating_sub(1);
        let (header, mut now) = (&self.series.header, 0);
        for record in Record::all(&chunk) {
            now = header.events.time_of(record).unwrap_or(now);
            let event =
                (record.kind() == Kind::SAMPLE).then(|| header.events.of_sample(record)).flatten();
            match event.and_then(|event| Sample::parse(record, &header.events[event].attr, event)) {
                Some(sample) => self.ledger.overwrite(&sample),
                None => self.machine.observe(header, record),
            }
        }
        if self.machine.is_due_for_sweep(now) {
            self.machine.sweep(now);
        }
        true
    }

    fn write_to(&self, file: &mut OutputFile) -> Result<()> {
        file.write(&self.series.preamble(&self.machine))?;
        let names = [&self.names.older, &self.names.newer].into_iter().filter(|it| !it.is_empty());
        for chunk in names.chain(&self.chunks) {
            file.write(chunk)?;
        }
        let mut totals = BytesMut::new();
        self.ledger.put_totals(&self.series.header.events, &mut totals);
        file.write(&totals)
    }
}

impl Output for Flight {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        let (window, mut has_news) = (&mut self.window, false);
        for record in Record::all(records) {
            window.ledger.enter(record, &window.series.header.events);
            match record.kind() {
                Kind::EVENT_TYPE if matches!(Note::parse(record), Some(Note::Names { .. })) => {
                    window.names.newer.extend_from_slice(record.bytes());
                }
                // The ledger's totals stand for these.
                Kind::EVENT_TYPE if Note::time_of(record).is_none() => {}
                Kind::LOST_SAMPLES | Kind::THROTTLE | Kind::UNTHROTTLE => {}
                // In a quiet time, these alone would push the samples out.
                Kind::FINISHED_ROUND if !has_news => {}
                Kind::FINISHED_INIT => while window.evict() {},
                _ => {
                    has_news = true;
                    window.push(record.bytes());
                }
            }
        }
        Ok(())
    }

    fn rotate(&mut self, _: &Machine, _: u64) -> Result<()> {
        let name = self.window.series.next_name();
        let (draft, mut snapshot) = self.window.series.start(name)?;
        self.window.write_to(&mut snapshot)?;
        let written = finish_excerpt(snapshot)?;
        draft.publish()?;
        self.snapshot_bytes += written.bytes;
        self.window.series.retain(&written.path);
        written.announce();
        Ok(())
    }

    fn wants_names_anew(&self) -> bool {
        let names = &self.window.names;
        names.older_chunks == 0 && names.since.elapsed() >= names.lifetime
    }

    fn start_names_anew(&mut self) -> Result<()> {
        let Window { names, chunks, .. } = &mut self.window;
        names.older = std::mem::take(&mut names.newer);
        (names.since, names.older_chunks) = (Instant::now(), chunks.len());
        Ok(())
    }

    fn ledger(&self) -> &Ledger {
        &self.window.ledger
    }

    fn bytes(&self) -> u64 {
        self.snapshot_bytes
    }

    fn finish(mut self: Box<Self>) -> Result<Written> {
        self.window.write_to(&mut self.last)?;
        if self.window.ledger.finished {
            let mut end = BytesMut::new();
            Note::End.put(&mut end);
            self.last.write(&end)?;
        }
        self.last.close()
    }
}
