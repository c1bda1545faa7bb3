//! Decides which events to open and with what attrs, before anything is started.

mod delivery;
pub mod events;
mod explain;
pub mod options;
mod placement;
mod stacks;
pub mod target;

use anyhow::{Result, ensure};
use log::{info, warn};
use recorder_common::stack::PAGE_BYTES;

pub use delivery::Delivery;
use events::{Group, Pmus, Spec};
use options::{CallGraph, Options, Rate, Sampling, Tasks};
use placement::Placement;

use crate::format::attr::{Attr, Flags, ReadFormat, SampleType, UserStack, pmu, software};
use crate::host::cgroups::{Hierarchy, OpenCgroup};
use crate::host::cpus::CpuList;
use crate::host::limits::kernel_setting;

const DEFAULT_FREQUENCY: u64 = 4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Samples,
    /// Context switches come as fast as samples, so they share the samples' ring.
    Switches,
    SideBand,
}

pub struct PlannedEvent {
    pub spec: Spec,
    pub role: Role,
    pub cpus: CpuList,
    /// The index of the event that leads this one's group, unless that is this one.
    pub leader: Option<usize>,
    pub cgroup: Option<OpenCgroup>,
    pub filter: Option<Placement>,
    /// The sample fields that only the filter asked for.
    pub fields_for_filter: SampleType,
    pub delivery: Delivery,
    pub user_stack: UserStack,
    /// The fields of its samples in the ring. The event itself may ask for fewer.
    pub ring_fields: SampleType,
}

impl PlannedEvent {
    fn new(spec: Spec, role: Role, cpus: CpuList) -> Self {
        Self {
            spec,
            role,
            cpus,
            leader: None,
            cgroup: None,
            filter: None,
            fields_for_filter: SampleType::empty(),
            delivery: Delivery::Direct,
            user_stack: UserStack::Walked,
            ring_fields: SampleType::empty(),
        }
    }

    pub fn waits_for_exec(&self) -> bool {
        self.spec.attr.has(Flags::ENABLE_ON_EXEC)
    }

    pub fn is_filtered_by_ebpf(&self) -> bool {
        self.filter.as_ref().is_some_and(Placement::uses_ebpf)
    }

    pub fn has_program(&self) -> bool {
        self.is_filtered_by_ebpf()
            || self.delivery == Delivery::Aggregated
            || self.user_stack == UserStack::Copied
    }

    pub fn event_filter(&self) -> Option<&str> {
        self.filter.as_ref()?.event_filter.as_deref()
    }

