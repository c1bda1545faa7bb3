//! The stages that every sample passes through, whether it comes from a ring or from a file:
//!
//! ```text
//! source -> order -> machine -> select -> unwind -> filter -> wakers -> heap -> consumer
//! ```
//!
//! `format` puts records in order, and a [`Pipeline`] runs the other stages. The consumer is a
//! view, or the serializer in front of an output. The stages and the consumer all share the
//! pipeline's one [`Machine`].

pub mod filter;
pub mod heap;
mod select;
#[cfg(test)]
pub mod tests;
mod unwind;
mod wakers;

use anyhow::Result;

use filter::{FilterStage, Filters, Outcome, Verdict};
pub use filter::{Pass, Undecided};
use select::SelectStage;
pub use select::Selection;
use unwind::UnwindStage;
pub use unwind::UserCode;
use wakers::{HeldWait, Retries, Share, WakerStage};

use self::heap::{HeapStage, Lifetime};
use crate::format::attr::UserStack;
use crate::format::event_kind::EventKind;
use crate::format::event_kind::SampleRole;
use crate::format::interpreted::Volume;
use crate::format::ledger::{Ledger, TallyChanges, entry};
use crate::format::note::Cut;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::{Header, Visitor};
use crate::machine::Machine;
use crate::messages::warn_of_each;
use crate::symbols::{DsoId, JitSearch};

/// While recording: how often binaries that could not be read are tried again, and JIT maps are
/// read, by the recording's clock.
const RETRY_INTERVAL_NS: u64 = 50_000_000;
/// The most frames that a sample keeps, which is about what a record holds.
const MAX_KEPT_FRAMES: usize = 8000;

/// Receives the samples that are kept, each with the machine as it was at the sample's time.
pub trait Consumer {
    /// See [`Visitor::SPLITS_COUNTERS`].
    const SPLITS_COUNTERS: bool = true;
    /// Whether the consumer stores the machine's ids. If so, the machine must not evict anything.
    const KEEPS_IDS: bool = true;

    /// Whether the consumer uses an event's call chains, for which some samples must be unwound
    /// first.
    fn wants_stacks(&self, _event: usize) -> bool {
        false
    }

    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()>;

    /// Whether the consumer draws wakers beyond the leaves of their waits. It then gets a wait that has several
    /// wakers in as many parts, each after a call of [`Self::woken_by`].
    fn draws_wakers(&self) -> bool {
        false
    }

    /// Whether a wait may come after later samples, once it is known whom to put it down to.
    fn takes_late_waits(&self) -> bool {
        self.draws_wakers()
    }

    /// Called just after `waker` was passed to [`Self::sample`]. The next sample is the part of a
    /// wait that is put down to this waker.
    fn woken_by(&mut self, _: &mut Machine, _waker: &Sample) {}

    /// Whether the consumer draws the heap over time. It then gets a sample of `heap` for every block
    /// of a file, in use or not, each after a call of [`Self::block_lasts`].
    fn draws_freed_blocks(&self) -> bool {
        false
    }

    fn block_lasts(&mut self, _: Lifetime) {}

    /// Receives every record that is not a sample, after the machine has applied it.
    fn record(&mut self, _: &Header, _: &mut Machine, _: Record) -> Result<()> {
        Ok(())
    }

    /// Called when a JIT compiler has put other code at some addresses. No record announces that.
    fn mappings_changed(&mut self) {}

    /// Called while recording, when a JIT compiler has added or replaced symbols of a DSO.
    fn names_changed(&mut self, _: DsoId) {}
}

/// The settings of the stages. With the default, every sample is kept.
#[derive(Default)]
pub struct Config {
    pub selection: Option<Selection>,
    pub filters: Filters,
    pub undecided: Undecided,
    pub pass: Pass,
    /// The first volume for interpreted functions. If the samples of two pipelines are read
    /// together, they must use different volumes.
    pub first_volume: Volume,
    pub heap: HeapStage,
}

pub struct Pipeline<C> {
    pub machine: Machine,
    pub select: SelectStage,
    pub unwind: UnwindStage,
    pub filter: FilterStage,
    wakers: WakerStage,
    retries: Retries,
    pub heap: HeapStage,
    pub consumer: C,
    /// For each event, the changes that the stages have made to its ledger since
    /// [`Self::take_changes`] was last called.
    changes: Vec<TallyChanges>,
    /// The latest time of a sample, or up to which a live source has delivered everything.
    now: u64,
    last_retry: u64,
}

