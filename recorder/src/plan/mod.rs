//! Decides which events to open and with what attrs, before anything is started.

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
use placement::Means;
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

/// Beyond so many descriptors, events on threads do without a copy for each CPU if they can.
const MAX_DESCRIPTORS_BY_CPU: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Samples,
    /// Context switches come as fast as samples, so they share the samples' ring.
    Switches,
    SideBand,
}

/// What an event's descriptors are opened on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    WholeCpus,
    /// An event that writes to a ring must be bound to that ring's CPU.
    ThreadsByCpu,
    /// Its samples are relayed, so it needs no ring.
    Threads,
}

/// Whose records the side-band event writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SideBandScope {
    /// Only the target's, since it is opened like the events that sample.
    #[default]
    Target,
    /// Every process's, since it is opened on whole CPUs. Those outside the target are dropped.
    Everyone,
    /// The same, and all are kept, since some samples can be of any process.
    EveryoneKept,
}

pub struct PlannedEvent {
    pub spec: Spec,
    pub source: &'static dyn Planner,
    pub role: Role,
    pub reach: Reach,
    pub cpus: CpuList,
    /// The index of the event that leads this one's group, unless that is this one.
    pub leader: Option<usize>,
    pub cgroup: Option<OpenCgroup>,
    pub filter: Option<Placement>,
    /// Whether its program can be given another filter.
    pub is_changeable: bool,
    /// The sample fields that only the filter asked for.
    pub fields_for_filter: SampleType,
    pub delivery: Delivery,
    pub user_stack: UserStack,
    wants_interpreters: bool,
    /// The fields of its samples in the ring. The event itself may ask for fewer.
    pub ring_fields: SampleType,
    /// The fields that its source can keep under `--aggregate`, besides the usual ones.
    pub mergeable_fields: SampleType,
    /// Whether its rings hold raw records, of which its source has yet to make samples.
    pub has_raw_rings: bool,
    /// The index of another event, if that one's program takes this one's samples into its rings.
    pub companion_of: Option<usize>,
    /// How its samples are taken, if the kernel lacks the cheapest way.
    pub fallback: Option<&'static str>,
    /// Unless it is nothing, its samples outside these are dropped.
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
        machine: &dyn Capabilities,
    ) -> Result<()> {
        let is_tracepoint = self.spec.tracepoint.is_some();
        self.is_changeable =
            options.filters_may_change() && !is_tracepoint && machine.may_use_ebpf();
        let means = match self.is_changeable {
            _ if texts.is_empty() => return Ok(()),
            true => Means::Changeable,
            false if is_tracepoint && options.filter_file.is_some() => Means::Nothing,
            false => Means::Fixed,
        };
        let placement = Placement::new(texts, self, means, machine)?;
        let attr = &mut self.spec.attr;
        // Where either of two bits will do, the lower one is the plainer.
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
    /// Of all sources together.
    pub needs: Needs,
    /// If not, only a ring's LOST records tell what it has lost.
    pub events_count_losses: bool,
    pub calls: Option<CallPlan>,
    sources: Vec<&'static dyn Planner>,
}

