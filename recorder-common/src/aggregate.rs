//! The histograms that the eBPF program counts samples into, for `--aggregate`. Each CPU has two:
//! the program fills one while userspace flushes the other.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::kernel::MAX_FRAMES;

pub const CELLS: usize = 1 << 11;
pub const INDEX_SLOTS: usize = 2 * CELLS;
pub const FRAME_WORDS: usize = 1 << 15;

/// The samples of one thread at one address, or with one stack.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Cell {
    /// A hash of the address, tid, state and stack, and also of the thread's name and the state of
    /// its process's mappings. So the thread name and symbols at the time of the first sample are
    /// right for all samples of the cell.
    pub hash: u64,
    pub ip: u64,
    pub pid: u32,
    pub tid: u32,
    pub first_time: u64,
    pub period: u64,
    pub count: u32,
    pub in_user_space: u32,
    /// The index of the stack's first frame in [`Histogram::frames`]. Kernel frames come first.
    pub first_frame: u32,
    pub kernel_depth: u16,
    pub depth: u16,
    /// For waits, their `waits::State`. 0 for other samples.
    pub state: u64,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Histogram {
    pub cells_used: u32,
    pub frames_used: u32,
    /// A hash table of indexes into `cells`, plus 1. An empty slot holds 0.
    pub index: [u16; INDEX_SLOTS],
    pub cells: [Cell; CELLS],
    /// The cells' stacks. The extra room lets a stack start at any index below [`FRAME_WORDS`].
    pub frames: [u64; FRAME_WORDS + MAX_FRAMES],
}
