//! Finds a thread's frames in CPython's memory. The eBPF program and userspace both run this.

mod reader;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use reader::{Reader, Search};

/// How many thread states are searched for a thread's.
pub const MAX_THREADS: usize = 4096;
const THREAD_SLOTS: usize = 256;

/// Where one version of CPython keeps things, as byte offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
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

/// The program's working memory on one CPU.
#[repr(C)]
pub struct Workspace {
    pub reader: Reader,
    /// For threads that were sampled lately: a tag, and the address of their state.
    pub threads: [[u64; 2]; THREAD_SLOTS],
}
