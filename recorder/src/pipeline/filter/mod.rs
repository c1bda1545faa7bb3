//! Applies filters to samples in userspace, from a file or on their way into one.

pub mod code;
mod evaluator;
mod recorded;
mod stage;
mod unmatched;
mod unnamed;

use std::sync::Arc;

use anyhow::Result;

pub use evaluator::{Evaluator, Verdict};
pub use recorded::compile;
pub use stage::{FilterStage, Outcome, Pass, Undecided};

use crate::filter::Filter;
use crate::format::Header;
use crate::machine::Machine;
use crate::symbols::DsoId;

/// The filter of each event.
#[derive(Default)]
pub struct Filters {
    evaluators: Vec<Evaluator>,
    /// For each event, an index into `evaluators`. Events with the same filter share an evaluator.
    evaluator_of_event: Vec<Option<usize>>,
    /// The filter texts that apply to every event. They are compiled for each event once the header
    /// declares it.
    texts: Vec<String>,
}

impl Filters {
    /// Applies the same texts to every event of a recording.
    pub fn for_every_event(texts: &[String]) -> Result<Self> {
        crate::filter::check_syntax(texts)?;
        Ok(Self { texts: texts.to_vec(), ..Self::default() })
    }

    /// Takes a filter, or none, for each event.
    pub fn for_each_event(filters: Vec<Option<Arc<Filter>>>) -> Self {
        let mut all = Self::default();
        all.add_events(filters);
        all
    }

    fn add_events(&mut self, filters: Vec<Option<Arc<Filter>>>) {
        for filter in filters.into_iter().skip(self.evaluator_of_event.len()) {
            let evaluator = filter.map(|filter| {
                let shared = self
                    .evaluators
                    .iter()
                    .position(|evaluator| Arc::ptr_eq(&evaluator.filter, &filter));
                shared.unwrap_or_else(|| {
                    self.evaluators.push(Evaluator::new(filter));
                    self.evaluators.len() - 1
                })
            });
            self.evaluator_of_event.push(evaluator);
        }
    }

    /// The texts that were given to [`Self::for_every_event`].
    pub fn texts(&self) -> &[String] {
        &self.texts
    }

    #[inline]
    pub fn are_present(&self) -> bool {
        !self.evaluators.is_empty() || !self.texts.is_empty()
    }

    #[inline]
    pub fn evaluator_of(&mut self, event: usize) -> Option<&mut Evaluator> {
        self.evaluators.get_mut((*self.evaluator_of_event.get(event)?)?)
    }

    pub(super) fn tests_stacks(&mut self, event: usize) -> bool {
        self.evaluator_of(event).is_some_and(|evaluator| evaluator.tests_stacks())
    }

    /// Compiles the filter for the events that `header` has declared since the last call. Fails if
    /// their samples lack a field that the filter tests.
    #[inline]
    pub fn compile_for_new_events(&mut self, header: &Header) -> Result<()> {
        if !self.texts.is_empty() && self.evaluator_of_event.len() < header.events.len() {
            self.add_events(recorded::compile(&self.texts, header)?);
        }
        Ok(())
    }

    /// Drops the cached facts of a DSO whose symbols have changed.
    pub(super) fn forget_code(&mut self, dso: DsoId) {
        for evaluator in &mut self.evaluators {
            evaluator.by_dso.remove(&dso);
        }
    }

    /// Drops the cached facts of the DSOs and thread names that the machine has evicted.
    pub(super) fn evict(&mut self, machine: &Machine) {
        for evaluator in &mut self.evaluators {
            evaluator.by_dso.retain(|&dso, _| machine.symbols.has(dso));
            evaluator.matched_embedded.retain(|&dso, _| machine.symbols.has(dso));
            evaluator.by_comm.retain(|&comm, _| machine.has_comm(comm));
        }
    }
}
