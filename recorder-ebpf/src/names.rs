//! Looks up the facts about a sample's names.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated::bpf_get_current_task;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::field::{Facts, Field};
use recorder_common::kernel::{Scratch, Settings};
use recorder_common::names::{GENERATION, KERNEL_MAPPINGS, Key, List, Tables};

use crate::fetch::{self, read_kernel_word};
use crate::source::Source;

#[map]
pub static NAMES: Array<u64> = Array::with_max_entries(1, BPF_F_MMAPABLE);

pub struct Names;

impl Tables for Names {
    #[inline(always)]
    fn word(&self, index: u32) -> Option<u64> {
        // SAFETY: the pointer is to an entry of the map, which userspace may write at any time.
        NAMES.get_ptr(index).map(|word| unsafe { word.read_volatile() })
    }
}

#[inline(always)]
fn user_mappings(settings: &Settings) -> Option<List> {
    let (pid, _) = fetch::task_ids(settings)?;
    // SAFETY: the helper has no preconditions.
    let started = read_kernel_word(unsafe { bpf_get_current_task() } + settings.task_start_offset)?;
    Names.mappings_of(pid, started)
}

#[inline(always)]
pub fn mappings(settings: &Settings, in_user_space: bool) -> List {
    let list =
        if in_user_space { user_mappings(settings) } else { Names.word(KERNEL_MAPPINGS).map(List) };
    list.unwrap_or(List::UNKNOWN)
}

/// What is looked up is right only if this is the same before and after.
#[inline(always)]
pub fn generation(settings: &Settings) -> u64 {
    if settings.has_names() { Names.word(GENERATION).unwrap_or(0) } else { 0 }
}

/// Everything but the stack, which is dear and often not needed.
#[inline(always)]
pub fn learn(source: impl Source, settings: &Settings, scratch: &mut Scratch) {
    if !settings.comm_facts.is_empty() {
        note(scratch, settings.comm_facts, Names.facts_of_key(Key(fetch::comm())));
    }
    if !settings.code_facts.is_empty() {
        let mappings = mappings(settings, source.in_user_space());
        note(scratch, settings.code_facts, Names.facts_of_instruction(mappings, source.ip()));
    }
    if !settings.cgroup_facts.is_empty()
        && let Some(id) = scratch.values.field(Field::Cgroup)
    {
        note(scratch, settings.cgroup_facts, Names.facts_of_key(Key::of_cgroup(id)));
    }
}

#[inline(always)]
fn note(scratch: &mut Scratch, which: Facts, found: Option<Facts>) {
    match found {
        Some(facts) => scratch.values.learn(which, facts),
        None => scratch.saw_unknown = 1,
    }
}
