//! The way of every sample, from a ring or from a file:
//!
//! ```text
//! source -> order -> machine -> unwind -> filter -> consumer
//! ```
//!
//! `format` puts records in order, and a [`Pipeline`] does the rest. The consumer is a view, or the
//! serializer in front of an output.

pub mod filter;
#[cfg(test)]
mod tests;
mod time;
mod unwind;

use anyhow::Result;

use filter::{Filters, Ruling};
pub use time::TimeRanges;
use unwind::Stacks;
use zerocopy::little_endian::U64;

use crate::format::ledger::{Changes, Ledger, entry};
use crate::format::note::{Cut, Doubt};
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::{Header, Visitor};
use crate::machine::Machine;

/// How long a failure to read a binary stands, by the recording's clock.
const RETRY_INTERVAL_NS: u64 = 50_000_000;

/// Receives the samples that stay, and the machine as it was at their time.
pub trait Consumer {
    /// See [`Visitor::SPLITS_COUNTERS`].
    const SPLITS_COUNTERS: bool = true;
    /// Whether it holds on to the machine's ids, so that the machine must forget nothing.
    const KEEPS_IDS: bool = true;

    /// Whether it looks at call chains, which some samples must first be unwound for.
    fn wants_stacks(&self) -> bool {
        false
    }

    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()>;

    /// Any record but a sample. The machine has seen it.
    fn record(&mut self, _: &Header, _: &mut Machine, _: Record) -> Result<()> {
        Ok(())
    }
}

/// What becomes of a sample that its filter cannot judge. It is counted either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Undecided {
    #[default]
    Keep,
    Drop,
}

pub struct Pipeline<C> {
    pub machine: Machine,
    pub filters: Filters,
    pub consumer: C,
    undecided: Undecided,
    /// The samples outside these are passed over, and stay in the ledger as they are.
    pub time_ranges: Option<TimeRanges>,
    stacks: Stacks,
    chain: Vec<U64>,
    /// For each event, since they were last taken.
    changes: Vec<Changes>,
    /// The latest time of a sample, or that the source has vouched for.
    now: u64,
    last_retry: u64,
}

impl<C: Consumer> Pipeline<C> {
    pub fn new(machine: Machine, filters: Filters, undecided: Undecided, consumer: C) -> Self {
        Self {
            machine,
            filters,
            consumer,
            undecided,
            time_ranges: None,
            stacks: Stacks::default(),
            chain: Vec::new(),
            changes: Vec::new(),
            now: 0,
            last_retry: 0,
        }
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    /// What was dropped, marked and cut short of each event since the last call.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (usize, Changes)> + use<C> {
        std::mem::take(&mut self.changes).into_iter().enumerate()
    }

    /// Ends the reading of a file. `ledger` is the file's, and becomes that of what was consumed.
    pub fn conclude(&mut self, header: &Header, ledger: &mut Ledger) -> Result<()> {
        self.filters.learn_events(header)?;
        for (event, changes) in self.take_changes() {
            ledger.apply(event, &changes);
        }
        for event in 0..header.events.len() {
            self.filters.texts().iter().for_each(|text| ledger.add_filter(event, text));
        }
        self.filters.warn_of_unmatched_names(&self.machine);
        Ok(())
    }

    /// For a live source, whose files change: all records before `time` have been delivered.
    pub fn advance_to(&mut self, time: u64) {
        self.now = self.now.max(time);
        if self.now - self.last_retry >= RETRY_INTERVAL_NS {
            self.last_retry = self.now;
            self.machine.symbols.retry();
        }
        self.tidy();
    }

    /// Catches up with JIT compilers that are still running.
    pub fn refresh_jit_symbols(&mut self) {
        for dso in self.machine.symbols.forget_grown_jit_maps() {
            self.filters.forget_code(dso);
        }
    }

    #[inline]
    fn tidy(&mut self) {
        if C::KEEPS_IDS {
            return;
        }
        if self.machine.is_due_for_sweep(self.now) {
            self.filters.note_names(&self.machine);
            self.machine.sweep(self.now);
            self.filters.tidy(&self.machine);
            self.stacks.tidy(&self.machine.symbols);
        } else if self.machine.symbols.has_opened_many() {
            self.machine.symbols.close_idle();
        }
    }

    #[inline(never)]
    fn unwind_and_filter(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        self.filters.learn_events(header)?;
        let is_wanted = self.consumer.wants_stacks();
        if !sample.attr.has_dumps() || !is_wanted && !self.filters.tests_stacks(sample.event) {
            return self.filter(header, sample, None);
        }
        let mut chain = std::mem::take(&mut self.chain);
        let thread = self.machine.view(sample.pid, sample.tid);
        let cut = self.stacks.unwind(header, sample, &thread, &mut chain);
        let outcome =
            self.filter(header, &sample.with_callchain(&chain), cut.filter(|_| is_wanted));
        self.chain = chain;
        outcome
    }

    /// `cut` is to be counted if the sample stays.
    fn filter(&mut self, header: &Header, sample: &Sample, cut: Option<Cut>) -> Result<()> {
        // The kernel merges only the samples that it is certain of.
        let is_settled = sample.merged > 0 && self.machine.is_live();
        let ruling = match self.filters.judge_of(sample.event).filter(|_| !is_settled) {
            Some(judge) => judge.rule(sample, &self.machine.view(sample.pid, sample.tid)),
            None => Ruling::Keep,
        };
        if ruling == Ruling::Undecided(Doubt::LostRecords) {
            self.machine.ask_about(sample.pid, sample.time);
        }
        let (changes, mut kept) = (entry(&mut self.changes, sample.event), *sample);
        match (ruling, self.undecided) {
            (Ruling::Keep, _) => {}
            (Ruling::Undecided(doubt), Undecided::Keep) => {
                changes.mark_sample(sample, doubt);
                kept.doubt = Some(doubt);
            }
            (Ruling::Undecided(doubt), Undecided::Drop) => {
                changes.drop_sample(sample, Some(doubt));
                return Ok(());
            }
            (Ruling::Drop, _) => {
                changes.drop_sample(sample, None);
                return Ok(());
            }
        }
        if let Some(cut) = cut {
            changes.cut_stack(cut);
        }
        self.consumer.sample(header, &mut self.machine, &kept)
    }
}

impl<C: Consumer> Visitor for Pipeline<C> {
    const SPLITS_COUNTERS: bool = C::SPLITS_COUNTERS;

    #[inline(always)]
    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        if !C::KEEPS_IDS {
            self.now = self.now.max(sample.time);
        }
        if self.time_ranges.as_ref().is_some_and(|ranges| !ranges.contains(sample.time)) {
            Ok(())
        } else if self.filters.are_present() || sample.attr.has_dumps() {
            self.unwind_and_filter(header, sample)
        } else {
            self.consumer.sample(header, &mut self.machine, sample)
        }
    }

    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        self.machine.observe(header, record);
        self.tidy();
        self.consumer.record(header, &mut self.machine, record)
    }
}
