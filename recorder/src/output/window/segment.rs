//! A segment: a piece of the window that can be read without the segments before it.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytes::{BufMut, Bytes, BytesMut};
use foldhash::HashSet;

use crate::format::Header;
use crate::format::note::Note;
use crate::format::record::{Kind, Record, put_record};
use crate::machine::owner::Service;

const ZSTD_LEVEL: i32 = 1;

#[derive(Clone, Default)]
pub struct Segment {
    pub header: Arc<Header>,
    /// The notes that give the filters in effect when the segment began.
    pub opening: Bytes,
    /// From when the segment began to when its latest batch arrived.
    pub arrivals: Range<u64>,
    /// The notes with names. They are stored apart and read before any other record, since some
    /// names arrive after their samples.
    names: BytesMut,
    /// The batches. Each starts with a `FINISHED_ROUND` record that contains its arrival time.
    records: BytesMut,
    is_compressed: bool,
    /// The keys of the services that have samples in this segment.
    services: HashSet<String>,
    /// The total length of those keys.
    service_bytes: usize,
}

/// If `record` is the start of a batch, returns the batch's arrival time.
pub fn batch_arrival(record: Record) -> Option<u64> {
    if record.kind() == Kind::FINISHED_ROUND { record.word(0) } else { None }
}

impl Segment {
    pub fn new(header: Arc<Header>, opening: Bytes, start: u64) -> Self {
        Self { header, opening, arrivals: start..start, ..Self::default() }
    }

    pub fn add(&mut self, records: &[u8], arrival: u64) {
        put_record(&mut self.records, Kind::FINISHED_ROUND, 0, |out| out.put_u64_le(arrival));
        for record in Record::all(records).filter(|record| record.kind() != Kind::FINISHED_ROUND) {
            let out =
                if Note::is_about_names(record) { &mut self.names } else { &mut self.records };
            out.extend_from_slice(record.bytes());
        }
        self.arrivals.end = arrival;
    }

    pub fn note_sampled(&mut self, service: &Service) {
        if self.services.insert(service.key().into()) {
            self.service_bytes += service.key().len();
        }
    }

    pub fn has_samples_of(&self, service_key: &str) -> bool {
        self.services.contains(service_key)
    }

    pub fn compress(&mut self) -> Result<()> {
        for bytes in [&mut self.names, &mut self.records] {
            *bytes = zstd::bulk::compress(bytes, ZSTD_LEVEL)?[..].into();
        }
        self.is_compressed = true;
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.names.len() + self.records.len() + self.service_bytes
    }

    pub fn names(&self) -> Result<Cow<'_, [u8]>> {
        self.decompressed(&self.names)
    }

    pub fn records(&self) -> Result<Cow<'_, [u8]>> {
        self.decompressed(&self.records)
    }

    fn decompressed<'a>(&self, bytes: &'a [u8]) -> Result<Cow<'a, [u8]>> {
        if !self.is_compressed {
            return Ok(bytes.into());
        }
        let len = zstd::zstd_safe::get_frame_content_size(bytes).ok().flatten().unwrap_or(0);
        Ok(zstd::bulk::decompress(bytes, len as usize)?.into())
    }
}
