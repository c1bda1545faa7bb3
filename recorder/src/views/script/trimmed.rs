//! Finds the frames of a call chain that a trim leaves. An address can stand for several, of which
//! only some may be hidden.

use crate::format::record::Mode;
use crate::format::sample::Sample;
use crate::machine::ThreadView;
use crate::profile::frames::{Detail, Frames, Inlines, Nameless};
use crate::profile::trim::Trim;
use crate::symbols::Symbols;

/// One function of a call chain.
#[derive(Clone, Copy)]
pub struct ShownFrame {
    pub mode: Mode,
    pub address: u64,
    /// Its index among the functions at the address, counted from the outermost.
    pub depth: usize,
}

/// The frames of stacks without inlined functions, and with them.
pub struct Trimmer([Frames; 2]);

impl Trimmer {
    pub fn new(trim: &Trim) -> Self {
        let detail = |inlines| Detail { inlines, nameless: Nameless::Grouped, ..Detail::default() };
        Self([Inlines::Never, Inlines::Always].map(|it| Frames::new(detail(it), trim.clone())))
    }

    pub fn warnings(&self, symbols: &Symbols) -> Vec<String> {
        let [plain, inlined] =
            self.0.each_ref().map(|it| Vec::from_iter(it.trim_warnings(symbols)));
        plain.into_iter().filter(|warning| inlined.contains(warning)).collect()
    }

    /// Leaf first.
    pub fn frames(
        &mut self,
        thread: &ThreadView,
        sample: &Sample,
        inlines: bool,
    ) -> Vec<ShownFrame> {
        let frames = &mut self.0[usize::from(inlines)];
        let mut stack = Vec::new();
        for (mode, address) in sample.frames() {
            let ids = frames.at_address(thread, mode, address).iter().rev().enumerate().rev();
            stack.extend(ids.map(|(depth, &id)| (ShownFrame { mode, address, depth }, id)));
        }
        frames.trim_stack(&thread.machine.symbols, sample, &mut stack, 0, |(_, id)| id);
        stack.into_iter().map(|(frame, _)| frame).collect()
    }
}
