//! How the frames of an interpreter get to userspace.
//!
//! Userspace enters each interpreter into a table, with the struct offsets of its version. After a
//! sample's native stack, the program sends a [`CodeHeader`] for each code object that it has not
//! recently sent through that ring, and then an [`Entry`] for each frame. Both sides keep the same
//! cache of [`CODE_SLOTS`] code objects for each ring.

mod code;
pub mod php;
pub mod python;
pub mod ruby;
mod words;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

pub use code::{CodeHeader, CodeSource, CodeWithTexts, MAX_TABLE_BYTES, TextSize};

use crate::names::mix;
use crate::stack::PieceHeader;

/// The values of [`Interpreter::runtime`].
pub mod runtime {
    pub const PYTHON: u64 = 1;
    pub const RUBY: u64 = 2;
    pub const PHP: u64 = 3;
}

/// The most entries of one stack. Python's own limit on recursion is 1000.
pub const MAX_ENTRIES: usize = 1024;
/// The most code objects that are sent for one sample.
pub const MAX_NEW_CODES: usize = 256;
pub const CODE_SLOTS: usize = 4096;

/// The table of interpreters is set-associative: a key selects one of [`SETS`] sets, each of `WAYS`
/// entries.
pub const WAYS: u32 = 4;
pub const SETS: u32 = 256;

/// The most steps of the search for a thread's frames.
pub const MAX_SEARCH_STEPS: usize = 4096;

/// The struct offsets of one version of an interpreter. Each runtime reads these bytes as a struct
/// of its own, such as [`python::Layout`].
pub type Layout = [u64; 5];

/// An entry of the kernel's table: the interpreter of one process and its forks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Interpreter {
    /// The address where the process's main stack starts. A fork keeps it, and an exec changes it.
    pub key: u64,
    /// One of [`runtime`].
    pub runtime: u64,
    /// The address of the interpreter's global state.
    pub state: u64,
    pub layout: Layout,
}

/// The index of the first of the [`WAYS`] table entries that can hold `key`.
#[inline(always)]
pub fn first_index(key: u64) -> u32 {
    (mix(0, key) >> 40) as u32 % SETS * WAYS
}

/// A process's memory.
pub trait Memory {
    /// Returns whether all of `into` could be read.
    fn read(&self, address: u64, into: &mut [u8]) -> bool;

    #[inline(always)]
    fn word(&self, address: u64) -> Option<u64> {
        let mut word = 0u64;
        self.read(address, word.as_mut_bytes()).then_some(word)
    }
}

impl<M: Memory + ?Sized> Memory for &M {
    #[inline(always)]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        (**self).read(address, into)
    }
}

/// The thread whose frames are read.
#[derive(Clone, Copy)]
pub struct Thread {
    /// The address of its thread-local storage.
    pub pointer: u64,
    pub is_main: bool,
}

/// Follows a thread's frames through its process's memory, in steps of bounded work. The memory is not
/// trusted: it can hold anything. The eBPF program runs this for samples, and userspace for threads
/// that are blocked.
pub trait FrameReader: FromZeros {
    /// Starts the search for the thread's frames.
    fn begin(&mut self, memory: &impl Memory, interpreter: &Interpreter, thread: Thread);

    fn search(&mut self, memory: &impl Memory) -> Search;

    /// Reads the next entry, once the search has found the frames. `out` must be as the previous step
    /// left it.
    fn step(&mut self, memory: &impl Memory, out: &mut Reading) -> Step;

    /// Fills in the rest of [`Reading::code`], which is needed only for a new code object.
    fn locate_code(&mut self, _memory: &impl Memory, _code: &mut CodeSource) {}
}

/// The outcome of one step of the search for a thread's frames.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Search {
    GoOn,
    Found,
    /// The thread runs no interpreted code.
    Exhausted,
}

/// The outcome of moving to the next frame.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Step {
    Moved,
    /// The step has given no entry, but more may follow.
    Skipped,
    Ended,
    Broken,
}

/// What a step has read.
#[derive(FromZeros)]
#[repr(C)]
pub struct Reading {
    pub entry: Entry,
    pub code: CodeSource,
}

/// An interpreted frame, or an end marker. A marker follows the frames that one call from C into
/// the interpreter has led to, and so shows which native frame runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Entry {
    /// A hash of the frame's code object and its contents, so that a new code object at the address
    /// of a freed one is not mistaken for it. 0 for an end marker.
    pub fingerprint: u64,
    /// The offset of the frame's current instruction. For an end marker, an address in the part of
    /// the C stack that belongs to the call from C, or 0 if none is known.
    pub place: u64,
}

impl Entry {
    /// An end marker without an address.
    pub const END: Self = Self { fingerprint: 0, place: 0 };
}

/// The slot of a code object in the cache of those that were sent.
#[inline(always)]
pub fn slot_of(fingerprint: u64) -> usize {
    (fingerprint >> 32) as usize % CODE_SLOTS
}

/// Why a walk over the frames stopped. The values of [`PieceHeader::end`].
pub mod ending {
    pub const WHOLE: u64 = 0;
    /// The frames were being changed, or the memory that was read holds no valid frames.
    pub const BROKEN: u64 = 1;
    pub const TOO_DEEP: u64 = 2;
}

/// The program's working memory for interpreted frames, on one CPU.
#[repr(C)]
pub struct Workspace {
    /// The interpreter of the sampled process.
    pub interpreter: Interpreter,
    /// How far the search for the sampled thread's frames has got.
    pub progress: u64,
    pub reading: Reading,
    pub python: python::Workspace,
    pub ruby: ruby::Workspace,
    pub php: php::Reader,
    /// The header that is sent with `code`. Its `address` holds the runtime's id.
    pub code_header: PieceHeader,
    pub code: CodeWithTexts,
    pub entries_header: PieceHeader,
    pub entries: [Entry; MAX_ENTRIES],
    /// The fingerprints of the code objects that userspace has cached, by [`slot_of`].
    pub sent: [u64; CODE_SLOTS],
}
