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
mod labels;
mod movable;
pub mod options;
mod placement;
mod planned_event;
mod planner;
mod policy;
mod rings;
pub mod sampling;
mod stacks;
pub mod target;

use std::sync::Arc;

use anyhow::{Result, ensure};
use log::{debug, info};

use calls::CallPlan;
use capabilities::Capabilities;
pub use delivery::Delivery;
use events::{Group, Spec};
pub use labels::LabelPlan;
pub use movable::{Activity, Movable};
use options::{CallGraph, EventChoice, Options, Sampling, Tasks};
pub use placement::Placement;
pub use planned_event::{PlannedEvent, Reach, Role};
pub use planner::{Needs, Planner};
pub use policy::{Policy, Processing, Purpose};
use sampling::always_sampled;

use crate::filter::Filter;
use crate::format::attr::{Attr, Flags, ReadFormat, SampleType, pmu, software};
use crate::host::cgroups::Hierarchy;
use crate::host::cpus::CpuList;
use crate::text::counted;

/// If per-thread events would need more descriptors than this with a copy for each CPU, they are
/// relayed instead, where possible. See [`Reach::Threads`].
const MAX_DESCRIPTORS_BY_CPU: usize = 1024;

/// Which processes the side-band event reports on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SideBandScope {
    /// Only the target, since it is opened on the same tasks as the sampling events.
    #[default]
    Target,
    /// Every process, since it is opened on whole CPUs. The drain drops the records from outside the
    /// target.
    Everyone,
}

pub struct Plan {
    /// The side-band event is the last.
    pub events: Vec<PlannedEvent>,
    pub online: CpuList,
    pub sample_cpus: CpuList,
    /// The combined needs of all sources, and of the plan itself.
    pub needs: Needs,
    pub side_band: SideBandScope,
    /// Whether events can report their lost records. If not, only a ring's LOST records show them.
    pub events_count_losses: bool,
    pub calls: Option<CallPlan>,
    pub labels: Option<Arc<LabelPlan>>,
    pub movable: Option<Movable>,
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
            side_band: SideBandScope::Target,
            events_count_losses: host.counts_losses(),
            calls: None,
            labels: None,
            movable: None,
            sources: sources.into(),
        };
        plan.needs.mmap_wakeups = options.sampling.names && options.purpose.pins_binaries_at_once()
            || options.launches_runtimes();
        plan.follow_calls(options)?;
        plan.read_labels(options)?;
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
        plan.check_labels()?;
        sources.iter().try_for_each(|source| source.check_plan(&plan, options))?;
        let relays_all = has_many_threads && plan.can_relay_all();
        for event in &mut plan.events {
            if relays_all && !event.spec.attr.event_kind().is_from_ebpf() {
                event.reach = Reach::Threads;
            }
            event.choose_delivery(&options.sampling);
        }
        plan.confine_to_cgroups(&options.target.cgroups)?;
        plan.find_movable(options, host)?;
        for source in sources {
            plan.needs = plan.needs.union(source.needs(&plan, options));
        }
        if relays_all || plan.needs.side_band_on_cpus && plan.can_watch_whole_cpus(options) {
            plan.side_band = SideBandScope::Everyone;
        }
        for source in sources {
            source.add_companions(&mut plan, options);
        }
        if options.sampling.switch_events {
            plan.add_dummy(Role::Switches, Flags::CONTEXT_SWITCH, options);
        }
        let flags = plan.side_band_flags(options, host);
        if plan.needs.bystanders && plan.side_band == SideBandScope::Target {
            plan.add_dummy(Role::Bystanders, flags - Flags::KSYMBOL - Flags::CGROUP, options);
        }
        plan.add_dummy(Role::SideBand, flags, options);
        Ok(plan)
    }

    fn source_of(&self, attr: &Attr) -> &'static dyn Planner {
        let found = self.sources.iter().find(|source| source.has_kind(attr.event_kind()));
        *found.expect("each kind of event has a source")
    }

    /// Whether the side-band may watch whole CPUs instead of the target's threads. The target must
    /// be whole processes, on all CPUs, and without context switch events.
    fn can_watch_whole_cpus(&self, Options { target, sampling, .. }: &Options) -> bool {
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
            || self.call_filter().is_some()
            || self.labels.is_some();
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
                event.labels.clone_from(&self.labels);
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
        let starts_at_once = event.role.is_side_band() || schedule.starts_at_once();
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
            // Labels are added to a tracepoint's samples before they are unwound.
            let mut before = event.ring_attr();
            before.sample_type.set(SampleType::AUX, event.labels.is_some());
            Some(event.file_attr(sampling)).filter(|attr| *attr != before)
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
        let cpus = if role.is_side_band() { &self.online } else { &self.sample_cpus }.clone();
        let tasks = match (role, self.side_band) {
            (Role::Bystanders, _) | (Role::SideBand, SideBandScope::Everyone) => &Tasks::All,
            _ => &options.target.tasks,
        };
        let mut event =
            PlannedEvent::new(Spec::new("dummy:u", attr), self.source_of(&attr), role, cpus, tasks);
        self.configure_start(&mut event, options);
        self.events.push(event);
    }
}
