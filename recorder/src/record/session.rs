//! A recording in progress: sets the events up, moves records from their rings to the pipeline,
//! and closes the books. Nothing here waits.

use anyhow::Result;
use log::warn;

use super::accounts::{Accounts, Books};
use super::assembly::{load_filters, stage_plan, start_pipeline};
use super::describe::{self, Synthesizer};
use super::header;
use super::writer::Pipeline;
use crate::bpf::KernelFilter;
use crate::bpf::relay;
use crate::format::attr::Flags;
use crate::format::events::Events;
use crate::format::features::Features;
use crate::format::note::{Counter, FORMAT_VERSION, Note, put_increment};
use crate::format::record::{Kind, put_record};
use crate::format::side_band::{Comm, Encoder};
use crate::format::{Pid, Tid};
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::host::limits;
use crate::output::Destination;
use crate::perf::counters::{Counters, Wiring};
use crate::perf::event::EventFd;
use crate::perf::rings::Rings;
use crate::plan::Delivery;
use crate::plan::options::{Options, Tasks};
use crate::plan::target;
use crate::plan::{Plan, PlannedEvent, Role};

/// Descriptors besides the events': the runtime's, and files read on the way.
const SPARE_DESCRIPTORS: usize = 24;
const DESCRIPTORS_PER_FILTER: usize = 20;
/// How often to start over because the target made a thread while its events were being opened.
const ATTACH_ATTEMPTS: usize = 3;

/// More than their ring holds, so that a flood cannot keep the drain from its work.
const MAX_NUDGES: usize = 1 << 13;

pub struct Session {
    plan: Plan,
    pub events: Events,
    pub features: Features,
    counters: Counters,
    pub rings: Rings,
    pub filters: Vec<Option<KernelFilter>>,
    accounts: Accounts,
    pub pipeline: Pipeline,
    /// `None` if the events watch whole CPUs.
    threads: Option<Vec<Tid>>,
    clock: Clock,
    /// As last seen.
    online: CpuList,
    /// Whether records were passed on since the last round mark.
    round_is_open: bool,
    /// A stage holds records back for a round, so it needs a mark even after an empty one.
    has_stage: bool,
    /// Whether the kernel holds samples that are older than those drained, so that no round can end.
    holds_samples: bool,
    _relays: Vec<EventFd>,
}

impl Session {
    /// Does all that can be refused, and samples nothing yet.
    pub fn open(
        options: &Options,
        mut plan: Plan,
        command: Option<Pid>,
        file: Destination,
    ) -> Result<Self> {
        let (tasks, clock) = (&options.target.tasks, options.sampling.clock);
        let mut threads = tasks.threads(command)?;
        let per_thread: usize = plan
            .events
            .iter()
            .map(|event| event.cpus.len() * (1 + usize::from(event.event_filter().is_some())))
            .sum();
        let fixed = SPARE_DESCRIPTORS
            + plan
                .events
                .iter()
                .filter(|event| event.filter.is_some() || event.delivery != Delivery::Direct)
                .count()
                * DESCRIPTORS_PER_FILTER
            + plan.online.len() * plan.lanes().len() * 3;
        let reserve = |threads: &Option<Vec<Tid>>| {
            limits::reserve_descriptors(fixed + per_thread * threads.as_ref().map_or(1, Vec::len))
        };
        reserve(&threads)?;

        let mut filters = load_filters(&plan)?;
        let mut rings = Rings::map(&plan, options.rings, clock)?;
        let wiring = Wiring {
            rings: &rings,
            programs: filters
                .iter()
                .map(|filter| filter.as_ref().map(KernelFilter::program))
                .collect(),
            skip_forbidden: matches!(tasks, Tasks::OfUser(_)),
        };
        let mut attempts = 1..;
        let counters = loop {
            let counters = Counters::open(&mut plan, threads.as_deref(), &wiring)?;
            // A thread that began meanwhile has inherited all, some or none of the events.
            let now = tasks.threads(command).unwrap_or_default();
            let is_new = |tid: &&Tid| {
                threads.as_ref().is_some_and(|known| known.binary_search(tid).is_err())
            };
            let new_threads = now.iter().flatten().filter(is_new).count();
            if new_threads == 0 {
                break counters;
            } else if attempts.next() == Some(ATTACH_ATTEMPTS) {
                warn!(
                    "{new_threads} threads began while attaching, and may be missed; -a with a filter on `pid` misses none"
                );
                break counters;
            }
            drop(counters);
            threads = now;
            reserve(&threads)?;
        };

        let header = header::header(&plan, &counters, &options.sampling)?;
        let (events, features) = (header.events.clone(), header.features.clone());
        rings.learn_ids(&events);
        let mut relays = Vec::new();
        for (index, (event, filter)) in plan.events.iter().zip(&mut filters).enumerate() {
            if let Some(filter) = filter.as_mut().filter(|_| event.delivery != Delivery::Direct) {
                relays.extend(relay::open(index, &event.ring_attr(), &mut rings, filter)?);
            }
        }
        let stage = stage_plan(&plan, &mut filters, options);
        let has_stage = stage.is_some();
        let pipeline = start_pipeline(options, &plan, &rings, file, header, stage)?;
        let accounts = Accounts::new(&plan);
        Ok(Self {
            online: plan.online.clone(),
            plan,
            events,
            features,
            counters,
            rings,
            filters,
            accounts,
            pipeline,
            threads,
            clock,
            round_is_open: false,
            has_stage,
            _relays: relays,
            holds_samples: options.sampling.aggregate.is_some(),
        })
    }

