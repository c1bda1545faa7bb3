//! What the programs that run on probes share with userspace, apart from the table of calls.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::tasks::{PidLayout, UserState};

/// Controls the programs of one set of probes. Userspace maps this.
#[repr(C)]
pub struct ProbeControl {
    pub is_on: u64,
    /// Set if even the probes of single processes fire for tasks outside the target, so that the
    /// programs must look each task up in `MEMBERS`.
    pub checks_members: u64,
    /// Which probes are in force: those that all processes share, or those of single processes. Both
    /// are attached while one kind replaces the other.
    pub is_shared: u64,
    /// For `--calls`: the index of the subject that the probes belong to.
    pub subject: u64,
    pub hits: u64,
    /// Set once a task outside the target has hit a shared probe.
    pub has_bystander: u64,
    /// Whether the probe that stops a command at its entry point is yet to fire.
    pub holds_command: u64,
}

/// In `MEMBERS`, the key of a process that a member has forked is its pid in the initial namespace
/// with this bit set. See also [`crate::waits::WHOLE_PROCESS`].
pub const FORKED_MEMBER: u64 = 1 << 33;

/// The byte offsets of the members of `task_struct` that the programs read.
#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ProbeSettings {
    pub pids: PidLayout,
    /// The pid in the initial namespace.
    pub global_pid: u64,
    pub state: u64,
    pub exit_state: u64,
    pub on_cpu: u64,
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
}

pub const SURVEYED_WORDS: usize = 64;

/// Controls the iterator that lists threads. Userspace maps this.
#[repr(C)]
pub struct SurveyControl {
    /// The nesting level of the recorder's pid namespace. The iterator sets it.
    pub namespace_level: u64,
    /// A bit for each pid modulo their number: whether to list the threads of that process.
    pub pids: [u64; SURVEYED_WORDS],
    pub thread: ListedThread,
}

/// A thread, as the iterator lists it.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ListedThread {
    /// The address of its `task_struct`.
    pub task: u64,
    pub pid: u32,
    pub tid: u32,
    pub is_on_cpu: u32,
    pub is_runnable: u32,
    /// How often it has left its CPU.
    pub switches: u64,
    /// If it is on a CPU, this is of when it last entered the kernel.
    pub user: UserState,
}
