//! A recording in progress: it owns the events, and moves records from their rings to the queue.
//! Nothing here waits.

mod cgroups;
mod drain;
mod ending;

use anyhow::Result;
use bytes::BytesMut;
use log::warn;

use super::attach::{Attached, attach};
use super::describe::{self, Describer};
use super::header;
use super::processor::Work;
use super::queue::{Job, Jobs, Moment, Queue};
use super::recovery::{Recovery, Scope};
use super::totals::Totals;
use crate::bpf::{KernelFilter, relay};
use crate::format::attr::{Attr, Flags, UserStack};
use crate::format::note::{FORMAT_VERSION, Note};
use crate::format::record::{Kind, Trailer, put_record};
use crate::format::side_band::{Comm, Encoder};
use crate::format::{Header, Pid};
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::perf::counters::Counters;
use crate::perf::event::EventFd;
use crate::perf::rings::Rings;
use crate::plan::options::{Options, Tasks};
use crate::plan::{Delivery, Plan, PlannedEvent, Role, target};

/// More than their ring holds, so that a flood cannot keep the drain from its work.
const MAX_NUDGES: usize = 1 << 13;

/// What the pipeline has to do with the records.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handling {
    None,
    /// They go out as they are, after their names.
    Names,
    Whole,
}

pub struct Session {
    plan: Plan,
    /// As the file has it.
    pub header: Header,
    counters: Counters,
    pub rings: Rings,
    pub filters: Vec<Option<KernelFilter>>,
    totals: Totals,
    pub queue: Queue,
    recovery: Recovery,
    clock: Clock,
    /// As last seen.
    online: CpuList,
    /// A pipeline needs a mark even after an empty round.
    pub handling: Handling,
    /// Whether it works out stacks.
    pub unwinds: bool,
    /// Whether no round may end while the kernel's histograms hold older samples.
    pub waits_for_harvest: bool,
    /// Whether the pipeline is in no hurry to see samples.
    may_gather: bool,
    /// Whether records were passed on since the last round mark.
    round_is_open: bool,
    /// Whether samples were left in their rings since the last round.
    is_behind: bool,
    /// For each lane, by its first event. See `fairness::even_out`.
    thinning_credits: Vec<f64>,
    /// When the side-band was last known to have lost nothing new.
    side_band_checked: u64,
    _relays: Vec<EventFd>,
}

impl Session {
    /// Does all that can be refused, and samples nothing yet. Also returns the other end of the
    /// queue, and the work to be done there.
    pub fn open(
        options: &Options,
        mut plan: Plan,
        command: Option<Pid>,
    ) -> Result<(Self, Work, Jobs)> {
        let Attached { mut filters, mut rings, counters, threads } =
            attach(options, &mut plan, command)?;
        let header = header::header(&plan, &counters, &options.sampling)?;
        rings.learn_ids(&header.events);
        let (mut relays, mut tables) = (Vec::new(), Vec::new());
        for (index, (event, filter)) in plan.events.iter().zip(&mut filters).enumerate() {
            let Some(filter) = filter else { continue };
            if event.delivery != Delivery::Direct {
                relays.extend(relay::open(index, &event.ring_attr(), &mut rings, filter)?);
            }
            if event.user_stack == UserStack::Copied {
                relays.extend(relay::open_couriers(index, &event.spec.attr, &mut rings, filter)?);
            }
            tables.extend(filter.tables.take().map(|tables| (index, tables)));
        }
        let (recovery, questions) = Recovery::new(match threads {
            None => Scope::Everyone,
            Some(threads) => Scope::Processes {
                pids: target::processes_of(&threads),
                with_descendants: options.target.inherit,
            },
        });
        let in_rings = header.events.with_attrs(plan.events.iter().map(PlannedEvent::ring_attr))?;
        let in_userspace = |event: &PlannedEvent| event.filter.as_ref()?.in_userspace.clone();
        let work = Work {
            header: Header { events: in_rings, features: header.features.clone() },
            clock: options.sampling.clock,
            filters: plan.events.iter().map(in_userspace).collect(),
            undecided: options.undecided,
            tables,
            questions,
            holding: options.sampling.names.then(|| options.sampling.aggregate.unwrap_or_default()),
        };
        let unwinds = plan.unwinds(&options.sampling);
        // Files that start midway need the records in order, to know the state at that point.
        let is_processed =
            options.retention.rotates() || work.filters.iter().any(Option::is_some) || unwinds;
        let handling = match (is_processed, options.sampling.names, options.sampling.aggregate) {
            (false, false, _) => Handling::None,
            (false, true, None) => Handling::Names,
            _ => Handling::Whole,
        };
        let (queue, jobs) = Queue::new();
        let session = Self {
            totals: Totals::new(&plan),
            online: plan.online.clone(),
            plan,
            header,
            counters,
            rings,
            filters,
            queue,
            recovery,
            clock: options.sampling.clock,
            handling,
            unwinds,
            waits_for_harvest: options.sampling.aggregate.is_some() && handling == Handling::None,
            may_gather: handling == Handling::Names && options.retention.max_bytes.is_none(),
            round_is_open: false,
            is_behind: false,
            thinning_credits: Vec::new(),
            side_band_checked: 0,
            _relays: relays,
        };
        Ok((session, work, jobs))
    }

