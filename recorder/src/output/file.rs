//! Writes records to one perf.data file or pipe, and keeps the ledger of what was written.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use bytes::BytesMut;
use foldhash::HashSet;

use super::{Destination, Output, Written};
use crate::format::Header;
use crate::format::attr::SampleType;
use crate::format::encoding::{Compressor, pipe_preamble};
use crate::format::features::Binary;
use crate::format::ledger::{Ledger, needs_parsing};
use crate::format::note::Marks;
use crate::format::record::{Kind, Mode, Record};
use crate::format::side_band::SideBand;
use crate::format::writer::FileWriter;

/// The header lists at most this many build ids. Every mapping record still has its own.
const MAX_BINARIES: usize = 1 << 13;

enum Writer {
    File(FileWriter),
    Pipe { pipe: File, bytes: u64 },
}

impl Writer {
    fn start(destination: Destination, header: &Header) -> io::Result<Self> {
        let (mut writer, first) = match destination {
            Destination::File(file) => {
                (Self::File(FileWriter::create(file, header)?), BytesMut::new())
            }
            Destination::Pipe(pipe) => (Self::Pipe { pipe, bytes: 0 }, pipe_preamble(header)?),
        };
        writer.append(&first)?;
        Ok(writer)
    }

    fn append(&mut self, records: &[u8]) -> io::Result<()> {
        match self {
            Self::File(file) => file.append(records),
            Self::Pipe { pipe, bytes } => {
                pipe.write_all(records)?;
                *bytes += records.len() as u64;
                Ok(())
            }
        }
    }
}

pub struct OutputFile {
    pub(super) path: PathBuf,
    writer: Writer,
    compressor: Option<Compressor>,
    header: Header,
    ledger: Ledger,
    /// The binaries that were mapped as code, for the header's list of build ids.
    binaries: HashSet<Binary>,
}

impl OutputFile {
    /// `compression` is a zstd level.
    pub fn new(
        path: PathBuf,
        destination: Destination,
        mut header: Header,
        compression: Option<i32>,
    ) -> Result<Self> {
        let compressor =
            compression.map(|level| Compressor::new(level, &mut header)).transpose()?;
        let writer =
            Writer::start(destination, &header).map_err(|error| write_error(&path, &error))?;
        Ok(Self {
            path,
            writer,
            compressor,
            header,
            ledger: Ledger::default(),
            binaries: HashSet::default(),
        })
    }

    /// Whether `path` still refers to this file. False for a pipe.
    pub(super) fn is_in_place(&self) -> bool {
        let Writer::File(writer) = &self.writer else { return false };
        let node =
            |file: io::Result<std::fs::Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        node(writer.file().metadata())
            .is_some_and(|own| Some(own) == node(self.path.symlink_metadata()))
    }

    pub(super) fn close(self) -> Result<Written> {
        let streamed = self.bytes();
        let mut binaries = Vec::from_iter(self.binaries);
        binaries.sort();
        let bytes = match self.writer {
            Writer::File(file) => {
                file.finish(&binaries).map_err(|error| write_error_midway(&self.path, &error))?
            }
            Writer::Pipe { .. } => streamed,
        };
        Ok(Written { path: self.path, header: self.header, ledger: self.ledger, bytes })
    }

    /// Enters records into the ledger. Consecutive samples with the same header and event id are
    /// counted together, without being parsed.
    fn observe_all(&mut self, mut records: &[u8]) {
        while let Some(record) = Record::first(records) {
            records = &records[record.bytes().len()..];
            if record.kind() == Kind::SAMPLE
                && let Some(event) = self.header.events.of_sample(record)
                && let attr = &self.header.events[event].attr
                && attr.samples(SampleType::IDENTIFIER)
                && !needs_parsing(record, attr)
            {
                let repeats = record.repeats_in(records);
                self.ledger.keep(event, 1 + repeats as u64, 0, Marks::from_misc(record.misc()));
                records = &records[repeats * record.bytes().len()..];
            } else {
                self.observe(record);
            }
        }
    }

    #[inline]
    fn observe(&mut self, record: Record) {
        self.ledger.count_written(record, &self.header.events);
        if record.kind() != Kind::SAMPLE
            && let Some(SideBand::Mmap(map)) = SideBand::parse(record)
            && let Some(build_id) = map.identity.build_id()
            && map.is_executable()
            && self.binaries.len() < MAX_BINARIES
        {
            // The kernel's mapping is named like `[kernel.kallsyms]_text`. Drop the symbol's name.
            let in_kernel = map.mode == Mode::Kernel;
            let len = map
                .path
                .iter()
                .position(|&byte| in_kernel && byte == b']')
                .map_or(map.path.len(), |at| at + 1);
            self.binaries.insert(Binary { path: map.path[..len].into(), build_id, in_kernel });
        }
    }
}

fn write_error(path: &Path, error: &io::Error) -> anyhow::Error {
    let remedy = match error.kind() {
        io::ErrorKind::BrokenPipe => "its reader has gone",
        _ => "free some space, or choose another place with -o",
    };
    anyhow!("cannot write {}: {error}; {remedy}", path.display())
}

fn write_error_midway(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!(
        "{}\n  recording stopped there; what was written before stays readable",
        write_error(path, error)
    )
}

impl Output for OutputFile {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        self.observe_all(records);
        let encoded =
            self.compressor.as_mut().map_or(Ok(records), |compressor| compressor.compress(records));
        encoded
            .and_then(|bytes| self.writer.append(bytes))
            .map_err(|error| write_error_midway(&self.path, &error))
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn bytes(&self) -> u64 {
        match &self.writer {
            Writer::File(writer) => writer.bytes(),
            Writer::Pipe { bytes, .. } => *bytes,
        }
    }

    fn finish(self: Box<Self>) -> Result<Written> {
        self.close()
    }
}