    /// Describes what is already running. The side-band is on by then, so no change falls between.
    pub fn begin(&mut self, options: &Options, command: Option<Pid>) -> Result<()> {
        let waits_for_exec = |event: &PlannedEvent| event.spec.attr.has(Flags::ENABLE_ON_EXEC);
        self.counters.set_enabled(&self.plan, true, |event| {
            event.role == Role::SideBand && !waits_for_exec(event)
        })?;
        Note::Begin { version: FORMAT_VERSION }.put(&mut self.pipeline.batch);
        for (event, planned) in self.plan.events.iter().enumerate() {
            for text in planned.filter.iter().flat_map(|placement| &placement.filter.texts) {
                Note::Filter { event, text: text.as_bytes() }.put(&mut self.pipeline.batch);
            }
        }
        let side_band = self.events[self.events.len() - 1].attr;
        let mut synthesizer =
            Synthesizer::new(side_band.has(Flags::MMAP_DATA), side_band.has(Flags::BUILD_ID));
        if self.events.iter().any(|event| !event.attr.has(Flags::EXCLUDE_KERNEL)) {
            synthesizer.kernel(&mut self.encoder());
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
            for pid in target::processes_of(self.threads.as_deref()) {
                synthesizer.process(pid, &mut self.encoder());
                self.drain_side_band();
            }
        }
        put_record(&mut self.pipeline.batch, Kind::FINISHED_INIT, 0, |_| {});
        self.pipeline.send(Some(0));
        // The stage tells the kernel of its own symbols now, before they are sampled.
        self.pipeline.catch_up();
        let starts_now = options.schedule.starts_at_once();
        self.counters.set_enabled(&self.plan, true, |event| starts_now && !waits_for_exec(event))
    }

    /// Writes records without a time, which readers apply before any that have one.
    fn encoder(&mut self) -> Encoder<'_> {
        Encoder {
            out: &mut self.pipeline.batch,
            attr: &self.events[0].attr,
            trailer: Default::default(),
        }
    }

    pub fn set_sampling(&self, enabled: bool) -> Result<()> {
        self.counters.set_enabled(&self.plan, enabled, |event| event.role != Role::SideBand)
    }

    /// Switches one event, and with it the group that it leads.
    pub fn set_event(&self, name: &str, enabled: bool) -> Result<()> {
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
        self.events.iter().map(|event| event.name.as_str())
    }

    pub fn targets_ended(&self) -> bool {
        self.threads.is_some() && self.counters.all_ended()
    }

    fn drain_side_band(&mut self) {
        for ring in &mut self.rings.side_band {
            ring.drain_side_band(&mut self.pipeline.batch);
            self.round_is_open |= !self.pipeline.batch.is_empty();
            self.pipeline.send_if_large();
        }
    }

    /// Empties every ring. Returns false if the writer is so far behind that samples had to stay.
    pub fn drain(&mut self) -> bool {
        !self.pipeline.is_jammed() && self.drain_rings(false)
    }

    fn drain_rings(&mut self, regardless: bool) -> bool {
        let began = Clock::MONOTONIC.now_ns();
        self.drain_side_band();
        for ring in &mut self.rings.samples {
            if self.pipeline.is_congested() && !regardless {
                self.pipeline.send(None);
                return false;
            }
            ring.drain_samples(&mut self.pipeline.batch);
            self.round_is_open |= !self.pipeline.batch.is_empty();
            self.pipeline.send_if_large();
        }
        if self.has_stage || !self.holds_samples && std::mem::take(&mut self.round_is_open) {
            put_record(&mut self.pipeline.batch, Kind::FINISHED_ROUND, 0, |_| {});
        }
        self.pipeline.send(Some(began));
        true
    }

    /// Adds what the kernel's histograms hold to the batch. While the writer is far behind, they
    /// keep it, unless the recording is `closing`.
    pub fn harvest(&mut self, closing: bool) {
        if self.pipeline.is_congested() && !closing {
            return;
        }
        for (event, filter) in self.events.iter().zip(&self.filters) {
            filter.iter().for_each(|filter| filter.harvest(event, &mut self.pipeline.batch));
        }
        let held = std::mem::take(&mut self.holds_samples);
        self.drain_rings(true);
        self.holds_samples = held;
    }

    /// Adds the latest drops and losses to the batch.
    pub fn settle(&mut self, closing: bool) -> Result<()> {
        if let Some(online) = CpuList::online().ok().filter(|online| *online != self.online) {
            self.online = online;
            put_increment(&mut self.pipeline.batch, 0, Counter::CPU_CHANGES, 1);
        }
        let books = Books {
            plan: &self.plan,
            events: &self.events,
            counters: &self.counters,
            filters: &self.filters,
        };
        self.accounts.settle(
            &books,
            &mut self.rings,
            self.clock.now_ns(),
            closing,
            &mut self.pipeline.batch,
        )
    }

    /// Ends a part, or takes a snapshot, with everything up to now in it.
    pub fn cut(&mut self) -> Result<()> {
        if self.pipeline.is_jammed() {
            warn!("the writer is too far behind to start another file");
            return Ok(());
        }
        self.harvest(true);
        self.settle(true)?;
        // The stage lets the first round's records go when it sees the second.
        self.drain_rings(true);
        self.pipeline.cut();
        Ok(())
    }

    /// Stops sampling and closes the books. The pipeline is to be finished even if that fails.
    pub fn close(mut self) -> (Pipeline, Result<()>) {
        let stopped = self.counters.set_enabled(&self.plan, false, |_| true);
        self.harvest(true);
        let closed = stopped.and(self.settle(true));
        if closed.is_ok() {
            Note::End.put(&mut self.pipeline.batch);
        }
        self.print_reasons();
        self.pipeline.send(None);
        (self.pipeline, closed)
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
