//! A recording in progress: it owns the events, and moves records from their rings to the queue.
//! Nothing here waits.

use anyhow::Result;
use bytes::BytesMut;
use log::warn;

use super::attach::{Attached, attach, wiring};
use super::describe::{self, Describer};
use super::header;
use super::processor::Work;
use super::queue::{Counts, Job, Jobs, Moment, Queue};
use super::recovery::{Recovery, Scope};
use super::totals::{Meters, Totals};
use crate::bpf::{KernelFilter, relay};
use crate::format::attr::{Attr, Flags};
use crate::format::note::{Counter, FORMAT_VERSION, Note, put_increment};
use crate::format::record::{Kind, Trailer, put_record};
use crate::format::side_band::{Comm, Encoder};
use crate::format::{Header, Pid};
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::perf::counters::Counters;
use crate::perf::event::EventFd;
use crate::perf::fairness;
use crate::perf::rings::Rings;
use crate::plan::options::{Options, Tasks};
use crate::plan::{Delivery, Plan, PlannedEvent, Role, target};

/// More than their ring holds, so that a flood cannot keep the drain from its work.
const MAX_NUDGES: usize = 1 << 13;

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
    /// Whether the records go through the pipeline, which needs a mark even after an empty round.
    pub is_processed: bool,
    /// Whether no round may end while the kernel's histograms hold older samples.
    pub waits_for_harvest: bool,
    /// Whether records were passed on since the last round mark.
    round_is_open: bool,
    /// Whether samples were left in their rings since the last round.
    is_behind: bool,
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
        };
        // Files that start midway need the records in order, to know the state at that point.
        let is_processed = options.retention.rotates()
            || work.filters.iter().any(Option::is_some)
            || plan.unwound_attrs(&options.sampling).iter().any(Option::is_some);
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
            is_processed,
            waits_for_harvest: options.sampling.aggregate.is_some() && !is_processed,
            round_is_open: false,
            is_behind: false,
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

    /// Moves the events of `-G` to the cgroup that has their path, if that was made again.
    pub fn follow_cgroups(&mut self) {
        for (leader, event) in self.header.events.iter().enumerate() {
            let group = leader..leader + event.group_size.max(1) as usize;
            let planned = &mut self.plan.events[group.clone()];
            let successor = |event: &PlannedEvent| event.cgroup.as_ref()?.successor();
            if planned[0].leader.is_some() || successor(&planned[0]).is_none() {
                continue;
            }
            let move_on = |event: &mut PlannedEvent| {
                let successor = successor(event);
                std::mem::replace(&mut event.cgroup, successor)
            };
            let previous: Vec<_> = planned.iter_mut().map(move_on).collect();
            let wiring = wiring(&self.rings, &self.filters, false);
            let is_confined = planned[0].cgroup.is_some();
            if is_confined && self.counters.reopen(&mut self.plan, group.clone(), &wiring).is_ok() {
                for index in group {
                    self.rings.carry_over_ids(
                        index,
                        &self.header.events[index],
                        &self.counters.ids(index),
                    );
                }
                put_increment(&mut self.queue.batch, 0, Counter::CGROUP_CHANGES, 1);
            } else {
                // It may be gone again already. The next call looks anew.
                for (event, cgroup) in self.plan.events[group].iter_mut().zip(previous) {
                    event.cgroup = cgroup;
                }
            }
        }
    }

    pub fn event_names(&self) -> impl Iterator<Item = &str> {
        self.header.events.iter().map(|event| event.name.as_str())
    }

    pub fn targets_ended(&self) -> bool {
        !matches!(self.recovery.scope, Scope::Everyone) && self.counters.all_ended()
    }

    /// Returns whether any records were lost. The LOST record that tells of it has the time at
    /// which the loss began, so that no sample is judged by what it has made untrue.
    fn drain_side_band(&mut self) -> Result<bool> {
        let (index, mut has_lost) = (self.side_band_index(), false);
        let checked = std::mem::replace(&mut self.side_band_checked, self.clock.now_ns());
        for ring in &mut self.rings.side_band {
            let out = &mut self.queue.batch;
            if let Some(gap) = ring.drain(out, &self.header.events) {
                let total = self.counters.read(index, ring.ring.cpu)?.lost.max(ring.known_losses);
                let lost = total - std::mem::replace(&mut ring.known_losses, total);
                if lost > 0 {
                    let event = &self.header.events[index];
                    Encoder { out, attr: &event.attr, trailer: event.trailer(gap.max(checked)) }
                        .lost_records(lost);
                    put_increment(out, index, Counter::SIDE_BAND_LOST, lost);
                    self.recovery.note_loss();
                    has_lost = true;
                }
            }
            self.round_is_open |= !self.queue.batch.is_empty();
            self.queue.send_if_large();
        }
        Ok(has_lost)
    }

    fn drain_samples(&mut self) {
        let is_behind = std::mem::take(&mut self.is_behind);
        for lane in self.rings.samples.chunk_by_mut(|a, b| a.writers == b.writers) {
            let mut hauls = Vec::new();
            for ring in lane {
                let haul = ring.drain(&mut self.queue.batch);
                self.round_is_open |= !self.queue.batch.is_empty();
                if is_behind {
                    hauls.push(haul);
                } else {
                    self.queue.send_if_large();
                }
            }
            let give_up = |event| self.totals.give_up_sample(event);
            fairness::even_out(&mut self.queue.batch, &hauls, &self.header.events, give_up);
        }
    }

    /// Reads processes from /proc again, if any are due.
    fn recover(&mut self) -> Result<()> {
        let event = &self.header.events[self.side_band_index()];
        let notes = self.recovery.describe_some(event, self.clock, &mut self.queue.batch);
        if !notes.is_empty() && !self.drain_side_band()? {
            notes.into_iter().for_each(|note| note.put(&mut self.queue.batch));
        }
        Ok(())
    }

    /// Empties every ring. A round is never left half done, since the rings that come last would
    /// then starve. Returns whether it ended with a mark.
    fn drain_rings(&mut self, is_harvested: bool) -> Result<bool> {
        self.drain_side_band()?;
        self.drain_samples();
        let may_mark = is_harvested || !self.waits_for_harvest;
        if may_mark
            && (std::mem::take(&mut self.round_is_open) || self.is_processed || is_harvested)
        {
            put_record(&mut self.queue.batch, Kind::FINISHED_ROUND, 0, |_| {});
            self.queue.end_round();
            return Ok(true);
        }
        self.queue.end_round();
        Ok(false)
    }

    fn make_round(&mut self, harvests: bool) -> Result<()> {
        self.recover()?;
        let began = Moment::now(self.clock);
        for (event, filter) in self.header.events.iter().zip(&self.filters) {
            if let Some(filter) = filter.as_ref().filter(|_| harvests) {
                filter.harvest(event, &mut self.queue.batch);
            }
        }
        if self.drain_rings(harvests)? && (self.is_processed || harvests) {
            self.queue.send(Job::Drained(began));
        }
        Ok(())
    }

    /// Moves on what the queue has room for. Returns whether there is more to do at once.
    pub fn drain(&mut self) -> Result<bool> {
        if !self.queue.is_congested() {
            return self.make_round(false).map(|()| self.recovery.is_busy());
        }
        self.is_behind = true;
        if !self.queue.is_jammed() {
            self.drain_side_band()?;
            self.queue.send_if_any();
        }
        Ok(true)
    }

    /// Empties the kernel's histograms and every ring, whatever the queue holds.
    pub fn harvest(&mut self) -> Result<()> {
        self.make_round(true)
    }

    /// Adds the latest drops and losses to the batch.
    pub fn settle(&mut self) -> Result<()> {
        self.read_totals(false)
    }

    fn read_totals(&mut self, thorough: bool) -> Result<()> {
        let out = &mut self.queue.batch;
        if let Some(online) = CpuList::online().ok().filter(|online| *online != self.online) {
            self.online = online;
            put_increment(out, 0, Counter::CPU_CHANGES, 1);
        }
        let (plan, events) = (&self.plan, &self.header.events);
        let meters = Meters { plan, events, counters: &self.counters, filters: &self.filters };
        self.totals.settle(&meters, &mut self.rings, self.clock.now_ns(), thorough, out)
    }

    /// Each sampled event's own count.
    fn read_counts(&self) -> Result<Vec<(usize, u64)>> {
        let events =
            self.plan.events.iter().enumerate().filter(|(_, event)| event.role == Role::Samples);
        let count = |(index, event): (usize, &PlannedEvent)| {
            let counts = event.cpus.iter().map(|cpu| Ok(self.counters.read(index, cpu)?.count));
            Ok((index, counts.sum::<Result<u64>>()?))
        };
        events.map(count).collect()
    }

    /// Ends a part, or takes a snapshot, with everything up to now in it.
    pub fn rotate(&mut self) -> Result<()> {
        let before = self.read_counts()?;
        self.harvest()?;
        self.read_totals(true)?;
        let time = self.clock.now_ns();
        let bounds = before.into_iter().zip(self.read_counts()?);
        let counts = bounds.map(|((event, least), (_, most))| (event, least..=most)).collect();
        self.drain_rings(false)?;
        self.queue.send(Job::Rotate { time, counts });
        Ok(())
    }

    fn stop(&mut self) -> Result<Counts> {
        let stopped = self.counters.set_enabled(&self.plan, false, |_| true);
        self.harvest().and(stopped).and(self.read_totals(true))?;
        Ok(self.read_counts()?.into_iter().map(|(event, count)| (event, count..=count)).collect())
    }

    /// Stops sampling and has the file finished, even if its ledger cannot be completed.
    pub fn close(mut self) -> Result<()> {
        let counts = self.stop();
        self.print_reasons();
        self.queue.send(Job::Finish(counts.as_ref().ok().cloned()));
        counts.map(drop)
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
