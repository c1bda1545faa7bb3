//! The source of perf's own events: counters, clocks, software events, tracepoints and breakpoints.
//!
//! The kernel takes their samples. If an event has an eBPF program, the program runs on each sample
//! and decides whether to keep it.

#[cfg(test)]
mod tests;

use anyhow::ensure;
use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::{PerfEvent, ProgramFd};

use super::loader::Kernel;
use super::{Attach, Loader, OpenSource, Source};
use crate::bpf::{self, KernelFilter, Object, objects};
use crate::filter::Filter;
use crate::format::Header;
use crate::format::attr::Flags;
use crate::format::event_kind::EventKind;
use crate::format::events::Event;
use crate::format::ledger::Ledger;
use crate::perf::refusal;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::Options;
use crate::plan::sampling::configure_sampling;
use crate::plan::{PlannedEvent, Planner};
use crate::text::{counted, printable};
use recorder_common::field::Field;

/// The share of a clock's count that may lack samples without a warning.
const MUCH_UNSAMPLED: f64 = 0.25;

pub struct PerfEvents;

impl Planner for PerfEvents {
    fn has_kind(&self, kind: EventKind) -> bool {
        kind == EventKind::Perf
    }

    fn check_filter(&self, filter: &Filter) -> Result<()> {
        ensure!(
            filter.terms().all(|term| term.field != Field::Size),
            "`size` is about allocations; put the filter after --allocs or --heap"
        );
        Ok(())
    }

    fn configure(
        &self,
        event: &mut PlannedEvent,
        options: &Options,
        machine: &dyn Capabilities,
    ) -> Result<()> {
        configure_sampling(&mut event.spec, options)?;
        event.spec.choose_levels(options.sampling.level, machine)
    }

    fn explain_rate(&self, event: &PlannedEvent, _: &Options) -> String {
        let attr = &event.spec.attr;
        if attr.has(Flags::FREQ) {
            counted(attr.period_or_freq, "sample a second", "samples a second")
        } else {
            counted(attr.period_or_freq, "occurrence a sample", "occurrences a sample")
        }
    }
}

impl Source for PerfEvents {
    fn load(&self, loader: &mut Loader) -> Result<Option<Attach>> {
        let _objects = loader.load_events(self, |event, kernel| load(event, kernel))?;
        Ok(Some(Box::new(|_| Ok(Box::new(Loaded { _objects })))))
    }

    fn warnings(&self, header: &Header, ledger: &Ledger) -> Vec<String> {
        unsampled_warnings(header, ledger)
    }
}

/// For each clock that counted much time for which it took no samples.
pub fn unsampled_warnings(header: &Header, ledger: &Ledger) -> Vec<String> {
    let warning = |(index, event): (usize, &Event)| {
        let share = ledger.tally(index).unsampled_share(&event.attr)?;
        (share >= MUCH_UNSAMPLED).then(|| {
            format!(
                "{} has no samples for {:.0}% of the time that it counted, as when threads switch \
                 very often or end before their first period; record with --events-on cpus, or for \
                 short threads with a higher -F",
                printable(event.name.as_bytes()),
                100.0 * share
            )
        })
    };
    header.events.iter().enumerate().filter_map(warning).collect()
}

/// Keeps the eBPF objects, and so their hooks, alive. The session itself attaches the programs as
/// it opens the events.
struct Loaded {
    _objects: Vec<(usize, Ebpf)>,
}

impl OpenSource for Loaded {}

fn load(event: &PlannedEvent, kernel: &Kernel) -> Result<(KernelFilter, Ebpf)> {
    let settings = bpf::settings::for_event(event, kernel.machine)?;
    // `filter_numbers` is the same in both builds of the object. Taking the portable build avoids
    // reading the kernel's BTF to choose one.
    let (code, name) = if settings.is_plain() {
        (objects::PERF_EVENTS.portable, "filter_numbers")
    } else {
        (objects::PERF_EVENTS.best_for(kernel.machine.types()), "filter_sample")
    };
    let (mut filter, mut ebpf) = kernel.load(event, Object::new(code, settings))?;
    let program = load_program(&mut ebpf, name);
    filter.event_program = Some(program.with_context(|| refusal::program(&event.spec.name))?);
    Ok((filter, ebpf))
}

fn load_program(ebpf: &mut Ebpf, name: &str) -> Result<ProgramFd> {
    let program: &mut PerfEvent = bpf::program(ebpf, name)?.try_into()?;
    program.load()?;
    Ok(program.fd()?.try_clone()?)
}
