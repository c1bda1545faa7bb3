//! `--switch-output`: a recording in parts, each of which can be read alone.
//!
//! A part starts with a preamble that is written from the pipeline's machine, and with no names.

use anyhow::{Context, Result};
use log::warn;

use super::series::{Series, finish_excerpt};
use super::{Output, OutputFile, Written};
use crate::format::ledger::Ledger;
use crate::format::record::Record;
use crate::machine::Machine;

pub struct Parts {
    series: Series,
    /// The part in progress. It is written under the series' path, unless another file is there.
    current: OutputFile,
    /// The ledger of all parts together.
    ledger: Ledger,
    /// The total size of the finished parts.
    earlier_bytes: u64,
    /// Whether a new part has begun and the symbolizer has yet to be reset for it.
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

/// Finishes a part and renames it to its timestamped name. Returns whether it was renamed: a part
/// that someone has moved or removed meanwhile is left alone.
fn finish_part(part: OutputFile, series: &mut Series) -> Result<(Written, bool)> {
    let is_in_place = part.is_in_place();
    let mut written = finish_excerpt(part)?;
    if !is_in_place {
        warn!(
            "{} was moved or removed meanwhile, so that part is left as it is",
            written.path.display()
        );
        return Ok((written, false));
    }
    let final_path = series.next_name();
    std::fs::rename(&written.path, &final_path)
        .with_context(|| format!("cannot rename the part to {}", final_path.display()))?;
    written.path = final_path;
    series.add_finished(&written.path);
    Ok((written, true))
}

impl Output for Parts {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        for record in Record::all(records) {
            self.ledger.count_written(record, &self.series.header.events);
        }
        self.current.write(records)
    }

    fn rotate(&mut self, machine: &Machine, _: u64) -> Result<()> {
        let (draft, mut next) = self.series.start(self.series.path.clone())?;
        let mut preamble = self.series.preamble(machine);
        self.ledger.filter_changes.put_last(&mut preamble);
        self.ledger.heap.doubts().put(&mut preamble);
        next.write(&preamble)?;
        let previous = std::mem::replace(&mut self.current, next);
        let (written, was_renamed) = finish_part(previous, &mut self.series)?;
        // Do not replace a file that someone has put at the series' path meanwhile.
        if self.current.path.symlink_metadata().is_ok() {
            self.current.path = self.series.next_name();
        }
        draft.renamed(self.current.path.clone()).publish()?;
        self.earlier_bytes += written.bytes;
        self.lacks_names = true;
        if was_renamed {
            written.announce();
        }
        Ok(())
    }

    fn needs_names_again(&self) -> bool {
        self.lacks_names
    }

    fn restart_names(&mut self) -> Result<()> {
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
        let (last, _) = finish_part(self.current, &mut self.series)?;
        Ok(Written { ledger: self.ledger, ..last })
    }
}