impl Plan {
    pub fn new(
        options: &Options,
        machine: &dyn Capabilities,
        sources: &[&'static dyn Planner],
    ) -> Result<Self> {
        let online = machine.online()?;
        let sample_cpus = options.target.sample_cpus(&online)?;
        let mut plan = Self {
            events: Vec::new(),
            online,
            sample_cpus,
            needs: Needs::default(),
            events_count_losses: machine.counts_losses(),
            calls: None,
            sources: sources.into(),
        };
        plan.needs.mmap_wakeups = options.sampling.names && options.purpose.pins_binaries_at_once()
            || options.launches_runtimes();
        plan.follow_calls(options)?;
        let is_crowded = plan.is_crowded(options) && machine.may_use_ebpf() && machine.runs_ebpf();
        for choice in &options.events {
            let mut groups = match &choice.text {
                Some(text) => events::parse(text, &machine.pmus())?,
                None => plan.default_event(choice, &options.sampling, is_crowded, machine)?,
            };
            groups.iter_mut().flatten().filter(|_| choice.is_wall).for_each(Spec::join_wall);
            plan.add_groups(groups, &choice.filters, options, machine)?;
        }
        plan.check_calls()?;
        sources.iter().try_for_each(|source| source.check_plan(&plan, options))?;
        let relays_all = is_crowded && plan.can_relay_all();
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
        plan.add_dummy(Role::SideBand, plan.side_band_flags(options, machine), options);
        Ok(plan)
    }

    fn source_of(&self, attr: &Attr) -> &'static dyn Planner {
        let found = self.sources.iter().find(|source| source.has_kind(attr.event_kind()));
        *found.expect("each kind of event has a source")
    }

    /// Whether the target is whole processes, and nothing asks for a CPU.
    pub fn can_watch_whole_cpus(&self, Options { target, sampling, .. }: &Options) -> bool {
        let is_of_processes = match &target.tasks {
            Tasks::Running { threads, .. } => threads.is_empty(),
            Tasks::OfUser(_) | Tasks::Command => true,
            Tasks::All => false,
        };
        is_of_processes && self.sample_cpus == self.online && !sampling.switch_events
    }

    /// Whether the target has too many threads for this many CPUs.
    fn is_crowded(&self, options @ Options { target, events, .. }: &Options) -> bool {
        let threads = || target.lister(None).threads().len();
        self.can_watch_whole_cpus(options)
            && threads() * self.online.len() * (events.len() + 1) > MAX_DESCRIPTORS_BY_CPU
    }

    fn can_relay_all(&self) -> bool {
        let mut obstacles = self.events.iter().filter_map(|it| Some((it, it.obstacle_to_relay()?)));
        let first = obstacles.next().inspect(|(event, obstacle)| {
            debug!("{}: {obstacle}, so each thread needs it on each CPU", event.spec.name);
        });
        first.is_none()
    }

