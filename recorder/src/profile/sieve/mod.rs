//! Applies filters to recorded samples, from a file or on their way into one.

pub mod code;
mod judge;
mod recorded;
mod unmatched;

use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use recorder_common::program::Verdict;
use zerocopy::little_endian::U64;

pub use judge::Judge;

use super::histogram::Weight;
use super::machine::Machine;
use super::stacks::{Stacks, has_dumps};
use crate::filter::Filter;
use crate::format::Header;
use crate::format::ledger::entry;
use crate::format::note::Cut;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::side_band::SideBand;
use crate::symbols::Sources;

pub struct Sieve {
    /// It knows only executable mappings, like the kernel's tables.
    pub machine: Machine,
    pub judges: Vec<Judge>,
    judge_of_event: Vec<Option<usize>>,
    /// The filter to compile for events that are yet to be declared.
    texts: Vec<String>,
    pub cgroups: HashMap<u64, Vec<u8>>,
    /// For each event, what was dropped and not yet taken.
    drops: Vec<Weight>,
    undecided: u64,
    /// Whether stack dumps are unwound even if no filter needs it.
    pub unwinds: bool,
    stacks: Stacks,
    chain: Vec<U64>,
    /// For each event, the kept samples with stacks cut short that were not yet taken.
    cuts: Vec<[u64; Cut::ALL.len()]>,
}

impl Sieve {
    /// Applies the same texts to every event of a recording.
    pub fn for_recording(sources: Sources, texts: &[String]) -> Result<Self> {
        crate::filter::check_syntax(texts)?;
        Ok(Self { texts: texts.to_vec(), ..Self::new(sources, Vec::new()) })
    }

    /// Takes a filter, or none, for each event.
    pub fn new(sources: Sources, filters: Vec<Option<Arc<Filter>>>) -> Self {
        let (judges, judge_of_event, texts, cgroups, drops, undecided) = Default::default();
        let (unwinds, stacks, chain, cuts) = Default::default();
        let machine = Machine::new(sources);
        let mut sieve = Self {
            machine,
            judges,
            judge_of_event,
            texts,
            cgroups,
            drops,
            undecided,
            unwinds,
            stacks,
            chain,
            cuts,
        };
        sieve.add_events(filters);
        sieve
    }

    fn add_events(&mut self, filters: Vec<Option<Arc<Filter>>>) {
        for filter in filters.into_iter().skip(self.judge_of_event.len()) {
            let judge = filter.map(|filter| {
                self.judges
                    .iter()
                    .position(|judge| Arc::ptr_eq(&judge.filter, &filter))
                    .unwrap_or_else(|| {
                        self.judges.push(Judge::new(filter));
                        self.judges.len() - 1
                    })
            });
            self.judge_of_event.push(judge);
        }
    }

    /// The index in `judges` of an event's.
    pub fn judge_of(&self, event: usize) -> Option<usize> {
        *self.judge_of_event.get(event)?
    }

    /// Checks the filter against the events that `header` has declared since the last call.
    #[inline]
    pub fn learn_events(&mut self, header: &Header) -> Result<()> {
        if !self.texts.is_empty() && self.judge_of_event.len() < header.events.len() {
            self.add_events(recorded::compile(&self.texts, header)?);
        }
        Ok(())
    }

    pub fn observe(&mut self, header: &Header, record: Record) {
        match SideBand::parse(record) {
            Some(SideBand::Cgroup { id, path }) => drop(self.cgroups.insert(id, path.into())),
            Some(SideBand::Mmap(map))
                if !map.is_executable() && map.pid != crate::format::Pid::NONE => {}
            _ => self.machine.observe(header, record),
        }
    }

    /// Catches up with JIT compilers that are still running.
    pub fn refresh_jit_symbols(&mut self) {
        for dso in self.machine.symbols.forget_grown_jit_maps() {
            self.judges.iter_mut().for_each(|judge| drop(judge.by_dso.remove(&dso)));
        }
    }

    /// Whether there is anything to do for this recording.
    pub fn is_needed(&self, header: &Header) -> bool {
        !self.texts.is_empty()
            || self.unwinds && header.events.iter().any(|event| has_dumps(&event.attr))
    }

    /// Delivers the sample if it stays, with its stack unwound if that was called for.
    #[inline]
    pub fn sift(
        &mut self,
        header: &Header,
        sample: &Sample,
        deliver: impl FnOnce(&Sample) -> Result<()>,
    ) -> Result<()> {
        self.learn_events(header)?;
        let tests_stacks =
            || self.judge_of(sample.event).is_some_and(|judge| self.judges[judge].tests_stacks());
        if !(has_dumps(sample.attr) && (self.unwinds || tests_stacks())) {
            return if self.keeps(sample) { deliver(sample) } else { Ok(()) };
        }
        let mut chain = std::mem::take(&mut self.chain);
        let cut = self.stacks.unwind(
            header,
            sample,
            &self.machine.view(sample.pid, sample.tid),
            &mut chain,
        );
        let unwound = sample.with_callchain(&chain);
        if self.keeps(&unwound) {
            cut.into_iter()
                .filter(|_| self.unwinds)
                .for_each(|cut| entry(&mut self.cuts, sample.event)[cut as usize] += 1);
            deliver(&unwound)?;
        }
        self.chain = chain;
        Ok(())
    }

    /// A sample that cannot be decided stays.
    #[inline]
    fn keeps(&mut self, sample: &Sample) -> bool {
        let Some(judge) = self.judge_of(sample.event) else { return true };
        let verdict = self.judges[judge].verdict(
            sample,
            &self.machine.view(sample.pid, sample.tid),
            &self.cgroups,
        );
        match verdict {
            Verdict::Keep => {}
            Verdict::Undecided => self.undecided += 1,
            Verdict::Drop { .. } => *entry(&mut self.drops, sample.event) += Weight::of(sample),
        }
        !matches!(verdict, Verdict::Drop { .. })
    }

    /// What was dropped of each event since the last call.
    pub fn take_drops(&mut self) -> impl Iterator<Item = (usize, Weight)> {
        self.drops
            .iter_mut()
            .map(std::mem::take)
            .enumerate()
            .filter(|(_, weight)| weight.samples > 0)
    }

    /// The event, cause and number of the stacks that were cut short since the last call.
    pub fn take_cuts(&mut self) -> impl Iterator<Item = (usize, Cut, u64)> {
        let events = self.cuts.iter_mut().map(std::mem::take).enumerate();
        events.flat_map(|(event, counts)| Cut::ALL.map(|cut| (event, cut, counts[cut as usize])))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let undecided = (self.undecided > 0).then(|| {
            format!("{} samples were kept untested: their cgroup has no known path, or they are cut short", self.undecided)
        });
        self.unmatched_names().into_iter().chain(undecided)
    }
}
