//! The filter stage: gives each sample its verdict, and decides what becomes of undecided ones.

use std::ops::Range;

use super::{Filters, Verdict};
use crate::format::note::UndecidedCause;
use crate::format::sample::Sample;
use crate::machine::Machine;

/// What becomes of a sample that its filter cannot decide. It is counted either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Undecided {
    #[default]
    Keep,
    Drop,
}

/// A recording can be filtered twice, if one cause of undecided samples is gone by its end. For
/// example, JIT code may get its symbols only after it was sampled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pass {
    #[default]
    Only,
    /// Samples that are undecided for this cause are kept until the second pass.
    First(UndecidedCause),
    /// Only the samples that were undecided for this cause are tested.
    Second(UndecidedCause),
}

/// Whether a sample is kept or dropped. If it was undecided, both variants have the cause.
pub enum Outcome {
    Keep(Option<UndecidedCause>),
    Drop(Option<UndecidedCause>),
}

pub struct FilterStage {
    pub filters: Filters,
    undecided: Undecided,
    pass: Pass,
    /// Around a change of filter, the times at which the kernel may have kept a sample without
    /// testing the clauses that only it can test.
    untested: Range<u64>,
    /// When `filters` took effect. The filter that applied to earlier samples is no longer known.
    filters_since: u64,
}

impl FilterStage {
    pub fn new(filters: Filters, undecided: Undecided, pass: Pass) -> Self {
        Self { filters, undecided, pass, untested: 0..0, filters_since: 0 }
    }

    pub fn set_untested(&mut self, times: Range<u64>) {
        self.untested = times;
    }

    pub fn replace_filters(&mut self, filters: Filters, time: u64) {
        self.filters = filters;
        self.filters_since = time;
    }

    /// Whether the sample would be kept as it is, without being looked at.
    #[inline(always)]
    pub fn ignores(&self, sample: &Sample) -> bool {
        !self.filters.are_present() && self.untested.is_empty() && sample.time >= self.filters_since
    }

    /// See [`super::Evaluator::evaluate`] for `unexplored`.
    pub fn evaluate(
        &mut self,
        machine: &mut Machine,
        sample: &Sample,
        unexplored: Option<&[u64]>,
    ) -> Verdict {
        if sample.time < self.filters_since {
            return Verdict::Undecided(UndecidedCause::FilterChange);
        }
        // The kernel merges only the samples that it has decided to keep.
        let is_decided = sample.merged > 0 && machine.is_live()
            || matches!(self.pass, Pass::Second(cause) if sample.marks.undecided != Some(cause));
        let verdict = match self.filters.evaluator_of(sample.event) {
            Some(evaluator) if !is_decided => {
                evaluator.evaluate(sample, &machine.view(sample.pid, sample.tid), unexplored)
            }
            _ => Verdict::Keep,
        };
        if verdict == Verdict::Undecided(UndecidedCause::LostRecords) {
            machine.request_description(sample.pid, sample.time);
        }
        if verdict == Verdict::Keep && self.untested.contains(&sample.time) {
            return Verdict::Undecided(UndecidedCause::FilterChange);
        }
        verdict
    }

    pub fn outcome(&self, sample: &Sample, verdict: Verdict) -> Outcome {
        match verdict {
            Verdict::Drop => Outcome::Drop(None),
            Verdict::Undecided(cause)
                if self.undecided == Undecided::Drop && self.pass != Pass::First(cause) =>
            {
                Outcome::Drop(Some(cause))
            }
            Verdict::Undecided(cause) => Outcome::Keep(Some(cause)),
            // What an earlier filter left undecided stays so, unless this is its second pass.
            Verdict::Keep => Outcome::Keep(
                sample.marks.undecided.filter(|&cause| self.pass != Pass::Second(cause)),
            ),
        }
    }
}
