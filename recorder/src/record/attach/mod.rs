//! Opens the events of a plan on its target, together with their eBPF filters and their rings.

mod threads;
mod witness;

use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::Result;

use crate::bpf::labels::LabelMaps;
use crate::bpf::{CallTable, KernelFilter};
use crate::format::Pid;
use crate::host::limits;
use crate::perf::counters::{Counters, Wiring};
use crate::perf::rings::Rings;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::{Options, Tasks};
use crate::plan::{Plan, PlannedEvent, Reach};
use crate::source::{self, Attach, Loader};

/// File descriptors to reserve besides the events': for tokio, and for files that are read.
const SPARE_DESCRIPTORS: usize = 24;
const DESCRIPTORS_PER_FILTER: usize = 32;

pub struct Attached {
    /// For each event of the plan.
    pub filters: Vec<Option<KernelFilter>>,
    /// The sources, with their programs loaded but not yet attached.
    pub sources: Vec<Attach>,
    pub calls: Option<CallTable>,
    pub labels: Option<Arc<LabelMaps>>,
    pub rings: Rings,
    pub counters: Counters,
}

pub fn attach(
    options: &Options,
    plan: &mut Plan,
    command: Option<Pid>,
    host: &dyn Capabilities,
) -> Result<Attached> {
    let target = &options.target;
    target.check()?;
    reserve_descriptors(plan, target.lister(command).threads().len())?;
    let mut loader = Loader::new(options, plan, host)?;
    let mut sources = Vec::new();
    for source in source::ALL {
        sources.extend(source.load(&mut loader)?);
    }
    let filters = loader.filters;
    let (calls, labels) = (loader.kernel.calls, loader.kernel.labels);
    let rings = Rings::map(plan, options.rings, options.sampling.clock)?;
    let counters = Counters::open_on_cpus(plan, &wiring(&rings, &filters))?;
    let mut attached = Attached { filters, sources, calls, labels, rings, counters };
    if !matches!(target.tasks, Tasks::All) {
        threads::open_on_each(target, command, plan, &mut attached)?;
    }
    Ok(attached)
}

pub fn wiring<'a>(rings: &'a Rings, filters: &'a [Option<KernelFilter>]) -> Wiring<'a> {
    let programs =
        filters.iter().map(|filter| Some(filter.as_ref()?.event_program.as_ref()?.as_fd()));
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
    };
    let fixed = SPARE_DESCRIPTORS + plan.online.len() * plan.lanes().len() * 4;
    let for_moves = plan.movable.as_ref().map_or(0, |movable| movable.events.len())
        * (plan.online.len() + DESCRIPTORS_PER_FILTER);
    let fixed = fixed + for_moves + plan.needs.descriptors;
    limits::reserve_descriptors(fixed + plan.events.iter().map(of_event).sum::<usize>())
}
