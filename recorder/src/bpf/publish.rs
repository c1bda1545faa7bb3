//! Writes what userspace has learnt about names into the kernel's tables. Only what samples have
//! shown a need for is written, and what does not fit stays unknown.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use foldhash::{HashMap, HashSet};
use recorder_common::field::Facts;
use recorder_common::names::{
    self, CLASS_BITS, CLASSES, COMM_PROBES, COMMS, DSOS, List, MAPPINGS, RANGES,
};

use crate::format::Pid;
use crate::perf::shared::SharedMemory;
use crate::profile::machine::Machine;
use crate::profile::sieve::Judge;
use crate::profile::sieve::code::Ranges;
use crate::profile::space::Mapping;
use crate::symbols::{DsoId, Origin};

/// A withdrawn list is not overwritten for this long, since a program may still be reading it.
const GRACE_NS: u64 = 200_000_000;
/// The entry of `DSOS` that is never given ranges.
const UNKNOWN_DSO: u32 = 0;

pub struct Publisher {
    memory: SharedMemory,
    /// Whether the kernel marks a process when it maps code. If not, none is ever trusted.
    sees_mappings: bool,
    classes: HashMap<Facts, u32>,
    dso_entries: HashMap<DsoId, u32>,
    /// Binaries that have an entry, but whose symbols no sample has needed yet.
    without_ranges: Vec<DsoId>,
    ranges_used: u32,
    mappings_used: u32,
    /// Withdrawn lists by the logarithm of their room: when, and where they start.
    withdrawn: [VecDeque<(u64, u32)>; names::MAPPING_LEVELS as usize + 1],
    wanted: HashSet<Pid>,
    now: u64,
}

impl Publisher {
    pub(super) fn new(memory: SharedMemory, sees_mappings: bool) -> Self {
        let (
            classes,
            dso_entries,
            without_ranges,
            ranges_used,
            mappings_used,
            withdrawn,
            wanted,
            now,
        ) = Default::default();
        Self {
            memory,
            sees_mappings,
            classes,
            dso_entries,
            without_ranges,
            ranges_used,
            mappings_used,
            withdrawn,
            wanted,
            now,
        }
    }

    fn load(&self, word: u32) -> u64 {
        self.memory.word(word as usize * 8).load(Ordering::Relaxed)
    }

    fn store(&self, word: u32, value: u64) {
        self.memory.word(word as usize * 8).store(value, Ordering::Release);
    }

    fn class(&mut self, facts: Facts) -> u32 {
        let next = self.classes.len() as u32 + 1;
        if let Some(class) =
            self.classes.get(&facts).copied().or((next == CLASSES.entries).then_some(0))
        {
            return class;
        }
        (0..).zip(facts.0).for_each(|(word, value)| self.store(CLASSES.word(next, word), value));
        self.classes.insert(facts, next);
        next
    }

    pub fn add_comm(&mut self, name: &[u8], facts: impl FnOnce() -> Facts) {
        let mut padded = [0; 16];
        padded.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
        let name = [0, 1].map(|half| u64::from_ne_bytes(padded.as_chunks().0[half]));
        for entry in (0..COMM_PROBES).map(|probe| names::comm_entry(name, probe)) {
            if self.load(COMMS.word(entry, 2)) == 0 {
                let class = self.class(facts()).into();
                return (0..)
                    .zip([name[0], name[1], class])
                    .for_each(|(word, value)| self.store(COMMS.word(entry, word), value));
            } else if [0, 1].map(|word| self.load(COMMS.word(entry, word))) == name {
                return;
            }
        }
    }

    /// Notes that a sample of the process came through.
    pub fn want(&mut self, pid: Pid) {
        let list = List(self.load(names::process_word(pid.0 as u32, 1)));
        if self.sees_mappings && pid.0 > 0 && list.owner() != pid.0 as u32 {
            self.wanted.insert(pid);
        }
    }

    /// Takes back the list in the slot of a process whose mappings changed.
    pub fn withdraw(&mut self, pid: Pid) {
        self.replace(names::process_word(pid.0 as u32, 1), List::UNKNOWN);
    }

    fn replace(&mut self, word: u32, list: List) {
        let old = List(self.load(word));
        self.store(word, list.0);
        if old != List::UNKNOWN {
            self.withdrawn[old.entries().next_power_of_two().ilog2() as usize]
                .push_back((self.now, old.start()));
        }
    }

