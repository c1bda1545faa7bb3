//! Functions and the calls between them, added up as samples come. No stack is kept, so memory
//! follows the number of distinct calls, however long it runs.

use anyhow::Result;

use super::frames::{Detail, FrameId, Frames, Function};
use super::histogram::{Histogram, Weight};
use super::machine::Machine;
use crate::format::ledger::entry;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::{Header, Visitor};
use crate::symbols::{Place, Sources};

/// Of one event. A function that recurs in a stack counts once.
#[derive(Default)]
pub struct CallGraph {
    pub whole: Weight,
    pub own: Histogram<FrameId>,
    pub total: Histogram<FrameId>,
    /// By caller and callee.
    pub calls: Histogram<(FrameId, FrameId)>,
    pub instructions: Histogram<Place>,
    stacks_seen: u64,
    /// For each cell of `total` and of `calls`, the latest stack that counted for it.
    last_total: Vec<u64>,
    last_call: Vec<u64>,
}

impl CallGraph {
    /// Takes the leaf first.
    fn add_stack(&mut self, stack: &[FrameId], weight: Weight) {
        self.stacks_seen += 1;
        let is_first = |last: &mut Vec<u64>, cell: u32| {
            std::mem::replace(entry(last, cell as usize), self.stacks_seen) != self.stacks_seen
        };
        for &function in stack {
            let cell = self.total.cell(function);
            if is_first(&mut self.last_total, cell) {
                self.total.add_to(cell, weight);
            }
        }
        for &[callee, caller] in stack.array_windows() {
            let cell = self.calls.cell((caller, callee));
            if is_first(&mut self.last_call, cell) {
                self.calls.add_to(cell, weight);
            }
        }
    }
}

pub struct Calls {
    pub machine: Machine,
    pub frames: Frames,
    /// For each event.
    pub graphs: Vec<CallGraph>,
    stack: Vec<FrameId>,
}

impl Calls {
    pub fn new(sources: Sources) -> Self {
        let frames = Frames::new(Detail { merges_unknown: true, ..Detail::default() });
        Self { machine: Machine::new(sources), frames, graphs: Vec::new(), stack: Vec::new() }
    }

    pub fn symbol(&self, frame: FrameId) -> Option<crate::symbols::SymbolId> {
        match self.frames.get(frame).function {
            Function::Symbol(symbol) => Some(symbol),
            _ => None,
        }
    }
}

impl Visitor for Calls {
    fn wants_stacks(&self) -> bool {
        true
    }

    fn sample(&mut self, _: &Header, sample: &Sample) -> Result<()> {
        let (thread, weight, graph) = (
            self.machine.view(sample.pid, sample.tid),
            Weight::of(sample),
            entry(&mut self.graphs, sample.event),
        );
        self.stack.clear();
        self.stack.extend(self.frames.at_address(&thread, sample.mode(), sample.ip).last());
        self.frames.push_stack(&thread, sample, &mut self.stack);
        // The chain usually starts with the sampled address again.
        let stack = &self.stack[usize::from(self.stack[0] == self.stack[1])..];
        graph.whole += weight;
        graph.own.add(stack[0], weight);
        graph.instructions.add(thread.locate(sample.mode(), sample.ip), weight);
        graph.add_stack(stack, weight);
        Ok(())
    }

    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        self.machine.observe(header, record);
        Ok(())
    }
}
