//! A recording in progress: the session owns the events, and moves records from their rings to the
//! queue. It never waits for records; the event loop does that, and then calls it.

mod cgroups;
mod config;
mod drain;
mod ending;
mod refilter;
mod stopwatch;

use anyhow::{Context, Result};
use bytes::BytesMut;
use log::{debug, info, warn};

pub use config::PipelineChannels;
use drain::Rounds;

use super::attach::{Attached, attach};
use super::describe::{self, Describer};
use super::header;
use super::mover::{MoveContext, Mover};
use super::recovery::Recovery;
use super::totals::Totals;
use super::workload::Workload;
use crate::bpf::{KernelFilter, relay};
use crate::format::attr::{Attr, Flags, UserStack};
use crate::format::labels::Declared;
use crate::format::note::{Counter, FORMAT_VERSION, Note, put_increment};
use crate::format::record::{Kind, Trailer, put_record};
use crate::format::side_band::{Comm, Encoder};
use crate::format::{Header, Pid};
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::host::{limits, privileges, procfs, running_kernel};
use crate::perf::counters::Counters;
use crate::perf::event::EventFd;
use crate::perf::refusal;
use crate::perf::rings::{Rings, SideBandRing};
use crate::plan::capabilities::Capabilities;
use crate::plan::options::{Options, Tasks};
use crate::plan::sampling::lowered_frequency;
use crate::plan::{Delivery, Plan, PlannedEvent, Policy, Reach, Role, SideBandScope};
use crate::queue::{Job, Moment, Queue};
use crate::source::{AttachContext, OpenSource};
use crate::target::Processes;
use crate::text::counted;

pub struct Session {
    pub plan: Plan,
    pub policy: Policy,
    /// With the attrs that are written to the file.
    pub header: Header,
    counters: Counters,
    mover: Mover,
    pub rings: Rings,
    /// For each event, its eBPF filter, if it has a program.
    pub filters: Vec<Option<KernelFilter>>,
    /// See `recorder_common::live::LiveFilter::version`.
    filter_version: u64,
    totals: Totals,
    sources: Vec<Box<dyn OpenSource>>,
    pub queue: Queue,
    recovery: Recovery,
    processes: Processes,
    /// How many children of the `-p` processes were already running, and are not recorded.
    children_left_out: usize,
    /// `kernel.perf_event_max_sample_rate` at the start, to notice if the kernel lowers it.
    highest_sample_rate: Option<u64>,
    clock: Clock,
    /// The CPUs that were online at the last check.
    online: CpuList,
    rounds: Rounds,
    stopwatch: stopwatch::Stopwatch,
    /// The relays and stack output events, which only need to stay open.
    _relays: Vec<EventFd>,
}

/// Logs the opened events, and the ways in which the recording differs from what the user may
/// expect.
fn log_plan(plan: &Plan, options: &Options, left_out: &[Pid]) {
    for PlannedEvent { spec, .. } in &plan.events {
        let Attr { kind, config, sample_type, flags, .. } = spec.attr;
        debug!(
            "opened {}: type {kind}, config {config:#x}, sample_type {sample_type:#x}, flags {flags:#x}",
            spec.name
        );
        if spec.was_denied_kernel {
            let level = refusal::paranoid_level();
            info!(
                "kernel.perf_event_paranoid is {level}, so {} samples user space only",
                spec.name
            );
        }
    }
    if let Some(rate) = plan.events.iter().find_map(|it| lowered_frequency(&it.spec, options)) {
        info!("sampling at {rate} Hz, which is enough for --slower-than; -F sets another rate");
    }
    if options.target.inherit && !left_out.is_empty() {
        warn!(
            "-p leaves out the {} running already; --descendants includes them",
            counted(left_out.len() as u64, "child process that was", "child processes that were")
        );
    }
}

