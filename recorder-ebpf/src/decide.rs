//! Says what the filter makes of an occurrence, whatever its source.

use core::hint::black_box;

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use recorder_common::kernel::{Scratch, Settings};
use recorder_common::program::{Program, Verdict};

use crate::source::Source;
use crate::{fetch, names};

// The loader replaces both. `black_box` keeps the compiler from assuming the values given here.
#[unsafe(no_mangle)]
static SETTINGS: Settings = Settings::NOTHING;
#[unsafe(no_mangle)]
static PROGRAM: Program = Program::EMPTY;

/// On the stack, this would have to be zeroed for each sample.
#[map]
pub static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn settings() -> &'static Settings {
    black_box(&SETTINGS)
}

#[inline(always)]
pub fn decide(source: impl Source, settings: &Settings, scratch: &mut Scratch) -> Verdict {
    scratch.generation = names::generation(settings);
    let verdict = evaluate(source, settings, scratch);
    if settings.has_names() && black_box(scratch).generation != names::generation(settings) {
        return Verdict::Undecided;
    }
    verdict
}

#[inline(always)]
fn evaluate(source: impl Source, settings: &Settings, scratch: &mut Scratch) -> Verdict {
    scratch.values.forget();
    source.fill_in(settings, &mut scratch.values);
    fetch::task_fields(settings, &mut scratch.values);
    names::learn(source, settings, &mut scratch.values);
    // Reading the values back from memory hides from the verifier which path set them.
    let verdict = black_box(&PROGRAM).evaluate(black_box(&scratch.values));
    if verdict != Verdict::Undecided || settings.stack_facts.is_empty() {
        return verdict;
    }
    names::learn_stack(source, settings, scratch);
    black_box(&PROGRAM).evaluate(black_box(&scratch.values))
}