    /// The kernel's text and modules. Generated code comes and goes, so it stays unknown.
    pub fn add_kernel(&mut self, machine: &Machine, judge: &mut Judge) {
        let mappings = machine.kernel_mappings();
        for mapping in &mappings {
            if machine.symbols.dso(mapping.dso).description.origin == Origin::Kernel {
                judge.ranges(&machine.symbols, mapping.dso);
            }
        }
        let list = self.write_mappings(0, &mappings, UNKNOWN_DSO);
        self.replace(names::KERNEL_MAPPINGS, list);
    }

    /// Brings the tables up to date with `machine`, which has seen every record before `through`.
    pub fn publish(&mut self, machine: &Machine, judge: &mut Judge, through: u64) {
        self.now = through;
        for pid in std::mem::take(&mut self.wanted) {
            if let Some(mappings) = machine.mappings_of_running(pid) {
                let gap = self.dso_entry(DsoId::UNKNOWN);
                let list = self.write_mappings(pid.0 as u32, mappings, gap);
                self.replace(names::process_word(pid.0 as u32, 1), list);
            }
        }
        for dso in std::mem::take(&mut self.without_ranges) {
            let needs_symbols = judge.code.needs_symbols() && dso != DsoId::UNKNOWN;
            match machine.symbols.dso(dso).description.origin {
                // Its symbols change with no record to say so.
                Origin::Jit(_) if needs_symbols => {}
                _ if needs_symbols && !judge.by_dso.contains_key(&dso) => {
                    self.without_ranges.push(dso);
                }
                _ => {
                    let list = self.write_ranges(judge.ranges(&machine.symbols, dso));
                    self.store(DSOS.word(self.dso_entries[&dso], 0), list.0);
                }
            }
        }
        if self.sees_mappings {
            self.store(names::VALID_THROUGH, through);
        }
    }

    fn dso_entry(&mut self, dso: DsoId) -> u32 {
        let next = self.dso_entries.len() as u32 + 1;
        if let Some(entry) =
            self.dso_entries.get(&dso).copied().or((next == DSOS.entries).then_some(UNKNOWN_DSO))
        {
            return entry;
        }
        self.dso_entries.insert(dso, next);
        self.without_ranges.push(dso);
        next
    }

    /// `gap` is the entry of `DSOS` for the addresses between mappings.
    fn write_mappings(&mut self, owner: u32, mappings: &[Mapping], gap: u32) -> List {
        let mut entries = vec![[0, 0, gap.into()]];
        for mapping in mappings {
            entries.pop_if(|last| last[0] == mapping.start);
            entries.extend([
                [mapping.start, mapping.bias, self.dso_entry(mapping.dso).into()],
                [mapping.end, 0, gap.into()],
            ]);
        }
        let Some(start) = self.allocate(entries.len().next_power_of_two().ilog2()) else {
            return List::UNKNOWN;
        };
        for (entry, words) in (start..).zip(&entries) {
            (0..)
                .zip(words)
                .for_each(|(word, &value)| self.store(MAPPINGS.word(entry, word), value));
        }
        List::new(owner, start, entries.len() as u32)
    }

    fn allocate(&mut self, size_log: u32) -> Option<u32> {
        let now = self.now;
        let reusable = self
            .withdrawn
            .get_mut(size_log as usize)?
            .pop_front_if(|(since, _)| now > *since + GRACE_NS);
        reusable.map(|(_, start)| start).or_else(|| {
            let end = Some(self.mappings_used + (1 << size_log))
                .filter(|&end| end <= MAPPINGS.entries)?;
            Some(std::mem::replace(&mut self.mappings_used, end))
        })
    }

    fn write_ranges(&mut self, ranges: &Ranges) -> List {
        let (start, len) = (self.ranges_used, ranges.len().min(u32::MAX as usize / 2) as u32);
        // Offsets lose their top bits, which are all alike within one binary.
        let keeps_order = ranges.is_sorted_by(|a, b| a.0 << CLASS_BITS < b.0 << CLASS_BITS);
        if start + len > RANGES.entries || !keeps_order {
            return List::UNKNOWN;
        }
        for (entry, &(offset, facts)) in (start..).zip(ranges) {
            let class = self.class(facts);
            self.store(RANGES.word(entry, 0), offset << CLASS_BITS | u64::from(class));
        }
        self.ranges_used += len;
        List::new(0, start, len)
    }
}
