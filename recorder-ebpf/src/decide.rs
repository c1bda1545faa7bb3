//! Says what the filter makes of an occurrence, whatever its source.

use core::hint::black_box;

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use recorder_common::calls::OUTSIDE_CALLS;
use recorder_common::field::Values;
use recorder_common::kernel::{Scratch, Settings};
use recorder_common::program::{Program, Progress, Verdict};

use crate::source::Source;
use crate::{calls, fetch, live, names, stack};

// The loader replaces both. `black_box` keeps the compiler from assuming the values given here.
#[unsafe(no_mangle)]
static SETTINGS: Settings = Settings::NOTHING;
#[unsafe(no_mangle)]
static PROGRAM: Program = Program::EMPTY;

/// On the stack, this would have to be zeroed for each sample.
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

#[inline(always)]
pub fn decide<const FULL: bool>(source: impl Source, settings: &Settings) -> Option<Verdict> {
    if !FULL {
        let scratch = scratch()?;
        learn_numbers(source, settings, scratch);
        return Some(evaluate_fixed(&scratch.values, &mut scratch.failed_clause));
    }
    if calls::excludes_running() {
        scratch()?.failed_clause = OUTSIDE_CALLS;
        return Some(Verdict::Drop);
    }
    let first = scratch()?;
    (first.generation, first.saw_unknown) = (names::generation(settings), 0);
    first.extent.is_known = 0;
    // Userspace tests all of a filter that can be changed, so any sample may be left to it.
    if settings.is_changeable != 0 && live::take_up_filter() == 0 {
        return Some(Verdict::Keep);
    }
    let mut verdict = without_stack(source, settings)?;
    if verdict == Verdict::Undecided
        && !settings.tested.stack.is_empty()
        && !live::tested(settings, scratch()?).stack.is_empty()
    {
        stack::learn(source, settings)?;
        verdict = evaluator(settings, scratch()?);
    }
    if settings.has_names() {
        let scratch = scratch()?;
        if scratch.generation != names::generation(settings) || live::has_changed(scratch) {
            scratch.saw_unknown = 1;
            return Some(Verdict::Undecided);
        }
    }
    Some(verdict)
}

#[inline(always)]
fn without_stack(source: impl Source, settings: &Settings) -> Option<Verdict> {
    let first = scratch()?;
    learn_numbers(source, settings, first);
    names::learn_task(settings, first);
    if !live::tested(settings, first).code.is_empty() {
        names::learn_code(source, settings)?;
    }
    Some(evaluator(settings, scratch()?))
}

#[inline(always)]
fn learn_numbers(source: impl Source, settings: &Settings, scratch: &mut Scratch) {
    scratch.values.forget();
    source.fill_in(settings, &mut scratch.values);
    fetch::task_fields(settings, &mut scratch.values);
}

#[inline(always)]
fn evaluator(settings: &Settings, scratch: &mut Scratch) -> Verdict {
    evaluate(settings, Subject::Sample, &scratch.values, &mut scratch.failed_clause)
}

/// What the filter is asked about. Each has its values in a place of its own.
#[repr(u64)]
pub enum Subject {
    Sample,
    #[cfg(feature = "waits")]
    Waking,
}

#[inline(always)]
pub fn evaluate(
    settings: &Settings,
    subject: Subject,
    values: &Values,
    failed_clause: &mut u32,
) -> Verdict {
    if settings.is_changeable == 0 {
        return evaluate_fixed(values, failed_clause);
    }
    black_box(values);
    Progress(live::evaluate_live_filter(subject as u64)).explain(failed_clause)
}

#[inline(always)]
fn evaluate_fixed(values: &Values, failed_clause: &mut u32) -> Verdict {
    // Reading the values back from memory hides from the verifier which path set them.
    black_box(&PROGRAM).explain(black_box(values), failed_clause)
}
