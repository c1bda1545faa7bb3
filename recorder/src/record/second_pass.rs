//! The second pass: filters a finished recording again, for the samples that were undecided because
//! their JIT code had no symbol yet. A runtime may write its symbols only when it exits.

use std::sync::Arc;

use anyhow::Result;

use super::session::Session;
use crate::filter::Filter;
use crate::format::Reader;
use crate::format::note::UndecidedCause;
use crate::machine::Machine;
use crate::output::{Rewriter, Written};
use crate::pipeline::filter::Filters;
use crate::pipeline::{Config, Pass, Pipeline};
use crate::plan::options::Options;
use crate::symbols::SymbolSources;

/// The cause of the undecided samples that the second pass tests again.
pub const CAUSE: UndecidedCause = UndecidedCause::UnnamedCode;

pub struct SecondPass<'a> {
    options: &'a Options,
    /// For each event, the clauses that userspace tests.
    filters: Vec<Option<Arc<Filter>>>,
}

impl<'a> SecondPass<'a> {
    /// `None` unless the recording's policy calls for a second pass.
    pub fn new(options: &'a Options, session: &Session) -> Option<Self> {
        let filters = session.plan.userspace_filters();
        if !session.policy.has_second_pass {
            return None;
        }
        Some(Self { options, filters })
    }

    /// Rewrites the file in place, if it has any samples that were kept for the second pass.
    pub fn run(self, written: Written) -> Written {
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
        let machine = Machine::recorded(SymbolSources::default());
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
