//! Looks up the facts about a sample's names. See `recorder_common::names`.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::field::{Facts, Field};
use recorder_common::kernel::{Scratch, Settings, Tested};
use recorder_common::names::{
    GENERATION, KERNEL_MAPPINGS, KNOWN_INSTRUCTIONS, Key, List, SCATTER, Tables, WATCHES_LOCKS,
    process_word,
};

use crate::decide::scratch;
use crate::live::tested;
use crate::side_band::side_band_position;
use crate::source::Source;
use crate::{fetch, task};

#[map]
static NAMES: Array<u64> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The name tables, as the program reads them from [`NAMES`].
pub struct NameMap;

impl Tables for NameMap {
    #[inline(always)]
    fn word(&self, index: u32) -> Option<u64> {
        // SAFETY: the pointer is to an entry of the map, which userspace may write at any time.
        NAMES.get_ptr(index).map(|word| unsafe { word.read_volatile() })
    }
}

/// Tables whose entries of processes say when each may last have mapped code.
pub trait Processes: Tables {
    fn set(&self, index: u32, value: u64) -> Option<()>;

    /// Distrusts what userspace knows of the process's mappings until it has applied all records up
    /// to `time`.
    #[inline(always)]
    fn mark_stale(&self, pid: u32, time: u64) -> Option<()> {
        self.set(process_word(pid, 0), time.max(self.word(process_word(pid, 0))?))
    }

    /// A number that changes with any change to the running process's mappings. `None` if a hook
    /// reports new mappings instead, or the kernel has no count of the address space's lock.
    #[inline(always)]
    fn lock_state(&self, settings: &Settings, task: u64, pid: u32) -> Option<u64> {
        let layout = &settings.changes;
        if layout.lock_sequence == 0 || self.word(WATCHES_LOCKS)? == 0 {
            return None;
        }
        let space = task::member::<u64>(task, layout.address_space);
        let execs = task::member::<u64>(task, layout.exec_count);
        Some(execs << 54 | u64::from(pid) << 32 | task::member::<u32>(space, layout.lock_sequence))
    }

    /// The running process's pid, unless it has mapped code or the running thread has begun since
    /// userspace last looked.
    #[inline(always)]
    fn pid_if_current(&self, settings: &Settings) -> Option<u32> {
        let (pid, _) = fetch::task_ids(settings)?;
        let task = task::current();
        let thread_start = task::member::<u64>(task, settings.changes.start_time);
        if let Some(state) = self.lock_state(settings, task, pid)
            && self.word(process_word(pid, 2))? != state
        {
            self.note_lock_state(pid, state)?;
        }
        self.is_current(pid, thread_start)?.then_some(pid)
    }

    /// Called when a process's mappings have changed in some way. It is marked stale, unless no
    /// side-band record has been written since the last change that was seen.
    #[inline(always)]
    fn note_lock_state(&self, pid: u32, state: u64) -> Option<()> {
        let position = side_band_position();
        let is_same_program = (self.word(process_word(pid, 2))? ^ state) >> 32 == 0;
        if position == 0 || !is_same_program || self.word(process_word(pid, 3))? != position {
            self.mark_stale(pid, fetch::now())?;
            self.set(process_word(pid, 3), position)?;
        }
        self.set(process_word(pid, 2), state)
    }
}

impl Processes for NameMap {
    #[inline(always)]
    fn set(&self, index: u32, value: u64) -> Option<()> {
        // SAFETY: the pointer is to an entry of the map.
        NAMES.get_ptr_mut(index).map(|word| unsafe { word.write_volatile(value) })
    }
}

/// A number that changes whenever the running process maps code.
#[inline(always)]
pub fn state_of_mappings(settings: &Settings, pid: u32) -> Option<u64> {
    NameMap
        .lock_state(settings, task::current(), pid)
        .or_else(|| NameMap.word(process_word(pid, 0)))
}

#[inline(always)]
pub fn mappings(settings: &Settings, in_user_space: bool) -> List {
    let list = if in_user_space {
        NameMap.pid_if_current(settings).and_then(|pid| NameMap.mappings_of(pid))
    } else {
        NameMap.word(KERNEL_MAPPINGS).map(List)
    };
    list.unwrap_or(List::UNKNOWN)
}

/// The results of lookups are valid only if this number is the same before and after them.
#[inline(always)]
pub fn generation(settings: &Settings) -> u64 {
    if settings.has_names() { NameMap.word(GENERATION).unwrap_or(0) } else { 0 }
}

/// Looks up the facts about the thread's name and its cgroup.
#[inline(always)]
pub fn learn_task(settings: &Settings, scratch: &mut Scratch) {
    if !tested(settings, scratch).comm.is_empty() {
        let found = NameMap.facts_of_key(Key(fetch::comm()));
        learn_or_miss(settings, scratch, |tested| tested.comm, found);
    }
    if !tested(settings, scratch).cgroup.is_empty()
        && let Some(id) = scratch.values.field(Field::Cgroup)
    {
        learn_or_miss(
            settings,
            scratch,
            |tested| tested.cgroup,
            NameMap.facts_of_key(Key::of_cgroup(id)),
        );
    }
}

/// Looks up the facts about the sampled instruction, for the `dso` and `sym` tests.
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
    let (scratch, address) = (scratch()?, source.ip());
    let slot = (address.wrapping_mul(SCATTER) >> 48) as usize % KNOWN_INSTRUCTIONS;
    let known = &mut scratch.known_instructions[slot];
    let differences = known.address ^ address
        | known.mappings ^ mappings.0
        | known.generation ^ scratch.generation;
    if differences != 0 || mappings == List::UNKNOWN {
        let Some(facts) = NameMap.facts_of_instruction(mappings, address) else {
            scratch.missed_name = 1;
            return Some(());
        };
        (known.address, known.mappings, known.facts) = (address, mappings.0, facts);
        known.generation = scratch.generation;
    }
    let facts = known.facts;
    scratch.values.learn(tested(settings, scratch).code, facts);
    Some(())
}

#[inline(always)]
fn learn_or_miss(
    settings: &Settings,
    scratch: &mut Scratch,
    which: impl Fn(&Tested) -> Facts,
    found: Option<Facts>,
) {
    match found {
        Some(facts) => scratch.values.learn(which(tested(settings, scratch)), facts),
        None => scratch.missed_name = 1,
    }
}
