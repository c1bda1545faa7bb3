//! Adds samples up, by instruction or by call stack. Memory grows with the number of distinct
//! instructions and stacks, not with the number of samples.

use std::num::NonZero;
use std::ops::RangeInclusive;

use anyhow::Result;

use super::cache::AddressCache;
use super::frames::{Detail, FrameId, Frames, Inlines};
use super::histogram::{Histogram, Weight};
use super::intern::Interner;
use super::labels::{LabelChoice, LabelSet, Labels};
use super::stacks::{Stack, StackTable};
use super::trim::Trim;
use crate::format::event_kind::SampleRole;
use crate::format::record::{Mode, Record};
use crate::format::sample::Sample;
use crate::format::{Header, Pid, Tid};
use crate::machine::{CommId, Machine, Version};
use crate::pipeline::Consumer;
use crate::symbols::{DsoId, Place};

/// What samples are told apart by, besides their event and their place.
#[derive(Clone, Copy, Debug, Default)]
pub struct Breakdown {
    pub comm: bool,
    pub thread: bool,
    pub cpu: bool,
    /// The process's name and the cgroup.
    pub owner: bool,
    pub time_step_ns: Option<NonZero<u64>>,
    pub stack: bool,
    /// Whether samples and frames without a symbol are left out.
    pub hides_nameless: bool,
    /// Whether a sample in an interpreter counts for the interpreter's machine code, instead of the
    /// interpreted function.
    pub machine_code: bool,
    /// Whether an allocation counts as the blocks that it stands for, instead of as one sample.
    pub blocks: bool,
    pub detail: Detail,
}

/// What a sample is grouped by, besides its place and its stack. Fields that the [`Breakdown`]
/// leaves out have their default values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    pub event: u32,
    pub role: SampleRole,
    pub mode: Mode,
    pub comm: CommId,
    pub pid: Pid,
    pub tid: Tid,
    pub cpu: Option<u32>,
    pub process_name: Option<CommId>,
    pub cgroup: u64,
    pub labels: LabelSet,
    /// The start of the sample's time step.
    pub time: u64,
}

/// An instruction that was sampled. Its symbol is looked up once, after all samples have been read.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Hit {
    context: u32,
    dso: DsoId,
    offset: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StackHit {
    context: u32,
    leaf: FrameId,
    chain: Stack,
    is_cut: bool,
}

/// Consecutive samples of one event, thread, CPU and mode, with no other record between them. They
/// share a context, so it is looked up only once.
struct Streak {
    event: usize,
    mode: Mode,
    tid: Tid,
    cpu: Option<u32>,
    labels: LabelSet,
    /// The time step that the samples must lie in.
    step: RangeInclusive<u64>,
    context: u32,
    version: Version,
}

impl Streak {
    #[inline(always)]
    fn includes(&self, sample: &Sample, labels: LabelSet) -> bool {
        self.labels == labels
            && (self.tid, self.event, self.mode, self.cpu)
                == (sample.tid, sample.event, sample.mode(), sample.cpu)
            && self.step.contains(&sample.time)
    }
}

/// Samples that look alike under the breakdown.
#[derive(Clone, Copy)]
pub struct Bucket<'a> {
    pub context: &'a Context,
    /// The frame that the samples themselves fell in.
    pub leaf: FrameId,
    /// Empty if the samples have no call chain.
    pub chain: Stack,
    /// Whether the chain stops short of its entry point.
    pub is_cut: bool,
    pub weight: Weight,
}

/// What a [`Collector`] has gathered, with the machine that symbolizes it.
pub struct Profile {
    pub machine: Machine,
    pub frames: Frames,
    pub stacks: StackTable,
    pub labels: Labels,
    contexts: Interner<Context>,
    stack_hits: Histogram<StackHit>,
    /// For allocations, the largest weight of a sample that stands for more than its own block.
    pub alloc_interval: Option<u64>,
}