impl Session {
    /// Does every step that the kernel may refuse, but does not start sampling.
    pub fn open(
        options: &Options,
        mut plan: Plan,
        workload: Option<&Workload>,
        host: &dyn Capabilities,
    ) -> Result<(Self, PipelineChannels)> {
        let target = &options.target;
        let command = workload.map(Workload::pid);
        let left_out =
            if target.with_descendants { Vec::new() } else { target.lister(None).descendants() };
        let Attached { mut filters, sources, calls, labels, mut rings, mut counters } =
            attach(options, &mut plan, command, host)?;
        log_plan(&plan, options, &left_out);
        let header = header::header(&plan, &counters, &options.sampling)?;
        rings.learn_ids(&header.events);
        let mut relays = Vec::new();
        let mut tables = Vec::new();
        for (index, (event, filter)) in plan.events.iter().zip(&mut filters).enumerate() {
            let Some(filter) = filter else { continue };
            if event.delivery != Delivery::Direct {
                relays.extend(relay::open(index, event, &mut rings, filter)?);
            }
            if event.user_stack == UserStack::Copied {
                relays.extend(relay::open_stack_outputs(
                    index,
                    &event.spec.attr,
                    &mut rings,
                    filter,
                )?);
            }
            for SideBandRing { ring, .. } in &rings.side_band {
                filter.set_side_band_ring(ring.cpu, &ring.owner)?;
            }
            if let Some(name_tables) = filter.tables.take() {
                tables.push((index, name_tables));
            }
        }
        let children_left_out = if target.inherit { left_out.len() } else { 0 };
        let processes = Processes::new(target, command, left_out, &plan);
        let moved = MoveContext {
            plan: &plan,
            counters: &mut counters,
            filters: &filters,
            processes: &processes,
        };
        let mover = Mover::new(&moved, host.types())?;
        let mut context = AttachContext {
            plan: &plan,
            events: &header.events,
            filters: &filters,
            options,
            processes: &processes,
            command: workload.map(|workload| (workload.pid(), workload.program.as_path())),
            sampler: workload
                .and_then(|workload| workload.sampler.as_ref())
                .map(|it| it.path.as_path()),
            calls,
            labels,
        };
        let sources =
            sources.into_iter().map(|attach| attach(&mut context)).collect::<Result<_>>()?;
        let (recovery, describe_requests) = Recovery::new();
        let (queue, jobs) = Queue::new();
        let session = Self {
            policy: Policy::new(options, &plan),
            totals: Totals::new(&plan),
            online: plan.online.clone(),
            sources,
            processes,
            children_left_out,
            highest_sample_rate: limits::highest_sample_rate(),
            plan,
            header,
            counters,
            mover,
            rings,
            filters,
            filter_version: 0,
            queue,
            recovery,
            clock: options.sampling.clock,
            rounds: Rounds::default(),
            stopwatch: Default::default(),
            _relays: relays,
        };
        Ok((session, PipelineChannels { jobs, tables, describe_requests }))
    }

    /// Gives up CAP_SYS_ADMIN if it came from setcap or a service manager and is no longer needed.
    /// It must be called before any long-lived thread is started.
    ///
    /// With Debian's `perf_event_paranoid` above 2, opening any event needs that capability. It is
    /// then kept if events are opened later: for a cgroup that is created again, and before Linux
    /// 6.0 to learn of a ring's last losses.
    pub fn give_up_privileges(&self) -> Result<()> {
        let Plan { events, events_count_losses, .. } = &self.plan;
        let opens_more = !events_count_losses || events.iter().any(|event| event.cgroup.is_some());
        if !self.policy.may_give_up_privileges || opens_more && refusal::paranoid_level() > 2 {
            return Ok(());
        }
        privileges::drop_granted_admin().context("cannot give up CAP_SYS_ADMIN")
    }

    /// The notes that every file of the recording starts with.
    pub fn opening_notes(&self) -> BytesMut {
        let mut notes = BytesMut::new();
        Note::Begin { version: FORMAT_VERSION }.put(&mut notes);
        for (event, planned) in self.plan.events.iter().enumerate() {
            for text in planned.filter.iter().flat_map(|placement| &placement.filter.texts) {
                Note::Filter { event, text: text.as_bytes() }.put(&mut notes);
            }
            let is_blind =
                planned.reach == Reach::Threads && !planned.spec.attr.samples_every_occurrence();
            put_increment(&mut notes, event, Counter::BLIND_TO_THROTTLING, is_blind.into());
        }
        for (index, Declared { name, expression }) in self.header.labels.iter().enumerate() {
            Note::Label { index, name: name.as_bytes(), expression: expression.as_bytes() }
                .put(&mut notes);
        }
        if let Some(calls) = &self.plan.calls {
            for (subject, (name, _)) in calls.subjects.iter().enumerate() {
                Note::Calls { subject, rules: calls.rules, name: name.as_bytes() }.put(&mut notes);
            }
        }
        put_increment(&mut notes, 0, Counter::CHILDREN_LEFT_OUT, self.children_left_out as u64);
        notes
    }

