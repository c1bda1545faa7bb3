//! Disassembles the parts of a function that are near its samples.
//!
//! A sampled address is known to be the start of an instruction. So decoding can start at or near
//! one, and its cost does not depend on the size of the function.

use std::ops::Range;

use crate::symbols::FunctionCode;
use crate::symbols::disassemble::{Disassembler, Instruction};

/// How many instructions are shown on each side of one that was sampled.
const CONTEXT: usize = 16;
/// A range between sampled instructions is decoded in full if it has at most this many bytes.
const MAX_FULLY_DECODED_BYTES: usize = 2048;
/// How many bytes are decoded at the end of a longer range. x86 decoding that starts in the middle
/// of an instruction resynchronizes well within this distance.
const RESYNC_BYTES: usize = 512;

pub enum Item {
    Instruction {
        offset: usize,
        instruction: Instruction,
    },
    /// Bytes without samples that are left out.
    Folded(Range<usize>),
}

pub struct Listing {
    pub code: FunctionCode,
    pub disassembler: Disassembler,
}

impl Listing {
    /// Visits the function's items in address order. `sampled` yields the sampled offsets in
    /// ascending order. With `full`, nothing is folded.
    pub fn walk<E>(
        &mut self,
        sampled: impl Iterator<Item = usize>,
        full: bool,
        mut visit: impl FnMut(Item) -> Result<(), E>,
    ) -> Result<(), E> {
        let len = self.code.bytes().len();
        let mut start = 0;
        for end in sampled.filter(|&offset| offset < len).chain([len]) {
            let range = start..end;
            start = end;
            if full {
                self.decode(range).try_for_each(&mut visit)?;
            } else {
                self.fold(range).into_iter().try_for_each(&mut visit)?;
            }
        }
        Ok(())
    }

    /// Decodes a range of the function. No instruction extends past the range, so a wrongly decoded
    /// one cannot hide the sampled instruction that follows.
    fn decode(&mut self, mut range: Range<usize>) -> impl Iterator<Item = Item> {
        std::iter::from_fn(move || {
            if range.is_empty() {
                return None;
            }
            let offset = range.start;
            let instruction = self.disassembler.decode(
                &self.code.bytes()[range.clone()],
                self.code.address.wrapping_add(offset as u64),
            );
            range.start += instruction.len;
            Some(Item::Instruction { offset, instruction })
        })
    }

    /// The range's instructions. If there are many, the middle ones are replaced with a fold.
    fn fold(&mut self, range: Range<usize>) -> Vec<Item> {
        let mut items: Vec<_> = if range.len() <= MAX_FULLY_DECODED_BYTES {
            self.decode(range).collect()
        } else {
            let mut items: Vec<_> = self.decode(range.clone()).take(2 * CONTEXT + 1).collect();
            items.extend(self.decode(range.end - RESYNC_BYTES..range.end));
            items
        };
        if items.len() > 3 * CONTEXT {
            let hidden = CONTEXT + 1..items.len() - CONTEXT;
            let bytes = items[hidden.start].offset()..items[hidden.end].offset();
            items.splice(hidden, [Item::Folded(bytes)]);
        }
        items
    }
}

impl Item {
    fn offset(&self) -> usize {
        match self {
            Self::Instruction { offset, .. } => *offset,
            Self::Folded(bytes) => bytes.start,
        }
    }
}
