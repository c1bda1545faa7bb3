//! Turns the options into a plan: which events to open, with what attrs, and where each clause of
//! their filters runs.
//!
//! Planning opens no event. It asks [`Capabilities`] what the host allows, and each source's
//! [`Planner`] how to set up its events.

mod adapt;
pub mod calls;
pub mod capabilities;
mod changes;
mod delivery;
pub mod events;
mod explain;
pub mod options;
mod placement;
mod planner;
mod policy;
pub mod sampling;
mod stacks;
pub mod target;

use std::sync::Arc;

use anyhow::{Result, ensure};
use log::{debug, info};
use recorder_common::calls::Following;
use recorder_common::interpreter::{Entry, MAX_ENTRIES};
use recorder_common::stack::PAGE_BYTES;

use calls::CallPlan;
use capabilities::Capabilities;
pub use delivery::Delivery;
use events::{Group, Spec};
use options::{CallGraph, EventChoice, Options, Sampling, Tasks};
use placement::KernelFiltering;
pub use placement::Placement;
pub use planner::{Needs, Planner};
pub use policy::{Policy, Processing, Purpose};
use sampling::always_sampled;

use crate::filter::Filter;
use crate::format::attr::{Attr, Flags, ReadFormat, SampleType, UserStack, pmu, software};
use crate::host::cgroups::{Hierarchy, OpenCgroup};
use crate::host::cpus::CpuList;
use crate::host::limits::kernel_setting;
use crate::text::counted;

/// If per-thread events would need more descriptors than this with a copy for each CPU, they are
/// relayed instead, where possible. See [`Reach::Threads`].
const MAX_DESCRIPTORS_BY_CPU: usize = 1024;

/// What an event is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Samples,
    /// Context switches come as fast as samples, so they share the samples' ring.
    Switches,
    /// Mappings, thread names, forks and exits.
    SideBand,
}

/// What an event's descriptors are opened on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// One descriptor for each CPU, for all tasks.
    WholeCpus,
    /// One descriptor for each thread and CPU, since an event that writes to a ring must be bound
    /// to that ring's CPU.
    ThreadsByCpu,
    /// One descriptor for each thread. Its samples are relayed, so it needs no ring and no copy for
    /// each CPU. The side-band event then watches whole CPUs.
    Threads,
}

/// Which processes the side-band event reports on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SideBandScope {
    /// Only the target, since it is opened on the same tasks as the sampling events.
    #[default]
    Target,
    /// Every process, since it is opened on whole CPUs. The drain drops records from outside the
    /// target.
    Everyone,
    /// Every process, and all records are kept, since some samples (wakers) can be of any process.
    EveryoneKept,
}

pub struct PlannedEvent {
    pub spec: Spec,
    pub source: &'static dyn Planner,
    pub role: Role,
    pub reach: Reach,
    pub cpus: CpuList,
    /// The index of its group's leader. `None` if it is a leader itself, or in no group.
    pub leader: Option<usize>,
    pub cgroup: Option<OpenCgroup>,
    pub filter: Option<Placement>,
    /// Whether its eBPF program can be given another filter during the recording.
    pub is_changeable: bool,
    /// The sample fields that were enabled only because the filter needs them.
    pub fields_for_filter: SampleType,
    pub delivery: Delivery,
    pub user_stack: UserStack,
    wants_interpreters: bool,
    /// The fields of its samples in the ring. The event itself may ask for fewer.
    pub ring_fields: SampleType,
    /// The fields that its source can keep under `--aggregate`, besides the usual ones.
    pub mergeable_fields: SampleType,
    /// Whether its rings contain raw records, which its source must first turn into samples.
    pub has_raw_rings: bool,
    /// Set for a companion event, such as the wakers of waits: the index of the event whose program
    /// takes this event's samples, and whose rings they are written to.
    pub companion_of: Option<usize>,
    /// If the kernel lacks the cheapest way to take its samples, a description of the way that is
    /// used.
    pub fallback: Option<&'static str>,
    /// The kind of call that its samples must be inside to be kept. `Nothing` sets no such limit.
    pub following: Following,
}

