//! The end of the pipeline: a file, and the ledger of what is in it.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use foldhash::HashSet;

use crate::format::Header;
use crate::format::features::Binary;
use crate::format::ledger::Ledger;
use crate::format::record::{Kind, Mode, Record};
use crate::format::side_band::SideBand;
use crate::format::writer::FileWriter;

/// The header lists at most this many build ids. Each mapping carries its own all the same.
const MAX_BINARIES: usize = 1 << 14;

/// What was written.
pub struct Written {
    pub header: Header,
    pub ledger: Ledger,
    pub bytes: u64,
}

/// Takes batches of whole records.
pub trait Sink {
    fn write(&mut self, records: &[u8]) -> Result<()>;

    /// Every ring was drained since `began`, by the monotonic clock, and all of it is written.
    fn drained(&mut self, _began: u64) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<Written>;
}

pub struct FileSink {
    path: PathBuf,
    writer: FileWriter,
    header: Header,
    ledger: Ledger,
    binaries: HashSet<Binary>,
}

impl FileSink {
    pub fn new(path: PathBuf, file: std::fs::File, header: Header) -> Result<Self> {
        let mut writer =
            FileWriter::create(file, &header).map_err(|error| cannot_start(&path, &error))?;
        writer.append(&[]).map_err(|error| cannot_start(&path, &error))?;
        Ok(Self { path, writer, header, ledger: Ledger::default(), binaries: HashSet::default() })
    }

    fn observe(&mut self, record: Record) {
        let events = &self.header.events;
        if record.kind() == Kind::SAMPLE {
            return events
                .of_sample(record)
                .into_iter()
                .for_each(|event| self.ledger.keep(event, 1, 0));
        }
        self.ledger.observe(record, events);
        if let Some(SideBand::Mmap(map)) = SideBand::parse(record)
            && let Some(build_id) = map.identity.build_id()
            && map.is_executable()
            && self.binaries.len() < MAX_BINARIES
        {
            // The kernel's mapping has a symbol's name after the bracket.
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

fn cannot_start(path: &std::path::Path, error: &std::io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write {}: {error}; free some space, or choose another place with -o",
        path.display()
    )
}

fn cannot_go_on(path: &std::path::Path, error: &std::io::Error) -> anyhow::Error {
    anyhow!(
        "{}\n  recording stopped there; what was written before stays readable",
        cannot_start(path, error)
    )
}

impl Sink for FileSink {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        Record::all(records).for_each(|record| self.observe(record));
        self.writer.append(records).map_err(|error| cannot_go_on(&self.path, &error))
    }

    fn finish(self: Box<Self>) -> Result<Written> {
        let mut binaries: Vec<_> = self.binaries.into_iter().collect();
        binaries.sort();
        let bytes =
            self.writer.finish(&binaries).map_err(|error| cannot_go_on(&self.path, &error))?;
        Ok(Written { header: self.header, ledger: self.ledger, bytes })
    }
}
