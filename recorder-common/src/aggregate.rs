//! The histogram that the kernel counts samples into. Each CPU has two: the program fills one
//! while userspace empties the other.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::kernel::MAX_FRAMES;

pub const CELLS: usize = 1 << 11;
pub const INDEX_SLOTS: usize = 2 * CELLS;
pub const FRAME_WORDS: usize = 1 << 15;

/// The samples of one thread at one address, or with one stack.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Cell {
    /// Covers the other parts of the key, and also the thread's name and the state of its mappings.
    /// So the names at the time of the first sample are right for all of them.
    pub hash: u64,
    pub ip: u64,
    pub pid: u32,
    pub tid: u32,
    pub first_time: u64,
    pub period: u64,
    pub count: u32,
    pub in_user_space: u32,
    /// Where the stack is in [`Histogram::frames`]. The kernel's frames come first.
    pub first_frame: u32,
    pub kernel_depth: u16,
    pub depth: u16,
    /// For waits, their `waits::State`.
    pub state: u64,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Histogram {
    pub cells_used: u32,
    pub frames_used: u32,
    /// A hash table of cell numbers, counted from 1.
    pub index: [u16; INDEX_SLOTS],
    pub cells: [Cell; CELLS],
    /// With room after the end, so that a stack can start anywhere before it.
    pub frames: [u64; FRAME_WORDS + MAX_FRAMES],
}