impl PlannedEvent {
    pub fn new(
        spec: Spec,
        source: &'static dyn Planner,
        role: Role,
        cpus: CpuList,
        tasks: &Tasks,
    ) -> Self {
        Self {
            spec,
            source,
            role,
            reach: if matches!(tasks, Tasks::All) { Reach::WholeCpus } else { Reach::ThreadsByCpu },
            cpus,
            leader: None,
            cgroup: None,
            filter: None,
            is_changeable: false,
            fields_for_filter: SampleType::empty(),
            delivery: Delivery::Direct,
            user_stack: UserStack::Walked,
            wants_interpreters: false,
            ring_fields: SampleType::empty(),
            mergeable_fields: SampleType::empty(),
            has_raw_rings: false,
            companion_of: None,
            fallback: None,
            following: Following::Nothing,
        }
    }

    pub fn waits_for_exec(&self) -> bool {
        self.spec.attr.has(Flags::ENABLE_ON_EXEC)
    }

    pub fn is_filtered_by_ebpf(&self) -> bool {
        self.following != Following::Nothing
            || self.filter.as_ref().is_some_and(Placement::uses_ebpf)
    }

    pub fn has_program(&self) -> bool {
        let needs_one = self.is_filtered_by_ebpf()
            || self.is_changeable
            || self.delivery != Delivery::Direct
            || self.user_stack == UserStack::Copied;
        needs_one && self.companion_of.is_none()
    }

    pub fn event_filter(&self) -> Option<&str> {
        self.filter.as_ref()?.event_filter.as_deref()
    }

    fn set_filter(
        &mut self,
        texts: &[String],
        options: &Options,
        host: &dyn Capabilities,
    ) -> Result<()> {
        let is_tracepoint = self.spec.tracepoint.is_some();
        self.is_changeable = options.filters_may_change() && !is_tracepoint && host.may_use_ebpf();
        if texts.is_empty() {
            return Ok(());
        }
        let kernel_filtering = if self.is_changeable {
            KernelFiltering::Changeable
        } else if is_tracepoint && options.filter_file.is_some() {
            // A tracepoint's event filter could not be replaced when the file is read again.
            KernelFiltering::Off
        } else {
            KernelFiltering::Fixed
        };
        let placement = Placement::new(texts, self, kernel_filtering, host)?;
        let attr = &mut self.spec.attr;
        // If either of two sample fields satisfies a need, take the lower bit, which is the simpler
        // field.
        let lacking = placement
            .filter
            .needs()
            .filter_map(|need| need.bits)
            .filter(|&bits| !attr.samples(bits));
        self.fields_for_filter = lacking.filter_map(|bits| bits.iter().next()).collect();
        attr.sample_type |= self.fields_for_filter;
        if attr.samples(SampleType::WEIGHT_STRUCT) {
            attr.sample_type -= SampleType::WEIGHT;
        }
        self.filter = Some(placement);
        Ok(())
    }
}

pub struct Plan {
    /// The side-band event is the last.
    pub events: Vec<PlannedEvent>,
    pub online: CpuList,
    pub sample_cpus: CpuList,
    /// The combined needs of all sources, and of the plan itself.
    pub needs: Needs,
    /// Whether events can report their lost records. If not, only a ring's LOST records show them.
    pub events_count_losses: bool,
    pub calls: Option<CallPlan>,
    sources: Vec<&'static dyn Planner>,
}

