//! The source of probes in user programs. Some probes are events (`uprobe:`, `sdt_`), whose samples
//! are relayed. Others mark where the calls of `--calls` begin and end.
//!
//! A uprobe is an event of the kernel's `uprobe` PMU with an eBPF program attached, one for each
//! site and process. It cannot be inherited: the kernel would read its path from the forking task's
//! memory, and fail the fork. So the [`prober`] follows the target's processes, searches each new
//! binary for sites, and attaches to each new process. It has a thread of its own, since it reads
//! symbols and waits for the kernel.

mod calls;
mod cost;
mod files;
mod inbox;
mod plan;
mod prober;
mod recording;
mod request;

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use recorder_common::calls::Following;

use recording::OpenProbes;

use super::loader::Kernel;
use super::{Attach, Loader, Source};
use crate::bpf::probes::{MAX_MEMBERS, ProbeSwitch, load_for_sites};
use crate::bpf::{self, CallTable, KernelFilter, Object, objects};
use crate::format::Header;
use crate::format::calls::CallFigures;
use crate::format::ledger::Ledger;
use crate::perf::refusal;
use crate::plan::capabilities::Capabilities;
use crate::plan::{Plan, PlannedEvent};
use crate::symbols::sites::Role;
use crate::text::{counted, how_often};

pub struct Probes;

/// For a probe that is an event: the eBPF program that takes a sample at each hit.
struct HitSampler {
    program: OwnedFd,
    switch: ProbeSwitch,
    /// Keeps the object's hooks alive.
    ebpf: Ebpf,
}

impl Source for Probes {
    fn load(&self, loader: &mut Loader) -> Result<Option<Attach>> {
        if !plan::has_probes(loader.plan) {
            return Ok(None);
        }
        let samplers = loader.load_events(self, |event, kernel| load(event, kernel))?;
        Ok(Some(Box::new(|context| Ok(Box::new(OpenProbes::attach(samplers, context)?)))))
    }

    fn check_support(&self, plan: &Plan, machine: &dyn Capabilities) -> Result<()> {
        if plan::has_uprobes(plan) { try_probe(machine) } else { Ok(()) }
    }

    fn warnings(&self, _: &Header, ledger: &Ledger) -> Vec<String> {
        let figures = ledger.calls.as_ref().map(|calls| &calls.figures);
        let mut warnings = Vec::from_iter(figures.and_then(CallFigures::cost_warning));
        if ledger.probed_late > 0 {
            warnings.push(format!(
                "{}, a process or a library got its probes only after it had started, so the calls \
                 and hits of its first moments are missing; with -a, a binary is probed once for all \
                 processes",
                how_often(ledger.probed_late)
            ));
        }
        if ledger.unprobed > 0 {
            warnings.push(format!(
                "{}, a process or a library could not be probed, so its calls and hits are missing",
                how_often(ledger.unprobed)
            ));
        }
        if let Some(untracked @ 1..) = figures.map(|figures| figures.untracked) {
            warnings.push(format!(
                "{} not followed, since there were too many threads, or some in a pid namespace \
                 below the recorder's; record fewer, or from the host",
                counted(untracked, "call was", "calls were")
            ));
        }
        if let Some(lost @ 1..) = figures.map(|figures| figures.lost_reports) {
            warnings.push(format!(
                "{} too fast to be reported, so some slow ones may not be listed; raise --slower-than",
                counted(lost, "call ended", "calls ended")
            ));
        }
        warnings
    }
}

fn load(event: &PlannedEvent, kernel: &Kernel) -> Result<(KernelFilter, HitSampler)> {
    let settings = bpf::settings::for_event(event, kernel.machine)?;
    let object = Object {
        map_sizes: vec![("MEMBERS", MAX_MEMBERS)],
        ..Object::new(objects::PROBES.best_for(kernel.machine.types()), settings)
    };
    let (filter, mut ebpf) = kernel.load(event, object)?;
    let program = load_for_sites(&mut ebpf, Role::Sample);
    let program = program.with_context(|| refusal::program(&event.spec.name))?;
    Ok((filter, HitSampler { program, switch: ProbeSwitch::new(&ebpf)?, ebpf }))
}

/// Checks that uprobes work, by probing a function in the recorder's own binary. Fails unless the
/// probe is hit.
pub fn try_probe(machine: &dyn Capabilities) -> Result<()> {
    let mut table = CallTable::load(Following::Function, machine)?;
    let program = load_for_sites(&mut table.ebpf, Role::Return)?;
    table.switch.set(true);
    cost::measure(program.as_fd(), true)?;
    ensure!(table.switch.hits() > 0, "the kernel accepts a probe, but it is never hit");
    Ok(())
}
