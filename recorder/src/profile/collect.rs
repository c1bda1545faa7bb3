//! Adds samples up, by instruction or by call stack. Memory follows the number of distinct ones.

use anyhow::Result;

use super::frames::{Detail, FrameId, Frames, chain};
use super::histogram::{Histogram, Weight};
use super::intern::{Interner, SliceInterner};
use super::machine::{CommId, Machine};
use crate::format::record::{Mode, Record};
use crate::format::sample::Sample;
use crate::format::{Header, Pid, Tid, Visitor};
use crate::symbols::{DsoId, Place, Sources};

/// What samples are told apart by, besides their event and their place.
#[derive(Clone, Copy, Debug, Default)]
pub struct Breakdown {
    pub comm: bool,
    pub thread: bool,
    pub cpu: bool,
    pub stack: bool,
    pub detail: Detail,
}

/// The circumstances of a sample. What the breakdown leaves out is at its default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    pub event: u32,
    pub mode: Mode,
    pub comm: CommId,
    pub pid: Pid,
    pub tid: Tid,
    pub cpu: Option<u32>,
}

/// An instruction that was hit. Its symbol is looked up once, after the reading.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Hit {
    context: u32,
    dso: DsoId,
    offset: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StackHit {
    context: u32,
    stack: u32,
}

/// Samples that look alike under the breakdown.
#[derive(Clone, Copy)]
pub struct Bucket<'a> {
    pub context: &'a Context,
    /// The frame that the samples themselves fell in.
    pub leaf: FrameId,
    /// Leaf first. Empty if the samples have no call chain.
    pub chain: &'a [FrameId],
    pub weight: Weight,
}

pub struct Profile {
    pub machine: Machine,
    pub frames: Frames,
    breakdown: Breakdown,
    contexts: Interner<Context>,
    last_context: Option<(Context, u32)>,
    hits: Histogram<Hit>,
    /// Each is a leaf followed by a chain.
    stacks: SliceInterner<FrameId>,
    stack_hits: Histogram<StackHit>,
    scratch: Vec<FrameId>,
    saw_kernel: bool,
}

impl Profile {
    pub fn new(sources: Sources, breakdown: Breakdown) -> Self {
        let (contexts, last_context, hits, stacks, stack_hits, scratch, saw_kernel) =
            Default::default();
        let (machine, frames) = (Machine::new(sources), Frames::new(breakdown.detail));
        Self {
            machine,
            frames,
            breakdown,
            contexts,
            last_context,
            hits,
            stacks,
            stack_hits,
            scratch,
            saw_kernel,
        }
    }

    #[inline]
    pub fn add(&mut self, sample: &Sample) {
        let (by, mode) = (self.breakdown, sample.mode());
        let thread = self.machine.view(sample.pid, sample.tid);
        let (pid, tid) = if by.thread { (sample.pid, sample.tid) } else { Default::default() };
        let comm = if by.comm { thread.comm } else { CommId::default() };
        let context = Context {
            event: sample.event as u32,
            mode,
            comm,
            pid,
            tid,
            cpu: sample.cpu.filter(|_| by.cpu),
        };
        let context = match self.last_context {
            Some((last, id)) if last == context => id,
            _ => self.last_context.insert((context, self.contexts.intern(context))).1,
        };
        let weight = Weight { samples: 1, period: sample.period };
        if !by.stack || sample.callchain.is_empty() {
            if mode == Mode::Kernel && !std::mem::replace(&mut self.saw_kernel, true) {
                thread.machine.symbols.prefetch_kernel();
            }
            let Place { dso, offset } = thread.locate(mode, sample.ip);
            return self.hits.add(Hit { context, dso, offset }, weight);
        }
        self.scratch.clear();
        self.scratch.extend(self.frames.at_address(&thread, mode, sample.ip).last());
        for (mode, address) in chain(sample) {
            match self.frames.at_address(&thread, mode, address) {
                &[only] => self.scratch.push(only),
                several => self.scratch.extend_from_slice(several),
            }
        }
        self.stack_hits.add(StackHit { context, stack: self.stacks.intern(&self.scratch) }, weight);
    }

    /// Each instruction that samples without a stack fell on.
    pub fn instructions(&self) -> impl Iterator<Item = (&Context, Place, Weight)> {
        self.hits.iter().map(|(&Hit { context, dso, offset }, weight)| {
            (self.contexts.get(context), Place { dso, offset }, weight)
        })
    }

    /// Gives the instructions their frames, so that `buckets` covers them too.
    pub fn resolve(&mut self) {
        for (&Hit { context, dso, offset }, weight) in std::mem::take(&mut self.hits).iter() {
            let leaf = self.frames.leaf(
                &self.machine.symbols,
                Place { dso, offset },
                self.contexts.get(context).mode,
            );
            self.stack_hits.add(StackHit { context, stack: self.stacks.intern(&[leaf]) }, weight);
        }
    }

    pub fn buckets(&self) -> impl Iterator<Item = Bucket<'_>> {
        self.stack_hits.iter().map(|(hit, weight)| {
            let stack = self.stacks.get(hit.stack);
            Bucket {
                context: self.contexts.get(hit.context),
                leaf: stack[0],
                chain: &stack[1..],
                weight,
            }
        })
    }
}

impl Visitor for Profile {
    #[inline]
    fn sample(&mut self, _: &Header, sample: &Sample) -> Result<()> {
        self.add(sample);
        Ok(())
    }

    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        self.machine.observe(header, record);
        Ok(())
    }
}
