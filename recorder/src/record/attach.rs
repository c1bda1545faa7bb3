//! Opens the events of a plan on its target, with their filters and their rings.

use anyhow::Result;
use log::{debug, warn};

use crate::bpf::KernelFilter;
use crate::format::attr::UserStack;
use crate::format::{Pid, Tid};
use crate::host::kernel_types::KernelTypes;
use crate::host::limits;
use crate::perf::counters::{Counters, Wiring};
use crate::perf::rings::Rings;
use crate::plan::options::{Options, Tasks};
use crate::plan::{Plan, PlannedEvent};

/// Descriptors besides the events': the runtime's, and files read on the way.
const SPARE_DESCRIPTORS: usize = 24;
const DESCRIPTORS_PER_FILTER: usize = 24;
/// How often to start over because the target made a thread while its events were being opened.
const ATTACH_ATTEMPTS: usize = 3;

pub struct Attached {
    /// For each event of the plan.
    pub filters: Vec<Option<KernelFilter>>,
    pub rings: Rings,
    pub counters: Counters,
    /// `None` if the events watch whole CPUs.
    pub threads: Option<Vec<Tid>>,
}

pub fn attach(options: &Options, plan: &mut Plan, command: Option<Pid>) -> Result<Attached> {
    let tasks = &options.target.tasks;
    let mut threads = tasks.threads(command)?;
    reserve_descriptors(plan, threads.as_deref())?;
    let filters = load_filters(plan)?;
    let rings = Rings::map(plan, options.rings, options.sampling.clock)?;
    let wiring = wiring(&rings, &filters, matches!(tasks, Tasks::OfUser(_)));
    let mut attempts = 1..;
    let counters = loop {
        let counters = Counters::open(plan, threads.as_deref(), &wiring)?;
        // A thread that began meanwhile has inherited all, some or none of the events.
        let now = tasks.threads(command).unwrap_or_default();
        let is_new =
            |tid: &&Tid| threads.as_ref().is_some_and(|known| known.binary_search(tid).is_err());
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
        reserve_descriptors(plan, threads.as_deref())?;
    };
    Ok(Attached { filters, rings, counters, threads })
}

pub fn wiring<'a>(
    rings: &'a Rings,
    filters: &'a [Option<KernelFilter>],
    skip_forbidden: bool,
) -> Wiring<'a> {
    let programs = filters.iter().map(|filter| filter.as_ref().map(KernelFilter::program));
    Wiring { rings, programs: programs.collect(), skip_forbidden }
}

fn reserve_descriptors(plan: &Plan, threads: Option<&[Tid]>) -> Result<()> {
    let events = || plan.events.iter();
    let per_thread: usize = events()
        .map(|event| event.cpus.len() * (1 + usize::from(event.event_filter().is_some())))
        .sum();
    let programs = events().filter(|event| event.has_program());
    let fixed = SPARE_DESCRIPTORS
        + programs.count() * DESCRIPTORS_PER_FILTER
        + plan.online.len() * plan.lanes().len() * 4;
    limits::reserve_descriptors(fixed + per_thread * threads.map_or(1, <[_]>::len))
}

fn load_filters(plan: &mut Plan) -> Result<Vec<Option<KernelFilter>>> {
    let types = KernelTypes::default();
    let load = |event: &PlannedEvent| {
        event.has_program().then(|| KernelFilter::load(event, &types)).transpose()
    };
    let load_with_less = |event: &mut PlannedEvent| match load(event) {
        Err(error) if event.user_stack == UserStack::Copied => {
            debug!("{error:#}");
            event.settle_for_dumps("the kernel refused the eBPF program that copies stacks");
            load(event)
        }
        loaded => loaded,
    };
    plan.events.iter_mut().map(load_with_less).collect()
}