/// The parts of a finished pipeline that its warnings are made from.
pub struct PendingWarnings {
    machine: Machine,
    unwind: UnwindStage,
    filter: FilterStage,
}

impl PendingWarnings {
    pub fn warn(&mut self) {
        warn_of_each(warnings(&self.machine, &self.unwind, &mut self.filter));
    }
}

/// Warnings about names that the filters never matched, and about frames that they could not see.
fn warnings(machine: &Machine, unwind: &UnwindStage, filter: &mut FilterStage) -> Vec<String> {
    let others = [unwind.warning(), filter.filters.unseen_inlines_warning(machine)];
    let unmatched = filter.filters.unmatched_names(machine);
    unmatched.into_iter().chain(others.into_iter().flatten()).collect()
}

impl<C: Consumer> Pipeline<C> {
    pub fn new(machine: Machine, config: Config, consumer: C) -> Self {
        Self {
            machine,
            select: SelectStage::new(config.selection),
            unwind: UnwindStage::new(config.first_volume),
            filter: FilterStage::new(config.filters, config.undecided, config.pass),
            wakers: WakerStage::default(),
            retries: Retries::default(),
            heap: config.heap,
            consumer,
            changes: Vec::new(),
            now: 0,
            last_retry: 0,
        }
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    /// For each event, the samples that were dropped, marked or cut short since the last call.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (usize, TallyChanges)> + use<C> {
        std::mem::take(&mut self.changes).into_iter().enumerate()
    }

    /// Ends the reading of a file, and prints the warnings. `ledger` is the file's ledger, and is
    /// updated to describe the samples that the consumer got.
    pub fn conclude(&mut self, header: &Header, ledger: &mut Ledger) -> Result<()> {
        self.conclude_quietly(header, ledger).map(warn_of_each)
    }

    /// Like [`Self::conclude`], but returns the warnings instead of printing them.
    pub fn conclude_quietly(
        &mut self,
        header: &Header,
        ledger: &mut Ledger,
    ) -> Result<Vec<String>> {
        self.filter.filters.compile_for_new_events(header)?;
        let held = self.retries.release_all();
        self.deliver_held(header, held)?;
        self.end_samples(header);
        let mut of_heap = None;
        match (&mut self.heap, header.events.of_kind(EventKind::Heap)) {
            (HeapStage::Replay(replay), Some(event)) => replay.conclude(event, ledger),
            (HeapStage::AsListed, Some(_)) if self.select.has_selection() => {
                of_heap = Some(
                    "a pipe has `heap` only for its end; save it to a file to choose a time".into(),
                );
            }
            _ => {}
        }
        for (event, changes) in self.take_changes() {
            ledger.apply(event, &changes);
        }
        let texts = self.filter.filters.texts();
        for event in 0..header.events.len() {
            texts.iter().for_each(|text| ledger.add_filter(event, text));
        }
        ledger.filter_changes.narrow(texts);
        let warnings = warnings(&self.machine, &self.unwind, &mut self.filter);
        Ok(warnings.into_iter().chain(of_heap).collect())
    }

    /// Called when no more samples will come. Drops the wakers whose waits never came.
    pub fn end_samples(&mut self, header: &Header) {
        self.wakers.drop_all(header, &mut self.changes);
    }

    /// Splits off the consumer, so that it can be finished before the warnings are printed.
    pub fn split_off_consumer(self) -> (C, PendingWarnings) {
        let Self { machine, unwind, filter, consumer, .. } = self;
        (consumer, PendingWarnings { machine, unwind, filter })
    }

    /// For a live source: all records before `time` have been delivered. Does the upkeep that is
    /// due, since binaries and JIT maps change during a recording.
    pub fn advance_to(&mut self, time: u64) {
        self.now = self.now.max(time);
        if self.now - self.last_retry >= RETRY_INTERVAL_NS {
            self.last_retry = self.now;
            self.machine.symbols.retry();
            self.follow_jit_maps(JitSearch::AllFiles);
        }
        self.apply_jit_reuses_up_to(time);
        self.evict_if_due();
    }

    /// Reads what running JIT compilers have added to their maps. A filter needs symbols at once,
    /// so if there is a filter, missing map files are always searched for.
    pub fn follow_jit_maps(&mut self, mut search: JitSearch) {
        if self.filter.filters.are_present() {
            search = search.max(JitSearch::AllFiles);
        }
        for dso in self.machine.symbols.follow_jit_maps(search) {
            self.filter.filters.forget_code(dso);
            self.consumer.names_changed(dso);
        }
    }

