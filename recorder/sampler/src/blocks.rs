//! The set of the sampled blocks that are not freed yet, so that only their frees fire a probe.
//!
//! A block hashes to a bucket, whose mask says which of its slots are taken. The masks take 64 KiB,
//! and nearly every `free` needs no more than one of them. The slots are stored level by level, so
//! that the pages of the higher levels are touched only in a very large heap.

use core::sync::atomic::{AtomicBool, AtomicU16, AtomicUsize, Ordering};

const BUCKET_BITS: u32 = 15;
const LEVELS: usize = 15;
/// Set for good in the mask of a bucket that was full. Any block of that bucket may then be sampled.
const OVERFLOWED: u16 = 1 << LEVELS;

/// Set once a block has been added, so that a process that was never recorded reads no mask.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);
static MASKS: [AtomicU16; 1 << BUCKET_BITS] = [const { AtomicU16::new(0) }; _];
/// Addresses are inverted, so that a leak checker or a garbage collector takes none for a reference.
static SLOTS: [[AtomicUsize; 1 << BUCKET_BITS]; LEVELS] =
    [const { [const { AtomicUsize::new(0) }; _] }; _];

#[inline(always)]
fn bucket_of(block: usize) -> usize {
    block.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - BUCKET_BITS)
}

/// A quick test, which is true of every block in the set and of few others.
#[inline(always)]
pub fn may_have(block: usize) -> bool {
    IS_IN_USE.load(Ordering::Relaxed) && MASKS[bucket_of(block)].load(Ordering::Relaxed) != 0
}

/// The program hands a block to whichever thread frees it, which orders these stores before that free.
pub fn add(block: usize) {
    if !IS_IN_USE.load(Ordering::Relaxed) {
        IS_IN_USE.store(true, Ordering::Relaxed);
    }
    let bucket = bucket_of(block);
    let take_lowest = |mask: u16| Some(mask | mask.wrapping_add(1));
    let (Ok(before) | Err(before)) =
        MASKS[bucket].try_update(Ordering::Acquire, Ordering::Relaxed, take_lowest);
    if let Some(level) = SLOTS.get(before.trailing_ones() as usize) {
        level[bucket].store(!block, Ordering::Relaxed);
    }
}

/// Returns whether the block may have been in the set.
pub fn remove(block: usize) -> bool {
    let bucket = bucket_of(block);
    let mask = MASKS[bucket].load(Ordering::Relaxed);
    for level in (0..LEVELS).take_while(|level| mask >> level != 0) {
        if SLOTS[level][bucket].load(Ordering::Relaxed) == !block {
            SLOTS[level][bucket].store(0, Ordering::Relaxed);
            MASKS[bucket].fetch_and(!(1 << level), Ordering::Release);
            return true;
        }
    }
    mask & OVERFLOWED != 0
}
