//! Drives the stages from bytes to a visitor: framing, decompression, sorting and decoding. Files,
//! pipes and live rings all use it.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};
use zstd::stream::raw::{DParameter, Operation};

use super::cursor::Cursor;
use super::decode::{Decoder, Summary, Visitor};
use super::features::{Feature, MAX_FEATURE_BYTES};
use super::framer::{Block, Frame, Framer, Pool};
use super::header::Header;
use super::ledger::Ledger;
use super::order::{Sorter, Storage};
use super::record::{Kind, Record};
use super::swap;

/// Records that wait to be sorted stay in memory up to this size, and on disk beyond it.
const MAX_WAITING_BYTES: usize = 8 << 20;
/// zstd's highest level uses a window of 128 MiB.
const MAX_WINDOW_LOG: u32 = 27;
/// The most that one compressed record may decompress to. perf puts at most one ring in a record.
const MAX_INFLATED_BYTES: u64 = 1 << 30;

/// One sequence of records: a data section, a pipe, or one file of a directory.
pub struct RecordSource {
    pub framer: Framer,
    /// The input, if it can be read again. The framer's positions are offsets in this file.
    file: Option<Rc<File>>,
    inflater: Option<Box<Inflater>>,
    /// Whether these records came out of compressed records, which must not be nested.
    is_inflated: bool,
    /// Whether each round is known to be small enough to be sorted in memory.
    has_bounded_rounds: bool,
}

/// Decompresses a source's compressed records. They form one zstd stream, and a record inside can
/// span several of them.
struct Inflater {
    zstd: zstd::stream::raw::Decoder<'static>,
    source: RecordSource,
}

impl RecordSource {
    pub fn new(framer: Framer, file: Option<Rc<File>>) -> Self {
        Self { framer, file, inflater: None, is_inflated: false, has_bounded_rounds: false }
    }

    /// For records that come straight from the rings, where a round is no larger than the rings.
    pub fn of_rings() -> Self {
        Self { has_bounded_rounds: true, ..Self::new(Framer::new(0, false), None) }
    }

    pub fn ends_inside_a_record(&self) -> bool {
        self.framer.holds_partial_record()
            || self.inflater.as_ref().is_some_and(|inner| inner.source.ends_inside_a_record())
    }
}

/// Reads the decompressed bytes of one compressed record.
struct Inflating<'a> {
    zstd: &'a mut zstd::stream::raw::Decoder<'static>,
    input: &'a [u8],
    /// How many more bytes the record may decompress to.
    bytes_allowed: u64,
}

impl Read for Inflating<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let status = self.zstd.run_on_buffers(self.input, out)?;
            self.input = &self.input[status.bytes_read..];
            self.bytes_allowed = (self.bytes_allowed.checked_sub(status.bytes_written as u64))
                .ok_or_else(|| io::Error::other("a record inflates to more than 1 GiB"))?;
            if status.bytes_written > 0 || status.bytes_read == 0 {
                return Ok(status.bytes_written);
            }
        }
    }
}

/// Whether more can be read from a source.
pub enum Progress {
    More,
    /// The input has no more bytes for now.
    OutOfInput,
    Damaged(String),
}

/// A run that is still being extended: adjacent records of a block whose times are in order.
struct OpenRun {
    range: Range<usize>,
    times: (u64, u64),
}

pub struct Stream {
    pub header: Header,
    big_endian: bool,
    pool: Pool,
    sorter: Sorter,
    decoder: Decoder,
}

impl Stream {
    pub fn new(header: Header, big_endian: bool) -> Self {
        Self {
            header,
            big_endian,
            pool: Pool::default(),
            sorter: Sorter::default(),
            decoder: Decoder::default(),
        }
    }

    pub fn summary(&self) -> &Summary {
        &self.decoder.summary
    }

    pub fn ledger_mut(&mut self) -> &mut Ledger {
        &mut self.decoder.summary.ledger
    }

    /// Reads one block from `input`, and delivers the records that are ready.
    pub fn advance(
        &mut self,
        source: &mut RecordSource,
        mut input: &mut dyn Read,
        to: &mut impl Visitor,
    ) -> Result<Progress> {
        let mut block = match source.framer.next(&mut input, &mut self.pool) {
            Ok(Frame::Block(block)) => block,
            Ok(Frame::OutOfInput) => return Ok(Progress::OutOfInput),
            Ok(Frame::Corrupt) => return Ok(Progress::Damaged("a record is malformed".into())),
            Err(error) => return Ok(Progress::Damaged(error.to_string())),
        };
        if self.big_endian {
            self.swap(&mut block)?;
        }
        self.pool.track(&block.buffer);
        let progress = self.scan(source, &block, to)?;
        if block.payload > 0 && !self.read_payload(source, &block, input)? {
            return Ok(Progress::Damaged("trace data is cut short".into()));
        }
        Ok(progress)
    }

    /// Delivers all remaining records.
    pub fn finish(mut self, to: &mut impl Visitor) -> Result<(Header, Summary)> {
        self.release(u64::MAX, to)?;
        self.decoder.flush(&self.header, to)?;
        self.decoder.summary.ledger.close(&self.header.events);
        Ok((self.header, self.decoder.summary))
    }

    fn swap(&mut self, block: &mut Block) -> Result<()> {
        let mut rest = &mut Rc::make_mut(&mut block.buffer)[..block.len];
        while let Some(record) = Record::first(rest) {
            let (kind, len) = (record.kind(), record.bytes().len());
            // The events that a pipe declares are needed to swap the records after them.
            self.header.apply_record(record, true)?;
            let (record, after) = rest.split_at_mut(len);
            if kind.is_kernel() {
                swap::body(record, &self.header.events);
            }
            rest = after;
        }
        Ok(())
    }