impl Plan {
    pub fn new(
        options: &Options,
        host: &dyn Capabilities,
        sources: &[&'static dyn Planner],
    ) -> Result<Self> {
        let online = host.online()?;
        let sample_cpus = options.target.sample_cpus(&online)?;
        let mut plan = Self {
            events: Vec::new(),
            online,
            sample_cpus,
            needs: Needs::default(),
            events_count_losses: host.counts_losses(),
            calls: None,
            sources: sources.into(),
        };
        plan.needs.mmap_wakeups = options.sampling.names && options.purpose.pins_binaries_at_once()
            || options.launches_runtimes();
        plan.follow_calls(options)?;
        let has_many_threads =
            plan.has_many_threads(options) && host.may_use_ebpf() && host.runs_ebpf();
        for choice in &options.events {
            let mut groups = match &choice.text {
                Some(text) => events::parse(text, &host.pmus())?,
                None => plan.default_event(choice, &options.sampling, has_many_threads, host)?,
            };
            if choice.is_wall {
                groups.iter_mut().flatten().for_each(Spec::make_part_of_wall);
            }
            plan.add_groups(groups, &choice.filters, options, host)?;
        }
        plan.check_calls()?;
        sources.iter().try_for_each(|source| source.check_plan(&plan, options))?;
        let relays_all = has_many_threads && plan.can_relay_all();
        for event in &mut plan.events {
            if relays_all && !event.spec.attr.event_kind().is_from_ebpf() {
                event.reach = Reach::Threads;
            }
            event.choose_delivery(&options.sampling);
        }
        plan.confine_to_cgroups(&options.target.cgroups)?;
        if relays_all {
            plan.needs.side_band = SideBandScope::Everyone;
        }
        for source in sources {
            plan.needs = plan.needs.union(source.needs(&plan, options));
        }
        for source in sources {
            source.add_companions(&mut plan, options);
        }
        if options.sampling.switch_events {
            plan.add_dummy(Role::Switches, Flags::CONTEXT_SWITCH, options);
        }
        plan.add_dummy(Role::SideBand, plan.side_band_flags(options, host), options);
        Ok(plan)
    }

    fn source_of(&self, attr: &Attr) -> &'static dyn Planner {
        let found = self.sources.iter().find(|source| source.has_kind(attr.event_kind()));
        *found.expect("each kind of event has a source")
    }

    /// Whether the side-band may watch whole CPUs instead of the target's threads. The target must
    /// be whole processes, on all CPUs, and without context switch events.
    pub fn can_watch_whole_cpus(&self, Options { target, sampling, .. }: &Options) -> bool {
        let is_of_processes = match &target.tasks {
            Tasks::Running { threads, .. } => threads.is_empty(),
            Tasks::OfUser(_) | Tasks::Command => true,
            Tasks::All => false,
        };
        is_of_processes && self.sample_cpus == self.online && !sampling.switch_events
    }

    /// Whether the target has so many threads that a descriptor for each thread and CPU is too
    /// costly.
    fn has_many_threads(&self, options @ Options { target, events, .. }: &Options) -> bool {
        let threads = || target.lister(None).threads().len();
        self.can_watch_whole_cpus(options)
            && threads() * self.online.len() * (events.len() + 1) > MAX_DESCRIPTORS_BY_CPU
    }

    fn can_relay_all(&self) -> bool {
        for event in &self.events {
            if let Some(obstacle) = event.obstacle_to_relay() {
                debug!("{}: {obstacle}, so each thread needs it on each CPU", event.spec.name);
                return false;
            }
        }
        true
    }

    /// `cycles` if the host can sample it, and otherwise `cpu-clock`.
    fn default_event(
        &self,
        choice: &EventChoice,
        sampling: &Sampling,
        has_many_threads: bool,
        host: &dyn Capabilities,
    ) -> Result<Vec<Group>> {
        // Avoid a precise event if stacks are relayed or unwound. It cannot leave its stack to a
        // relay, and its registers may be from a later moment.
        let defers_stacks = !choice.filters.is_empty()
            || sampling.aggregate.is_some()
            || has_many_threads
            || self.confinement() != Following::Nothing;
        let is_plain = sampling.fields.contains(SampleType::CALLCHAIN) && defers_stacks
            || matches!(sampling.call_graph, Some(CallGraph::Whole | CallGraph::Dump(_)))
            || crate::filter::mentions(&choice.filters, "stack");
        let cycles = events::parse(if is_plain { "cycles" } else { "cycles:P" }, &host.pmus())?;
        let Spec { attr, cpus, .. } = &cycles[0][0];
        let cpu = cpus.as_ref().unwrap_or(&self.online).iter().next().unwrap_or(0);
        if !host.can_sample(attr, cpu) {
            info!("this machine cannot sample cycles, so the event is cpu-clock");
            return events::parse("cpu-clock", &host.pmus());
        }
        let names: Vec<_> = cycles.iter().map(|group| group[0].name.as_str()).collect();
        info!("sampling {}", names.join(" and "));
        Ok(cycles)
    }

