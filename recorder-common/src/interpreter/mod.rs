//! How the frames of an interpreter get to userspace.
//!
//! Userspace enters each interpreter into a table. After a sample's native stack, the program sends
//! a [`CodeHeader`] for each code object that the ring has not carried lately, and then the [`Entry`]s
//! that refer to them. Both sides remember the same [`CODE_SLOTS`] code objects.

pub mod python;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::names::mix;
use crate::stack::PieceHeader;

/// The values of [`Interpreter::runtime`].
pub mod runtime {
    pub const PYTHON: u64 = 1;
}

/// The most entries of one stack. Python's own limit on recursion is 1000.
pub const MAX_ENTRIES: usize = 1024;
/// The most code objects that one sample may bring.
pub const MAX_NEW_CODES: usize = 256;
pub const CODE_SLOTS: usize = 4096;

/// An interpreter has one of so many places in the table, which is so many times as large.
pub const WAYS: u32 = 4;
pub const SETS: u32 = 256;

/// Longer names and paths lose their starts, and line tables their ends.
const NAME_ROOM: usize = 512;
const FILE_ROOM: usize = 1024;
const LINES_ROOM: usize = 8192;

/// Where one version of an interpreter keeps things. Each runtime has its own struct for these bytes.
pub type Layout = [u64; 4];

/// An entry of the kernel's table: the interpreter of one process and its forks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Interpreter {
    /// Where the main stack of its process starts. A fork keeps that, and an exec does not.
    pub key: u64,
    /// One of [`runtime`].
    pub runtime: u64,
    /// The address of the interpreter's global state.
    pub state: u64,
    pub layout: Layout,
}

/// The first of a key's places in the table.
#[inline(always)]
pub fn first_place(key: u64) -> u32 {
    (mix(0, key) >> 40) as u32 % SETS * WAYS
}

/// A process's memory.
pub trait Memory {
    /// Returns whether it could be filled.
    fn read(&self, address: u64, into: &mut [u8]) -> bool;

    #[inline(always)]
    fn word(&self, address: u64) -> Option<u64> {
        let mut word = 0u64;
        self.read(address, word.as_mut_bytes()).then_some(word)
    }
}

/// The outcome of moving to the next frame.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Step {
    Moved,
    Ended,
    Broken,
}

/// A frame, or the end of those that one call from C has led to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Entry {
    /// Tells its code object from any other, also from one that had its address. 0 for an end.
    pub fingerprint: u64,
    /// The offset of its instruction. For an end, an address in that call's part of the C stack.
    pub place: u64,
}

#[inline(always)]
pub fn slot_of(fingerprint: u64) -> usize {
    (fingerprint >> 32) as usize % CODE_SLOTS
}

/// Why a walk stopped, in [`PieceHeader::end`].
pub mod ending {
    pub const WHOLE: u64 = 0;
    /// The frames were being changed, or are none.
    pub const BROKEN: u64 = 1;
    pub const TOO_DEEP: u64 = 2;
}

/// The size of a string, and of each of its characters. That is 0 if it could not be read.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TextSize {
    pub bytes: u16,
    pub width: u16,
}

/// A code object. Its qualified name, its file and its line table follow.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CodeHeader {
    pub fingerprint: u64,
    pub first_line: u32,
    pub name: TextSize,
    pub file: TextSize,
    pub lines_bytes: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CodeWithTexts {
    pub code: CodeHeader,
    pub texts: [u8; NAME_ROOM + FILE_ROOM + LINES_ROOM],
}

/// The program's working memory on one CPU.
#[repr(C)]
pub struct Workspace {
    /// That of the sampled process.
    pub interpreter: Interpreter,
    /// Where the walk is.
    pub entry: Entry,
    pub python: python::Workspace,
    /// Its `address` holds the runtime's id.
    pub code_header: PieceHeader,
    pub code: CodeWithTexts,
    pub entries_header: PieceHeader,
    pub entries: [Entry; MAX_ENTRIES],
    /// The fingerprints that userspace has.
    pub sent: [u64; CODE_SLOTS],
}
