//! How allocations are sampled, and what the programs that follow them share with userspace.
//!
//! A block of at least the interval is always sampled, and weighs its size. A smaller one is sampled
//! with the probability `size / interval`, and weighs the interval. So the weights add up to the bytes
//! allocated without bias, and no pattern of sizes can fall into step with the samples.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::labels::path::Path;

pub const DEFAULT_INTERVAL: u64 = 512 << 10;
pub const MAX_INTERVAL: u64 = 1 << 30;

/// The environment variable from which the sampler takes its interval, in decimal bytes.
pub const INTERVAL_VARIABLE: &core::ffi::CStr = c"RECORDER_ALLOC_INTERVAL";

#[inline(always)]
pub fn is_sampled(size: u64, interval: u64, random: u32) -> bool {
    (u64::from(random) * interval) >> 32 < size
}

#[inline(always)]
pub fn weight(size: u64, interval: u64) -> u64 {
    size.max(interval)
}

/// Constants of the programs.
#[derive(Clone, Debug, Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct AllocationSettings {
    /// For the probes on an allocator. A sampler has its own.
    pub interval: u64,
    pub follows_frees: u64,
    /// The byte offset of the inode number in `pid_namespace`.
    pub namespace_inode: u64,
}

/// Userspace maps this.
#[repr(C)]
pub struct AllocationState {
    pub lost_frees: u64,
    /// The chosen calls of an allocator that are known to have returned past all probes.
    pub unseen_returns: u64,
    /// Set once the table of an allocator's sampled blocks has been full. Every free is then sent.
    pub sends_all_frees: u64,
}

pub const FREE_RING_BYTES: u32 = 2 << 20;

/// A block was freed, which may have been sampled.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Free {
    /// By the monotonic clock.
    pub time: u64,
    pub address: u64,
    pub pid: u64,
}

/// The raw data of a relayed allocation. It starts like that of any relayed sample.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Allocation {
    pub weight: u64,
    pub address: u64,
    pub size: u64,
    /// An address in the instruction that called the allocator, or in the probe if that is not known.
    pub caller: u64,
}

/// Where a USDT probe has the block's address, its size, its weight and the return address.
pub type Operands = [Path; 4];

/// The key of a probe's [`Operands`]. The tag is its cookie's, or 0 on a kernel without cookies.
#[inline(always)]
pub fn site_key(address: u64, tag: u64) -> u64 {
    tag << 12 | address & 0xfff
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_expected_weight_of_a_block_is_its_size() {
        const STEPS: u32 = 1 << 20;
        for interval in [1, 1000, DEFAULT_INTERVAL] {
            for size in [0, 1, 24, 999, 1000, DEFAULT_INTERVAL - 1, 1 << 40] {
                let sampled = (0..STEPS).filter(|step| is_sampled(size, interval, step << 12));
                let mean = (sampled.count() as u64 * weight(size, interval)) as f64 / STEPS as f64;
                assert!((mean - size as f64).abs() < 0.001, "{size} of {interval}: {mean}");
            }
        }
    }
}
