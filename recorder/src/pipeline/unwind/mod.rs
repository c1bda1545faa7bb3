//! The unwind stage: turns what a sample has of its stack into a call chain.

mod ahead;
mod interpreted;
mod native;

use interpreted::FrameMerger;
pub use native::Stack;
use native::Stacks;

use crate::format::Header;
use crate::format::interpreted::Volume;
use crate::format::sample::Sample;
use crate::format::stack_copy::StackCopies;
use crate::machine::{Machine, ThreadView};
use crate::symbols::Symbols;

#[derive(Default)]
pub struct UnwindStage {
    native: Stacks,
    interpreted: FrameMerger,
    /// Kept for its buffers.
    spare: Stack,
}

impl UnwindStage {
    pub fn new(first_volume: Volume) -> Self {
        Self { interpreted: FrameMerger::new(first_volume), ..Self::default() }
    }

    /// With `is_tested`, a filter is going to ask what the stack lacks. The result should be given
    /// back to [`Self::recycle`].
    pub fn unwind(
        &mut self,
        header: &Header,
        machine: &mut Machine,
        sample: &Sample,
        is_tested: bool,
    ) -> Stack {
        let mut stack = std::mem::take(&mut self.spare);
        let thread = machine.view(sample.pid, sample.tid);
        self.native.work_out(header, sample, &thread, is_tested, &mut stack);
        if !stack.pointers.is_empty() {
            let pid = thread.pid;
            self.interpreted.merge(machine, pid, &mut stack);
        }
        stack
    }

    pub fn recycle(&mut self, stack: Stack) {
        self.spare = stack;
    }

    /// Unwinds on several threads the samples in `batches` that are `wanted`, before their turn.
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

    /// They must come before their samples.
    pub fn add_stack_copies(&mut self, copies: StackCopies) {
        self.native.copies.add(copies);
    }

    /// Drops the copies of the samples before `time`, which have all been through or were given up.
    pub fn forget_stack_copies(&mut self, time: u64) {
        self.native.copies.forget_before(time);
    }

    /// Counts a stack whose walk by frame pointers broke off, if the filter had to go by it.
    pub fn note_broken_walk(&mut self, stack: &Stack, thread: &ThreadView) {
        self.native.note_broken_walk(stack, thread);
    }

    /// Drops the unwind rules of the binaries that are closed.
    pub fn evict(&mut self, symbols: &Symbols) {
        self.native.tidy(symbols);
    }

    pub fn warning(&self) -> Option<String> {
        self.native.broken_walk_warning()
    }
}
