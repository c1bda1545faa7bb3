//! `--switch-output`: a recording in parts, each of which stands alone.

use anyhow::{Context, Result};
use log::warn;

use super::series::{Series, finish_excerpt};
use super::{Output, OutputFile, Written};
use crate::format::ledger::Ledger;
use crate::format::record::Record;
use crate::machine::Machine;

pub struct Parts {
    series: Series,
    /// The part in progress, which has the series' own name if that is free.
    current: OutputFile,
    /// Of all parts together.
    ledger: Ledger,
    earlier_bytes: u64,
    lacks_names: bool,
}

impl Parts {
    pub fn new(first: OutputFile, series: Series) -> Self {
        Self {
            series,
            current: first,
            ledger: Ledger::default(),
            earlier_bytes: 0,
            lacks_names: false,
        }
    }
}

/// Finishes a part and gives it its lasting name. Returns whether it got that: one that someone
/// has moved meanwhile is theirs.
fn retire(part: OutputFile, series: &mut Series) -> Result<(Written, bool)> {
    let is_in_place = part.is_in_place();
    let mut written = finish_excerpt(part)?;
    if !is_in_place {
        warn!(
            "{} was moved or removed meanwhile, so that part is left as it is",
            written.path.display()
        );
        return Ok((written, false));
    }
    let working_name = std::mem::replace(&mut written.path, series.next_name());
    std::fs::rename(working_name, &written.path)
        .with_context(|| format!("cannot rename the part to {}", written.path.display()))?;
    series.retain(&written.path);
    Ok((written, true))
}

impl Output for Parts {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        for record in Record::all(records) {
            self.ledger.enter(record, &self.series.header.events);
        }
        self.current.write(records)
    }

    fn rotate(&mut self, machine: &Machine, _: u64) -> Result<()> {
        let (draft, mut next) = self.series.start(self.series.path.clone())?;
        let mut preamble = self.series.preamble(machine);
        self.ledger.filter_changes.put_last(&mut preamble);
        next.write(&preamble)?;
        let (written, is_named) =
            retire(std::mem::replace(&mut self.current, next), &mut self.series)?;
        // A file that someone has put there meanwhile stays.
        if self.current.path.symlink_metadata().is_ok() {
            self.current.path = self.series.next_name();
        }
        draft.renamed(self.current.path.clone()).publish()?;
        self.earlier_bytes += written.bytes;
        self.lacks_names = true;
        if is_named {
            written.announce();
        }
        Ok(())
    }

    fn wants_names_anew(&self) -> bool {
        self.lacks_names
    }

    fn start_names_anew(&mut self) -> Result<()> {
        self.lacks_names = false;
        Ok(())
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn bytes(&self) -> u64 {
        self.earlier_bytes + self.current.bytes()
    }

    fn finish(mut self: Box<Self>) -> Result<Written> {
        let (last, _) = retire(self.current, &mut self.series)?;
        Ok(Written { ledger: self.ledger, ..last })
    }
}