    /// Splits a block into runs for the sorter. Records without a time are handled at once.
    fn scan(
        &mut self,
        source: &mut RecordSource,
        block: &Block,
        to: &mut impl Visitor,
    ) -> Result<Progress> {
        let mut progress = Progress::More;
        let mut open: Option<OpenRun> = None;
        let mut end = 0;
        for record in Record::all(&block.buffer[..block.len]) {
            let start = end;
            end += record.bytes().len();
            let time = self.header.events.time_of(record);
            match (&mut open, time) {
                (Some(run), Some(time)) if time >= run.times.1 => {
                    run.range.end = end;
                    run.times.1 = time;
                    continue;
                }
                _ => self.queue_run(open.take(), source, block)?,
            }
            match time {
                Some(time) => open = Some(OpenRun { range: start..end, times: (time, time) }),
                None => progress = self.handle_untimed(source, record, to)?,
            }
            if matches!(progress, Progress::Damaged(_)) {
                break;
            }
        }
        self.queue_run(open, source, block)?;
        Ok(progress)
    }

    /// Gives a run to the sorter: in memory if there is room, and otherwise on disk.
    fn queue_run(
        &mut self,
        run: Option<OpenRun>,
        source: &RecordSource,
        block: &Block,
    ) -> Result<()> {
        let Some(OpenRun { range, times }) = run else { return Ok(()) };
        let storage = if source.has_bounded_rounds || self.pool.bytes_in_use() <= MAX_WAITING_BYTES
        {
            Storage::Memory { block: Rc::clone(&block.buffer), range }
        } else if let Some(file) = &source.file
            && !self.big_endian
        {
            Storage::Disk {
                file: Rc::clone(file),
                position: block.position + range.start as u64,
                len: range.len(),
            }
        } else {
            self.sorter.spill(&block.buffer[range]).context(
                "cannot use a temporary file for sorting; set TMPDIR to a folder with room",
            )?
        };
        self.sorter.push(times, storage);
        Ok(())
    }

    /// Handles a record that has no time, and so takes effect as soon as it is read.
    fn handle_untimed(
        &mut self,
        source: &mut RecordSource,
        record: Record,
        to: &mut impl Visitor,
    ) -> Result<Progress> {
        if record.kind() == Kind::FINISHED_ROUND {
            let limit = self.sorter.end_round();
            self.pool.end_round();
            self.release(limit, to)?;
        } else if !self.big_endian {
            // For a big-endian recording, `swap` has done this already.
            self.header.apply_record(record, false)?;
        }
        self.decoder.decode(&self.header, record, to)?;
        match record.kind() {
            Kind::COMPRESSED | Kind::COMPRESSED2 => self.inflate(source, record, to),
            _ => Ok(Progress::More),
        }
    }

    fn inflate(
        &mut self,
        source: &mut RecordSource,
        record: Record,
        to: &mut impl Visitor,
    ) -> Result<Progress> {
        let mut body = Cursor::with_order(record.body(), self.big_endian);
        let input = match record.kind() {
            Kind::COMPRESSED2 => body.u64().and_then(|len| body.bytes(len)),
            _ => Some(body.rest()),
        };
        let input = match input {
            Some(input) if !source.is_inflated => input,
            _ => return Ok(Progress::Damaged("a compressed record is malformed".into())),
        };
        let inflater = match &mut source.inflater {
            Some(inflater) => inflater,
            none => {
                let mut zstd = zstd::stream::raw::Decoder::new()?;
                zstd.set_parameter(DParameter::WindowLogMax(MAX_WINDOW_LOG))?;
                let inner = RecordSource::new(Framer::new(0, self.big_endian), None);
                none.insert(Box::new(Inflater {
                    zstd,
                    source: RecordSource { is_inflated: true, ..inner },
                }))
            }
        };
        let mut input =
            Inflating { zstd: &mut inflater.zstd, input, bytes_allowed: MAX_INFLATED_BYTES };
        loop {
            match self.advance(&mut inflater.source, &mut input, to)? {
                Progress::More => {}
                Progress::OutOfInput => return Ok(Progress::More),
                Progress::Damaged(why) => {
                    return Ok(Progress::Damaged(format!("compressed data is damaged: {why}")));
                }
            }
        }
    }

    /// Consumes the payload of a block's last record. Returns whether all of it was there.
    fn read_payload(
        &mut self,
        source: &mut RecordSource,
        block: &Block,
        mut input: &mut dyn Read,
    ) -> Result<bool> {
        let kind = Record::all(&block.buffer[..block.len]).last().map(Record::kind);
        if kind == Some(Kind::TRACING_DATA) && block.payload <= MAX_FEATURE_BYTES {
            let data = self.header.features.opaque.entry(Feature::TRACING_DATA).or_default();
            data.clear();
            let is_whole = source.framer.copy_payload(block.payload, &mut input, data)?;
            self.header.name_tracepoints();
            return Ok(is_whole);
        }
        if kind == Some(Kind::AUXTRACE) {
            let skipped = &mut self.decoder.summary.aux_bytes;
            *skipped = skipped.saturating_add(block.payload);
        }
        Ok(source.framer.copy_payload(block.payload, &mut input, &mut io::sink())?)
    }

    /// Delivers the records whose time is at most `limit`.
    pub fn release(&mut self, limit: u64, to: &mut impl Visitor) -> Result<()> {
        let Self { header, sorter, decoder, .. } = self;
        let time_of = |record: Record| header.events.time_of(record);
        sorter.release(limit, time_of, |record| decoder.decode(header, record, to))
    }
}
