//! The code that shows, on a thread's stack, that the thread is inside a call of `--calls`.

use std::ops::{Range, RangeInclusive};

use foldhash::HashSet;

use super::flow::Body;

/// What one binary has of one subject of `--calls`. All places are file offsets.
pub enum CallCode {
    Function(FunctionCode),
    Span(SpanCode),
    /// No stack can show whether a thread is inside, as for a span that starts in one function and
    /// ends in another.
    Opaque,
}

pub struct FunctionCode {
    /// The copies of the function, and their cold parts.
    pub extents: Vec<Range<u64>>,
    /// For each copy, from its first instruction to the one that is probed as its entry.
    pub entries: Vec<RangeInclusive<u64>>,
    /// The other functions that it jumps to, as in tail calls.
    pub jumped_to: Vec<Range<u64>>,
}

/// The functions that have both the start and the end of a span.
pub struct SpanCode {
    pub(super) bodies: Vec<Body>,
    pub(super) starts: Vec<u64>,
    pub(super) ends: Vec<u64>,
}

impl CallCode {
    /// Whether a frame at this offset may be that of a call.
    pub fn contains(&self, offset: u64) -> bool {
        match self {
            Self::Function(code) => code.extents.iter().any(|extent| extent.contains(&offset)),
            Self::Span(code) => code.bodies.iter().any(|body| body.extent.contains(&offset)),
            Self::Opaque => true,
        }
    }
}

impl SpanCode {
    /// Whether a frame at this offset is inside the span, going by which marker it would reach next.
    /// `None` if that can be either.
    pub fn is_inside(&self, offset: u64) -> Option<bool> {
        let mut pending = vec![offset];
        let mut visited = HashSet::default();
        let (mut reaches_start, mut reaches_end) = (false, false);
        while let Some(offset) = pending.pop() {
            let Some(body) = self.bodies.iter().find(|body| body.extent.contains(&offset)) else {
                continue;
            };
            let index = body.instructions.partition_point(|it| it.offset <= offset) - 1;
            let offset = body.instructions[index].offset;
            if self.starts.contains(&offset) {
                reaches_start = true;
            } else if self.ends.contains(&offset) {
                reaches_end = true;
            } else if visited.insert(offset) {
                pending.extend(body.successors(index));
            }
        }
        (!reaches_start || !reaches_end).then_some(reaches_end)
    }
}
