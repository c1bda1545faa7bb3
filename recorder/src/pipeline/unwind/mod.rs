//! The unwind stage: turns a sample's stack data (frames, a dump or a copy) into a call chain.

mod ahead;
mod interpreted;
mod java;
mod native;

use interpreted::FrameMerger;
use native::NativeUnwinder;
pub use native::{Stack, UserCode};

use crate::format::Header;
use crate::format::event_kind::SampleRole;
use crate::format::interpreted::Volume;
use crate::format::sample::Sample;
use crate::format::sample::marker;
use crate::format::stack_copy::StackCopies;
use crate::machine::{Machine, ThreadView};
use crate::symbols::Symbols;
use zerocopy::little_endian::U64;

#[derive(Default)]
pub struct UnwindStage {
    native: NativeUnwinder,
    interpreted: FrameMerger,
    /// The last stack, kept so that its buffers are reused.
    spare: Stack,
}

/// An allocation's stack starts at its probe. Removes the frames before the allocator's caller, so that
/// it starts at the sample's ip like any other.
fn start_at_caller(stack: &mut Stack, ip: u64) {
    // A walk by frame pointers gives the return address itself.
    let is_caller = |entry: &U64| entry.get().wrapping_sub(ip) <= 1;
    let first = stack.chain.iter().position(|entry| entry.get() == marker::USER).map(|at| at + 1);
    if let Some(first) = first
        && let Some(skipped) = stack.chain[first..].iter().position(is_caller)
    {
        stack.chain.splice(first..=first + skipped, [U64::new(ip)]);
    }
}

impl UnwindStage {
    pub fn new(first_volume: Volume) -> Self {
        Self { interpreted: FrameMerger::new(first_volume), ..Self::default() }
    }

    /// Builds a sample's call chain. `is_tested` means that a filter will test the stack, and so
    /// needs to know whether frames are missing. Give the result back to [`Self::recycle`].
    pub fn unwind(
        &mut self,
        header: &Header,
        machine: &mut Machine,
        sample: &Sample,
        is_tested: bool,
    ) -> Stack {
        let mut stack = std::mem::take(&mut self.spare);
        let thread = machine.view(sample.pid, sample.tid);
        self.native.build_chain(header, sample, &thread, is_tested, &mut stack);
        if !stack.stack_pointers.is_empty() {
            let pid = thread.pid;
            self.interpreted.merge(machine, pid, &mut stack);
        }
        if !stack.java.is_empty() {
            self.interpreted.name_java_frames(machine, &mut stack);
        }
        if sample.attr.role() == SampleRole::Memory {
            start_at_caller(&mut stack, sample.ip);
        }
        stack
    }

    pub fn recycle(&mut self, stack: Stack) {
        self.spare = stack;
    }

    /// Unwinds the samples in `batches` that `is_wanted` picks, on several threads, before they
    /// reach the pipeline. See [`ahead`].
    pub fn unwind_ahead<'a>(
        &'a self,
        header: &Header,
        machine: &'a Machine,
        batches: impl Iterator<Item = (&'a [u8], &'a mut StackCopies)>,
        is_wanted: impl Fn(&Sample) -> bool,
        threads: usize,
    ) {
        ahead::unwind(header, machine, &self.native.unwinder, batches, is_wanted, threads);
    }

    /// Stores stack copies. Each must be added before its sample is processed.
    pub fn add_stack_copies(&mut self, copies: StackCopies) {
        self.native.copies.add(copies);
    }

    /// Drops the stack copies of the samples before `time`, which have all been processed or
    /// discarded.
    pub fn forget_stack_copies(&mut self, time: u64) {
        self.native.copies.forget_before(time);
    }

    /// Counts a stack that the filter tested, if its walk by frame pointers broke off. The counts
    /// go into [`Self::warning`].
    pub fn note_broken_walk(&mut self, stack: &Stack, thread: &ThreadView) {
        self.native.note_broken_walk(stack, thread);
    }

    /// Drops the unwind rules of the binaries that are closed, and the JVMs that are idle.
    pub fn evict(&mut self, symbols: &Symbols, now: u64) {
        self.native.evict(symbols, now);
    }

    pub fn warning(&self) -> Option<String> {
        self.native.broken_walk_warning()
    }
}
