//! A filter that can be changed. See `recorder_common::live`.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::field::Values;
use recorder_common::kernel::{Scratch, Settings, Tested};
use recorder_common::live::LiveFilter;
use recorder_common::names::{FILTER_VERSION, Tables};
use recorder_common::program::{MAX_STEPS, Progress};

use crate::decide::{scratch, settings};
use crate::names::Names;

#[map]
static LIVE_FILTER: Array<LiveFilter> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// `None` if the filter cannot be changed.
#[inline(always)]
pub fn filter() -> Option<&'static LiveFilter> {
    if settings().is_changeable == 0 { None } else { LIVE_FILTER.get(0) }
}

/// What is to be looked up for the present sample.
#[inline(always)]
pub fn tested<'a>(settings: &'a Settings, scratch: &'a Scratch) -> &'a Tested {
    if settings.is_changeable != 0 { &scratch.tested } else { &settings.tested }
}

/// Returns 0 if there is nothing to judge the present sample by.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn take_up_filter() -> u64 {
    let Some(filter) = filter() else { return 0 };
    let Some(scratch) = scratch() else { return 0 };
    scratch.filter_version = filter.version;
    let rules = black_box(&filter.rules);
    if scratch.filter_version % 2 == 1 || rules.program.steps() == 0 {
        return 0;
    }
    if Names.word(FILTER_VERSION) == Some(scratch.filter_version) {
        scratch.tested = rules.tested;
    } else {
        (scratch.tested, scratch.saw_unknown) =
            (Tested::NOTHING, (!rules.tested.is_empty()).into());
    }
    1
}

#[inline(always)]
pub fn has_changed(scratch: &Scratch) -> bool {
    filter().is_some_and(|filter| filter.version != scratch.filter_version)
}

/// Takes a [`crate::decide::Subject`], and returns a [`Progress`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn evaluate_live_filter(subject: u64) -> u64 {
    let mut progress = Progress::START;
    let Some(steps) = filter().map(|it| it.rules.program.steps()) else { return progress.0 };
    for index in (0..MAX_STEPS as u64).take_while(|&index| black_box(index) < black_box(steps)) {
        progress = Progress(take_live_step(subject, index, progress.0));
        if progress.has_dropped() {
            break;
        }
    }
    progress.0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn take_live_step(subject: u64, index: u64, progress: u64) -> u64 {
    let Some(filter) = filter() else { return progress };
    let Some(values) = values_of(subject) else { return progress };
    filter.rules.program.advance(index, values, Progress(progress)).0
}

#[inline(always)]
fn values_of(subject: u64) -> Option<&'static Values> {
    // A caller would not set an argument that is never used.
    match black_box(subject) {
        #[cfg(feature = "waits")]
        subject if subject == crate::decide::Subject::Waking as u64 => {
            crate::waits::WAKER_VALUES.get(0)
        }
        _ => scratch().map(|scratch| &scratch.values),
    }
}