    /// Applies the reuses of JIT code's addresses up to `time`, as the machine applies mappings.
    #[inline]
    fn apply_jit_reuses_up_to(&mut self, time: u64) {
        if self.machine.symbols.has_reuse_by(time) {
            self.machine.apply_jit_reuses_up_to(time);
            self.consumer.mappings_changed();
        }
    }

    /// Evicts from the machine and the stages what no process uses any more, if a sweep is due.
    #[inline]
    fn evict_if_due(&mut self) {
        if C::KEEPS_IDS {
            return;
        }
        if self.machine.is_due_for_sweep(self.now) {
            self.filter.filters.note_names(&self.machine);
            self.machine.sweep(self.now);
            self.filter.filters.evict(&self.machine);
            self.unwind.evict(&self.machine.symbols, self.now);
        } else if self.machine.symbols.has_opened_many() {
            self.machine.symbols.close_idle();
        }
    }

    /// Passes a sample through the stages. `earlier` is the verdict of a test before the pipeline.
    /// The sample is kept only if neither that test nor the filter drops it.
    #[inline(always)]
    pub fn process(&mut self, header: &Header, sample: &Sample, earlier: Verdict) -> Result<()> {
        if !C::KEEPS_IDS {
            self.now = self.now.max(sample.time);
        }
        self.apply_jit_reuses_up_to(sample.time);
        let skips_stages = earlier == Verdict::Keep
            && self.filter.ignores(sample)
            && sample.attr.role() == SampleRole::OnCpu
            && !sample.attr.user_stack().is_raw();
        if !skips_stages {
            self.run_stages(header, sample, earlier)
        } else if self.select.includes(sample) {
            self.consumer.sample(header, &mut self.machine, sample)
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn run_stages(&mut self, header: &Header, sample: &Sample, earlier: Verdict) -> Result<()> {
        if let (SampleRole::Memory, HeapStage::Replay(replay)) =
            (sample.attr.role(), &mut self.heap)
            && !replay.admits(sample)
        {
            return Ok(());
        }
        let Some(sample) = &self.select.clip(sample) else {
            self.wakers.forget_wakers_of(sample);
            return Ok(());
        };
        self.filter.filters.compile_for_new_events(header)?;
        if earlier == Verdict::Drop {
            return self.deliver(header, sample, *sample, Verdict::Drop);
        }
        let is_wanted = self.consumer.wants_stacks(sample.event);
        let is_tested = self.filter.filters.tests_stacks(sample.event);
        let kind = sample.attr.user_stack();
        let needs_unwinding = is_tested && kind != UserStack::Unwound || is_wanted && kind.is_raw();
        if !needs_unwinding {
            let verdict = self.filter.evaluate(&mut self.machine, sample, None).and(earlier);
            return self.deliver(header, sample, *sample, verdict);
        }
        let stack = self.unwind.unwind(header, &mut self.machine, sample, is_tested);
        let mut unwound = sample.with_callchain(&stack.chain);
        unwound.marks.cut = stack.cut;
        let verdict = self.filter.evaluate(&mut self.machine, &unwound, stack.unexplored());
        let verdict = verdict.and(earlier);
        if is_tested && verdict != Verdict::Drop {
            self.unwind.note_broken_walk(&stack, &self.machine.view(sample.pid, sample.tid));
        }
        if kind.is_raw() && !is_wanted {
            unwound = *sample;
        } else if stack.chain.len() > MAX_KEPT_FRAMES {
            unwound.callchain = &stack.chain[..MAX_KEPT_FRAMES];
            unwound.marks.cut = Some(Cut::TooDeep);
        }
        let delivered = self.deliver(header, sample, unwound, verdict);
        self.unwind.recycle(stack);
        delivered
    }

    /// Enters the verdict in the ledger, and gives the sample to the consumer if it is kept.
    /// `original` is the sample as it entered the unwind stage, and `sample` is what the stages
    /// have made of it.
    fn deliver(
        &mut self,
        header: &Header,
        original: &Sample,
        mut sample: Sample,
        verdict: Verdict,
    ) -> Result<()> {
        let changes = entry(&mut self.changes, original.event);
        match self.filter.outcome(original, verdict) {
            Outcome::Keep(cause) => sample.marks.undecided = cause,
            Outcome::Drop(_) if original.is_preview() && self.machine.is_live() => return Ok(()),
            Outcome::Drop(cause) => {
                changes.drop_sample(original, cause);
                if let Some(heap) = self.count_block(header, original, false) {
                    entry(&mut self.changes, heap).drop_sample(original, cause);
                }
                self.wakers.drop_wakers_of(header, original, &mut self.changes);
                return Ok(());
            }
        }
        if sample.marks != original.marks {
            changes.mark_sample(original, sample.marks);
        }
        if sample.attr.role() == SampleRole::Memory {
            return self.deliver_block(header, original, &sample);
        } else if sample.attr.role() == SampleRole::Cause {
            self.wakers.hold(header, &sample, self.machine.is_live(), &mut self.changes);
            return Ok(());
        }
        let shares = self.wakers.take_wakers_of(header, &self.machine, &sample, &mut self.changes);
        if shares.is_empty() {
            return self.consumer.sample(header, &mut self.machine, &sample);
        }
        if self.machine.is_live() || !self.consumer.takes_late_waits() {
            return self.deliver_with_wakers(header, &sample, &shares);
        }
        let (settled, shares) = self.retries.add(header, &mut self.machine, &sample, shares);
        self.deliver_held(header, settled)?;
        shares.map_or(Ok(()), |shares| self.deliver_with_wakers(header, &sample, &shares))
    }

    /// See [`heap::Replay::count`]. Returns the index of `heap`, if the sample is one of `alloc` that
    /// also counts there.
    fn count_block(&mut self, header: &Header, original: &Sample, is_kept: bool) -> Option<usize> {
        let (SampleRole::Memory, HeapStage::Replay(replay)) =
            (original.attr.role(), &mut self.heap)
        else {
            return None;
        };
        let is_in_use = replay.count(original, is_kept);
        header.events.of_kind(EventKind::Heap).filter(|&heap| is_in_use && heap != original.event)
    }

    fn deliver_block(&mut self, header: &Header, original: &Sample, sample: &Sample) -> Result<()> {
        if let Some(heap) = self.count_block(header, original, true) {
            entry(&mut self.changes, heap).mark_sample(original, sample.marks);
        }
        let Self { heap, machine, consumer, .. } = self;
        match (heap, header.events.of_kind(EventKind::Heap)) {
            (HeapStage::Follow(follower), _) => {
                consumer.sample(header, machine, sample)?;
                follower.add(header, machine, sample, consumer)
            }
            (HeapStage::Replay(replay), Some(event)) => {
                if sample.event != event {
                    consumer.sample(header, machine, sample)?;
                }
                if !replay.lifetime.is_in_use && !consumer.draws_freed_blocks() {
                    return Ok(());
                }
                let mut of_heap = *sample;
                (of_heap.event, of_heap.attr) = (event, &header.events[event].attr);
                consumer.block_lasts(replay.lifetime);
                consumer.sample(header, machine, &of_heap)
            }
            _ => consumer.sample(header, machine, sample),
        }
    }

    fn deliver_held(&mut self, header: &Header, waits: Vec<HeldWait>) -> Result<()> {
        for held in &waits {
            if let Some(wait) = held.sample(header) {
                self.deliver_with_wakers(header, &wait, &held.shares)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn deliver_with_wakers(
        &mut self,
        header: &Header,
        wait: &Sample,
        shares: &[Share],
    ) -> Result<()> {
        let Self { consumer, machine, .. } = self;
        let mut part = *wait;
        part.time = wait.start();
        for &Share { ref waker, ns } in shares {
            let waker = waker.for_wait(header, wait, ns);
            let Some(waker) = waker.sample(header) else { continue };
            consumer.sample(header, machine, &waker)?;
            if consumer.draws_wakers() {
                part.time += ns;
                part.period = ns;
                consumer.woken_by(machine, &waker);
                consumer.sample(header, machine, &part)?;
                part.is_continuation = true;
            }
        }
        if consumer.draws_wakers() { Ok(()) } else { consumer.sample(header, machine, wait) }
    }
}

impl<C: Consumer> Visitor for Pipeline<C> {
    const SPLITS_COUNTERS: bool = C::SPLITS_COUNTERS;

    #[inline(always)]
    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        self.process(header, sample, Verdict::Keep)
    }

    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        let held = self.retries.release_before(record);
        self.deliver_held(header, held)?;
        self.machine.observe(header, record);
        self.evict_if_due();
        match &mut self.heap {
            HeapStage::Follow(follower) => {
                follower.record(header, &mut self.machine, record, &mut self.consumer)
            }
            _ => self.consumer.record(header, &mut self.machine, record),
        }
    }
}
