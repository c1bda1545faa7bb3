//! The values of a sample that a filter can test: numeric fields, and the facts about its names.

use zerocopy::{Immutable, IntoBytes};

/// One 64-bit value of a sample. Each filter term tests a range of bits in one field.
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
    /// 1 in the kernel and 2 in user space, as in a record's `misc`.
    Mode,
    /// The length of a wait, and its `waits::State`. Both are 0 for a sample that is not a wait.
    Wait,
    State,
    /// The size of an allocation, or 0 for a sample that is none.
    Size,
    // The words of the sample's `Facts`.
    Facts0,
    Facts1,
    Facts2,
    Facts3,
}

impl Field {
    pub const FACTS: [Self; 4] = [Self::Facts0, Self::Facts1, Self::Facts2, Self::Facts3];
}

/// A set of facts. A fact is one bit: the result of a filter's test on a name, such as
/// `sym ~ "json_*"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Facts(pub [u64; 4]);

impl Facts {
    pub const NONE: Self = Self([0; 4]);
    pub const ALL: Self = Self([u64::MAX; 4]);
    /// In the kernel's tables, marks code for which the `stack` tests only may hold. It is the bit of
    /// the last fact, which few filters have.
    pub const UNSURE: Self = Self([0, 0, 0, 1 << 63]);

    pub fn only(fact: u8) -> Self {
        Self(core::array::from_fn(|word| u64::from(word == usize::from(fact / 64)) << (fact % 64)))
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0[0] | self.0[1] | self.0[2] | self.0[3] == 0
    }
}

impl core::ops::BitAnd for Facts {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(core::array::from_fn(|word| self.0[word] & other.0[word]))
    }
}

impl core::ops::Not for Facts {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        Self(core::array::from_fn(|word| !self.0[word]))
    }
}

impl core::ops::BitOr for Facts {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(core::array::from_fn(|word| self.0[word] | other.0[word]))
    }
}

/// Room for every [`Field`]. A power of two, so that masking an index proves it in bounds to the
/// verifier.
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

    pub fn remove(&mut self, field: Field) {
        self.0 &= !(1 << field as u8);
    }

    #[inline(always)]
    pub fn contains(self, field: Field) -> bool {
        self.0 >> field as u8 & 1 != 0
    }
}

/// The values of one sample's fields. A field or a fact is unknown until it is set.
#[derive(Clone, Debug)]
pub struct Values {
    slots: [Slot; FIELD_SLOTS],
    /// A bit for each slot that was set.
    set: u64,
}

#[derive(Clone, Copy, Debug)]
struct Slot {
    value: u64,
    unknown_bits: u64,
}

impl Default for Values {
    fn default() -> Self {
        let mut values = Self { slots: [Slot { value: 0, unknown_bits: 0 }; FIELD_SLOTS], set: 0 };
        values.forget();
        values
    }
}

impl Values {
    /// Makes every field and fact unknown again.
    #[inline(always)]
    pub fn forget(&mut self) {
        self.set = 0b1111 << Field::Facts0 as u8;
        self.forget_facts();
    }

    #[inline(always)]
    pub fn forget_facts(&mut self) {
        for field in Field::FACTS {
            self.slots[field as usize] = Slot { value: 0, unknown_bits: u64::MAX };
        }
    }

    #[inline(always)]
    pub fn set(&mut self, field: Field, value: u64) {
        self.set_slot(field as usize, value);
    }

    #[inline(always)]
    pub fn set_slot(&mut self, slot: usize, value: u64) {
        self.slots[slot % FIELD_SLOTS].value = value;
        self.set |= 1 << (slot % FIELD_SLOTS);
    }

    #[inline(always)]
    pub fn field(&self, field: Field) -> Option<u64> {
        (self.set >> field as u8 & 1 != 0).then_some(self.slots[field as usize].value)
    }

    /// Marks the facts in `which` as known, and as true if they are also in `holding`. A fact that
    /// is already true stays true.
    #[inline(always)]
    pub fn learn(&mut self, which: Facts, holding: Facts) {
        for word in 0..4 {
            self.learn_bits(word, which.0[word], holding.0[word]);
        }
    }

    #[inline(always)]
    pub fn learn_one(&mut self, fact: u8, holds: bool) {
        self.learn_bits(usize::from(fact / 64), 1 << (fact % 64), u64::from(holds) << (fact % 64));
    }

    #[inline(always)]
    fn learn_bits(&mut self, word: usize, which: u64, holding: u64) {
        let slot = &mut self.slots[Field::Facts0 as usize + word];
        slot.value |= which & holding;
        slot.unknown_bits &= !which;
    }

    /// Returns the slot's bits under `mask`, and then 1 if they are all known or 0 if not.
    #[inline(always)]
    pub(crate) fn get(&self, slot: u8, mask: u64) -> (u64, u64) {
        let index = usize::from(slot) % FIELD_SLOTS;
        let Slot { value, unknown_bits } = self.slots[index];
        // A test for zero without a jump: unless x is 0, x or -x has its top bit set.
        let unknown = unknown_bits & mask;
        let is_unknown = core::hint::black_box(unknown.wrapping_neg()) | unknown;
        (value & mask, self.set >> index & !is_unknown >> 63)
    }
}
