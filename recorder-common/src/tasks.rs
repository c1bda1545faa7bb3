//! What the eBPF programs read of any task, not only of the running one.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most words at the start of `pt_regs` that hold user registers or the number of a system call,
/// on any architecture.
pub const REGISTER_WORDS: usize = 36;

/// What it takes to read the user stack of a thread that is off its CPU.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct UserState {
    /// The top of the process's main stack, and the address of the thread's thread-local storage.
    pub main_stack_top: u64,
    pub thread_pointer: u64,
    pub registers: [u64; REGISTER_WORDS],
}

/// The byte offsets that lead to a task's ids.
#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PidLayout {
    /// In `task_struct`.
    pub own_pid: u64,
    pub leader: u64,
    /// In `struct pid`, which ends with a number for each level of pid namespace.
    pub level: u64,
    pub numbers: u64,
    pub number_bytes: u64,
}