#[derive(Default)]
pub struct Collector {
    frames: Frames,
    breakdown: Breakdown,
    labels: Labels,
    /// The labels of the sample that is being added.
    label_set: LabelSet,
    contexts: Interner<Context>,
    streak: Option<Streak>,
    hits: Histogram<Hit>,
    /// The cell of `hits` for an address, by the version of the mappings and the context.
    cells: AddressCache<u32, (Version, u32)>,
    stacks: StackTable,
    stack_hits: Histogram<StackHit>,
    scratch: Vec<FrameId>,
    saw_kernel: bool,
    alloc_interval: Option<u64>,
}

impl Collector {
    pub fn new(breakdown: Breakdown) -> Self {
        let mut collector = Self { breakdown, ..Self::default() };
        collector.frames.detail = breakdown.detail;
        collector
    }

    /// Also tells samples apart by these labels.
    pub fn with_labels(self, choice: LabelChoice) -> Self {
        Self { labels: Labels::new(choice), ..self }
    }

    pub fn with_trim(mut self, trim: Trim) -> Self {
        self.breakdown.stack |= trim.has_names();
        self.frames.trim = trim;
        self
    }

    #[inline(always)]
    fn context_of(&mut self, machine: &mut Machine, sample: &Sample) -> (u32, Version) {
        match &self.streak {
            Some(streak) if streak.includes(sample, self.label_set) => {
                (streak.context, streak.version)
            }
            _ => self.start_streak(machine, sample),
        }
    }

    /// Adds a sample, and returns the number that its bucket will have in the profile.
    pub fn add_to_bucket(
        &mut self,
        header: &Header,
        machine: &mut Machine,
        sample: &Sample,
    ) -> Result<Option<u32>> {
        self.label_set = self.labels.set_of(header, sample)?;
        let (context, _) = self.context_of(machine, sample);
        self.resolve_inlines(sample);
        Ok(self.add_stack(machine, sample, context, Weight::of(sample)))
    }

    #[inline(always)]
    fn add(&mut self, machine: &mut Machine, sample: &Sample) {
        let (context, version) = self.context_of(machine, sample);
        let is_block = sample.attr.role() == SampleRole::Memory;
        let weight = if is_block { self.weigh_block(sample) } else { Weight::of(sample) };
        if self.breakdown.stack
            && (!sample.callchain.is_empty()
                || self.frames.is_marked(sample)
                || self.frames.trim.has_names())
        {
            self.resolve_inlines(sample);
            self.add_stack(machine, sample, context, weight);
            return;
        }
        let Self { hits, cells, .. } = self;
        let address = if self.breakdown.machine_code {
            machine.view(sample.pid, sample.tid).named_ip(sample)
        } else {
            sample.own_address()
        };
        let cell = cells.get_or_insert_with((version, context), address, || {
            let thread = machine.view(sample.pid, sample.tid);
            let Place { dso, offset } = thread.locate(sample.mode(), address);
            hits.cell(Hit { context, dso, offset })
        });
        hits.add_to(cell, weight);
    }

    #[cold]
    fn weigh_block(&mut self, sample: &Sample) -> Weight {
        let interval = if sample.period > sample.block_size() { sample.period } else { 0 };
        self.alloc_interval = self.alloc_interval.max(Some(interval));
        if self.breakdown.blocks { Weight::in_blocks(sample) } else { Weight::of(sample) }
    }

    /// Splits a wait among the time steps that it overlaps. A wait that overlaps very many is not
    /// split.
    #[cold]
    fn add_by_steps(&mut self, machine: &mut Machine, wait: &Sample, step: NonZero<u64>) {
        const MAX_PARTS: u64 = 1 << 16;
        let mut part = *wait;
        let start = wait.start();

        let waker = self.frames.waker.clone();
        if wait.period / step < MAX_PARTS {
            // A part has the time of its start, so that it falls into its step.
            part.time = start;
            while let Some(next) =
                (part.time - part.time % step).checked_add(step.get()).filter(|&it| it < wait.time)
            {
                part.period = next - part.time;
                self.add(machine, &part);
                self.frames.waker.clone_from(&waker);
                part.time = next;
            }
            part.period = wait.period - (part.time - start);
        }
        self.add(machine, &part);
    }