    fn set_filter(&mut self, texts: &[String], probes: Probes) -> Result<()> {
        let placement = Placement::new(texts, &self.spec, probes)?;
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

/// What only the kernel can tell a plan, which opens no event itself.
#[derive(Clone, Copy)]
pub struct Probes {
    /// Whether an event can be sampled on a CPU.
    pub can_sample: fn(&Attr, u32) -> bool,
    /// Whether the samples of a cgroup's tasks carry its id.
    pub samples_name_cgroup: fn(&OpenCgroup) -> bool,
    /// Whether we have the capabilities for eBPF.
    pub can_load_ebpf: fn() -> bool,
}

pub struct Plan {
    /// The side-band event is the last.
    pub events: Vec<PlannedEvent>,
    pub online: CpuList,
    pub sample_cpus: CpuList,
    /// Whether each new mapping wakes the recorder, which then takes hold of its binary.
    pub hurries_to_mappings: bool,
}

impl Plan {
    pub fn new(options: &Options, probes: Probes) -> Result<Self> {
        let online = CpuList::online()?;
        let sample_cpus = options.target.sample_cpus(&online)?;
        let mut plan = Self {
            events: Vec::new(),
            online,
            sample_cpus,
            hurries_to_mappings: options.sampling.names,
        };
        let pmus = Pmus::of_this_machine();
        for choice in &options.events {
            let groups = match &choice.text {
                Some(text) => events::parse(text, &pmus)?,
                None => {
                    // A precise event cannot leave its stacks for later.
                    let Sampling { fields, aggregate, call_graph, .. } = &options.sampling;
                    let defers_stacks = fields.contains(SampleType::CALLCHAIN)
                        && (!choice.filters.is_empty() || aggregate.is_some())
                        || *call_graph == Some(CallGraph::Whole)
                        || crate::filter::mentions_stack(&choice.filters);
                    default_event(
                        if defers_stacks { "cycles" } else { "cycles:P" },
                        &pmus,
                        &plan.online,
                        probes,
                    )?
                }
            };
            plan.add_groups(groups, &choice.filters, options, probes)?;
        }
        plan.confine_to_cgroups(&options.target.cgroups)?;
        if options.sampling.switch_events {
            plan.add_dummy(Role::Switches, Flags::CONTEXT_SWITCH, options);
        }
        plan.add_dummy(Role::SideBand, plan.side_band_flags(options), options);
        Ok(plan)
    }

    fn add_groups(
        &mut self,
        groups: Vec<Group>,
        filters: &[String],
        options: &Options,
        probes: Probes,
    ) -> Result<()> {
        let (before, name) = (self.events.len(), groups[0][0].name.clone());
        for group in groups {
            let cpus =
                self.sample_cpus.intersection(group[0].cpus.as_ref().unwrap_or(&self.online));
            let leader = self.events.len();
            for mut spec in group.into_iter().filter(|_| !cpus.is_empty()) {
                let leader = (self.events.len() != leader).then_some(leader);
                configure_sampling(&mut spec, options)?;
                configure_start(&mut spec.attr, Role::Samples, leader.is_none(), options);
                let mut event =
                    PlannedEvent { leader, ..PlannedEvent::new(spec, Role::Samples, cpus.clone()) };
                if !filters.is_empty() {
                    event.set_filter(filters, probes)?;
                }
                if options.sampling.aggregate.is_some() {
                    event.check_aggregation(&options.sampling)?;
                }
                event.choose_user_stack(&options.sampling, probes);
                event.choose_delivery(&options.sampling);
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

    fn confine_to_cgroups(&mut self, names: &[String]) -> Result<()> {
        let events = self.events.len();
        ensure!(
            names.len() <= 1 || names.len() == events,
            "-G lists {} cgroups for {events} events; give one for all, or one for each, empty for none",
            names.len()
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

    /// Whether the samples of some event hold one of `fields`.
    pub fn samples(&self, fields: SampleType) -> bool {
        self.events.iter().any(|event| event.ring_attr().samples(fields))
    }

    fn side_band_flags(&self, options: &Options) -> Flags {
        let mut flags = Flags::MMAP
            | Flags::MMAP2
            | Flags::COMM
            | Flags::COMM_EXEC
            | Flags::TASK
            | Flags::KSYMBOL;
        flags.set(Flags::BUILD_ID, options.sampling.build_ids);
        // perf's unwinder reads a binary's unwind tables through its data mappings.
        let has_addresses = options.sampling.fields.contains(SampleType::ADDR);
        flags.set(Flags::MMAP_DATA, has_addresses || options.sampling.keep_stacks);
        flags.set(Flags::CGROUP, self.samples(SampleType::CGROUP));
        flags
    }

    fn add_dummy(&mut self, role: Role, flags: Flags, options: &Options) {
        let mut attr = Attr {
            period_or_freq: 1,
            sample_type: always_sampled(options) | (options.sampling.fields & SampleType::CPU),
            flags: flags | Flags::EXCLUDE_KERNEL | Flags::EXCLUDE_HV,
            ..Attr::new(pmu::SOFTWARE, software::DUMMY)
        };
        configure_start(&mut attr, role, true, options);
        // A task can map a library on one CPU and be sampled on another.
        let cpus = if role == Role::SideBand { &self.online } else { &self.sample_cpus }.clone();
        self.events.push(PlannedEvent::new(Spec::new("dummy:u", attr), role, cpus));
    }

    /// The sets of events that share a ring on each CPU. The side-band has its own. So do relayed
    /// events and software events of the same kind, since their samples' ids must be corrected, and
    /// events whose stacks are copied.
    pub fn lanes(&self) -> Vec<Vec<usize>> {
        let kind = |event: &PlannedEvent| (event.spec.attr.kind, event.spec.attr.config);
        let stands_alone = |&index: &usize| {
            let event = &self.events[index];
            let shares_its_kind =
                || self.events.iter().filter(|other| kind(other) == kind(event)).count() > 1;
            let attr = &event.spec.attr;
            event.role == Role::SideBand
                || event.delivery != Delivery::Direct
                || event.user_stack == UserStack::Copied
                || event.role == Role::Samples
                    && attr.kind == pmu::SOFTWARE
                    && !attr.is_clock()
                    && shares_its_kind()
        };
        let (alone, shared): (Vec<_>, Vec<_>) = (0..self.events.len()).partition(stands_alone);
        let lanes = alone.into_iter().map(|event| vec![event]).chain([shared]);
        lanes.filter(|lane| !lane.is_empty()).collect()
    }

    /// A bound on the size of a record in a sample ring.
    pub fn largest_sample(&self) -> usize {
        const FIXED_FIELDS: usize = 256;
        const MAX_RAW_BYTES: usize = 8192;
        let frames = || kernel_setting::<usize>("perf_event_max_stack").unwrap_or(127) + 16;
        let size = |attr: &Attr| {
            let registers = (attr.user_regs.count_ones() + attr.intr_regs.count_ones()) as usize;
            let frames = if attr.samples(SampleType::CALLCHAIN) { frames() } else { 0 };
            let raw = if attr.samples(SampleType::RAW) { MAX_RAW_BYTES } else { 0 };
            let piece = if attr.user_stack() == UserStack::Copied { PAGE_BYTES } else { 0 };
            FIXED_FIELDS + 8 * (registers + frames) + raw + piece + attr.user_stack_bytes as usize
        };
        self.events.iter().map(|event| size(&event.ring_attr())).max().unwrap_or(0)
    }
}

/// `cycles` where the machine can sample it, else `cpu-clock`.
fn default_event(
    cycles: &str,
    pmus: &Pmus,
    online: &CpuList,
    probes: Probes,
) -> Result<Vec<Group>> {
    let cycles = events::parse(cycles, pmus)?;
    let Spec { attr, cpus, .. } = &cycles[0][0];
    if !(probes.can_sample)(attr, cpus.as_ref().unwrap_or(online).iter().next().unwrap_or(0)) {
        info!("this machine cannot sample cycles, so the event is cpu-clock");
        return events::parse("cpu-clock", pmus);
    }
    let names: Vec<_> = cycles.iter().map(|group| group[0].name.as_str()).collect();
    info!("sampling {}", names.join(" and "));
    Ok(cycles)
}

fn always_sampled(options: &Options) -> SampleType {
    let on_whole_cpus = matches!(options.target.tasks, Tasks::All) || options.target.cpus.is_some();
    let cpu = if on_whole_cpus || options.sampling.switch_events {
        SampleType::CPU
    } else {
        SampleType::empty()
    };
    SampleType::IDENTIFIER | SampleType::IP | SampleType::TID | SampleType::TIME | cpu
}

fn configure_start(attr: &mut Attr, role: Role, leads: bool, options: &Options) {
    let Options { target, schedule, sampling, .. } = options;
    let starts_at_once = role == Role::SideBand || schedule.starts_at_once();
    attr.flags |= Flags::SAMPLE_ID_ALL | Flags::USE_CLOCKID;
    attr.flags.set(Flags::DISABLED, leads);
    attr.flags.set(
        Flags::ENABLE_ON_EXEC,
        leads && starts_at_once && matches!(target.tasks, Tasks::Command),
    );
    attr.flags.set(Flags::INHERIT, target.inherit && !matches!(target.tasks, Tasks::All));
    attr.clock_id = sampling.clock.0;
    attr.read_format = ReadFormat::LOST;
}

fn configure_sampling(spec: &mut Spec, options: &Options) -> Result<()> {
    let sampling = &options.sampling;
    let Spec { name, attr, .. } = spec;
    ensure!(!attr.is_dummy(), "`{name}` takes no samples; name another event");
    let each_hit =
        matches!(attr.kind, pmu::BREAKPOINT | pmu::TRACEPOINT).then_some(Rate::Period(1));
    set_rate(
        attr,
        spec.rate.or(sampling.rate).or(each_hit).unwrap_or(Rate::Frequency(DEFAULT_FREQUENCY)),
    );
    attr.sample_type |= always_sampled(options) | sampling.fields;
    if attr.kind == pmu::TRACEPOINT {
        attr.sample_type |= SampleType::RAW | SampleType::CPU;
        attr.sample_type
            .set(SampleType::PERIOD, attr.samples(SampleType::PERIOD) || attr.period_or_freq == 1);
    }
    if let Some(wanted) = spec.callchain {
        attr.sample_type.set(SampleType::CALLCHAIN, wanted);
    }
    (attr.user_regs, attr.intr_regs) = (sampling.user_regs, sampling.intr_regs);
    attr.sample_type.set(SampleType::REGS_USER, attr.user_regs != 0);
    attr.sample_type.set(SampleType::REGS_INTR, attr.intr_regs != 0);

    let is_fixed = !attr.has(Flags::FREQ);
    if is_fixed
        && attr.period_or_freq > 1
        && attr.counts_in_software()
        && attr.samples(SampleType::PERIOD)
    {
        warn!(
            "with -P the kernel samples every occurrence of {name}; drop -P to keep the period of {}",
            attr.period_or_freq
        );
        attr.period_or_freq = 1;
    }
    Ok(())
}

fn set_rate(attr: &mut Attr, rate: Rate) {
    let highest = || kernel_setting("perf_event_max_sample_rate").unwrap_or(DEFAULT_FREQUENCY);
    attr.period_or_freq = match rate {
        Rate::Period(period) => period,
        Rate::MaxFrequency => highest(),
        Rate::Frequency(wanted) if wanted <= highest() => wanted,
        Rate::Frequency(wanted) => {
            warn!(
                "sampling at {} Hz, not {wanted}: raise kernel.perf_event_max_sample_rate for more",
                highest()
            );
            highest()
        }
    };
    if !matches!(rate, Rate::Period(_)) {
        attr.flags |= Flags::FREQ;
        attr.sample_type |= SampleType::PERIOD;
    }
}
