//! A filter's tests on labels, in the form in which the eBPF program decides what it can of them.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Further tests are left to userspace.
pub const MAX_TESTS: usize = 32;
/// So are the bytes of a text beyond these words, and a goroutine's labels with longer names.
pub const TEXT_WORDS: usize = 8;
pub const NAME_WORDS: usize = 2;

/// Which label an entry is the value of.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Name {
    pub label: u64,
    /// For one of a goroutine's labels: its name's length plus 1, and its bytes, padded with zeros.
    pub key_len: u64,
    pub key: [u64; NAME_WORDS],
}

/// `low <= value & mask <= low + span`, or its negation.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct NumberTest {
    pub mask: u64,
    pub low: u64,
    pub span: u64,
    pub is_negated: u64,
}

impl NumberTest {
    #[inline(always)]
    pub fn holds_for(&self, value: u64) -> bool {
        ((value & self.mask).wrapping_sub(self.low) <= self.span) != (self.is_negated != 0)
    }
}

/// The values of [`LabelTest::text`]: what follows if a text begins with the test's bytes. If it
/// does not, the test is false.
pub mod text {
    pub const UNDECIDED: u64 = 0;
    pub const HOLDS: u64 = 1;
    /// The test holds if the text ends there.
    pub const HOLDS_IF_ALL: u64 = 2;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LabelTest {
    pub name: Name,
    pub fact: u64,
    pub has_numbers: u64,
    /// For a signed and an unsigned number.
    pub numbers: [NumberTest; 2],
    pub text: u64,
    pub text_len: u64,
    pub words: [u64; TEXT_WORDS],
    pub masks: [u64; TEXT_WORDS],
}

/// Userspace maps this, and replaces it along with a filter that can be changed.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LabelTests {
    pub len: u64,
    pub tests: [LabelTest; MAX_TESTS],
}

/// The state of the pass over a sample's entries.
#[repr(C)]
pub struct Progress {
    /// The offset of the present entry.
    pub offset: u64,
    pub name: Name,
    /// A bit for each test whose label may have been among the entries so far.
    pub seen: u64,
}
