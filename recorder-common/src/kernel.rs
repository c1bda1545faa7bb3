//! The structures that userspace hands to the eBPF program, and those it reads back.

use zerocopy::{Immutable, IntoBytes};

use crate::field::{FIELD_SLOTS, FieldSet};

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
    /// Fields taken from the context or from a helper.
    pub direct: FieldSet,
    /// Fields taken from the sample that the kernel prepared.
    pub prepared: [PreparedField; FIELD_SLOTS],
    pub prepared_len: u64,
}

impl Settings {
    pub const NOTHING: Self = Self {
        architecture: Architecture::X86_64,
        direct: FieldSet::EMPTY,
        prepared: [PreparedField { slot: 0, byte_offset: 0, mask: 0 }; FIELD_SLOTS],
        prepared_len: 0,
    };
}

/// What one event's filter dropped on one CPU. Each has a cache line to itself.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct DropCounters {
    pub samples: u64,
    pub period: u64,
    padding: [u64; 6],
}
