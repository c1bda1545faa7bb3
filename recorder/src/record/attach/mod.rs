//! Opens the events of a plan on its target, with their filters and their rings.

mod threads;
mod witness;

use anyhow::Result;
use log::{debug, info};

use crate::bpf::{CallTable, KernelFilter, NoResumeHook};
use crate::format::Pid;
use crate::format::attr::UserStack;
use crate::host::limits;
use crate::perf::counters::{Counters, Wiring};
use crate::perf::rings::Rings;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::{Options, Tasks};
use crate::plan::{Plan, PlannedEvent, Reach};

/// Descriptors besides the events': the runtime's, and files read on the way.
const SPARE_DESCRIPTORS: usize = 24;
const DESCRIPTORS_PER_FILTER: usize = 24;
/// Those of the scheduler's hooks.
const DESCRIPTORS_FOR_WAITS: usize = 24;
/// Their programs and maps. The probes themselves take what the hard limit allows.
const DESCRIPTORS_FOR_PROBES: usize = 64;

pub struct Attached {
    /// For each event of the plan.
    pub filters: Vec<Option<KernelFilter>>,
    pub calls: Option<CallTable>,
    pub rings: Rings,
    pub counters: Counters,
}

pub fn attach(
    options: &Options,
    plan: &mut Plan,
    command: Option<Pid>,
    machine: &dyn Capabilities,
) -> Result<Attached> {
    let target = &options.target;
    target.check()?;
    reserve_descriptors(plan, target.lister(command).threads().len())?;
    let calls =
        plan.calls.as_ref().map(|calls| CallTable::load(calls.following(), machine)).transpose()?;
    let filters = load_filters(plan, calls.as_ref(), machine)?;
    let rings = Rings::map(plan, options.rings, options.sampling.clock)?;
    let counters = Counters::open_on_cpus(plan, &wiring(&rings, &filters))?;
    let mut attached = Attached { filters, calls, rings, counters };
    if !matches!(target.tasks, Tasks::All) {
        threads::open_on_each(target, command, plan, &mut attached)?;
    }
    Ok(attached)
}

pub fn wiring<'a>(rings: &'a Rings, filters: &'a [Option<KernelFilter>]) -> Wiring<'a> {
    let programs = filters.iter().map(|filter| filter.as_ref()?.program());
    Wiring { rings, programs: programs.collect() }
}

fn reserve_descriptors(plan: &Plan, threads: usize) -> Result<()> {
    let of_event = |event: &PlannedEvent| {
        let copies = match event.reach {
            Reach::WholeCpus => event.cpus.len(),
            Reach::ThreadsByCpu => event.cpus.len() * threads,
            Reach::Threads => threads,
        };
        copies * (1 + usize::from(event.event_filter().is_some()))
            + usize::from(event.has_program()) * DESCRIPTORS_PER_FILTER
            + usize::from(event.timing.is_some()) * DESCRIPTORS_FOR_WAITS
    };
    let fixed = SPARE_DESCRIPTORS + plan.online.len() * plan.lanes().len() * 4;
    let fixed = fixed + usize::from(plan.has_probes()) * DESCRIPTORS_FOR_PROBES;
    limits::reserve_descriptors(fixed + plan.events.iter().map(of_event).sum::<usize>())
}

fn load_filters(
    plan: &mut Plan,
    calls: Option<&CallTable>,
    machine: &dyn Capabilities,
) -> Result<Vec<Option<KernelFilter>>> {
    let load = |event: &PlannedEvent| {
        event.has_program().then(|| KernelFilter::load(event, calls, machine)).transpose()
    };
    let load_with_less = |event: &mut PlannedEvent| loop {
        match load(event) {
            Err(error) if error.is::<NoResumeHook>() => {
                debug!("{error:#}");
                event.settle_without_resume_hook();
            }
            Err(error) if event.is_changeable => {
                debug!("{error:#}");
                info!("the kernel refused the eBPF program whose filter can be changed");
                event.is_changeable = false;
            }
            Err(error) if event.user_stack == UserStack::Copied => {
                debug!("{error:#}");
                event.settle_for_dumps("the kernel refused the eBPF program that copies stacks");
            }
            loaded => return loaded,
        }
    };
    let filters = plan.events.iter_mut().map(load_with_less).collect();
    plan.align_wakers();
    filters
}
