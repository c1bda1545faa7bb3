//! The structures that userspace hands to the eBPF program, and those it reads back.

use zerocopy::{Immutable, IntoBytes};

use crate::aggregate::Cell;
use crate::calls::Following;
use crate::field::{FIELD_SLOTS, Facts, FieldSet, Values};
use crate::files::{FileLayout, UnknownFile};
use crate::names::Hulls;
use crate::stack::{Extent, Piece, SLOTS, TaskLayout};

/// One more than the kernel's default limit, so that a full buffer shows a higher limit.
pub const MAX_FRAMES: usize = 128;

/// Selects the layout of the program's context, so that one object serves both architectures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u64)]
pub enum Architecture {
    X86_64,
    Aarch64,
}

/// Where a field lies in the kernel's `perf_sample_data`.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct PreparedField {
    pub slot: u64,
    pub byte_offset: u64,
    /// The bits of the word at that offset which belong to the field.
    pub mask: u64,
}

/// How the program obtains the fields that its filter tests. It is read-only data, so the verifier
/// removes the code for everything that is switched off.
#[derive(Clone, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Settings {
    pub architecture: Architecture,
    pub delivery: Delivery,
    /// Whether each half of the stack is a part of what samples are counted by.
    pub counts_kernel_frames: u64,
    pub counts_user_frames: u64,
    /// Whether kept samples come with a copy of their user stack.
    pub copies_stacks: u64,
    /// Whether interpreted frames come with that.
    pub reads_interpreters: u64,
    /// Whether the kernel lets the program walk a stack, which for a precise event it may not.
    pub may_walk_stacks: u64,
    /// Whether the user stack's frame pointers are what the recording goes by.
    pub walks_user_stacks: u64,
    /// Fields taken from the context or from a helper.
    pub direct: FieldSet,
    /// Fields taken from the sample that the kernel prepared.
    pub prepared: [PreparedField; FIELD_SLOTS],
    pub prepared_len: u64,
    /// The device and inode of the recorder's pid namespace. Zeros for the initial one.
    pub pid_namespace: [u64; 2],
    /// Whether the filter is a [`crate::live::LiveFilter`].
    pub is_changeable: u64,
    /// If it is, all that it may come to test.
    pub tested: Tested,
    /// How many frames a recorded stack has at most.
    pub max_stack: u64,
    /// Unless it is nothing, samples outside these are dropped.
    pub following: Following,
    pub changes: ChangeLayout,
    pub task: TaskLayout,
    pub files: FileLayout,
}

/// The facts that depend on the thread's name, on the sampled code, on the whole stack, and on the
/// path of the cgroup.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Tested {
    pub comm: Facts,
    pub code: Facts,
    pub stack: Facts,
    pub cgroup: Facts,
}

impl Tested {
    pub const NOTHING: Self =
        Self { comm: Facts::NONE, code: Facts::NONE, stack: Facts::NONE, cgroup: Facts::NONE };

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.comm.is_empty()
            && self.code.is_empty()
            && self.stack.is_empty()
            && self.cgroup.is_empty()
    }

    /// Whether it takes knowing what a process maps.
    pub fn needs_mappings(&self) -> bool {
        !(self.code | self.stack).is_empty()
    }
}

/// Where the kernel keeps what tells that a process's table is stale, as byte offsets.
#[derive(Clone, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct ChangeLayout {
    /// In `task_struct`.
    pub start_time: u64,
    pub address_space: u64,
    pub exec_count: u64,
    /// In `vm_area_struct`.
    pub mapping_flags: u64,
    /// In `mm_struct`: how often its lock was taken for writing. 0 before Linux 6.4.
    pub lock_sequence: u64,
    /// In `perf_event`: the flags of its attr.
    pub event_flags: u64,
}

impl ChangeLayout {
    pub const UNKNOWN: Self = Self {
        start_time: 0,
        address_space: 0,
        exec_count: 0,
        mapping_flags: 0,
        lock_sequence: 0,
        event_flags: 0,
    };
}

impl Settings {
    pub const NOTHING: Self = Self {
        architecture: Architecture::X86_64,
        delivery: Delivery::Direct,
        counts_kernel_frames: 0,
        counts_user_frames: 0,
        copies_stacks: 0,
        reads_interpreters: 0,
        may_walk_stacks: 0,
        walks_user_stacks: 0,
        direct: FieldSet::EMPTY,
        prepared: [PreparedField { slot: 0, byte_offset: 0, mask: 0 }; FIELD_SLOTS],
        prepared_len: 0,
        pid_namespace: [0; 2],
        is_changeable: 0,
        tested: Tested::NOTHING,
        max_stack: 0,
        following: Following::Nothing,
        changes: ChangeLayout::UNKNOWN,
        task: TaskLayout::UNKNOWN,
        files: FileLayout::UNKNOWN,
    };

    /// Whether the program only tests numbers.
    pub fn is_plain(&self) -> bool {
        !self.has_names()
            && self.delivery != Delivery::Aggregated
            && self.copies_stacks == 0
            && self.following == Following::Nothing
    }

    /// Whether the program looks through the words of user stacks for a `stack` term.
    #[inline(always)]
    pub fn scans_stacks(&self) -> bool {
        !self.tested.stack.is_empty() && self.task.address_space != 0
    }

    /// Whether the program looks anything up in the tables of names.
    #[inline(always)]
    pub fn has_names(&self) -> bool {
        !self.tested.is_empty()
    }
}

/// One event's counters on one CPU. Each has a cache line to itself.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct CpuState {
    /// The samples that the filter dropped, and their summed period.
    pub filtered: u64,
    pub filtered_period: u64,
    /// The kept samples that could not be relayed.
    pub lost: u64,
    /// Which of the CPU's two histograms is being filled. Userspace sets it.
    pub half: u64,
    /// Odd while the program is at work on a histogram.
    pub sequence: u64,
    /// The CPU's place among those that are sampled, counted from 1. Userspace sets it.
    pub rank: u64,
    /// Set once the CPU has woken userspace, which clears it. Waking takes a lock that all share.
    pub has_signalled_miss: u64,
    /// The summed period of the lost ones.
    pub lost_period: u64,
}

/// How a kept sample reaches userspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u64)]
pub enum Delivery {
    /// The event writes it.
    Direct,
    /// The program has a second event write it, with the period and the data address as its raw
    /// data. Only that event asks for stacks, so those of dropped samples are never walked.
    Relayed,
    /// The program counts it in a histogram, or else relays it.
    Aggregated,
}

/// The program's working memory on one CPU.
#[repr(C)]
pub struct Scratch {
    pub values: Values,
    /// The reason for the latest drop.
    pub failed_clause: u32,
    /// Room for both halves of a stack.
    pub frames: [u64; 2 * MAX_FRAMES],
    pub key: Cell,
    pub slot: u64,
    pub depth: u64,
    pub mappings: u64,
    /// Whether a name was missing from the tables.
    pub saw_unknown: u64,
    pub generation: u64,
    /// Of a filter that can be changed, as it was when the sample was taken up.
    pub filter_version: u64,
    pub tested: Tested,
    /// The facts about the stack that cannot be ruled out.
    pub possible: Facts,
    /// The file of the sampled instruction, and the offset in it.
    pub unknown_file: UnknownFile,
    pub file_offset: u64,
    /// See [`CpuState::rank`].
    pub rank: u64,
    pub hulls: Hulls,
    pub extent: Extent,
    pub piece: Piece,
    /// Of the stretch that is being sent.
    pub unread: [u64; SLOTS / 64],
}