    fn add_groups(
        &mut self,
        groups: Vec<Group>,
        filters: &[String],
        options: &Options,
        host: &dyn Capabilities,
    ) -> Result<()> {
        let before = self.events.len();
        let name = groups[0][0].name.clone();
        let sampling = &options.sampling;
        for group in groups {
            let cpus =
                self.sample_cpus.intersection(group[0].cpus.as_ref().unwrap_or(&self.online));
            let leader = self.events.len();
            ensure!(
                group.len() == 1 || group.iter().all(|spec| !spec.attr.event_kind().is_from_ebpf()),
                "waits and probes take no counter, so they are in no group; list them apart"
            );
            if cpus.is_empty() {
                continue;
            }
            for spec in group {
                let leader = (self.events.len() != leader).then_some(leader);
                let source = self.source_of(&spec.attr);
                let mut event = PlannedEvent::new(
                    spec,
                    source,
                    Role::Samples,
                    cpus.clone(),
                    &options.target.tasks,
                );
                event.leader = leader;
                event.following = self.confinement();
                source.configure(&mut event, options, host)?;
                self.configure_start(&mut event, options);
                event.set_filter(filters, options, host)?;
                event.fit_fields(host)?;
                event.prepare_for_stacks(sampling)?;
                event.fit_to_pmu(leader.map(|leader| &self.events[leader].spec.attr), host);
                if sampling.aggregate.is_some() {
                    event.check_aggregation(sampling)?;
                }
                event.choose_user_stack(sampling, host);
                self.events.push(event);
            }
        }
        ensure!(
            self.events.len() > before,
            "none of the CPUs {} has the event `{name}`; change -C",
            self.sample_cpus
        );
        Ok(())
    }

    /// Sets when the event is enabled, whether it is inherited, its clock and its read format.
    fn configure_start(&self, event: &mut PlannedEvent, options: &Options) {
        let Options { target, schedule, sampling, .. } = options;
        let leads = event.leader.is_none();
        let starts_at_once = event.role == Role::SideBand || schedule.starts_at_once();
        let is_on_threads = event.reach != Reach::WholeCpus;
        let attr = &mut event.spec.attr;
        attr.flags |= Flags::SAMPLE_ID_ALL | Flags::USE_CLOCKID;
        attr.flags.set(Flags::DISABLED, leads);
        attr.flags.set(
            Flags::ENABLE_ON_EXEC,
            leads && starts_at_once && is_on_threads && matches!(target.tasks, Tasks::Command),
        );
        attr.flags.set(Flags::INHERIT, target.inherit && is_on_threads);
        attr.clock_id = sampling.clock.0;
        attr.read_format = ReadFormat::TIME_ENABLED | ReadFormat::TIME_RUNNING;
        attr.read_format.set(ReadFormat::LOST, self.events_count_losses);
    }

    fn confine_to_cgroups(&mut self, names: &[String]) -> Result<()> {
        let events = self.events.len();
        ensure!(
            names.len() <= 1 || names.len() == events,
            "-G lists {} cgroups for {}; give one for all, or one for each, empty for none",
            names.len(),
            counted(events as u64, "event", "events")
        );
        for (event, name) in self.events.iter_mut().zip(names.iter().cycle()) {
            if !name.is_empty() {
                event.cgroup = Some(Hierarchy::find()?.open(name)?);
            }
        }
        Ok(())
    }

    /// For each event, its attr in the file if that differs from its attr in the ring, as when raw
    /// stacks are replaced by call chains.
    pub fn unwound_attrs(&self, sampling: &Sampling) -> Vec<Option<Attr>> {
        let changed = |event: &PlannedEvent| {
            Some(event.file_attr(sampling)).filter(|attr| *attr != event.ring_attr())
        };
        self.events.iter().map(changed).collect()
    }

    /// Whether some event's stacks are unwound while recording.
    pub fn unwinds(&self, sampling: &Sampling) -> bool {
        self.unwound_attrs(sampling).iter().any(Option::is_some)
    }

    /// For each event, the clauses that userspace tests.
    pub fn userspace_filters(&self) -> Vec<Option<Arc<Filter>>> {
        self.events.iter().map(|event| event.filter.as_ref()?.in_userspace.clone()).collect()
    }

    /// Whether the samples of some event contain one of `fields`.
    pub fn samples(&self, fields: SampleType) -> bool {
        self.events.iter().any(|event| event.ring_attr().samples(fields))
    }

