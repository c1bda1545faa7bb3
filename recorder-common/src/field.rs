//! The facts about a sample that a filter can test.

use zerocopy::{Immutable, IntoBytes};

/// One 64-bit fact about a sample. Filter terms are bit ranges of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Field {
    Ip,
    Pid,
    Tid,
    Id,
    Cpu,
    Time,
    Period,
    Addr,
    PhysAddr,
    Transaction,
    /// The sample's cost: all of `PERF_SAMPLE_WEIGHT`, or the first part of the struct.
    Weight,
    /// The three packed parts of `PERF_SAMPLE_WEIGHT_STRUCT`.
    WeightParts,
    DataSource,
    CodePageSize,
    DataPageSize,
    Cgroup,
    Uid,
    Gid,
}

/// Room for every [`Field`]. A power of two, so that a mask proves an index to the verifier.
pub const FIELD_SLOTS: usize = 32;

/// A set of [`Field`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct FieldSet(u64);

impl FieldSet {
    pub const EMPTY: Self = Self(0);

    #[inline(always)]
    pub fn insert(&mut self, field: Field) {
        self.0 |= 1 << field as u8;
    }

    #[inline(always)]
    pub fn contains(self, field: Field) -> bool {
        self.0 >> field as u8 & 1 != 0
    }
}

/// The values of one sample's fields. A field that was never set is unknown.
#[derive(Clone, Debug)]
pub struct Values {
    slots: [u64; FIELD_SLOTS],
    known: u64,
}

impl Values {
    pub const UNKNOWN: Self = Self { slots: [0; FIELD_SLOTS], known: 0 };

    /// Makes every field unknown again.
    #[inline(always)]
    pub fn forget(&mut self) {
        self.known = 0;
    }

    #[inline(always)]
    pub fn set(&mut self, field: Field, value: u64) {
        self.set_slot(field as usize, value);
    }

    #[inline(always)]
    pub fn set_slot(&mut self, slot: usize, value: u64) {
        self.slots[slot % FIELD_SLOTS] = value;
        self.known |= 1 << (slot % FIELD_SLOTS);
    }

    /// The slot's value, and 1 if it is known or 0 if not.
    #[inline(always)]
    pub(crate) fn get(&self, slot: u8) -> (u64, u64) {
        let slot = usize::from(slot) % FIELD_SLOTS;
        (self.slots[slot], self.known >> slot & 1)
    }
}
