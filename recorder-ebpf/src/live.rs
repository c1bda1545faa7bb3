//! Evaluates a filter that can be changed. See `recorder_common::live`.
//!
//! Each step is a call of a global function, so the verifier's work does not depend on the filter.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::kernel::{Scratch, Settings, Tested};
use recorder_common::live::LiveFilter;
use recorder_common::names::{FILTER_VERSION, Tables};
use recorder_common::program::{MAX_STEPS, Progress};

use crate::decide::{scratch, settings};
use crate::names::NameMap;

#[map]
static LIVE_FILTER: Array<LiveFilter> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// `None` if the filter cannot be changed.
#[inline(always)]
pub fn filter() -> Option<&'static LiveFilter> {
    if settings().is_changeable == 0 { None } else { LIVE_FILTER.get(0) }
}

/// The facts to look up for the current sample.
#[inline(always)]
pub fn tested<'a>(settings: &'a Settings, scratch: &'a Scratch) -> &'a Tested {
    if settings.is_changeable != 0 { &scratch.tested } else { &settings.tested }
}

/// Stores the filter's version in the scratch, with the facts to look up. There are none while the
/// name tables are still those of another version. Returns 0 if the filter is empty or being
/// written.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn load_live_filter() -> u64 {
    let Some(filter) = filter() else { return 0 };
    let Some(scratch) = scratch() else { return 0 };
    scratch.filter_version = filter.version;
    let contents = black_box(&filter.contents);
    if scratch.filter_version % 2 == 1 || contents.program.steps() == 0 {
        return 0;
    }
    if NameMap.word(FILTER_VERSION) == Some(scratch.filter_version) {
        scratch.tested = contents.tested;
    } else {
        (scratch.tested, scratch.missed_name) =
            (Tested::NOTHING, (!contents.tested.is_empty()).into());
    }
    1
}

#[inline(always)]
pub fn has_changed(scratch: &Scratch) -> bool {
    filter().is_some_and(|filter| filter.version != scratch.filter_version)
}

/// Evaluates the filter on the scratch's values, and returns a [`Progress`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn evaluate_live_filter() -> u64 {
    let mut progress = Progress::START;
    let Some(steps) = filter().map(|it| it.contents.program.steps()) else { return progress.0 };
    for index in (0..MAX_STEPS as u64).take_while(|&index| black_box(index) < black_box(steps)) {
        progress = Progress(take_live_step(index, progress.0));
        if progress.has_dropped() {
            break;
        }
    }
    progress.0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn take_live_step(index: u64, progress: u64) -> u64 {
    let Some(filter) = filter() else { return progress };
    let Some(scratch) = scratch() else { return progress };
    filter.contents.program.advance(index, &scratch.values, Progress(progress)).0
}
