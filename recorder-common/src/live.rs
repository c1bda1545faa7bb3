//! A filter that can be changed while samples are taken. It lies in a map, so the verifier knows
//! nothing of it, and the settings allow for all that it may come to test.

use zerocopy::{Immutable, IntoBytes};

use crate::kernel::Tested;
use crate::program::Program;

#[repr(C)]
pub struct LiveFilter {
    /// Odd while the rules are written. Every sample then goes to userspace.
    pub version: u64,
    pub rules: Rules,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Rules {
    /// See [`crate::waits::WaitSettings::least_kept_ns`].
    pub least_kept_ns: u64,
    pub tested: Tested,
    pub program: Program,
}
