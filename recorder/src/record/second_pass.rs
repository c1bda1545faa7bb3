//! Judges again those samples of a finished recording that were in code without a name. A runtime
//! may describe its code only at the end.

use std::sync::Arc;

use anyhow::Result;

use super::processor::ProcessorConfig;
use crate::filter::Filter;
use crate::format::Reader;
use crate::format::note::UndecidedCause;
use crate::machine::Machine;
use crate::output::{Rewriter, Written, is_stdout};
use crate::pipeline::filter::Filters;
use crate::pipeline::{Config, Pass, Pipeline};
use crate::plan::options::Options;
use crate::symbols::Sources;

const CAUSE: UndecidedCause = UndecidedCause::UnnamedCode;

pub struct SecondPass<'a> {
    options: &'a Options,
    /// Of each event.
    filters: Vec<Option<Arc<Filter>>>,
    awaits_jvms: bool,
}

impl<'a> SecondPass<'a> {
    /// `None` unless runtimes are asked for names, the filter stays the same, and the output is a file
    /// that can be written anew.
    pub fn prepare(options: &'a Options, work: &mut ProcessorConfig) -> Option<Self> {
        let (awaits_jvms, path) = (work.runtimes.as_ref()?.awaits_jvms, &options.output);
        if options.retention.rotates()
            || options.filters_may_change()
            || is_stdout(path)
            || path.exists() && !path.is_file()
        {
            return None;
        }
        work.pass = Pass::First(CAUSE);
        Some(Self { options, filters: work.filters.clone(), awaits_jvms })
    }

    /// Replaces the file, if any of its samples wait for this.
    pub fn hold(self, written: Written) -> Written {
        let is_waiting = |event| written.ledger.tally(event).undecided_kept[CAUSE as usize] > 0;
        if !(0..self.filters.len()).any(is_waiting) {
            return written;
        }
        self.rewrite(&written).unwrap_or_else(|error| {
            log::warn!("the samples in code that was named late stay undecided: {error:#}");
            written
        })
    }

    fn rewrite(self, Written { path, .. }: &Written) -> Result<Written> {
        let mut machine = Machine::recorded(Sources::default());
        machine.symbols.jit_options.awaits_jvms = self.awaits_jvms;
        let rewriter = Rewriter::in_place(path, self.options.compression)?;
        let config = Config {
            filters: Filters::for_each_event(self.filters),
            undecided: self.options.undecided,
            pass: Pass::Second(CAUSE),
            ..Config::default()
        };
        let mut pipeline = Pipeline::new(machine, config, rewriter);
        let (header, summary) = Reader::open(path)?.read(&mut pipeline, |_| {})?;
        Rewriter::finish(pipeline, &header, &summary)
    }
}
