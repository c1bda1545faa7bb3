//! A filter that can be changed while samples are taken. It lies in a map instead of read-only
//! data, so the verifier knows nothing of it, and the settings allow for all that it may ever test.
//!
//! Userspace tests every sample that it gets against the whole filter of that sample's time, so the
//! program can safely keep any sample.

use zerocopy::{Immutable, IntoBytes};

use crate::kernel::Tested;
use crate::program::Program;

#[repr(C)]
pub struct LiveFilter {
    /// Odd while userspace writes `contents`. The program then keeps every sample.
    pub version: u64,
    pub contents: Contents,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Contents {
    /// See [`crate::waits::WaitSettings::least_kept_ns`].
    pub least_kept_ns: u64,
    pub tested: Tested,
    pub program: Program,
}
