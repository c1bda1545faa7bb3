//! Writes the kernel's name tables. See `recorder_common::names`.
//!
//! Most entries are written only once a sample has needed them. A new thread name, cgroup or file
//! evicts an old one if need be. Nothing else is freed piecemeal: when a table is full, all are
//! emptied, and what is still sampled comes back within milliseconds.

mod files;

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use log::warn;
use recorder_common::field::Facts;
use recorder_common::names::{
    self, CLASS_BITS, CLASSES, DSOS, KEY_PROBES, KEYS, Key, List, MAPPINGS, PROCESSES, RANGES,
    ScanBounds, UNMAPPED_CLASS,
};

use crate::format::Pid;
use crate::format::note::Note;
use crate::format::record::{Kind, Record};
use crate::format::side_band::SideBand;
use crate::host::clock::Clock;
use crate::machine::{Machine, Mapping, ThreadView};
use crate::perf::shared::SharedMemory;
use crate::pipeline::filter::Evaluator;
use crate::pipeline::filter::code::Ranges;
use crate::symbols::{DsoId, Origin};

/// The entries of `DSOS` for what is not known, and for addresses that nothing maps.
const UNKNOWN_DSO: u32 = 0;
const UNMAPPED_DSO: u32 = 1;
/// Far longer than a CPU takes to see a store.
const STORE_VISIBILITY_DELAY: Duration = Duration::from_micros(50);
/// Tables that fill up again sooner than this are too small. They are not emptied until this much
/// time has passed.
const SHORTEST_GENERATION_NS: u64 = 100_000_000;
/// After this many short generations in a row, the user is warned.
const MAX_SHORT_GENERATIONS: u32 = 5;
/// The most processes whose mappings are written before any is sampled.
const MAX_EARLY_PROCESSES: usize = 16;

pub struct NameTables {
    memory: SharedMemory,
    /// Whether the program notices when a process maps code. If not, no process's list of mappings
    /// is ever trusted.
    sees_mappings: bool,
    /// The number of possible CPUs. Each has an idle task, named `swapper/N`.
    cpus: u32,
    clock: Clock,
    /// When the tables were made, by the monotonic clock. Every process is read from /proc later
    /// than this.
    made_at: u64,
    generation: Generation,
    /// The sampled processes whose mappings are to be written at the next [`Self::publish`].
    wanted: HashSet<Pid>,
    /// Counts evictions, to choose in turn which of a new key's possible entries is overwritten.
    evictions: u32,
    short_generations: u32,
    has_warned: bool,
}

/// What has been written to the tables since they were last emptied.
#[derive(Default)]
struct Generation {
    /// When the initial entries were written. `None` until then.
    began: Option<u64>,
    classes: HashMap<Facts, u32>,
    dso_entries: HashMap<DsoId, u32>,
    /// Binaries that have an entry, but whose symbols no sample has needed yet.
    without_ranges: Vec<DsoId>,
    ranges_used: u32,
    mappings_used: u32,
    /// For each entry of `KEYS` that was given to a cgroup: when, by the recording's clock.
    written_at: HashMap<u32, u64>,
    /// When the tables were first found to be full.
    filled_at: Option<u64>,
    is_full: bool,
}

impl NameTables {
    pub(super) fn new(memory: SharedMemory, sees_mappings: bool, cpus: u32, clock: Clock) -> Self {
        Self {
            memory,
            sees_mappings,
            cpus,
            clock,
            made_at: Clock::MONOTONIC.now_ns(),
            generation: Generation::default(),
            wanted: HashSet::default(),
            evictions: 0,
            short_generations: 0,
            has_warned: false,
        }
    }

    fn load(&self, word: u32) -> u64 {
        self.memory.word(word as usize * 8).load(Ordering::Relaxed)
    }

    fn store(&self, word: u32, value: u64) {
        self.memory.word(word as usize * 8).store(value, Ordering::Release);
    }

    /// Call this for a sample that reached userspace. It adds the thread's name, and queues the
    /// process's mappings to be written.
    pub fn add_thread(&mut self, thread: &ThreadView, evaluator: &Evaluator) {
        if evaluator.tests_comms() && thread.is_named {
            let name = thread.machine.comm(thread.comm);
            self.add_key(Key::of_comm(name), |tables| tables.class(evaluator.facts_of_comm(name)));
        }
        let pid = thread.pid.0 as u32;
        if self.sees_mappings
            && thread.pid.0 > 0
            && List(self.load(names::process_word(pid, 1))).owner() != pid
        {
            self.wanted.insert(thread.pid);
        }
    }