    /// Resolves [`Inlines::InDumps`] to `Always` or `Never`, by the first sample with a stack.
    #[inline(always)]
    fn resolve_inlines(&mut self, sample: &Sample) {
        let inlines = &mut self.frames.detail.inlines;
        if *inlines == Inlines::InDumps {
            *inlines =
                if inlines.applies_to(sample.attr) { Inlines::Always } else { Inlines::Never };
        }
    }

    #[inline(never)]
    fn start_streak(&mut self, machine: &mut Machine, sample: &Sample) -> (u32, Version) {
        let by = self.breakdown;
        let mode = sample.mode();
        let Sample { event, pid, tid, cpu, .. } = *sample;
        let thread = machine.view(pid, tid);
        if mode == Mode::Kernel && !self.saw_kernel {
            self.saw_kernel = true;
            thread.machine.symbols.prefetch_kernel();
        }
        let step = by.time_step_ns.map_or(0..=u64::MAX, |length| {
            let start = sample.time - sample.time % length;
            start..=start.saturating_add(length.get() - 1)
        });
        let context = self.contexts.intern(Context {
            event: event as u32,
            role: sample.attr.role(),
            mode,
            comm: if by.comm { thread.comm } else { CommId::default() },
            pid: if by.thread { pid } else { Pid::default() },
            tid: if by.thread { tid } else { Tid::default() },
            cpu: if by.cpu { cpu } else { None },
            process_name: if by.owner { thread.machine.process_name(pid) } else { None },
            cgroup: if by.owner { sample.details().map_or(0, |it| it.cgroup) } else { 0 },
            labels: self.label_set,
            time: *step.start(),
        });
        let version = thread.version(mode);
        // No record reports a move to another cgroup, so with `owner` each sample needs its own
        // lookup.
        self.streak = (!by.owner).then_some(Streak {
            event,
            mode,
            tid,
            cpu,
            labels: self.label_set,
            step,
            context,
            version,
        });
        (context, version)
    }

    #[inline(never)]
    fn add_stack(
        &mut self,
        machine: &mut Machine,
        sample: &Sample,
        context: u32,
        weight: Weight,
    ) -> Option<u32> {
        let thread = machine.view(sample.pid, sample.tid);
        let mode = sample.mode();
        self.scratch.clear();
        self.scratch.extend(self.frames.at_address(&thread, mode, sample.own_address()).last());
        let is_rooted = self.frames.push_stack(&thread, sample, &mut self.scratch);
        self.scratch[0] =
            self.frames.leaf_after_trim(self.scratch[0], &self.scratch[1..], is_rooted);
        if self.breakdown.hides_nameless {
            if self.is_hidden(self.scratch[0]) {
                return None;
            }
            self.scratch.retain(|&id| !self.frames.get(id).is_nameless());
        }
        let (leaf, chain) = (self.scratch[0], self.stacks.intern(&self.scratch[1..]));
        let hit = StackHit { context, leaf, chain, is_cut: sample.is_cut() && !is_rooted };
        let number = self.stack_hits.cell(hit);
        self.stack_hits.add_to(number, weight);
        Some(number)
    }

    fn is_hidden(&self, leaf: FrameId) -> bool {
        self.breakdown.hides_nameless && self.frames.get(leaf).is_nameless()
    }

    /// Each instruction that samples without a stack fell on.
    pub fn instructions(&self) -> impl Iterator<Item = (&Context, Place, Weight)> {
        self.hits.iter().map(|(&Hit { context, dso, offset }, weight)| {
            (self.contexts.get(context), Place { dso, offset }, weight)
        })
    }

