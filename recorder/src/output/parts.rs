//! `--switch-output`: a recording in parts, each of which stands alone.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};

use super::series::{Series, finish_excerpt};
use super::sink::count;
use super::state::State;
use super::{FileSink, Sink, Written};
use crate::format::ledger::Ledger;
use crate::format::record::Record;

pub struct Parts {
    series: Series,
    /// The part in progress, which has the series' own name.
    current: Box<FileSink>,
    state: State,
    /// Of all parts together.
    ledger: Ledger,
    earlier_bytes: u64,
}

impl Parts {
    pub fn new(first: Box<FileSink>, series: Series) -> Self {
        Self {
            series,
            current: first,
            state: State::default(),
            ledger: Ledger::default(),
            earlier_bytes: 0,
        }
    }
}

/// Finishes a part and gives it its lasting name, unless someone has moved it meanwhile.
fn retire(
    part: Box<FileSink>,
    series: &mut Series,
    make_way: impl FnOnce() -> Result<()>,
) -> Result<Written> {
    let inode = part.inode();
    let mut written = finish_excerpt(part)?;
    if series.path.symlink_metadata().ok().map(|file| file.ino()) == inode {
        written.path = series.next_name();
        std::fs::rename(&series.path, &written.path)
            .with_context(|| format!("cannot rename the part to {}", written.path.display()))?;
    }
    make_way().map(|()| written)
}

impl Sink for Parts {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        for record in Record::all(records) {
            count(&mut self.ledger, record, &self.series.header.events);
            self.state.observe(record);
        }
        self.current.write(records)
    }

    fn cut(&mut self) -> Result<()> {
        let (output, mut next) = self.series.start(self.series.path.clone())?;
        next.write(&self.state.preamble(&self.series.header.events))?;
        let written = retire(std::mem::replace(&mut self.current, next), &mut self.series, || {
            output.publish()
        })?;
        self.earlier_bytes += written.bytes;
        self.series.add(&written);
        Ok(())
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn bytes(&self) -> u64 {
        self.earlier_bytes + self.current.bytes()
    }

    fn finish(mut self: Box<Self>) -> Result<Written> {
        let last = retire(self.current, &mut self.series, || Ok(()))?;
        self.series.retain(last.path.clone());
        Ok(Written { ledger: self.ledger, ..last })
    }
}