    pub fn unwound_attrs(&self, options: &Options) -> Vec<Option<Attr>> {
        self.plan.unwound_attrs(&options.sampling)
    }

    /// The notes that every file of the recording starts with.
    pub fn opening_notes(&self) -> BytesMut {
        let mut notes = BytesMut::new();
        Note::Begin { version: FORMAT_VERSION }.put(&mut notes);
        for (event, planned) in self.plan.events.iter().enumerate() {
            for text in planned.filter.iter().flat_map(|placement| &placement.filter.texts) {
                Note::Filter { event, text: text.as_bytes() }.put(&mut notes);
            }
        }
        notes
    }

    fn side_band_index(&self) -> usize {
        self.header.events.len() - 1
    }

    /// Describes what is already running. The side-band is on by then, so no change falls between.
    pub fn describe(&mut self, options: &Options, command: Option<Pid>) -> Result<()> {
        self.counters.set_enabled(&self.plan, true, |event| {
            event.role == Role::SideBand && !event.waits_for_exec()
        })?;
        let notes = self.opening_notes();
        self.queue.batch.extend_from_slice(&notes);
        let side_band = self.header.events[self.side_band_index()].attr;
        let mut describer = Describer::new(&side_band);
        if self.header.events.iter().any(|event| !event.attr.has(Flags::EXCLUDE_KERNEL)) {
            describer.kernel(&mut self.encoder());
        }
        if side_band.has(Flags::CGROUP) {
            describe::cgroups(&mut self.encoder());
        }
        if let (Tasks::Command, Some(pid)) = (&options.target.tasks, command) {
            self.encoder().comm(&Comm {
                pid,
                tid: pid.main_thread(),
                name: b"recorder-exec",
                exec: false,
            });
        } else {
            for pid in self.recovery.scope.named_processes() {
                describer.process(pid, &mut self.encoder());
                self.drain_side_band()?;
            }
        }
        put_record(&mut self.queue.batch, Kind::FINISHED_INIT, 0, |_| {});
        // The kernel is then told of its own symbols, before they are sampled.
        self.queue.send(Job::Drained(Moment::default()));
        Ok(())
    }

    /// Starts the events that are to sample from the beginning and that no exec starts.
    pub fn start(&mut self, options: &Options) -> Result<()> {
        let starts_now = options.schedule.starts_at_once();
        self.counters.set_enabled(&self.plan, true, |event| starts_now && !event.waits_for_exec())
    }

    /// Writes records without a time, which readers apply before any that have one.
    fn encoder(&mut self) -> Encoder<'_> {
        Encoder {
            out: &mut self.queue.batch,
            attr: &self.header.events[0].attr,
            trailer: Trailer::default(),
        }
    }

    pub fn set_sampling(&mut self, enabled: bool) -> Result<()> {
        self.counters.set_enabled(&self.plan, enabled, |event| event.role != Role::SideBand)
    }

    /// Switches one event, and with it the group that it leads.
    pub fn set_event(&mut self, name: &str, enabled: bool) -> Result<()> {
        let is_named = |event: &PlannedEvent| {
            event.role == Role::Samples && event.leader.is_none() && event.spec.name == name
        };
        if !self.plan.events.iter().any(is_named) {
            warn!(
                "`{name}` is no event of this recording, or follows its group's leader; `evlist` names them"
            );
        }
        self.counters.set_enabled(&self.plan, enabled, is_named)
    }

    pub fn event_names(&self) -> impl Iterator<Item = &str> {
        self.header.events.iter().map(|event| event.name.as_str())
    }

    pub fn targets_ended(&self) -> bool {
        !matches!(self.recovery.scope, Scope::Everyone) && self.counters.all_ended()
    }

    /// The kernel nudges again only once the earlier nudges are consumed.
    pub fn consume_nudges(&mut self) {
        for filter in self.filters.iter_mut().flatten() {
            std::iter::from_fn(|| filter.nudges.next().map(drop)).take(MAX_NUDGES).for_each(drop);
        }
    }

    pub fn print_reasons(&mut self) {
        self.filters
            .iter_mut()
            .flatten()
            .flat_map(|filter| &mut filter.reasons)
            .for_each(|log| log.flush());
    }
}
