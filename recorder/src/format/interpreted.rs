//! The addresses that stand for an interpreter's frames in a call chain.
//!
//! No process can map them. Each holds a volume of names, a function of that volume and a line.

use std::ops::Range;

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
