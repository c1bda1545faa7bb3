//! Looks at how far the side-band rings have been written. If that has not changed, no process of the
//! target has mapped code, whatever else it has done to its address space.

use core::hint::black_box;

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerfEventArray;
use recorder_common::kernel::MAX_WATCHED_RINGS;

use crate::decide::{scratch, settings};
use crate::fetch::read_kernel_word;

/// For each CPU, the event that owns its side-band ring.
#[map]
static SIDE_BAND_RINGS: PerfEventArray<u64> = PerfEventArray::new(0);

/// A number that changes with each record that is written or lost. 0 if it is not known.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn side_band_position() -> u64 {
    let layout = &settings().changes;
    let Some(scratch) = scratch().filter(|_| layout.side_band_rings != 0) else { return 0 };
    // No helper gives a ring's head, so the map is read as the kernel's own struct.
    scratch.address = &raw const SIDE_BAND_RINGS as u64;
    let entries = black_box(scratch).address + layout.map_entries;
    let mut position = 1;
    for cpu in (0..MAX_WATCHED_RINGS).take_while(|&cpu| black_box(cpu) < layout.side_band_rings) {
        let of_ring = |entry| {
            let ring = read_kernel_word(read_kernel_word(entry)? + layout.ring)?;
            let losses = read_kernel_word(ring + layout.ring_losses)?;
            Some(read_kernel_word(ring + layout.ring_head)? + (losses << 40))
        };
        match read_kernel_word(entries + 8 * cpu) {
            // The CPU is offline.
            Some(0) => {}
            entry => {
                position += if let Some(it) = entry.and_then(of_ring) { it } else { return 0 }
            }
        }
    }
    position
}
