//! Looks up the facts about a sample's names.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::field::{Facts, Field};
use recorder_common::kernel::{Scratch, Settings, Tested};
use recorder_common::names::{
    GENERATION, KERNEL_MAPPINGS, Key, List, Tables, WATCHES_LOCKS, process_word,
};

use crate::decide::scratch;
use crate::live::tested;
use crate::source::Source;
use crate::{fetch, task};

#[map]
static NAMES: Array<u64> = Array::with_max_entries(1, BPF_F_MMAPABLE);

pub struct Names;

impl Tables for Names {
    #[inline(always)]
    fn word(&self, index: u32) -> Option<u64> {
        // SAFETY: the pointer is to an entry of the map, which userspace may write at any time.
        NAMES.get_ptr(index).map(|word| unsafe { word.read_volatile() })
    }
}

impl Names {
    #[inline(always)]
    pub fn set(&self, index: u32, value: u64) -> Option<()> {
        // SAFETY: the pointer is to an entry of the map.
        NAMES.get_ptr_mut(index).map(|word| unsafe { word.write_volatile(value) })
    }
}

/// The process's table is not trusted until userspace has seen all records up to `time`.
#[inline(always)]
pub fn mark_stale(pid: u32, time: u64) -> Option<()> {
    Names.set(process_word(pid, 0), time.max(Names.word(process_word(pid, 0))?))
}

/// Where no hook tells of new mappings: a number that any change of the running process's changes.
#[inline(always)]
fn lock_state(settings: &Settings, pid: u32) -> Option<u64> {
    let layout = &settings.changes;
    if layout.lock_sequence == 0 || Names.word(WATCHES_LOCKS)? == 0 {
        return None;
    }
    let space = task::member::<u64>(task::current(), layout.address_space);
    let execs = task::member::<u64>(task::current(), layout.exec_count);
    Some(execs << 54 | u64::from(pid) << 32 | task::member::<u32>(space, layout.lock_sequence))
}

/// A number that is another once the running process has mapped code.
#[inline(always)]
pub fn state_of_mappings(settings: &Settings, pid: u32) -> Option<u64> {
    lock_state(settings, pid).or_else(|| Names.word(process_word(pid, 0)))
}

#[inline(always)]
fn user_mappings(settings: &Settings) -> Option<List> {
    let (pid, _) = fetch::task_ids(settings)?;
    if let Some(state) = lock_state(settings, pid)
        && Names.word(process_word(pid, 2))? != state
    {
        // SAFETY: the helper has no preconditions.
        mark_stale(pid, unsafe { bpf_ktime_get_ns() })?;
        Names.set(process_word(pid, 2), state);
        return None;
    }
    Names.mappings_of(pid, task::member::<u64>(task::current(), settings.changes.start_time))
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

/// The tests on the thread and its cgroup.
#[inline(always)]
pub fn learn_task(settings: &Settings, scratch: &mut Scratch) {
    if !tested(settings, scratch).comm.is_empty() {
        let found = Names.facts_of_key(Key(fetch::comm()));
        note(settings, scratch, |tested| tested.comm, found);
    }
    if !tested(settings, scratch).cgroup.is_empty()
        && let Some(id) = scratch.values.field(Field::Cgroup)
    {
        note(settings, scratch, |tested| tested.cgroup, Names.facts_of_key(Key::of_cgroup(id)));
    }
}

/// The `dso` and `sym` tests.
#[inline(always)]
pub fn learn_code(source: impl Source, settings: &Settings) -> Option<()> {
    let mappings = mappings(settings, source.in_user_space());
    #[cfg(not(feature = "portable"))]
    if mappings == List::UNKNOWN
        && source.in_user_space()
        && crate::files::learn_from_file(source.ip()) != 0
    {
        return Some(());
    }
    note(
        settings,
        scratch()?,
        |tested| tested.code,
        Names.facts_of_instruction(mappings, source.ip()),
    );
    Some(())
}

#[inline(always)]
fn note(
    settings: &Settings,
    scratch: &mut Scratch,
    which: impl Fn(&Tested) -> Facts,
    found: Option<Facts>,
) {
    match found {
        Some(facts) => scratch.values.learn(which(tested(settings, scratch)), facts),
        None => scratch.saw_unknown = 1,
    }
}
