//! The way of every sample, from a ring or from a file:
//!
//! ```text
//! source -> order -> machine -> unwind -> filter -> consumer
//! ```
//!
//! `format` puts records in order, and a [`Pipeline`] does the rest. The consumer is a view, or the
//! serializer in front of an output.

mod ahead;
pub mod filter;
mod gate;
mod python;
#[cfg(test)]
pub mod tests;
mod time;
mod unwind;
mod wakers;

use std::ops::Range;

use anyhow::Result;

use filter::{Filters, Verdict};
pub use gate::{CallReports, Gate, REPORTING_MARGIN_NS};
use python::Weaver;
pub use time::Selection;
use unwind::{Stack, Stacks};
use wakers::{Held, Wakers};

use crate::format::attr::UserStack;
use crate::format::event_kind::SampleRole;
use crate::format::interpreted::Volume;
use crate::format::ledger::{Changes, Ledger, entry};
use crate::format::note::{Cut, UndecidedCause};
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::stack_copy::StackCopies;
use crate::format::{Header, Pid, Visitor};
use crate::machine::Machine;
use crate::messages::warn_of_each;
use crate::symbols::{Diligence, DsoId};

/// How long a failure to read a binary stands, by the recording's clock.
const RETRY_INTERVAL_NS: u64 = 50_000_000;
/// The most frames that a sample keeps, which is about what a record holds.
const MAX_KEPT_FRAMES: usize = 8000;

/// Receives the samples that stay, and the machine as it was at their time.
pub trait Consumer {
    /// See [`Visitor::SPLITS_COUNTERS`].
    const SPLITS_COUNTERS: bool = true;
    /// Whether it holds on to the machine's ids, so that the machine must forget nothing.
    const KEEPS_IDS: bool = true;

    /// Whether it looks at an event's call chains, which some samples must first be unwound for.
    fn wants_stacks(&self, _event: usize) -> bool {
        false
    }

    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()>;

    /// The next sample is the wait that this one ended. This one has just been given as a sample.
    fn woken_by(&mut self, _: &mut Machine, _waker: &Sample) {}

    /// Any record but a sample. The machine has seen it.
    fn record(&mut self, _: &Header, _: &mut Machine, _: Record) -> Result<()> {
        Ok(())
    }

    /// With no record to say so: a JIT compiler has put other code at some addresses.
    fn mappings_changed(&mut self) {}

    /// While recording: a JIT compiler has named more of its code, or some of it anew.
    fn names_changed(&mut self, _: DsoId) {}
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
    pub selection: Option<Selection>,
    /// Whether any was inside them.
    pub has_selected: bool,
    pub gate: Option<Gate>,
    /// If only the samples with this doubt are to be judged. A verdict then lifts it.
    pub second_pass: Option<UndecidedCause>,
    /// The samples with this doubt are going to have one, so they stay for now.
    pub deferred: Option<UndecidedCause>,
    /// The times at which the kernel may have let pass what only it can test.
    pub untested: Range<u64>,
    /// A sample from before then has come too late for the filter of its time.
    pub filters_since: u64,
    stacks: Stacks,
    /// Kept for its buffers.
    stack: Stack,
    weaver: Weaver,
    wakers: Wakers,
    /// For each event, since they were last taken.
    changes: Vec<Changes>,
    /// The latest time of a sample, or that the source has vouched for.
    now: u64,
    last_retry: u64,
}

/// What a pipeline has to say once all samples have been through.
pub struct Remarks {
    machine: Machine,
    filters: Filters,
    stacks: Stacks,
}

impl Remarks {
    pub fn warn(&mut self) {
        warn_of_each(warnings(&mut self.filters, &self.machine, &self.stacks));
    }
}

/// Of what the filters could not find or see.
fn warnings(filters: &mut Filters, machine: &Machine, stacks: &Stacks) -> Vec<String> {
    let others = [stacks.broken_walk_warning(), filters.unseen_inlines_warning(machine)];
    filters.unmatched_names(machine).into_iter().chain(others.into_iter().flatten()).collect()
}

