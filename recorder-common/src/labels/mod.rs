//! How the eBPF programs read labels, and the form in which they pass them on.
//!
//! A sample's labels are a list of entries, each an [`EntryHeader`] and a payload that is padded to
//! a whole word. The list is relayed with the sample. It has the form that it has in a file, except
//! that some entries are *raw*, and userspace must finish them.
//!
//! An expression is compiled to a [`path::Recipe`] for each binary and each probe site. Userspace
//! publishes a [`Location`] for each process and each site, which names the recipes that apply there.

pub mod fold;
pub mod matching;
pub mod object;
pub mod path;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use self::object::{FileLayout, SYSTEM_CALLS, SystemCall};
use crate::lengths::BUCKETS;
use crate::names::mix;

pub const MAX_LABELS: usize = 8;
/// A longer text is cut.
pub const MAX_TEXT_BYTES: usize = 1000;
/// No entry begins beyond this offset of a list. The labels that are left are unknown.
pub const MAX_LIST_BYTES: usize = 4096;
/// The most pprof labels that are read of one goroutine.
pub const MAX_GO_LABELS: u64 = 8;

/// The values of [`EntryHeader::kind`].
pub mod kind {
    pub const UNKNOWN: u8 = 0;
    /// The label has no value. For `go`, it ends the list of the goroutine's labels.
    pub const NONE: u8 = 1;
    /// These three have a word as their payload.
    pub const SIGNED: u8 = 2;
    pub const UNSIGNED: u8 = 3;
    pub const HEX: u8 = 4;
    pub const TEXT: u8 = 5;
    /// It stands for the values beyond a limit on distinct ones.
    pub const OTHER: u8 = 6;

    // The rest are raw.
    /// The process has no [`super::Location`] yet.
    pub const UNLOCATED: u8 = 16;
    /// Text whose page was not mapped in, as for a constant that the program has never read. The
    /// payload is its address and its greatest length.
    pub const UNREAD: u8 = 17;
    /// The payload is the address of a futex.
    pub const LOCK: u8 = 18;
    /// The payload is the inode number of a pipe without a path.
    pub const PIPE: u8 = 19;
    /// The payload is a [`super::object::Socket`].
    pub const SOCKET: u8 = 20;
    /// A variable of a thread other than the running one. The payload is the base for its recipe, and
    /// the recipe's number.
    pub const DEFERRED: u8 = 21;
}

/// The bits of [`EntryHeader::flags`].
pub mod flag {
    /// The entry is the name of the next one, which is one of a goroutine's labels.
    pub const KEY: u16 = 1;
    // The rest are only in raw lists.
    /// The text was longer than [`super::MAX_TEXT_BYTES`].
    pub const CUT: u16 = 2;
    /// The text has a known length, and does not end at a NUL.
    pub const COUNTED: u16 = 4;
    /// The text is in the kernel's memory.
    pub const IN_KERNEL: u16 = 8;
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct EntryHeader {
    /// The index of the `--label` flag.
    pub label: u8,
    pub kind: u8,
    pub len: u16,
    pub flags: u16,
    /// For a text that has yet to be folded, the first [`fold::State`]. Otherwise 0.
    pub fold: u16,
}

/// An entry while it is written. The verifier must see that any part of a path fits after any text.
#[repr(C)]
pub struct Entry {
    pub header: EntryHeader,
    pub payload: [u8; 1024 + 256],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct List {
    /// Room for what is sent in front of the list: a sample's raw data, or the report of a call.
    pub prefix: [u8; 80],
    pub len: u64,
    pub bytes: [u8; MAX_LIST_BYTES + size_of::<Entry>()],
}

impl List {
    pub fn entries(&self) -> &[u8] {
        self.bytes.get(..self.len as usize).unwrap_or_default()
    }
}

/// What a label is read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Origin {
    Variable,
    /// The arguments of the probe that was hit.
    Argument,
    /// The arguments of the call that the thread is in.
    CallArgument,
    Object,
    SystemCall,
    CommandLine,
    Goroutine,
    /// The label never has a value for this event.
    Nothing,
}

/// The labels of one event, or of the calls.
#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LabelSettings {
    pub count: u64,
    /// The [`Origin`] of each label.
    pub origins: [u8; MAX_LABELS],
    /// A bit for each origin among them, so that the verifier can remove the code of the others.
    pub used: u64,
    /// How many subjects `--calls` has.
    pub subjects: u64,
    /// Whether only the processes with a [`Location`] under their own pid may be read.
    pub checks_access: u64,
    pub memory: MemoryLayout,
    pub files: FileLayout,
}

impl LabelSettings {
    pub const NOTHING: Self = zerocopy::transmute!([0u8; size_of::<LabelSettings>()]);

    #[inline(always)]
    pub fn are_on(&self) -> bool {
        self.count != 0
    }

    #[inline(always)]
    pub fn has(&self, origin: Origin) -> bool {
        self.used >> origin as u8 & 1 != 0
    }
}

/// The byte offsets of the kernel's struct members that tell processes and programs apart.
#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct MemoryLayout {
    /// In `mm_struct`.
    pub code_pages: u64,
    pub code_start: u64,
    pub code_end: u64,
    pub arguments_start: u64,
    pub arguments_end: u64,
    pub program: u64,
    /// In `file`.
    pub inode: u64,
    /// In `inode`.
    pub size: u64,
    pub change_seconds: u64,
    pub change_nanoseconds: u64,
}