    /// `cycles` where the machine can sample it, else `cpu-clock`.
    fn default_event(
        &self,
        choice: &EventChoice,
        sampling: &Sampling,
        is_crowded: bool,
        machine: &dyn Capabilities,
    ) -> Result<Vec<Group>> {
        // A precise event cannot leave its stacks for later, and its registers may be a later moment's.
        let defers_stacks = !choice.filters.is_empty()
            || sampling.aggregate.is_some()
            || is_crowded
            || self.confinement() != Following::Nothing;
        let is_plain = sampling.fields.contains(SampleType::CALLCHAIN) && defers_stacks
            || matches!(sampling.call_graph, Some(CallGraph::Whole | CallGraph::Dump(_)))
            || crate::filter::mentions(&choice.filters, "stack");
        let cycles = events::parse(if is_plain { "cycles" } else { "cycles:P" }, &machine.pmus())?;
        let Spec { attr, cpus, .. } = &cycles[0][0];
        let cpu = cpus.as_ref().unwrap_or(&self.online).iter().next().unwrap_or(0);
        if !machine.can_sample(attr, cpu) {
            info!("this machine cannot sample cycles, so the event is cpu-clock");
            return events::parse("cpu-clock", &machine.pmus());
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
        machine: &dyn Capabilities,
    ) -> Result<()> {
        let (before, name, sampling) =
            (self.events.len(), groups[0][0].name.clone(), &options.sampling);
        for group in groups {
            let cpus =
                self.sample_cpus.intersection(group[0].cpus.as_ref().unwrap_or(&self.online));
            let leader = self.events.len();
            ensure!(
                group.len() == 1 || group.iter().all(|spec| !spec.attr.event_kind().is_from_ebpf()),
                "waits and probes take no counter, so they are in no group; list them apart"
            );
            for spec in group.into_iter().filter(|_| !cpus.is_empty()) {
                let leader = (self.events.len() != leader).then_some(leader);
                let source = self.source_of(&spec.attr);
                let mut event = PlannedEvent::new(
                    spec,
                    source,
                    Role::Samples,
                    cpus.clone(),
                    &options.target.tasks,
                );
                (event.leader, event.following) = (leader, self.confinement());
                source.configure(&mut event, options, machine)?;
                self.configure_start(&mut event, options);
                event.set_filter(filters, options, machine)?;
                event.fit_fields(machine)?;
                event.prepare_for_stacks(sampling)?;
                event.fit_to_pmu(leader.map(|leader| &self.events[leader].spec.attr), machine);
                if sampling.aggregate.is_some() {
                    event.check_aggregation(sampling)?;
                }
                event.choose_user_stack(sampling, machine);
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

    fn configure_start(&self, event: &mut PlannedEvent, options: &Options) {
        let (Options { target, schedule, sampling, .. }, leads) = (options, event.leader.is_none());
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

    /// For each event whose raw stacks are replaced by call chains, the attr that it is written with.
    pub fn unwound_attrs(&self, sampling: &Sampling) -> Vec<Option<Attr>> {
        let changed = |event: &PlannedEvent| {
            Some(event.file_attr(sampling)).filter(|attr| *attr != event.ring_attr())
        };
        self.events.iter().map(changed).collect()
    }

    /// Whether some event's stacks are worked out while recording.
    pub fn unwinds(&self, sampling: &Sampling) -> bool {
        self.unwound_attrs(sampling).iter().any(Option::is_some)
    }

    /// For each event, the clauses that userspace tests.
    pub fn userspace_filters(&self) -> Vec<Option<Arc<Filter>>> {
        self.events.iter().map(|event| event.filter.as_ref()?.in_userspace.clone()).collect()
    }

    /// Whether the samples of some event hold one of `fields`.
    pub fn samples(&self, fields: SampleType) -> bool {
        self.events.iter().any(|event| event.ring_attr().samples(fields))
    }

    fn side_band_flags(&self, options: &Options, machine: &dyn Capabilities) -> Flags {
        let mut flags = Flags::MMAP
            | Flags::MMAP2
            | Flags::COMM
            | Flags::COMM_EXEC
            | Flags::TASK
            | Flags::KSYMBOL;
        flags.set(Flags::BUILD_ID, options.sampling.build_ids && machine.mappings_have_build_ids());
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

    /// The sets of events that share a ring on each CPU. The side-band has its own. So do relayed
    /// events and software events of the same kind, since their samples' ids must be corrected, and
    /// events whose stacks are copied, and any where only the ring counts losses. A companion
    /// shares the ring of its event.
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

    /// A bound on the size of a record in a sample ring.
    pub fn largest_sample(&self) -> usize {
        const FIXED_FIELDS: usize = 256;
        const MAX_RAW_BYTES: usize = 8192;
        let frames = || kernel_setting::<usize>("perf_event_max_stack").unwrap_or(127) + 16;
        let size = |event: &PlannedEvent| {
            let attr = event.ring_attr();
            let registers = (attr.user_regs.count_ones() + attr.intr_regs.count_ones()) as usize;
            let frames = if attr.samples(SampleType::CALLCHAIN) { frames() } else { 0 };
            let raw = if attr.samples(SampleType::RAW) { MAX_RAW_BYTES } else { 0 };
            let piece = match attr.user_stack() {
                _ if event.reads_interpreters() => MAX_ENTRIES * size_of::<Entry>(),
                UserStack::Copied => PAGE_BYTES,
                _ => 0,
            };
            FIXED_FIELDS + 8 * (registers + frames) + raw + piece + attr.user_stack_bytes as usize
        };
        self.events.iter().map(size).max().unwrap_or(0)
    }
}
