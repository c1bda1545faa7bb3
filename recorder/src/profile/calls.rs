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
        for (depth, &function) in stack.iter().enumerate() {
            let recurs = stack[..depth].contains(&function);
            if !recurs {
                graph.total.add(function, weight);
            }
            if depth > 0
                && !(recurs
                    && stack[..depth]
                        .windows(2)
                        .any(|earlier| *earlier == stack[depth - 1..=depth]))
            {
                graph.calls.add((function, stack[depth - 1]), weight);
            }
        }
        Ok(())
    }

    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        self.machine.observe(header, record);
        Ok(())
    }
}
