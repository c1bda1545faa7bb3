//! The structures that userspace hands to the eBPF program, and those it reads back.

use zerocopy::{Immutable, IntoBytes};

use crate::aggregate::Cell;
use crate::calls::Following;
use crate::field::{FIELD_SLOTS, Facts, FieldSet, Values};
use crate::files::{FileLayout, UnknownFile};
use crate::labels::LabelSettings;
use crate::names::{KNOWN_INSTRUCTIONS, KnownInstruction, ScanBounds};
use crate::stack::{Extent, Piece, SLOTS, TaskLayout};

/// One more than the kernel's default limit on frames, so a full buffer shows that the limit was
/// raised.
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
    /// The [`crate::field::Field`], as a number.
    pub slot: u64,
    pub byte_offset: u64,
    /// The bits of the word at that offset which belong to the field.
    pub mask: u64,
}

/// What the program does for one event, and how it obtains the fields that the filter tests. It is
/// read-only data, so the verifier removes the code for everything that is switched off.
#[derive(Clone, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Settings {
    pub architecture: Architecture,
    pub delivery: Delivery,
    /// Whether the kernel frames, and the user frames, are part of a histogram cell's key.
    pub counts_kernel_frames: u64,
    pub counts_user_frames: u64,
    /// Whether kept samples come with a copy of their user stack.
    pub copies_stacks: u64,
    /// Whether interpreted frames are sent with the copy of the stack.
    pub reads_interpreters: u64,
    /// Whether the kernel lets the program call `bpf_get_stack`. For a precise event it may not.
    pub may_walk_stacks: u64,
    /// Whether the recording's user stacks come from a walk of frame pointers.
    pub walks_user_stacks: u64,
    /// Fields taken from the context or from a helper.
    pub direct: FieldSet,
    /// Fields read from the `perf_sample_data` that the kernel prepared, as they have no helper.
    pub prepared: [PreparedField; FIELD_SLOTS],
    pub prepared_len: u64,
    /// The device and inode of the recorder's pid namespace. Zeros for the initial one.
    pub pid_namespace: [u64; 2],
    /// Whether the filter is a [`crate::live::LiveFilter`].
    pub is_changeable: u64,
    /// The facts that the filter tests. For a changeable filter, all that it may ever test.
    pub tested: Tested,
    /// How many frames a recorded stack has at most.
    pub max_stack: u64,
    /// What `--calls` follows. If anything, samples outside those calls are dropped.
    pub following: Following,
    pub changes: ChangeLayout,
    pub task: TaskLayout,
    pub files: FileLayout,
    pub labels: LabelSettings,
}

/// A filter's facts, grouped by what they depend on: the thread's name, the sampled code, the whole
/// stack, or the path of the cgroup.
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

    /// Whether any of the facts depends on a process's mappings.
    pub fn needs_mappings(&self) -> bool {
        !(self.code | self.stack).is_empty()
    }
}

/// The byte offsets of the kernel's struct members that show whether a process's mappings may have
/// changed.
#[derive(Clone, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct ChangeLayout {
    /// In `task_struct`.
    pub start_time: u64,
    pub address_space: u64,
    pub exec_count: u64,
    /// In `vm_area_struct`.
    pub mapping_flags: u64,
    /// In `mm_struct`: the count of how often its lock was taken for writing. 0 before Linux 6.4,
    /// which has no such count.
    pub lock_sequence: u64,
    /// In `perf_event`: the flags of its attr.
    pub event_flags: u64,
    /// The way from a map of events to their rings: the entries in `bpf_array`, the ring in
    /// `perf_event`, and in `perf_buffer` its head and its count of lost records.
    pub map_entries: u64,
    pub ring: u64,
    pub ring_head: u64,
    pub ring_losses: u64,
    /// Not an offset: the number of possible CPUs, or 0 if that is over [`MAX_WATCHED_RINGS`].
    pub side_band_rings: u64,
}