    fn side_band_index(&self) -> usize {
        self.header.events.len() - 1
    }

    /// Writes records that describe the kernel, cgroups and processes that already exist. The
    /// side-band is enabled first, so that no change is missed in between.
    pub fn describe(&mut self, options: &Options, command: Option<Pid>) -> Result<()> {
        self.counters.set_enabled(&self.plan, true, |event| {
            event.role.is_side_band() && !event.waits_for_exec()
        })?;
        let notes = self.opening_notes();
        self.queue.batch.extend_from_slice(&notes);
        let side_band = self.header.events[self.side_band_index()].attr;
        let mut describer = Describer::new(&side_band);
        // A hardware counter's interrupt can skid into the kernel, even for a user-only event.
        let may_skid = |attr: &Attr| attr.is_hardware() && running_kernel::text_anchor().is_some();
        let mut attrs = self.header.events.iter().map(|event| &event.attr);
        if attrs.any(|attr| !attr.has(Flags::EXCLUDE_KERNEL) || may_skid(attr)) {
            describer.kernel(&mut self.encoder());
        }
        let attr = &self.header.events[0].attr;
        let mut encoder = Encoder { out: &mut self.queue.batch, attr, trailer: Trailer::default() };
        self.sources.iter().for_each(|source| source.describe(&mut encoder));
        if side_band.has(Flags::CGROUP) {
            describe::cgroups(&mut self.encoder());
        }
        let needs_all = self.plan.needs.bystanders;
        if let (Tasks::Command, Some(pid), false) = (&options.target.tasks, command, needs_all) {
            self.encoder().comm(&Comm {
                pid,
                tid: pid.main_thread(),
                name: b"recorder-exec",
                exec: false,
            });
        } else {
            for pid in self.processes.rescan(self.clock.now_ns()) {
                describer.process(pid, &mut self.encoder());
                // Until its exec, the command maps only the recorder's own binaries.
                if Some(pid) != command {
                    self.processes.note_described(pid, self.clock.now_ns());
                }
                self.drain_side_band()?;
            }
        }
        put_record(&mut self.queue.batch, Kind::FINISHED_INIT, 0, |_| {});
        // This makes the pipeline publish the kernel's symbols to the name tables before sampling
        // starts.
        self.queue.send(Job::Drained(Moment::default()));
        Ok(())
    }

    /// Enables the events that sample from the beginning, except those that the command's exec
    /// enables.
    pub fn start(&mut self, options: &Options) -> Result<()> {
        let starts_now = options.schedule.starts_at_once();
        if !matches!(options.target.tasks, Tasks::Command) {
            self.move_events()?;
        }
        self.notify_sources_of_sampling(starts_now);
        self.set_enabled(true, |event| starts_now && !event.waits_for_exec())
    }

    fn set_enabled(
        &mut self,
        enabled: bool,
        is_chosen: impl Fn(&PlannedEvent) -> bool,
    ) -> Result<()> {
        let mut outcome = self.counters.set_enabled(&self.plan, enabled, &is_chosen);
        for (index, _) in self.plan.events.iter().enumerate().filter(|(_, event)| is_chosen(event))
        {
            for source in &mut self.sources {
                outcome = source.set_enabled(index, enabled, &mut self.queue).and(outcome);
            }
        }
        outcome
    }

    /// See [`Mover::update`].
    pub fn move_events(&mut self) -> Result<()> {
        let Self { plan, counters, filters, processes, .. } = self;
        let context = &mut MoveContext { plan, counters, filters, processes };
        // An event on a CPU does not survive that CPU going offline.
        if self.online != context.plan.online {
            self.mover.stay_on_tasks(context, "the set of CPUs has changed")?;
        }
        self.mover.update(context)
    }

