//! An interpreter's frames: as they travel beside a sample, and as addresses in its call chain.
//!
//! No process can map those addresses. Each holds a volume of names, a function of that volume and
//! a line.

use std::ops::Range;
use std::sync::Arc;

use recorder_common::interpreter::{Entry, ending};

use super::note::Cut;

const TAG: u64 = 0x70 << 56;
const LINE_BITS: u32 = 20;
const VOLUME_SHIFT: u32 = 40;

/// Once one is full, the functions are numbered anew in the next.
pub type Volume = u16;

/// In every volume, it stands for frames that could not be read.
pub const MISSING: u32 = 0;

#[inline(always)]
pub fn is_interpreted(address: u64) -> bool {
    address >> 56 == TAG >> 56
}

pub fn is_missing(address: u64) -> bool {
    is_interpreted(address) && offsets_of(MISSING).contains(&(address % (1 << VOLUME_SHIFT)))
}

/// An offset in the volume's DSO is an address less the first of these.
pub fn addresses_of(volume: Volume) -> Range<u64> {
    let start = TAG | u64::from(volume) << VOLUME_SHIFT;
    start..start + (1 << VOLUME_SHIFT)
}

/// One for each line. The first stands for a line that is not known.
pub fn offsets_of(function: u32) -> Range<u64> {
    u64::from(function) << LINE_BITS..u64::from(function + 1) << LINE_BITS
}

/// An interpreted function.
pub trait Code: std::fmt::Debug + Send + Sync {
    /// Tells it from any other, also from one that had its address.
    fn fingerprint(&self) -> u64;

    /// `None` if it could not be read.
    fn name(&self) -> Option<&str>;

    fn file(&self) -> Option<&str>;

    fn line_at(&self, instruction: u64) -> Option<u32>;

    /// Whether its frames are the interpreter's own, which the program's author would not know.
    fn is_hidden(&self) -> bool {
        false
    }
}

#[derive(Clone, Debug)]
pub enum Link {
    /// With the offset of its instruction.
    Frame(Arc<dyn Code>, u64),
    /// The frames since the last of these run in the native frame that holds this address.
    End(u64),
}

#[derive(Clone, Debug, Default)]
pub struct InterpretedStack {
    /// From the innermost on.
    pub links: Vec<Link>,
    /// Why more are missing, if any are.
    pub cut: Option<Cut>,
}

impl InterpretedStack {
    /// Nothing of a broken chain is to be trusted.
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