impl<C: Consumer> Pipeline<C> {
    pub fn new(machine: Machine, filters: Filters, undecided: Undecided, consumer: C) -> Self {
        Self {
            machine,
            filters,
            consumer,
            undecided,
            selection: None,
            has_selected: false,
            gate: None,
            second_pass: None,
            deferred: None,
            untested: 0..0,
            filters_since: 0,
            stacks: Stacks::default(),
            stack: Stack::default(),
            weaver: Weaver::default(),
            wakers: Wakers::default(),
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

    /// The processes whose Python frames the kernel has not been sending.
    pub fn take_unread_pythons(&mut self) -> impl Iterator<Item = Pid> + use<C> {
        std::mem::take(&mut self.weaver.unread).into_iter()
    }

    /// Ends the reading of a file. `ledger` is the file's, and becomes that of what was consumed.
    pub fn conclude(&mut self, header: &Header, ledger: &mut Ledger) -> Result<()> {
        self.conclude_quietly(header, ledger).map(warn_of_each)
    }

    /// Returns the warnings.
    pub fn conclude_quietly(
        &mut self,
        header: &Header,
        ledger: &mut Ledger,
    ) -> Result<Vec<String>> {
        self.filters.learn_events(header)?;
        self.give_up_wakers(header);
        for (event, changes) in self.take_changes() {
            ledger.apply(event, &changes);
        }
        for event in 0..header.events.len() {
            self.filters.texts().iter().for_each(|text| ledger.add_filter(event, text));
        }
        ledger.filter_changes.narrow(self.filters.texts());
        Ok(warnings(&mut self.filters, &self.machine, &self.stacks))
    }

    /// For samples that are going to be read together with another pipeline's.
    pub fn number_volumes_from(&mut self, first: Volume) {
        self.weaver.functions.volume = first;
    }

    /// No more waits are to come.
    pub fn give_up_wakers(&mut self, header: &Header) {
        let unclaimed = self.wakers.take_all();
        self.drop_wakers(header, unclaimed);
    }

    fn drop_wakers(&mut self, header: &Header, wakers: impl IntoIterator<Item = Held>) {
        for held in wakers {
            if let Some(waker) = held.sample(header) {
                entry(&mut self.changes, waker.event).drop_sample(&waker, None);
            }
        }
    }

    /// For a consumer that is to be finished before anything is warned of.
    pub fn without_consumer(self) -> (C, Remarks) {
        (
            self.consumer,
            Remarks { machine: self.machine, filters: self.filters, stacks: self.stacks },
        )
    }

    /// For records that are yet to come, each batch with its stack copies.
    pub fn unwind_ahead<'a>(
        &'a self,
        header: &Header,
        batches: impl Iterator<Item = (&'a [u8], &'a mut StackCopies)>,
        threads: usize,
    ) {
        ahead::unwind(header, &self.machine, &self.stacks.unwinder, batches, threads);
    }

    /// They must come before their samples.
    pub fn add_stack_copies(&mut self, stack_copies: StackCopies) {
        self.stacks.copies.add(stack_copies);
    }

    /// Every sample before `time` that has come so far has been through, or was given up.
    pub fn forget_stack_copies(&mut self, time: u64) {
        self.stacks.copies.forget_before(time);
    }

    /// For a live source, whose files change: all records before `time` have been delivered.
    pub fn advance_to(&mut self, time: u64) {
        self.now = self.now.max(time);
        if self.now - self.last_retry >= RETRY_INTERVAL_NS {
            self.last_retry = self.now;
            self.machine.symbols.retry();
            self.follow_jit_maps(Diligence::AllFiles);
        }
        self.recompile_up_to(time);
        if let Some(gate) = &mut self.gate {
            gate.advance_to(time);
        }
        self.tidy();
    }

    /// Catches up with JIT compilers that are still running. A filter cannot wait for names, so with
    /// one the files that are missing are always looked for.
    pub fn follow_jit_maps(&mut self, mut diligence: Diligence) {
        if self.filters.are_present() {
            diligence = diligence.max(Diligence::AllFiles);
        }
        for dso in self.machine.symbols.follow_jit_maps(diligence) {
            self.filters.forget_code(dso);
            self.consumer.names_changed(dso);
        }
    }

    #[inline]
    fn recompile_up_to(&mut self, time: u64) {
        if self.machine.symbols.has_reuse_by(time) {
            self.machine.recompile_up_to(time);
            self.consumer.mappings_changed();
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
        let gate = self.gate.as_ref().filter(|_| sample.attr.role() != SampleRole::Cause);
        let of_call = gate.map_or(Verdict::Keep, |gate| gate.evaluate(sample.tid, sample.time));
        if of_call == Verdict::Drop {
            return self.pass_on(header, sample, *sample, of_call);
        }
        let with_call = |verdict| if verdict == Verdict::Keep { of_call } else { verdict };
        let (is_wanted, is_tested) =
            (self.consumer.wants_stacks(sample.event), self.filters.tests_stacks(sample.event));
        let kind = sample.attr.user_stack();
        if !(is_tested && kind != UserStack::Unwound || is_wanted && kind.is_raw()) {
            let verdict = with_call(self.evaluate(sample, None));
            return self.pass_on(header, sample, *sample, verdict);
        }
        let mut stack = std::mem::take(&mut self.stack);
        let thread = self.machine.view(sample.pid, sample.tid);
        self.stacks.work_out(header, sample, &thread, is_tested, &mut stack);
        if !stack.pointers.is_empty() {
            let pid = thread.pid;
            self.weaver.weave(&mut self.machine, pid, &mut stack);
        }
        let mut finished = sample.with_callchain(&stack.chain);
        finished.marks.cut = stack.cut;
        let verdict = with_call(self.evaluate(&finished, stack.unexplored()));
        if is_tested && verdict != Verdict::Drop {
            self.stacks.note_broken_walk(&stack, &self.machine.view(sample.pid, sample.tid));
        }
        if kind.is_raw() && !is_wanted {
            finished = *sample;
        } else if stack.chain.len() > MAX_KEPT_FRAMES {
            (finished.callchain, finished.marks.cut) =
                (&stack.chain[..MAX_KEPT_FRAMES], Some(Cut::TooDeep));
        }
        let outcome = self.pass_on(header, sample, finished, verdict);
        self.stack = stack;
        outcome
    }

    /// See [`filter::Evaluator::evaluate`].
    fn evaluate(&mut self, sample: &Sample, unexplored: Option<&[u64]>) -> Verdict {
        if sample.time < self.filters_since {
            return Verdict::Undecided(UndecidedCause::FilterChange);
        }
        // The kernel merges only the samples that it is certain of.
        let is_settled = sample.merged > 0 && self.machine.is_live()
            || self.second_pass.is_some_and(|cause| sample.marks.undecided != Some(cause));
        let verdict = match self.filters.evaluator_of(sample.event).filter(|_| !is_settled) {
            Some(evaluator) => {
                evaluator.evaluate(sample, &self.machine.view(sample.pid, sample.tid), unexplored)
            }
            None => Verdict::Keep,
        };
        if verdict == Verdict::Undecided(UndecidedCause::LostRecords) {
            self.machine.ask_about(sample.pid, sample.time);
        }
        match verdict {
            Verdict::Keep if self.untested.contains(&sample.time) => {
                Verdict::Undecided(UndecidedCause::FilterChange)
            }
            _ => verdict,
        }
    }

    /// `sample` is as it came, and `kept` as it is to go on if it stays.
    fn pass_on(
        &mut self,
        header: &Header,
        sample: &Sample,
        mut kept: Sample,
        verdict: Verdict,
    ) -> Result<()> {
        let changes = entry(&mut self.changes, sample.event);
        let waker = (sample.attr.role() == SampleRole::OffCpu)
            .then(|| self.wakers.take(sample.tid))
            .flatten();
        let cause = if let Verdict::Undecided(cause) = verdict { Some(cause) } else { None };
        let is_final = cause.is_some() && cause != self.deferred;
        if verdict == Verdict::Drop || is_final && self.undecided == Undecided::Drop {
            changes.drop_sample(sample, cause);
            self.drop_wakers(header, waker);
            return Ok(());
        }
        kept.marks.undecided =
            cause.or(kept.marks.undecided.filter(|&old| Some(old) != self.second_pass));
        if kept.marks != sample.marks {
            changes.mark_sample(sample, kept.marks);
        }
        if sample.attr.role() == SampleRole::Cause {
            let displaced = self.wakers.hold(&kept);
            self.drop_wakers(header, displaced);
            return Ok(());
        }
        if let Some(waker) = waker {
            self.pass_on_waker(header, waker, &kept)?;
        }
        self.consumer.sample(header, &mut self.machine, &kept)
    }

    fn pass_on_waker(&mut self, header: &Header, mut held: Held, wait: &Sample) -> Result<()> {
        if !held.has_ended(wait) {
            self.drop_wakers(header, [held]);
            return Ok(());
        }
        held.stamp(header, wait);
        if let Some(waker) = held.sample(header) {
            self.consumer.sample(header, &mut self.machine, &waker)?;
            self.consumer.woken_by(&mut self.machine, &waker);
        }
        Ok(())
    }

    #[inline]
    fn selects(&mut self, sample: &Sample) -> bool {
        let Some(selection) = &self.selection else { return true };
        let is_selected = selection.has_thread(sample.tid) && selection.contains(sample.time);
        self.has_selected |= is_selected;
        is_selected
    }

    /// A wait counts for the time that it shares with the chosen ranges.
    #[inline(never)]
    fn take_wait(&mut self, header: &Header, wait: &Sample) -> Result<()> {
        let part = match &self.selection {
            Some(ranges) if !ranges.has_thread(wait.tid) => None,
            Some(ranges) if wait.merged <= 1 => ranges.clip(wait.time, wait.period),
            Some(ranges) if !ranges.contains(wait.time) => None,
            _ => Some((wait.time, wait.period)),
        };
        let Some((time, period)) = part else {
            self.wakers.take(wait.tid);
            return Ok(());
        };
        self.has_selected = true;
        let mut clipped = *wait;
        (clipped.time, clipped.period) = (time, period);
        self.unwind_and_filter(header, &clipped)
    }
}

impl<C: Consumer> Visitor for Pipeline<C> {
    const SPLITS_COUNTERS: bool = C::SPLITS_COUNTERS;

    #[inline(always)]
    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        if !C::KEEPS_IDS {
            self.now = self.now.max(sample.time);
        }
        self.recompile_up_to(sample.time);
        if sample.attr.role() == SampleRole::OffCpu {
            self.take_wait(header, sample)
        } else if sample.attr.role() == SampleRole::Cause {
            self.unwind_and_filter(header, sample)
        } else if !self.selects(sample) {
            Ok(())
        } else if self.filters.are_present()
            || self.gate.is_some()
            || !self.untested.is_empty()
            || sample.time < self.filters_since
            || sample.attr.user_stack().is_raw()
        {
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