    /// Symbolizes the sampled instructions, so that the profile's buckets include the samples
    /// without a stack.
    pub fn finish(mut self, machine: Machine) -> Profile {
        let hits = std::mem::take(&mut self.hits);
        // The kernel's symbols are still being read on another thread, so they come last.
        let is_kernel = |hit: &Hit| self.contexts.get(hit.context).mode == Mode::Kernel;
        let of = |kernel| hits.iter().filter(move |(hit, _)| is_kernel(hit) == kernel);
        for (&Hit { context, dso, offset }, weight) in of(false).chain(of(true)) {
            let leaf = self.frames.leaf(
                &machine.symbols,
                Place { dso, offset },
                self.contexts.get(context).mode,
            );
            let hit = StackHit { context, leaf, chain: Stack::default(), is_cut: false };
            if !self.is_hidden(leaf) {
                self.stack_hits.add(hit, weight);
            }
        }
        let Self { frames, contexts, stacks, labels, stack_hits, alloc_interval, .. } = self;
        Profile { machine, frames, contexts, stacks, labels, stack_hits, alloc_interval }
    }
}

impl Profile {
    /// All buckets, in the order of their numbers.
    pub fn buckets(&self) -> impl Iterator<Item = Bucket<'_>> {
        (0..self.stack_hits.len() as u32).map(|number| self.bucket(number))
    }

    #[inline]
    pub fn bucket(&self, number: u32) -> Bucket<'_> {
        let (&StackHit { context, leaf, chain, is_cut }, weight) = self.stack_hits.get(number);
        Bucket { context: self.contexts.get(context), leaf, chain, is_cut, weight }
    }

    /// What is amiss with its labels and its trim.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings =
            self.labels.warnings(self.buckets().map(|it| (it.context.labels, it.weight.samples)));
        warnings.extend(self.frames.trim_warnings(&self.machine.symbols));
        warnings
    }

    /// The frames of the bucket's call chain, leaf first, or only its leaf if it has no chain.
    pub fn frames_of(&self, bucket: &Bucket) -> impl Iterator<Item = FrameId> {
        self.stacks.frames(bucket.chain).chain(bucket.chain.is_empty().then_some(bucket.leaf))
    }
}

impl Consumer for Collector {
    fn wants_stacks(&self, _event: usize) -> bool {
        self.breakdown.stack
    }

    #[inline(always)]
    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        self.label_set = self.labels.set_of(header, sample)?;
        match self.breakdown.time_step_ns {
            Some(step) if sample.is_interval() => {
                self.add_by_steps(machine, sample, step);
            }
            _ => self.add(machine, sample),
        }
        Ok(())
    }

    fn draws_wakers(&self) -> bool {
        self.breakdown.stack
    }

    fn takes_late_waits(&self) -> bool {
        true
    }

    fn woken_by(&mut self, machine: &mut Machine, waker: &Sample) {
        self.resolve_inlines(waker);
        self.frames.note_waker(&machine.view(waker.pid, waker.tid), waker);
    }

    fn record(&mut self, _: &Header, _: &mut Machine, _: Record) -> Result<()> {
        self.streak = None;
        Ok(())
    }

    fn mappings_changed(&mut self) {
        self.streak = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hit(context: u32, offset: u64) -> Hit {
        Hit { context, dso: DsoId::UNKNOWN, offset }
    }

    #[test]
    fn an_instruction_takes_at_most_64_bytes_however_far_apart_they_lie() {
        let mut hits = Histogram::default();
        for count in 1..200_000 {
            for period in [1, 2] {
                hits.add(hit(0, (count as u64) << 20), Weight { samples: 1, period });
            }
            // The smallest index has room for three.
            let bytes = hits.heap_bytes();
            assert!(bytes <= 64 * count.max(2), "{bytes} bytes for {count}");
        }
    }

    #[test]
    fn offsets_past_16_and_32_bits_keep_their_own_cells() {
        let offsets = [5, 5 + (1 << 16), 5 + (1 << 32), 5 + (1 << 48), u64::MAX];
        let keys: Vec<_> = offsets.iter().flat_map(|&at| [hit(0, at), hit(1, at)]).collect();
        let mut hits = Histogram::default();
        for (&key, period) in keys.iter().zip(1..).chain(keys.iter().zip(1..)) {
            hits.add(key, Weight { samples: 1, period });
        }
        let expected = (1..).map(|period| Weight { samples: 2, period: 2 * period });
        assert!(hits.iter().eq(keys.iter().zip(expected)));
    }
}