    /// Adds a cgroup. Returns whether the tables already had it at `time`.
    pub fn add_cgroup(
        &mut self,
        id: u64,
        time: u64,
        machine: &Machine,
        evaluator: &Evaluator,
    ) -> bool {
        let Some(path) = machine.cgroups.path(id) else { return false };
        let (entry, is_new) = self
            .add_key(Key::of_cgroup(id), |tables| tables.class(evaluator.facts_of_cgroup(path)));
        if is_new {
            self.generation.written_at.insert(entry, self.clock.now_ns());
        }
        self.generation.written_at.get(&entry).is_some_and(|&written| time > written)
    }

    /// Returns the key's entry, and whether it had to be written.
    fn add_key(&mut self, key: Key, value: impl FnOnce(&mut Self) -> u32) -> (u32, bool) {
        let entries = || (0..KEY_PROBES).map(move |probe| key.entry(probe));
        let holds_key = |&entry: &u32| {
            [0, 1].map(|word| self.load(KEYS.word(entry, word))) == key.0
                && self.load(KEYS.word(entry, 2)) != 0
        };
        if let Some(entry) = entries().find(holds_key) {
            return (entry, false);
        }
        let free = entries().find(|&entry| self.load(KEYS.word(entry, 2)) == 0);
        self.evictions = self.evictions.wrapping_add(u32::from(free.is_none()));
        let entry = free.unwrap_or(key.entry(self.evictions % KEY_PROBES));
        for (word, value) in (0..).zip([key.0[0], key.0[1], key.seal(value(self))]) {
            self.store(KEYS.word(entry, word), value);
        }
        (entry, true)
    }

    /// Finds or adds the class with these facts. Returns class 0, which means unknown, if there is
    /// no room.
    fn class(&mut self, facts: Facts) -> u32 {
        if let Some(&class) = self.generation.classes.get(&facts) {
            return class;
        }
        let next = UNMAPPED_CLASS + 1 + self.generation.classes.len() as u32;
        if next == CLASSES.entries {
            self.generation.is_full = true;
            return 0;
        }
        for (word, value) in (0..).zip(facts.0) {
            self.store(CLASSES.word(next, word), value);
        }
        self.generation.classes.insert(facts, next);
        next
    }

    /// Unpublishes the lists of mappings that `record` makes out of date.
    pub fn withdraw_outdated(&mut self, record: Record) {
        let changed = match (SideBand::parse(record), Note::parse(record)) {
            (Some(SideBand::Mmap(map)), _) if map.is_executable() => map.pid,
            (Some(SideBand::Fork(task) | SideBand::Exit(task)), _)
                if task.tid == task.pid.main_thread() =>
            {
                task.pid
            }
            (_, Some(Note::Described { pid, .. })) => pid,
            _ => {
                if record.kind() == Kind::LOST {
                    self.withdraw_processes();
                }
                return;
            }
        };
        self.store(names::process_word(changed.0 as u32, 1), List::UNKNOWN.0);
    }

    fn withdraw_processes(&self) {
        for slot in 0..PROCESSES.entries {
            self.store(PROCESSES.word(slot, 1), List::UNKNOWN.0);
        }
    }

