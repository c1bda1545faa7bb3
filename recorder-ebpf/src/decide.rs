//! Says what the filter makes of an occurrence, whatever its source.

use core::hint::black_box;

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use recorder_common::calls::OUTSIDE_CALLS;
use recorder_common::field::Values;
use recorder_common::kernel::{Scratch, Settings};
use recorder_common::program::{Program, Verdict};

use crate::source::Source;
use crate::{calls, fetch, names, stack};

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
        return Some(judge(scratch));
    }
    if calls::excludes_running() {
        scratch()?.failed_clause = OUTSIDE_CALLS;
        return Some(Verdict::Drop);
    }
    let mut verdict = without_stack(source, settings)?;
    if verdict == Verdict::Undecided && !settings.stack_facts.is_empty() {
        stack::learn(source, settings)?;
        verdict = judge(scratch()?);
    }
    if settings.has_names() {
        let scratch = scratch()?;
        if scratch.generation != names::generation(settings) {
            scratch.saw_unknown = 1;
            return Some(Verdict::Undecided);
        }
    }
    Some(verdict)
}

#[inline(always)]
fn without_stack(source: impl Source, settings: &Settings) -> Option<Verdict> {
    let first = scratch()?;
    (first.generation, first.saw_unknown) = (names::generation(settings), 0);
    first.extent.is_known = 0;
    learn_numbers(source, settings, first);
    names::learn_task(settings, first);
    if !settings.code_facts.is_empty() {
        names::learn_code(source, settings)?;
    }
    Some(judge(scratch()?))
}

#[inline(always)]
fn learn_numbers(source: impl Source, settings: &Settings, scratch: &mut Scratch) {
    scratch.values.forget();
    source.fill_in(settings, &mut scratch.values);
    fetch::task_fields(settings, &mut scratch.values);
}

#[inline(always)]
fn judge(scratch: &mut Scratch) -> Verdict {
    evaluate(&scratch.values, &mut scratch.failed_clause)
}

#[inline(always)]
pub fn evaluate(values: &Values, failed_clause: &mut u32) -> Verdict {
    // Reading the values back from memory hides from the verifier which path set them.
    black_box(&PROGRAM).explain(black_box(values), failed_clause)
}
