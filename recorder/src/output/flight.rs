//! `--overwrite`: a flight recorder. It keeps the latest records in a queue in memory, and writes
//! them as a snapshot when asked.
//!
//! A snapshot starts at the oldest queued record, so its preamble cannot come from the pipeline's
//! machine, which is further on. A second machine sees the records as they are evicted from the
//! queue, and so has the state at that earlier time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::BytesMut;

use super::series::{Series, finish_excerpt};
use super::{Output, OutputFile, Written};
use crate::format::heap::HeapNote;
use crate::format::ledger::Ledger;
use crate::format::note::Note;
use crate::format::record::{Kind, Record};
use crate::format::sample::Sample;
use crate::machine::Machine;

/// The queue consists of chunks, and evicts a whole chunk at a time. Chunks are sized so that at
/// least this many fit, unless a single record is larger than that.
const MIN_CHUNKS: usize = 16;
const MAX_CHUNK_BYTES: usize = 256 << 10;
/// The shortest time between two requests to have all names written again.
const NAMES_LIFETIME: Duration = Duration::from_secs(10);

pub struct Flight {
    /// The file that is written at exit.
    last: OutputFile,
    queue: RecordQueue,
    snapshot_bytes: u64,
}

/// The latest records, and the state that a reader needs from the records before them.
struct RecordQueue {
    series: Series,
    chunks: VecDeque<Vec<u8>>,
    queued_bytes: usize,
    capacity: usize,
    /// The processes and mappings just before the oldest queued record.
    machine: Machine,
    /// The ledger of the whole recording, including evicted records.
    ledger: Ledger,
    names: NameNotes,
    /// Set from the start of a heap's listing until its snapshot is written. No later snapshot may have
    /// these records, so they are not queued.
    listing: Option<Vec<u8>>,
}

/// The notes with names, which are kept outside the queue.
///
/// The symbolizer writes a name once, but the name is needed for as long as any queued sample uses
/// it. So the symbolizer is reset whenever all of the queue has been replaced, and the last two
/// generations of names then cover every queued sample.
struct NameNotes {
    older: Vec<u8>,
    newer: Vec<u8>,
    /// When `newer` was started.
    since: Instant,
    /// How many of the queued chunks are from before `since`.
    older_chunks: usize,
    /// [`NAMES_LIFETIME`], except in tests.
    lifetime: Duration,
}

impl Flight {
    /// `capacity` is the queue's size in bytes. `machine` must not have seen any record yet.
    pub fn new(last: OutputFile, series: Series, capacity: usize, machine: Machine) -> Self {
        let chunks = VecDeque::new();
        let ledger = Ledger::default();
        let names = NameNotes {
            older: Vec::new(),
            newer: Vec::new(),
            since: Instant::now(),
            older_chunks: 0,
            lifetime: NAMES_LIFETIME,
        };
        let queue = RecordQueue {
            series,
            chunks,
            queued_bytes: 0,
            capacity,
            machine,
            ledger,
            names,
            listing: None,
        };
        Self { last, queue, snapshot_bytes: 0 }
    }

    #[cfg(test)]
    pub fn with_names_lifetime(mut self, lifetime: Duration) -> Self {
        self.queue.names.lifetime = lifetime;
        self
    }
}

impl RecordQueue {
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

    /// Evicts the oldest chunk. Returns false if the queue was empty.
    fn evict(&mut self) -> bool {
        let Some(chunk) = self.chunks.pop_front() else { return false };
        self.queued_bytes -= chunk.capacity();
        self.names.older_chunks = self.names.older_chunks.saturating_sub(1);
        let header = &self.series.header;
        let mut now = 0;
        for record in Record::all(&chunk) {
            now = header.events.time_of(record).unwrap_or(now);
            let event =
                if record.kind() == Kind::SAMPLE { header.events.of_sample(record) } else { None };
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
        for chunk in names.chain(&self.chunks).chain(&self.listing) {
            file.write(chunk)?;
        }
        let mut totals = BytesMut::new();
        self.ledger.put_totals(&self.series.header.events, &mut totals);
        file.write(&totals)
    }
}

impl Output for Flight {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        let queue = &mut self.queue;
        let mut has_queued_record = false;
        for record in Record::all(records) {
            queue.ledger.count_written(record, &queue.series.header.events);
            match record.kind() {
                Kind::EVENT_TYPE if matches!(Note::parse(record), Some(Note::Names { .. })) => {
                    queue.names.newer.extend_from_slice(record.bytes());
                }
                Kind::EVENT_TYPE
                    if matches!(
                        Note::parse(record),
                        Some(Note::Heap(HeapNote::Listing { .. }))
                    ) =>
                {
                    queue.listing = Some(record.bytes().into());
                }
                // Not queued: a snapshot gets the ledger's totals in place of these records.
                Kind::EVENT_TYPE if Note::time_of(record).is_none() => {}
                Kind::LOST_SAMPLES | Kind::THROTTLE | Kind::UNTHROTTLE => {}
                _ if let Some(listing) = &mut queue.listing => {
                    listing.extend_from_slice(record.bytes());
                }
                // While nothing is sampled, empty rounds would push the samples out of the queue.
                Kind::FINISHED_ROUND if !has_queued_record => {}
                // The records so far describe the initial state, which the machine keeps.
                Kind::FINISHED_INIT => while queue.evict() {},
                _ => {
                    has_queued_record = true;
                    queue.push(record.bytes());
                }
            }
        }
        Ok(())
    }

    fn rotate(&mut self, _: &Machine, _: u64) -> Result<()> {
        let name = self.queue.series.next_name();
        let (draft, mut snapshot) = self.queue.series.start(name)?;
        self.queue.write_to(&mut snapshot)?;
        self.queue.listing = None;
        let written = finish_excerpt(snapshot)?;
        draft.publish()?;
        self.snapshot_bytes += written.bytes;
        self.queue.series.add_finished(&written.path);
        written.announce();
        Ok(())
    }

    fn needs_names_again(&self) -> bool {
        let names = &self.queue.names;
        names.older_chunks == 0 && names.since.elapsed() >= names.lifetime
    }

    fn restart_names(&mut self) -> Result<()> {
        let RecordQueue { names, chunks, .. } = &mut self.queue;
        names.older = std::mem::take(&mut names.newer);
        names.since = Instant::now();
        names.older_chunks = chunks.len();
        Ok(())
    }

    fn ledger(&self) -> &Ledger {
        &self.queue.ledger
    }

    fn bytes(&self) -> u64 {
        self.snapshot_bytes
    }

    fn finish(mut self: Box<Self>) -> Result<Written> {
        self.queue.write_to(&mut self.last)?;
        if self.queue.ledger.finished {
            let mut end = BytesMut::new();
            Note::End.put(&mut end);
            self.last.write(&end)?;
        }
        self.last.close()
    }
}