    /// See [`OpenSource::check`].
    pub fn check_sources(&self) -> Result<()> {
        self.sources.iter().try_for_each(|source| source.check())
    }

    /// When [`Self::repeat_switches`] is due.
    pub fn next_repeat(&self) -> Option<std::time::Instant> {
        self.counters.next_repeat()
    }

    /// Enables or disables the events again. A thread that starts during such a switch can inherit
    /// the old state, so each switch is repeated for most of a second.
    pub fn repeat_switches(&mut self) {
        self.counters.repeat_switches(&self.plan);
    }

    fn notify_sources_of_sampling(&mut self, is_on: bool) {
        self.stopwatch.set_running(is_on);
        self.sources.iter_mut().for_each(|source| source.set_sampling(is_on));
    }

    /// Whether a source has seen something worth a snapshot since this was last asked.
    pub fn take_trigger(&mut self) -> bool {
        self.sources.iter_mut().fold(false, |any, source| any | source.take_trigger())
    }

    /// See [`OpenSource::flush_unfinished`].
    pub fn flush_unfinished(&mut self) -> Result<()> {
        self.sources.iter_mut().try_for_each(|source| source.flush_unfinished(&mut self.queue))
    }

    fn notify_sources_of_plan(&mut self) {
        self.sources.iter_mut().for_each(|source| source.plan_changed(&self.plan));
    }

    /// An encoder for records without a timestamp, which readers apply before all that have one.
    fn encoder(&mut self) -> Encoder<'_> {
        Encoder {
            out: &mut self.queue.batch,
            attr: &self.header.events[0].attr,
            trailer: Trailer::default(),
        }
    }

    pub fn set_sampling(&mut self, enabled: bool) -> Result<()> {
        self.notify_sources_of_sampling(enabled);
        self.set_enabled(enabled, |event| !event.role.is_side_band())
    }

    /// Enables or disables one event, and with it the group that it leads.
    pub fn set_event(&mut self, name: &str, enabled: bool) -> Result<()> {
        let is_named = |event: &PlannedEvent| {
            event.role == Role::Samples && event.leader.is_none() && event.spec.name == name
        };
        if !self.plan.events.iter().any(is_named) {
            warn!(
                "`{name}` is no event of this recording, or follows its group's leader; `evlist` names them"
            );
        }
        let switched = self.set_enabled(enabled, is_named);
        if enabled {
            self.notify_sources_of_sampling(true);
        }
        switched
    }

    pub fn event_names(&self) -> impl Iterator<Item = &str> {
        self.header.events.iter().map(|event| event.name.as_str())
    }

    pub fn targets_ended(&self) -> bool {
        if self.plan.side_band == SideBandScope::Target {
            // Polling the events also covers orphans and single threads.
            !self.processes.is_whole_machine() && self.counters.all_ended()
        } else {
            self.processes.have_all_ended()
        }
    }

    /// The current form of the target `tasks`, including the processes that it has started since.
    pub fn current_tasks(&mut self, tasks: &Tasks) -> Tasks {
        let threads = match tasks {
            Tasks::Running { threads, .. } => threads.clone(),
            Tasks::Command => Vec::new(),
            Tasks::OfUser(_) | Tasks::All => return tasks.clone(),
        };
        self.processes.rescan(self.clock.now_ns());
        let mut processes = self.processes.list();
        let in_part = self.processes.partly_recorded();
        processes.retain(|pid| !in_part.contains(pid));
        Tasks::Running { processes, threads }
    }

    /// Follows cgroups that were created again, and forgets the processes that have ended. It must
    /// be called periodically, with a drain between any two calls.
    pub fn follow_targets(&mut self) {
        self.follow_cgroups();
        self.processes.remove_ended(procfs::has_ended);
    }

    /// An eBPF program sends another miss wakeup only once the earlier ones have been consumed.
    pub fn consume_miss_wakeups(&mut self) {
        self.filters.iter_mut().flatten().for_each(KernelFilter::consume_miss_wakeups);
    }

    /// Prints the reasons for dropped samples that the eBPF programs have logged, under `-vv`.
    pub fn print_drop_reasons(&mut self) {
        self.filters
            .iter_mut()
            .flatten()
            .flat_map(|filter| &mut filter.reasons)
            .for_each(|log| log.flush());
    }
}
