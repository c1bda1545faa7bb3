//! Looks up the facts about a sample's names.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_USER_STACK};
use aya_ebpf::helpers::generated::{bpf_get_current_task, bpf_get_stack};
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::field::{Facts, Field, Values};
use recorder_common::kernel::{MAX_FRAMES, Scratch, Settings};
use recorder_common::names::{GENERATION, KERNEL_MAPPINGS, Key, List, Tables};

use crate::fetch::{self, read_kernel_word};
use crate::source::Source;

#[map]
pub static NAMES: Array<u64> = Array::with_max_entries(1, BPF_F_MMAPABLE);

struct Names;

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
fn mappings(settings: &Settings, in_user_space: bool) -> List {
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
pub fn learn(source: impl Source, settings: &Settings, values: &mut Values) {
    if !settings.comm_facts.is_empty()
        && let Some(facts) = Names.facts_of_key(Key(fetch::comm()))
    {
        values.learn(settings.comm_facts, facts);
    }
    if !settings.code_facts.is_empty()
        && let Some(facts) =
            Names.facts_of_instruction(mappings(settings, source.in_user_space()), source.ip())
    {
        values.learn(settings.code_facts, facts);
    }
    if !settings.cgroup_facts.is_empty()
        && let Some(id) = values.field(Field::Cgroup)
        && let Some(facts) = Names.facts_of_key(Key::of_cgroup(id))
    {
        values.learn(settings.cgroup_facts, facts);
    }
}

/// Walks the kernel's or the user's half of the stack into the frames from `first` on, and returns
/// its depth.
#[inline(always)]
pub fn walk_stack(
    source: impl Source,
    scratch: &mut Scratch,
    first: usize,
    user: bool,
) -> Option<u64> {
    let frames = &mut scratch.frames[first % MAX_FRAMES..][..MAX_FRAMES];
    let flags = if user { BPF_F_USER_STACK.into() } else { 0 };
    // SAFETY: the buffer is as large as is said.
    let bytes = unsafe {
        bpf_get_stack(
            source.context(),
            frames.as_mut_ptr().cast(),
            size_of_val(frames) as u32,
            flags,
        )
    };
    match bytes {
        0.. => Some(bytes as u64 / 8),
        // A kernel thread has no user stack. Any other failure strikes the first walk too.
        _ if user && !source.in_user_space() => Some(0),
        _ => None,
    }
}

/// A fact holds of a stack once it holds of one frame, and fails only if all frames are known.
#[inline(always)]
pub fn learn_stack(source: impl Source, settings: &Settings, scratch: &mut Scratch) {
    // State is kept in `scratch`, where the verifier does not track it, so that its paths merge.
    (scratch.frames_left, scratch.saw_unknown) = (settings.max_stack, 0);
    for user in [false, true] {
        if !user && source.in_user_space() {
            continue;
        }
        let Some(depth) = walk_stack(source, scratch, 0, user) else { return };
        scratch.saw_unknown |= u64::from(depth == MAX_FRAMES as u64);
        scratch.depth = depth.min(scratch.frames_left);
        scratch.frames_left -= scratch.depth;
        scratch.mappings = mappings(settings, user).0;
        learn_frames(settings, scratch);
    }
    // A stack that reaches the limit may go on beyond it.
    if scratch.saw_unknown == 0 && scratch.frames_left > 0 {
        scratch.values.learn(settings.stack_facts, Facts::NONE);
    }
}

#[inline(always)]
fn learn_frames(settings: &Settings, scratch: &mut Scratch) {
    for index in 0..MAX_FRAMES {
        let scratch = core::hint::black_box(&mut *scratch);
        if index as u64 >= scratch.depth {
            break;
        }
        match Names.facts_of_frame(List(scratch.mappings), scratch.frames[index]) {
            Some(facts) => scratch.values.learn(facts & settings.stack_facts, facts),
            None => scratch.saw_unknown = 1,
        }
    }
}
