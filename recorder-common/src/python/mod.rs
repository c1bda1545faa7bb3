//! How the frames of a CPython thread get to userspace.
//!
//! Userspace enters each interpreter into a table. After a sample's native stack, the program sends
//! a [`Code`] for each code object that the ring has not carried lately, and then the [`Entry`]s
//! that refer to them. Both sides remember the same [`CODE_SLOTS`] code objects.

mod reader;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use reader::{Memory, Reader, Search, Step};

use crate::names::mix;
use crate::stack::PieceHeader;

/// Of one stack. Python's own limit on recursion is 1000.
pub const MAX_ENTRIES: usize = 1024;
/// How many thread states are looked through for a thread's.
pub const MAX_THREADS: usize = 4096;
/// That one sample may bring.
pub const MAX_NEW_CODES: usize = 256;
pub const CODE_SLOTS: usize = 4096;
const THREAD_SLOTS: usize = 256;

/// An interpreter has one of so many places in the table, which is so many times as large.
pub const WAYS: u32 = 4;
pub const SETS: u32 = 256;

/// Longer names and paths lose their starts, and line tables their ends.
const NAME_ROOM: usize = 512;
const FILE_ROOM: usize = 1024;
const LINES_ROOM: usize = 8192;

/// Where one version of CPython keeps things, as byte offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Layout {
    /// In `_PyRuntime`.
    pub first_interpreter: u32,
    /// In an interpreter's state.
    pub next_interpreter: u32,
    pub first_thread: u32,
    /// In a thread's state. `activation` leads to a struct on the C stack, and is 0 from 3.13 on.
    pub thread_id: u16,
    pub activation: u16,
    /// In the activation, or without one in the thread's state.
    pub current_frame: u16,
    /// In a frame.
    pub code: u16,
    pub caller: u16,
    /// Of the byte that tells where a call from C began: the owner, or else a flag.
    pub owner: u16,
    pub entry_flag: u16,
    /// In a code object.
    pub first_line: u16,
    pub instructions: u16,
    /// In a string of ASCII. Any other starts 16 bytes later, or in 3.11 24.
    pub ascii_text: u8,
    pub wide_text: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Interpreter {
    /// Where the main stack of its process starts. A fork keeps that, and an exec does not.
    pub key: u64,
    /// The address of `_PyRuntime`.
    pub runtime: u64,
    pub layout: Layout,
}

/// The first of a key's places in the table.
#[inline(always)]
pub fn first_place(key: u64) -> u32 {
    (mix(0, key) >> 40) as u32 % SETS * WAYS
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
pub struct Code {
    pub fingerprint: u64,
    pub first_line: u32,
    pub name: TextSize,
    pub file: TextSize,
    pub lines_bytes: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CodeWithTexts {
    pub code: Code,
    pub texts: [u8; NAME_ROOM + FILE_ROOM + LINES_ROOM],
}

/// The program's working memory on one CPU.
#[repr(C)]
pub struct Workspace {
    pub reader: Reader,
    pub code_header: PieceHeader,
    pub code: CodeWithTexts,
    pub entries_header: PieceHeader,
    pub entries: [Entry; MAX_ENTRIES],
    /// The fingerprints that userspace has.
    pub sent: [u64; CODE_SLOTS],
    /// For threads that were sampled lately: a tag, and the address of their state.
    pub threads: [[u64; 2]; THREAD_SLOTS],
}
