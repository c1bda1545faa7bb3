//! Counts kept samples in the kernel's histograms, for `--aggregate`. A sample that does not fit is
//! sent as an ordinary sample.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated::{bpf_ktime_get_ns, bpf_probe_read_kernel};
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::aggregate::{CELLS, Cell, FRAME_WORDS, Histogram, INDEX_SLOTS};
use recorder_common::kernel::{CpuState, MAX_FRAMES, Scratch, Settings};
use recorder_common::names::mix;

use crate::decide::scratch;
use crate::fetch;
use crate::names::state_of_mappings;
use crate::source::Source;
use crate::stack::walk_stack;

/// Two histograms for each CPU that is sampled.
#[map]
static HISTOGRAMS: Array<Histogram> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// How many slots of a histogram's index are tried for one key.
const PROBES: usize = 8;

/// Returns whether the sample was counted.
#[inline(always)]
pub fn count(source: impl Source, settings: &Settings, state: *mut CpuState) -> bool {
    let Some(scratch) = scratch() else { return false };
    if make_key(source, settings, scratch).is_none() {
        return false;
    }
    // SAFETY: the state belongs to this CPU. Userspace only sets `half`, and then waits until
    // `sequence` shows that no run of the program is still using the old value.
    unsafe {
        let sequence = &raw mut (*state).sequence;
        sequence.write_volatile(sequence.read_volatile() + 1);
        let half = (&raw const (*state).half).read_volatile() as u32;
        let histogram = HISTOGRAMS.get_ptr_mut(2 * ((*state).rank as u32 - 1) + half % 2);
        let counted = histogram
            .and_then(|histogram| add(&mut *histogram, black_box(scratch), source.period()));
        sequence.write_volatile(sequence.read_volatile() + 1);
        counted.is_some()
    }
}

#[inline(always)]
fn make_key(source: impl Source, settings: &Settings, scratch: &mut Scratch) -> Option<()> {
    let key = &mut scratch.key;
    (key.pid, key.tid) = fetch::task_ids(settings)?;
    (key.ip, key.in_user_space, key.kernel_depth, key.depth) =
        (source.ip(), source.in_user_space().into(), 0, 0);
    key.state = source.state();
    let [name_front, name_back] = fetch::comm();
    let mappings = state_of_mappings(settings, key.pid)?;
    key.hash = mix(mix(mix(mix(mix(1, name_front), name_back), mappings), key.ip), key.tid.into());
    key.hash = key.hash.wrapping_add(key.state);
    if settings.counts_kernel_frames | settings.counts_user_frames == 0 {
        return Some(());
    }
    if settings.counts_kernel_frames != 0 && source.has_kernel_frames() {
        scratch.key.kernel_depth = walk_stack(source, scratch, 0, false)? as u16;
    }
    let scratch = black_box(scratch);
    let kernel_depth = u64::from(scratch.key.kernel_depth);
    let user_depth = match settings.counts_user_frames {
        0 => 0,
        _ => walk_stack(source, scratch, kernel_depth as usize, true)?,
    };
    let depth = (kernel_depth + user_depth).min(settings.max_stack);
    scratch.key.depth = (depth < MAX_FRAMES as u64).then_some(depth as u16)?;
    let scratch = black_box(scratch);
    for index in (0..MAX_FRAMES).take_while(|&index| black_box(index) < scratch.key.depth.into()) {
        scratch.key.hash = mix(scratch.key.hash, scratch.frames[index]);
    }
    Some(())
}

#[inline(always)]
fn add(histogram: &mut Histogram, scratch: &mut Scratch, period: u64) -> Option<()> {
    scratch.slot = (0..PROBES)
        .map(|probe| ((scratch.key.hash >> 40) as usize + probe) % INDEX_SLOTS)
        .find(|&slot| {
            let number = usize::from(histogram.index[slot]);
            number == 0 || histogram.cells[(number - 1) % CELLS].hash == scratch.key.hash
        })? as u64;
    let scratch = black_box(scratch);
    let slot = scratch.slot as usize % INDEX_SLOTS;
    let cell = match usize::from(histogram.index[slot]) {
        0 => insert(histogram, scratch, slot)?,
        number => {
            let cell = &mut histogram.cells[(number - 1) % CELLS];
            is_same(cell, &histogram.frames, scratch).then_some(cell)?
        }
    };
    cell.count = cell.count.checked_add(1)?;
    cell.period += period;
    Some(())
}

#[inline(always)]
fn is_same(cell: &Cell, frames: &[u64; FRAME_WORDS + MAX_FRAMES], scratch: &Scratch) -> bool {
    let key = &scratch.key;
    let mut difference =
        cell.ip ^ key.ip | u64::from(cell.tid ^ key.tid) | u64::from(cell.depth ^ key.depth);
    let first = cell.first_frame as usize % FRAME_WORDS;
    for index in (0..MAX_FRAMES).take_while(|&index| black_box(index) < key.depth.into()) {
        difference |= frames[first + index] ^ scratch.frames[index];
    }
    difference == 0
}

#[inline(always)]
fn insert<'a>(
    histogram: &'a mut Histogram,
    scratch: &Scratch,
    slot: usize,
) -> Option<&'a mut Cell> {
    let (number, first_frame, key) =
        (histogram.cells_used as usize, histogram.frames_used as usize, &scratch.key);
    if number >= CELLS || first_frame >= FRAME_WORDS {
        return None;
    }
    let bytes = u32::from(key.depth) % MAX_FRAMES as u32 * 8;
    let room = &raw mut histogram.frames[black_box(first_frame) % FRAME_WORDS];
    // SAFETY: both arrays have room for the deepest stack, and the clock has no preconditions.
    let now = unsafe {
        bpf_probe_read_kernel(room.cast(), bytes, scratch.frames.as_ptr().cast());
        bpf_ktime_get_ns()
    };
    histogram.frames_used += u32::from(key.depth);
    histogram.cells_used += 1;
    histogram.index[slot] = number as u16 + 1;
    let cell = &mut histogram.cells[black_box(number) % CELLS];
    *cell = *key;
    (cell.first_time, cell.first_frame, cell.count, cell.period) = (now, first_frame as u32, 0, 0);
    Some(cell)
}
