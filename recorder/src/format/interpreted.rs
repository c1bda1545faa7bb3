//! An interpreter's frames, in two forms: an [`InterpretedStack`] that is passed along with a
//! sample, and pseudo-addresses in the sample's call chain.
//!
//! No process can map those addresses. Each encodes a [`Volume`], the number of a function in that
//! volume, and a line.

use std::ops::Range;
use std::sync::Arc;

use recorder_common::interpreter::{Entry, ending};

use super::note::Cut;

const TAG: u64 = 0x70 << 56;
const LINE_BITS: u32 = 20;
const VOLUME_SHIFT: u32 = 40;

/// The number of a table of interpreted functions. When a volume is full, the next is started, and
/// functions are numbered afresh in it.
pub type Volume = u16;

/// The function number that, in every volume, stands for frames that could not be read.
pub const MISSING: u32 = 0;

#[inline(always)]
pub fn is_interpreted(address: u64) -> bool {
    address >> 56 == TAG >> 56
}

pub fn is_missing(address: u64) -> bool {
    is_interpreted(address) && offsets_of(MISSING).contains(&(address % (1 << VOLUME_SHIFT)))
}

/// The addresses of a volume. An offset in the volume's DSO is relative to the start of this range.
pub fn addresses_of(volume: Volume) -> Range<u64> {
    let start = TAG | u64::from(volume) << VOLUME_SHIFT;
    start..start + (1 << VOLUME_SHIFT)
}

/// A function's offsets in its volume, one for each line. The first is for an unknown line.
pub fn offsets_of(function: u32) -> Range<u64> {
    u64::from(function) << LINE_BITS..u64::from(function + 1) << LINE_BITS
}

/// An interpreted function.
pub trait Code: std::fmt::Debug + Send + Sync {
    /// Distinguishes the function from all others, even from an earlier one at the same address.
    fn fingerprint(&self) -> u64;

    /// `None` if the name could not be read.
    fn name(&self) -> Option<&str>;

    fn file(&self) -> Option<&str>;

    fn line_at(&self, instruction: u64) -> Option<u32>;

    /// Whether the name needs no file to tell it from others.
    fn is_named_in_full(&self) -> bool {
        false
    }

    /// Whether the function is internal to the interpreter, so that its frames are left out of
    /// stacks.
    fn is_hidden(&self) -> bool {
        false
    }
}

/// One entry of an interpreted stack.
#[derive(Clone, Debug)]
pub enum Link {
    /// A frame: its function, and the offset of its current instruction.
    Frame(Arc<dyn Code>, u64),
    /// Ends a run of frames. They are run by the native frame that contains this stack address, or
    /// if that is 0, by the next eval loop.
    End(u64),
}

impl Link {
    pub fn is_end(&self) -> bool {
        matches!(self, Self::End(_))
    }
}

#[derive(Clone, Debug, Default)]
pub struct InterpretedStack {
    /// Innermost first.
    pub links: Vec<Link>,
    /// Why the outer frames are missing, if any are.
    pub cut: Option<Cut>,
}

impl InterpretedStack {
    /// `why_it_ends` is one of [`ending`]. If the walk broke or a function is unknown, none of the
    /// frames can be trusted, and the stack is empty.
    pub fn new(
        entries: impl Iterator<Item = Entry>,
        why_it_ends: u64,
        code_of: impl Fn(u64) -> Option<Arc<dyn Code>>,
    ) -> Self {
        let link = |Entry { fingerprint, place }| match fingerprint {
            0 => Some(Link::End(place)),
            _ => Some(Link::Frame(code_of(fingerprint)?, place)),
        };
        match (why_it_ends, entries.map(link).collect()) {
            (ending::WHOLE, Some(links)) => Self { links, cut: None },
            (ending::TOO_DEEP, Some(links)) => Self { links, cut: Some(Cut::TooDeep) },
            _ => Self { links: Vec::new(), cut: Some(Cut::BadStack) },
        }
    }
}