    /// Brings the tables up to date with `machine`, which has seen every record before `through`.
    pub fn publish(&mut self, machine: &Machine, evaluator: &mut Evaluator, through: u64) {
        // A `stack` term needs all of a process's binaries, which take a while to read. For a small
        // target that is done at the first call, before sampling starts.
        let is_first = through == 0 && self.generation.began.is_none();
        let is_small = machine.pids().len() <= MAX_EARLY_PROCESSES;
        if is_first && is_small && self.sees_mappings && evaluator.tests_stacks() {
            self.wanted.extend(machine.pids().filter(|pid| pid.0 > 0));
        }
        self.make_room(through);
        if self.generation.began.is_none() {
            self.generation.began = Some(through);
            self.add_initial_entries(machine, evaluator);
        }
        for pid in std::mem::take(&mut self.wanted) {
            if let Some(mappings) = machine.current_code_mappings(pid) {
                let scan_bounds = scan_bounds(evaluator.stack_candidate_ranges(machine, pid));
                let list = self.write_mappings(pid.0 as u32, mappings, UNMAPPED_DSO, scan_bounds);
                self.store(names::process_word(pid.0 as u32, 1), list.0);
            }
        }
        self.resolve_unknown_files(machine, through);
        let needs_symbols = evaluator.code.needs_symbols();
        for dso in std::mem::take(&mut self.generation.without_ranges) {
            let origin = &machine.symbols.dso(dso).description.origin;
            if !machine.symbols.has(dso) {
                continue;
            }
            // JIT symbols change without a record that says so.
            if needs_symbols && matches!(origin, Origin::Jit(_)) {
                continue;
            }
            if needs_symbols && !evaluator.by_dso.contains_key(&dso) {
                self.generation.without_ranges.push(dso);
                continue;
            }
            let (stack_facts, can_mark) = (evaluator.stack_facts, evaluator.can_mark_unsure());
            let code = evaluator
                .binary_facts(&machine.symbols, dso, || {})
                .filter(|code| can_mark || !code.has_eval_loop());
            let list = code.map_or(List::UNKNOWN, |code| {
                self.write_ranges(&code.ranges_for_kernel(stack_facts))
            });
            self.store(DSOS.word(self.generation.dso_entries[&dso], 0), list.0);
        }
        if self.sees_mappings {
            self.store(names::VALID_THROUGH, through);
        }
    }

    /// Empties the tables if they are full, and not too soon after the last time.
    fn make_room(&mut self, now: u64) {
        if !self.generation.is_full {
            return;
        }
        let Some(began) = self.generation.began else { return };
        let filled_at = *self.generation.filled_at.get_or_insert(now);
        if now < began + SHORTEST_GENERATION_NS {
            return;
        }
        let was_short = filled_at < began + SHORTEST_GENERATION_NS;
        self.short_generations = if was_short { self.short_generations + 1 } else { 0 };
        if self.short_generations == MAX_SHORT_GENERATIONS {
            self.warn_of_overflow("more code is being sampled");
        }
        self.empty();
    }

    /// Empties the tables for a new version of the filter. Until then, the program looks nothing up
    /// for that version.
    pub fn start_over_for(&mut self, filter_version: u64) {
        self.empty();
        self.store(names::FILTER_VERSION, filter_version);
    }

    fn empty(&mut self) {
        self.withdraw_processes();
        self.store(names::KERNEL_MAPPINGS, List::UNKNOWN.0);
        for entry in 0..KEYS.entries {
            self.store(KEYS.word(entry, 2), 0);
        }
        // A run of the program that is still reading an old list sees the generation change, and
        // discards its results.
        std::thread::sleep(STORE_VISIBILITY_DELAY);
        self.store(names::GENERATION, self.load(names::GENERATION) + 1);
        std::thread::sleep(STORE_VISIBILITY_DELAY);
        for entry in 0..DSOS.entries {
            self.store(DSOS.word(entry, 0), List::UNKNOWN.0);
        }
        self.generation = Generation::default();
    }

    fn warn_of_overflow(&mut self, what: &str) {
        if !self.has_warned {
            self.has_warned = true;
            warn!(
                "{what} than the kernel's tables hold, so some of it is filtered in userspace, \
                 which is as exact but costs more"
            );
        }
    }

    /// Writes the entries that every generation starts with, before any sample has needed them.
    fn add_initial_entries(&mut self, machine: &Machine, evaluator: &mut Evaluator) {
        // In the kernel each idle task has its own name, but recordings call them all `swapper`.
        if evaluator.tests_comms() {
            for cpu in 0..self.cpus {
                self.add_key(Key::of_comm(format!("swapper/{cpu}").as_bytes()), |tables| {
                    tables.class(evaluator.facts_of_comm(b"swapper"))
                });
            }
        }
        if !evaluator.filter.cgroup_facts().is_empty() {
            for (id, _) in machine.cgroups.iter().take(KEYS.entries as usize / 2) {
                self.add_cgroup(id, 0, machine, evaluator);
            }
        }
        let unmapped = evaluator.code.facts_of_dso(machine.symbols.dso(DsoId::UNKNOWN));
        for (word, value) in (0..).zip(unmapped.0) {
            self.store(CLASSES.word(UNMAPPED_CLASS, word), value);
        }
        self.store(RANGES.word(0, 0), UNMAPPED_CLASS.into());
        self.store(DSOS.word(UNMAPPED_DSO, 0), List::new(0, 0, 1).0);
        self.generation.ranges_used = 1;

        // The kernel's generated code comes and goes, so addresses outside its text and modules
        // stay unknown.
        let mappings = machine.kernel_mappings();
        for mapping in &mappings {
            if machine.symbols.dso(mapping.dso).description.origin == Origin::Kernel {
                evaluator.binary_facts(&machine.symbols, mapping.dso, || {});
            }
        }
        let list = self.write_mappings(0, mappings.iter(), UNKNOWN_DSO, ScanBounds::default());
        self.store(names::KERNEL_MAPPINGS, list.0);
    }

