//! Writes perf.data so that the file is valid after every append.
//!
//! ```text
//! header | ids | attrs | feature bodies | records ... | feature table
//!                                                     ^ end of the data section
//! ```
//!
//! Readers look for the feature table right after the data. Each append therefore ends with a
//! table, and only then is the header updated. Later appends leave that table in place, so the
//! header on disk stays correct if recorder is killed at any point.
//!
//! An old table ends up inside the data, so it has to parse as a record. Its first entry is for the
//! reserved feature 0, and holds the header of a record that readers skip. No record may extend
//! past the data, or perf would unmap samples that it has queued.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::{BufMut, BytesMut};

use super::features::{Binary, Feature, encode_binaries};
use super::header::{FILE_HEADER_BYTES, Header, MAGIC, SECTION_BYTES};
use super::record::{HEADER_BYTES, Kind, put_record};
use super::reservation::Reservation;

pub struct FileWriter {
    file: File,
    attr_entry_bytes: u64,
    attrs: Range<u64>,
    features: BTreeMap<Feature, Range<u64>>,
    data_start: u64,
    len: u64,
    reservation: Reservation,
    /// What ends each append: an empty record, so that the data is never empty, and the feature
    /// table.
    checkpoint: BytesMut,
}

impl FileWriter {
    pub fn create(file: File, header: &Header) -> io::Result<Self> {
        let attr_size = header.attr_size();
        let mut front = vec![0; FILE_HEADER_BYTES];
        let mut attr_table = Vec::new();
        for event in header.events.iter() {
            event.attr.encode(attr_size, &mut attr_table);
            let ids: Vec<u8> = event.ids.iter().flat_map(|id| id.to_le_bytes()).collect();
            put_section(&mut attr_table, &append_section(&mut front, &ids));
        }
        let attrs = append_section(&mut front, &attr_table);
        let bodies = header.features.encode(&header.events, attr_size);
        let features =
            bodies.iter().map(|(&bit, body)| (bit, append_section(&mut front, body))).collect();
        file.write_all_at(&front, 0)?;

        let len = front.len() as u64;
        let mut checkpoint = BytesMut::new();
        put_record(&mut checkpoint, Kind::EVENT_TYPE, 0, |_| {});
        put_record(&mut checkpoint, Kind::EVENT_TYPE, 0, |out| {
            // The size of the reserved feature.
            out.put_u64_le(0);
            put_table(out, &features);
        });
        let attr_entry_bytes = (attr_size + SECTION_BYTES) as u64;
        let reservation = Reservation::new(&file);
        Ok(Self {
            file,
            reservation,
            attr_entry_bytes,
            attrs,
            features,
            data_start: len,
            len,
            checkpoint,
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn bytes(&self) -> u64 {
        self.len
    }

    /// Adds whole records. If that fails, the file is as it was before.
    pub fn append(&mut self, records: &[u8]) -> io::Result<()> {
        let end = self.len + records.len() as u64;
        self.reservation.reserve_for(&self.file, end);
        let written = (self.file.write_all_at(records, self.len))
            .and_then(|()| self.file.write_all_at(&self.checkpoint, end))
            .and_then(|()| self.write_header(end + HEADER_BYTES as u64, Some(Feature::RESERVED)));
        match written {
            Ok(()) => self.len = end + self.checkpoint.len() as u64,
            // This is only for tidiness, since readers ignore whatever follows the table.
            Err(_) => drop(self.file.set_len(self.len)),
        }
        written
    }

    /// Ends the file in perf's usual layout, adding the build ids that were found while recording.
    /// Returns the file's length.
    pub fn finish(mut self, binaries: &[Binary]) -> io::Result<u64> {
        let body = encode_binaries(binaries);
        if !body.is_empty() {
            // A placeholder, so that the table's size includes this entry.
            self.features.insert(Feature::BUILD_ID, 0..0);
            let start = self.len + (self.features.len() * SECTION_BYTES) as u64;
            self.features.insert(Feature::BUILD_ID, start..start + body.len() as u64);
        }
        let mut tail = Vec::new();
        put_table(&mut tail, &self.features);
        tail.extend(body);
        self.file.write_all_at(&tail, self.len)?;
        self.write_header(self.len, None)?;
        let len = self.len + tail.len() as u64;
        self.reservation.release(&self.file, len);
        Ok(len)
    }

    fn write_header(&self, data_end: u64, extra: Option<Feature>) -> io::Result<()> {
        let mut header = [0; FILE_HEADER_BYTES];
        let mut out = &mut header[..];
        out.put_slice(MAGIC);
        out.put_u64_le(FILE_HEADER_BYTES as u64);
        out.put_u64_le(self.attr_entry_bytes);
        for section in [&self.attrs, &(self.data_start..data_end), &(0..0)] {
            put_section(&mut out, section);
        }
        for &Feature(bit) in self.features.keys().chain(&extra) {
            out[usize::from(bit / 8)] |= 1 << (bit % 8);
        }
        self.file.write_all_at(&header, 0)
    }
}

/// Appends a section at a multiple of eight bytes, and returns where it lies.
fn append_section(file: &mut Vec<u8>, section: &[u8]) -> Range<u64> {
    let start = file.len() as u64;
    file.extend_from_slice(section);
    file.resize(file.len().next_multiple_of(8), 0);
    start..start + section.len() as u64
}

fn put_section(out: &mut impl BufMut, section: &Range<u64>) {
    out.put_u64_le(section.start);
    out.put_u64_le(section.end - section.start);
}

fn put_table(out: &mut impl BufMut, features: &BTreeMap<Feature, Range<u64>>) {
    for section in features.values() {
        put_section(out, section);
    }
}
