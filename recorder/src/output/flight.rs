//! `--overwrite`: a flight recorder. It keeps the latest records in memory, and writes them when
//! asked. What falls out of the queue updates the state that a snapshot starts from.

use std::collections::VecDeque;

use anyhow::Result;
use bytes::BytesMut;

use super::series::{Series, finish_excerpt};
use super::sink::count;
use super::state::State;
use super::{FileSink, Sink, Written};
use crate::format::ledger::Ledger;
use crate::format::note::Note;
use crate::format::record::{Kind, Record};
use crate::format::sample::Sample;

/// The queue is made of chunks, and loses a whole one at a time. There are at least this many.
const MIN_CHUNKS: usize = 16;
const MAX_CHUNK_BYTES: usize = 256 << 10;

pub struct Flight {
    series: Series,
    /// The file that is written at exit.
    last: Box<FileSink>,
    chunks: VecDeque<Vec<u8>>,
    queued_bytes: usize,
    capacity: usize,
    /// As of the oldest record in the queue.
    state: State,
    /// From the start of the recording. Its kept samples include those overwritten since.
    ledger: Ledger,
    snapshot_bytes: u64,
}

impl Flight {
    pub fn new(last: Box<FileSink>, series: Series, capacity: usize) -> Self {
        let (chunks, state, ledger) = Default::default();
        Self { series, last, chunks, queued_bytes: 0, capacity, state, ledger, snapshot_bytes: 0 }
    }

    fn push(&mut self, record: &[u8]) {
        if self.chunks.back().is_none_or(|chunk| chunk.len() + record.len() > chunk.capacity()) {
            let size = (self.capacity / MIN_CHUNKS).clamp(record.len(), MAX_CHUNK_BYTES);
            while self.queued_bytes + size > self.capacity && self.evict() {}
            self.chunks.push_back(Vec::with_capacity(size));
            self.queued_bytes += size;
        }
        self.chunks.back_mut().into_iter().for_each(|chunk| chunk.extend_from_slice(record));
    }

    /// Returns whether there was a chunk to evict.
    fn evict(&mut self) -> bool {
        let Some(chunk) = self.chunks.pop_front() else { return false };
        self.queued_bytes -= chunk.capacity();
        let events = &self.series.header.events;
        for record in Record::all(&chunk) {
            let event = (record.kind() == Kind::SAMPLE).then(|| events.of_sample(record)).flatten();
            match event.and_then(|event| Sample::parse(record, &events[event].attr, event)) {
                Some(sample) => self.ledger.overwrite(sample.event, sample.count(), sample.period),
                None => self.state.observe(record),
            }
        }
        true
    }

    fn contents(&self) -> (BytesMut, BytesMut) {
        let events = &self.series.header.events;
        let mut totals = BytesMut::new();
        self.ledger.put_totals(events, &mut totals);
        (self.state.preamble(events), totals)
    }
}

fn write_all(
    sink: &mut FileSink,
    (preamble, totals): &(BytesMut, BytesMut),
    chunks: &VecDeque<Vec<u8>>,
) -> Result<()> {
    let mut parts =
        [&preamble[..]].into_iter().chain(chunks.iter().map(Vec::as_slice)).chain([&totals[..]]);
    parts.try_for_each(|records| sink.write(records))
}

impl Sink for Flight {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        let mut has_news = false;
        for record in Record::all(records) {
            match record.kind() {
                Kind::EVENT_TYPE
                | Kind::LOST_SAMPLES
                | Kind::LOST
                | Kind::THROTTLE
                | Kind::UNTHROTTLE => {
                    self.state.observe(record);
                    self.ledger.observe(record, &self.series.header.events);
                }
                // In a quiet time, these alone would push the samples out.
                Kind::FINISHED_ROUND if !has_news => {}
                Kind::FINISHED_INIT => while self.evict() {},
                _ => {
                    has_news = true;
                    count(&mut self.ledger, record, &self.series.header.events);
                    self.push(record.bytes());
                }
            }
        }
        Ok(())
    }

    fn cut(&mut self) -> Result<()> {
        let name = self.series.next_name();
        let (output, mut snapshot) = self.series.start(name)?;
        write_all(&mut snapshot, &self.contents(), &self.chunks)?;
        let written = finish_excerpt(snapshot)?;
        output.publish()?;
        self.snapshot_bytes += written.bytes;
        self.series.add(&written);
        Ok(())
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn bytes(&self) -> u64 {
        self.snapshot_bytes
    }

    fn finish(mut self: Box<Self>) -> Result<Written> {
        let mut contents = self.contents();
        Note::End.put(&mut contents.1);
        write_all(&mut self.last, &contents, &self.chunks)?;
        self.last.finish()
    }
}