    fn dso_entry(&mut self, dso: DsoId) -> u32 {
        let generation = &mut self.generation;
        let next = UNMAPPED_DSO + 1 + generation.dso_entries.len() as u32;
        match generation.dso_entries.get(&dso) {
            Some(&entry) => entry,
            None if next == DSOS.entries => {
                generation.is_full = true;
                UNKNOWN_DSO
            }
            None => {
                generation.dso_entries.insert(dso, next);
                generation.without_ranges.push(dso);
                next
            }
        }
    }

    /// `gap` is the entry of `DSOS` for the addresses between mappings.
    fn write_mappings<'a>(
        &mut self,
        owner: u32,
        mappings: impl Iterator<Item = &'a Mapping>,
        gap: u32,
        scan_bounds: ScanBounds,
    ) -> List {
        let mut entries = vec![(0, None)];
        for mapping in mappings {
            entries.pop_if(|last| last.0 == mapping.start);
            entries.extend([(mapping.start, Some(mapping)), (mapping.end, None)]);
        }
        if entries.len() > 1 << names::MAPPING_LEVELS {
            self.warn_of_overflow("a process has more mappings of code");
            return List::UNKNOWN;
        }
        let start = self.generation.mappings_used + ScanBounds::ENTRIES;
        let len = entries.len() as u32;
        if start + len > MAPPINGS.entries {
            self.generation.is_full = true;
            return List::UNKNOWN;
        }
        self.generation.mappings_used = start + len;
        for (entry, [first, len]) in (start - ScanBounds::ENTRIES..).zip(scan_bounds.0) {
            self.store(MAPPINGS.word(entry, 0), first);
            self.store(MAPPINGS.word(entry, 1), len);
        }
        for (entry, (address, mapping)) in (start..).zip(entries) {
            let (bias, dso) = mapping.map_or((0, gap), |it| (it.bias, self.dso_entry(it.dso)));
            for (word, value) in (0..).zip([address, bias, dso.into()]) {
                self.store(MAPPINGS.word(entry, word), value);
            }
        }
        List::new(owner, start, len)
    }

    fn write_ranges(&mut self, ranges: &Ranges) -> List {
        // Making room for the class shifts out an offset's top bits. Those are normally the same
        // throughout a binary, so the order survives.
        let keeps_order = ranges.is_sorted_by(|a, b| a.0 << CLASS_BITS < b.0 << CLASS_BITS);
        if ranges.len() > RANGES.entries as usize * 7 / 8 || !keeps_order {
            self.warn_of_overflow("the filter matches more functions of one binary");
            return List::UNKNOWN;
        }
        let start = self.generation.ranges_used;
        let len = ranges.len() as u32;
        if start + len > RANGES.entries {
            self.generation.is_full = true;
            return List::UNKNOWN;
        }
        self.generation.ranges_used += len;
        for (entry, &(offset, facts)) in (start..).zip(ranges) {
            let class = self.class(facts);
            self.store(RANGES.word(entry, 0), offset << CLASS_BITS | u64::from(class));
        }
        List::new(0, start, len)
    }
}

/// Returns two ranges that cover the sorted ranges of `code`, and the address just past each. They
/// are split at the widest gap, which is where the heap lies between a program and its libraries.
fn scan_bounds(code: Vec<Range<u64>>) -> ScanBounds {
    let split = (1..code.len()).max_by_key(|&at| code[at].start - code[at - 1].end);
    let (low, high) = code.split_at(split.unwrap_or(code.len()));
    ScanBounds([low, high].map(|part| match (part.first(), part.last()) {
        (Some(first), Some(last)) => [first.start, (last.end - first.start).saturating_add(1)],
        _ => [0, 0],
    }))
}

#[cfg(test)]
mod tests;