    fn side_band_flags(&self, options: &Options, host: &dyn Capabilities) -> Flags {
        let mut flags = Flags::MMAP
            | Flags::MMAP2
            | Flags::COMM
            | Flags::COMM_EXEC
            | Flags::TASK
            | Flags::KSYMBOL;
        flags.set(Flags::BUILD_ID, options.sampling.build_ids && host.mappings_have_build_ids());
        // perf's unwinder reads a binary's unwind tables through its data mappings.
        let has_addresses = options.sampling.fields.contains(SampleType::ADDR);
        flags.set(Flags::MMAP_DATA, has_addresses || options.sampling.keep_stacks);
        flags.set(Flags::CGROUP, self.samples(SampleType::CGROUP));
        flags
    }

    fn add_dummy(&mut self, role: Role, flags: Flags, options: &Options) {
        let attr = Attr {
            period_or_freq: 1,
            sample_type: always_sampled(options) | (options.sampling.fields & SampleType::CPU),
            flags: flags | Flags::EXCLUDE_KERNEL | Flags::EXCLUDE_HV,
            ..Attr::new(pmu::SOFTWARE, software::DUMMY)
        };
        // A task can map a library on one CPU and be sampled on another.
        let cpus = if role == Role::SideBand { &self.online } else { &self.sample_cpus }.clone();
        let tasks = if role == Role::SideBand && self.needs.side_band != SideBandScope::Target {
            &Tasks::All
        } else {
            &options.target.tasks
        };
        let mut event =
            PlannedEvent::new(Spec::new("dummy:u", attr), self.source_of(&attr), role, cpus, tasks);
        self.configure_start(&mut event, options);
        self.events.push(event);
    }

    /// The lanes: sets of events that share one ring on each CPU. A companion is in the lane of its
    /// event. These events get a lane of their own:
    ///
    /// - the side-band event;
    /// - relayed events, since the drain must correct their samples' ids;
    /// - software events of which there are several of one kind, for the same reason: Linux 6.12
    ///   gives them all the id of whichever sampled first;
    /// - events whose stacks are copied;
    /// - every event, if only a ring's LOST records count losses.
    pub fn lanes(&self) -> Vec<Vec<usize>> {
        let kind = |event: &PlannedEvent| (event.spec.attr.kind, event.spec.attr.config);
        let stands_alone = |&index: &usize| {
            let event = &self.events[index];
            let shares_its_kind =
                || self.events.iter().filter(|other| kind(other) == kind(event)).count() > 1;
            let attr = &event.spec.attr;
            event.role == Role::SideBand
                || !self.events_count_losses
                || event.delivery != Delivery::Direct
                || event.user_stack == UserStack::Copied
                || event.role == Role::Samples
                    && attr.kind == pmu::SOFTWARE
                    && !attr.is_clock()
                    && shares_its_kind()
        };
        let all = || 0..self.events.len();
        let writers = all().filter(|&index| self.events[index].companion_of.is_none());
        let (alone, shared): (Vec<_>, Vec<_>) = writers.partition(stands_alone);
        let lane_of = |event| {
            let companions = all().filter(|&other| self.events[other].companion_of == Some(event));
            [event].into_iter().chain(companions).collect()
        };
        let lanes = alone.into_iter().map(lane_of).chain([shared]);
        lanes.filter(|lane| !lane.is_empty()).collect()
    }

    /// An upper bound on the size of a record in a sample ring.
    pub fn largest_sample(&self) -> usize {
        const FIXED_FIELDS: usize = 256;
        const MAX_RAW_BYTES: usize = 8192;
        let frames = || kernel_setting::<usize>("perf_event_max_stack").unwrap_or(127) + 16;
        let size = |event: &PlannedEvent| {
            let attr = event.ring_attr();
            let registers = (attr.user_regs.count_ones() + attr.intr_regs.count_ones()) as usize;
            let frames = if attr.samples(SampleType::CALLCHAIN) { frames() } else { 0 };
            let raw = if attr.samples(SampleType::RAW) { MAX_RAW_BYTES } else { 0 };
            let piece = if event.reads_interpreters() {
                MAX_ENTRIES * size_of::<Entry>()
            } else if attr.user_stack() == UserStack::Copied {
                PAGE_BYTES
            } else {
                0
            };
            FIXED_FIELDS + 8 * (registers + frames) + raw + piece + attr.user_stack_bytes as usize
        };
        self.events.iter().map(size).max().unwrap_or(0)
    }
}
