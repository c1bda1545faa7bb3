//! The instructions of a function that are worth showing. Sampled addresses are known to start
//! instructions, so decoding starts near them and the cost does not follow the function's size.

use std::ops::Range;

use crate::symbols::FunctionCode;
use crate::symbols::disassemble::{Disassembler, Instruction};

/// How many instructions are shown on each side of one that was sampled.
const CONTEXT: usize = 16;
/// A stretch of up to this many bytes is decoded whole.
const SHORT_STRETCH: usize = 2048;
/// x86 decoding that starts at a wrong byte falls into step well within this many.
const RUN_UP: usize = 512;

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
    /// Visits the function from its start. `sampled` is in rising order.
    pub fn walk<E>(
        &mut self,
        sampled: impl Iterator<Item = usize>,
        full: bool,
        mut visit: impl FnMut(Item) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut start, len) = (0, self.code.bytes().len());
        for end in sampled.filter(|&offset| offset < len).chain([len]) {
            let stretch = std::mem::replace(&mut start, end)..end;
            if full {
                self.decode(stretch).try_for_each(&mut visit)?;
            } else {
                self.fold(stretch).into_iter().try_for_each(&mut visit)?;
            }
        }
        Ok(())
    }

    /// No instruction reaches past the stretch, so none hides a sampled one.
    fn decode(&mut self, mut stretch: Range<usize>) -> impl Iterator<Item = Item> {
        std::iter::from_fn(move || {
            let offset = Some(stretch.start).filter(|_| !stretch.is_empty())?;
            let instruction = self.disassembler.decode(
                &self.code.bytes()[stretch.clone()],
                self.code.address.wrapping_add(offset as u64),
            );
            stretch.start += instruction.len;
            Some(Item::Instruction { offset, instruction })
        })
    }

    /// The stretch's first and last instructions, with a fold between them if it is long.
    fn fold(&mut self, stretch: Range<usize>) -> Vec<Item> {
        let mut items: Vec<_> = if stretch.len() <= SHORT_STRETCH {
            self.decode(stretch).collect()
        } else {
            let mut items: Vec<_> = self.decode(stretch.clone()).take(2 * CONTEXT + 1).collect();
            items.extend(self.decode(stretch.end - RUN_UP..stretch.end));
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