/// The most side-band rings that the program looks at for one sample.
pub const MAX_WATCHED_RINGS: u64 = 64;

impl ChangeLayout {
    pub const UNKNOWN: Self = Self {
        start_time: 0,
        address_space: 0,
        exec_count: 0,
        mapping_flags: 0,
        lock_sequence: 0,
        event_flags: 0,
        map_entries: 0,
        ring: 0,
        ring_head: 0,
        ring_losses: 0,
        side_band_rings: 0,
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
        following: Following::NOTHING,
        changes: ChangeLayout::UNKNOWN,
        task: TaskLayout::UNKNOWN,
        files: FileLayout::UNKNOWN,
        labels: LabelSettings::NOTHING,
    };

    /// Whether the program only tests numbers.
    pub fn is_plain(&self) -> bool {
        !self.has_names()
            && self.delivery != Delivery::Aggregated
            && self.copies_stacks == 0
            && !self.following.is_on()
            && !self.labels.are_on()
    }

    /// Whether the program looks through the words of user stacks for a `stack` term.
    #[inline(always)]
    pub fn scans_stacks(&self) -> bool {
        !self.tested.stack.is_empty() && self.task.address_space != 0
    }

    /// Whether the program looks anything up in the name tables.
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
    /// Odd while the program is updating a histogram.
    pub sequence: u64,
    /// The CPU's position among the sampled CPUs, from 1, or 0 if it is not sampled. Userspace sets
    /// it.
    pub rank: u64,
    /// Set once this CPU has sent a miss wakeup, and cleared by userspace. It limits the wakeups,
    /// which take a lock that all CPUs share.
    pub has_signalled_miss: u64,
    /// The summed period of the samples in `lost`.
    pub lost_period: u64,
}

/// How a kept sample reaches userspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u64)]
pub enum Delivery {
    /// The event writes it.
    Direct,
    /// The program has a second event, the relay, write it, with the period and the data address as
    /// raw data. Only the relay asks for stacks, so the stacks of dropped samples are never walked.
    Relayed,
    /// The program counts it in a histogram, or relays it if that is not possible.
    Aggregated,
}

/// The program's working memory on one CPU.
#[repr(C)]
pub struct Scratch {
    pub values: Values,
    /// The number of the clause that dropped the latest sample, or [`crate::calls::OUTSIDE_CALLS`].
    pub failed_clause: u32,
    /// Set if the sample is kept only because its thread may be in a call.
    pub is_call_uncertain: u32,
    /// Room for a kernel stack and a user stack.
    pub frames: [u64; 2 * MAX_FRAMES],
    /// The sample's key in a histogram, and its slot in that histogram's index.
    pub key: Cell,
    pub slot: u64,
    /// How many of `frames` a walk for a `stack` term has filled.
    pub depth: u64,
    /// The [`crate::names::List`] of mappings in which stack addresses are looked up.
    pub mappings: u64,
    /// Whether a name was missing from the tables.
    pub missed_name: u64,
    /// The name tables' [`crate::names::GENERATION`] before the lookups.
    pub generation: u64,
    /// The version of a changeable filter when the program began on this sample.
    pub filter_version: u64,
    /// For a changeable filter, the facts to look up for this sample.
    pub tested: Tested,
    /// The facts about the stack that cannot be ruled out.
    pub possible: Facts,
    /// The file of the sampled instruction, and the offset in it.
    pub unknown_file: UnknownFile,
    pub file_offset: u64,
    /// See [`CpuState::rank`].
    pub rank: u64,
    /// For turning a pointer into a number.
    pub address: u64,
    pub known_instructions: [KnownInstruction; KNOWN_INSTRUCTIONS],
    pub scan_bounds: ScanBounds,
    pub extent: Extent,
    pub piece: Piece,
    /// [`crate::stack::PieceHeader::unread`] for the stack range that is being sent.
    pub unread: [u64; SLOTS / 64],
}