/// The values of [`Location::recipes`] that are no recipe's number.
pub mod recipe_number {
    /// The location does not say.
    pub const UNLOCATED: u16 = 0;
    /// There is no way to read the label.
    pub const UNKNOWN: u16 = 1;
    /// The process has no such variable.
    pub const NONE: u16 = 2;
    pub const FIRST: u16 = 3;
}

pub const MAX_RECIPES: u32 = 1024;

/// Where the labels are in a process, in a program or at a probe's site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Location {
    /// See [`key`].
    pub key: u64,
    /// Set if processes with this key differ, so that each has a location under its own pid.
    pub is_ambiguous: u64,
    /// For each label, the load bias of its binary. For a program, less the start of its code.
    pub bases: [u64; MAX_LABELS],
    pub recipes: [u16; MAX_LABELS],
}

/// The table of locations is set-associative: a key selects one of `SETS` sets of `WAYS` entries.
pub const WAYS: u32 = 4;
pub const SETS: u32 = 2048;

/// The keys of [`Location`]s. None is 0.
pub mod key {
    use super::{SETS, WAYS, mix};

    /// A fork keeps this key, and an exec changes it, as does loading or unloading code.
    #[inline(always)]
    pub fn of_process(stack_start: u64, code_pages: u64) -> u64 {
        mix(mix(1, stack_start), code_pages) | 1
    }

    #[inline(always)]
    pub fn with_pid(of_process: u64, pid: u64) -> u64 {
        mix(mix(2, of_process), pid) | 1
    }

    /// For every process of a program, from its exec on. `changed_at` is the file's ctime.
    #[inline(always)]
    pub fn of_program(size: u64, changed_at: u64, code_bytes: u64) -> u64 {
        mix(mix(mix(3, size), changed_at), code_bytes) | 1
    }

    /// `tag` is that of a cookie. Without cookies, it is the offset of the site in its page.
    #[inline(always)]
    pub fn of_site(tag: u64) -> u64 {
        mix(mix(4, 0), tag) | 1
    }

    #[inline(always)]
    pub fn of_tracepoint(subject: u64) -> u64 {
        mix(mix(5, 0), subject) | 1
    }

    /// The index of the first of the [`WAYS`] entries that can hold `key`.
    #[inline(always)]
    pub fn first_index(key: u64) -> u32 {
        (key >> 40) as u32 % SETS * WAYS
    }
}

/// What all programs share besides recipes and locations. Userspace maps this.
#[repr(C)]
pub struct Tables {
    /// The pids of processes that lacked a location, each at an index of its own modulo the length.
    pub wanted: [u64; 64],
    pub system_calls: [SystemCall; SYSTEM_CALLS],
    pub folds: fold::Table,
}

/// Where the kernel has what it knows of a thread.
#[repr(C)]
pub struct ThreadAddresses {
    /// Its `task_struct`, `mm_struct` and user registers.
    pub task: u64,
    pub address_space: u64,
    pub registers: u64,
    /// See [`key::of_process`]. It is set only for labels that need a location.
    pub key: u64,
    /// The record of the tracepoint that it has hit, or 0.
    pub record: u64,
}

/// The working memory for the labels of one sample or one call.
#[repr(C)]
pub struct Workspace {
    /// Whether the list is that of the present sample, or of a call that is going on.
    pub is_current: u64,
    pub thread: ThreadAddresses,
    /// The key of the probe's site, or 0.
    pub site: u64,
    /// Set if the thread is not the running one, so that its memory is out of reach.
    pub is_surveyed: u64,
    /// The pid, if it is surveyed or in a call.
    pub pid: u64,
    /// The thread's [`crate::waits::State`], and whether it is in the kernel.
    pub state: u64,
    pub in_kernel: u64,
    pub of_process: Location,
    pub of_site: Location,
    /// What to add to the bases of `of_process`.
    pub shift: u64,
    /// What the latest path has led to.
    pub value: u64,
    /// The state of a loop. It is kept here, where the verifier does not follow it.
    pub cursor: [u64; 3],
    /// For each label, the offset of its last entry in the list.
    pub starts: [u16; MAX_LABELS],
    /// For a call: when it began, and for each label the index of its value's [`ValueCounts`].
    pub began: u64,
    pub value_slots: [u16; MAX_LABELS],
    pub progress: matching::Progress,
    pub list: List,
}

/// How many threads can have the labels of a call at once.
pub const MAX_LABELLED_CALLS: u32 = 2048;

/// The calls of one subject that have one value of one label. Userspace maps this.
#[repr(C)]
pub struct ValueCounts {
    /// 0 while the slot is free.
    pub hash: u64,
    pub subject: u64,
    /// The latest process with this value, in which a raw entry can be finished.
    pub pid: u64,
    /// As in [`crate::calls::CallCounts::lengths`].
    pub lengths: [[u64; 2]; BUCKETS],
    pub entry: [u64; 127],
}

/// How the slots of one label's [`ValueCounts`] are used.
pub mod value_slots {
    use crate::calls::MAX_SUBJECTS;

    /// The calls are counted for this many values of each label.
    pub const MAX_VALUES: u64 = 500;
    /// A hash table of this many slots comes first.
    pub const HASHED: u32 = 1024;
    pub const PROBES: u32 = 16;
    /// Then come a slot for each subject's other values, and one for its unknown ones.
    pub const OTHER: u32 = HASHED;
    pub const UNKNOWN: u32 = OTHER + MAX_SUBJECTS;
    /// The `hash` of this slot counts the values.
    pub const USED: u32 = UNKNOWN + MAX_SUBJECTS;
    pub const PER_LABEL: u32 = USED + 1;
}
