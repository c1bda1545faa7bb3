//! Evaluates the filter on a sample from any source.
//!
//! Each filtered event gets its own copy of the program, with its settings and its compiled filter
//! in read-only data. So the verifier removes the code that the filter does not use.

use core::hint::black_box;

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use recorder_common::calls::OUTSIDE_CALLS;
use recorder_common::field::Values;
use recorder_common::kernel::{Scratch, Settings};
use recorder_common::program::{Program, Progress, Verdict};

use crate::labels;
use crate::source::Source;
use crate::{calls, fetch, live, names, stack};

// The loader replaces both. `black_box` keeps the compiler from assuming the values given here.
#[unsafe(no_mangle)]
static SETTINGS: Settings = Settings::NOTHING;
#[unsafe(no_mangle)]
static PROGRAM: Program = Program::EMPTY;

/// This is a map because on the stack it would have to be zeroed for each sample.
#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn settings() -> &'static Settings {
    black_box(&SETTINGS)
}

/// The lookup cannot fail.
#[inline(always)]
pub fn scratch() -> Option<&'static mut Scratch> {
    // SAFETY: the entry belongs to this CPU, where the programs that use it never nest.
    // A caller of a global function takes the reference anew after the call.
    SCRATCH.get_ptr_mut(0).map(|scratch| unsafe { &mut *scratch })
}

/// Without `FULL`, only numbers are tested: see [`Settings::is_plain`].
#[inline(always)]
pub fn decide<const FULL: bool>(source: impl Source, settings: &Settings) -> Option<Verdict> {
    if !FULL {
        let scratch = scratch()?;
        learn_numbers(source, settings, scratch);
        return Some(evaluate_fixed(&scratch.values, &mut scratch.failed_clause));
    }
    if calls::excludes_running(!source.has_kernel_frames()) {
        scratch()?.failed_clause = OUTSIDE_CALLS;
        return Some(Verdict::Drop);
    }
    let first = scratch()?;
    (first.generation, first.missed_name) = (names::generation(settings), 0);
    first.extent.is_known = 0;
    labels::forget();
    // Userspace tests the whole of a changeable filter again, so it is safe to keep any sample.
    if settings.is_changeable != 0 && live::load_live_filter() == 0 {
        return Some(Verdict::Keep);
    }
    let mut verdict = decide_without_stack(source, settings)?;
    if verdict == Verdict::Undecided
        && !settings.tested.stack.is_empty()
        && !live::tested(settings, scratch()?).stack.is_empty()
    {
        stack::learn(source, settings)?;
        verdict = evaluate_sample(settings, scratch()?);
    }
    if settings.has_names() {
        let scratch = scratch()?;
        if scratch.generation != names::generation(settings) {
            // The name tables were emptied during the lookups. The other tests still count, and
            // userspace cannot repeat those on `uid` and `gid`.
            scratch.missed_name = 1;
            scratch.values.forget_facts();
            verdict = evaluate_sample(settings, scratch);
        }
        if live::has_changed(scratch) {
            scratch.missed_name = 1;
            return Some(Verdict::Undecided);
        }
    }
    // Userspace must see such a sample, so it must not be merged with others.
    if settings.following.is_on() && verdict == Verdict::Keep && scratch()?.is_call_uncertain != 0 {
        return Some(Verdict::Undecided);
    }
    Some(verdict)
}

#[inline(always)]
fn decide_without_stack(source: impl Source, settings: &Settings) -> Option<Verdict> {
    let first = scratch()?;
    learn_numbers(source, settings, first);
    names::learn_task(settings, first);
    if !live::tested(settings, first).code.is_empty() {
        names::learn_code(source, settings)?;
    }
    labels::learn(source);
    Some(evaluate_sample(settings, scratch()?))
}

#[inline(always)]
fn learn_numbers(source: impl Source, settings: &Settings, scratch: &mut Scratch) {
    scratch.values.forget();
    source.fill_in(settings, &mut scratch.values);
    fetch::task_fields(settings, &mut scratch.values);
}

#[inline(always)]
fn evaluate_sample(settings: &Settings, scratch: &mut Scratch) -> Verdict {
    if settings.is_changeable == 0 {
        return evaluate_fixed(&scratch.values, &mut scratch.failed_clause);
    }
    black_box(&scratch.values);
    Progress(live::evaluate_live_filter()).explain(&mut scratch.failed_clause)
}

#[inline(always)]
fn evaluate_fixed(values: &Values, failed_clause: &mut u32) -> Verdict {
    // Reading the values back from memory hides from the verifier which path set them.
    black_box(&PROGRAM).explain(black_box(values), failed_clause)
}
