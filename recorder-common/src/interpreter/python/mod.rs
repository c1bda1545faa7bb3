//! Finds a thread's frames in CPython's memory. The eBPF program and userspace both run this.

mod reader;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use reader::Reader;

const THREAD_SLOTS: usize = 256;

/// The byte offsets of struct members in one version of CPython.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Layout {
    /// In `_PyRuntime`.
    pub first_interpreter: u32,
    /// In `PyInterpreterState`.
    pub next_interpreter: u32,
    pub first_thread: u32,
    /// In `PyThreadState`. The member at `activation` points to a `_PyCFrame` on the C stack. Only 3.11
    /// and 3.12 have one, and otherwise the offset is 0.
    pub thread_id: u16,
    pub activation: u16,
    /// In the activation, or else in `PyThreadState`.
    pub current_frame: u16,
    /// In a frame.
    pub code: u16,
    pub caller: u16,
    pub instruction: u16,
    /// The byte in a frame that shows where a call from C began: `owner` from 3.12 on, and the flag
    /// `is_entry` in 3.11. An offset that does not apply is 0. Before 3.11, every call is from C.
    pub owner: u8,
    pub entry_flag: u8,
    /// In a code object. Its name is not qualified before 3.11.
    pub first_line: u16,
    pub name: u16,
    pub file: u16,
    pub lines: u16,
    /// The size of a code object, after which its instructions lie from 3.11 on.
    pub code_size: u16,
    /// The second number of the version.
    pub minor: u16,
    /// Where the characters start in a string object that is ASCII. In any other string they start
    /// at `wide_text`, which is 16 bytes later, or 24 in 3.11.
    pub ascii_text: u8,
    pub wide_text: u8,
}

/// The program's working memory for Python, on one CPU.
#[repr(C)]
pub struct Workspace {
    pub reader: Reader,
    /// A cache for recently sampled threads.
    pub threads: [KnownThread; THREAD_SLOTS],
}

/// The outcome of the last search for a thread's state.
#[repr(C)]
pub struct KnownThread {
    /// A hash that identifies the thread.
    pub tag: u64,
    /// The address of its `PyThreadState`, or 0 if it had none.
    pub state: u64,
    /// If it had none, see [`Reader::settled`].
    pub settled: u64,
}
