//! The source of probes in user programs. Some probes are events (`uprobe:`, `sdt_`), whose samples
//! are relayed. Others mark where the calls of `--calls` begin and end, or take the samples of
//! [`allocations`].
//!
//! A uprobe is an event of the kernel's `uprobe` PMU with an eBPF program attached. It cannot be
//! inherited: the kernel would read its path from the forking task's memory, and fail the fork. So the
//! [`prober`] follows the target's processes, searches each new binary for sites, and has them
//! [`attached`]. It has a thread of its own, since it reads symbols and waits for the kernel.
//!
//! Where probes come late, the [`survey`] finds the calls that have begun, and the [`coverage`] keeps
//! the samples in between from being dropped. Probes that go over their [`budget`] end the recording.

mod attached;
mod binaries;
mod budget;
mod calls;
mod cost;
mod coverage;
mod hold;
mod plan;
mod prober;
mod recording;
mod removal;
mod request;
mod scope;
mod survey;

use anyhow::{Context, Result, ensure};
use recorder_common::calls::Following;

use recording::{Loaded, OpenProbes};

use super::allocations::{self, Allocations};
use super::{Attach, Loader, Source};
use crate::bpf::CallTable;
use crate::bpf::probes::{Members, ProbePrograms, ThreadCosts};
use crate::format::Header;
use crate::format::calls::CallFigures;
use crate::format::event_kind::EventKind;
use crate::format::ledger::Ledger;
use crate::perf::refusal;
use crate::plan::Plan;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::{Target, Tasks};
use crate::symbols::sites::{Role, SiteRules};
use crate::text::{counted, how_often};

/// The least `Counter::PROBE_PEAK` that gets a warning.
const NOTABLE_PEAK: u64 = 100;

pub struct Probes;

/// What kind of target gets the probes.
pub struct Extent {
    is_system_wide: bool,
    /// Set if the target is the whole host, but the events are confined to this cgroup.
    cgroup: Option<String>,
    has_single_threads: bool,
    inherits: bool,
}

impl Extent {
    fn of(target: &Target) -> Self {
        let is_host = matches!(target.tasks, Tasks::All);
        let cgroup = target.cgroups.first().filter(|name| is_host && !name.is_empty()).cloned();
        Self {
            is_system_wide: is_host && cgroup.is_none(),
            cgroup,
            has_single_threads: !target.lister(None).single_threads().is_empty(),
            inherits: target.inherit,
        }
    }

    /// Whether the target's processes may share probes. See [`attached`].
    fn may_share(&self) -> bool {
        self.inherits && !self.is_system_wide && !self.has_single_threads
    }
}

impl Source for Probes {
    fn load(&self, loader: &mut Loader) -> Result<Option<Attach>> {
        if !plan::has_probes(loader.plan) {
            return Ok(None);
        }
        let (extent, machine) = (Extent::of(&loader.options.target), loader.kernel.machine);
        // Without the privilege, loading the events gives the error that fits.
        let members = (!extent.is_system_wide && machine.may_use_ebpf()).then(|| {
            Members::load(extent.inherits, machine).with_context(|| refusal::program("a probe"))
        });
        let members = members.transpose()?;
        let mut samplers = loader.load_events(self, |event, kernel| {
            ProbePrograms::of_event(event, members.as_ref(), machine, |object| {
                kernel.load(event, object)
            })
        })?;
        samplers.extend(loader.load_events(&Allocations, |event, kernel| {
            ProbePrograms::of_event(event, members.as_ref(), machine, |object| {
                allocations::load_object(event, object, kernel)
            })
        })?);
        allocations::align_heap(loader.plan);
        let (costs, trial) =
            ThreadCosts::load(machine).with_context(|| refusal::program("a probe"))?;
        let rules = SiteRules::of_this_kernel(machine.types().btf());
        let loaded = Loaded { extent, rules, members, costs, trial, samplers };
        Ok(Some(Box::new(move |context| Ok(Box::new(OpenProbes::attach(loaded, context)?)))))
    }

    fn check_support(&self, plan: &Plan, machine: &dyn Capabilities) -> Result<()> {
        if plan::has_uprobes(plan) { try_probe(machine) } else { Ok(()) }
    }

    fn warnings(&self, header: &Header, ledger: &Ledger) -> Vec<String> {
        let remedy = remedy_for_cost(header.events.of_kind(EventKind::Alloc).is_some());
        let figures = ledger.calls.as_ref().map(|calls| calls.figures());
        let figures = figures.as_ref();
        let mut warnings = Vec::from_iter(
            thread_cost_warning(ledger, remedy)
                .or_else(|| figures.and_then(CallFigures::cost_warning)),
        );
        if ledger.probed_late > 0 {
            warnings.push(format!(
                "{}, a process or a library got its probes only after it had started, so the hits \
                 and the short calls of its first moments are not counted; a new process is \
                 probed in time with -a, or if none outside the target runs its binary",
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
                "{} not followed, since there were too many threads; record fewer",
                counted(untracked, "call was", "calls were")
            ));
        }
        if let Some(resumed @ 1..) = figures.map(|figures| figures.resumed) {
            warnings.push(format!(
                "{} after the thread had switched stacks, as fibers do, so the calls of that process \
                 are not counted right, and its samples are undecided from then on; use --filter \
                 'stack == FUNCTION'",
                counted(resumed, "call returned", "calls returned")
            ));
        }
        if let Some(lost @ 1..) = figures.map(|figures| figures.lost_reports) {
            warnings.push(format!(
                "{} lost, so some slow calls may not be listed; record with a lower -F, or choose \
                 something that is called less often",
                counted(lost, "report of a call was", "reports of calls were")
            ));
        }
        warnings
    }
}

fn remedy_for_cost(records_allocations: bool) -> &'static str {
    match records_allocations {
        true => {
            "without a sampler, restart the target with the one that `recorder sampler` writes; with \
             one, use a larger --alloc-interval"
        }
        false => "probe something that is called less often",
    }
}

fn thread_cost_warning(ledger: &Ledger, remedy: &str) -> Option<String> {
    if ledger.over_budget > 0 {
        let what = "the recording ended early, since the probes went over their budget; until then \
                    they slowed the target, and distorted its profile";
        return Some(what.into());
    }
    (ledger.probe_peak >= NOTABLE_PEAK).then(|| {
        format!(
            "the probes took up to {}% of a thread's time, which slows it and distorts its profile; \
             {remedy}", ledger.probe_peak / 10
        )
    })
}

/// Checks that uprobes work, by probing a function in the recorder's own binary. Fails unless the
/// probe is hit.
pub fn try_probe(machine: &dyn Capabilities) -> Result<()> {
    let following = Following { subjects: 1, functions: 1, ..Following::NOTHING };
    let mut programs = CallTable::load(following, None, machine)?.programs_of(0, None)?;
    programs.switch.set(true);
    cost::measure(&mut programs, Role::Return)?;
    ensure!(programs.switch.hits() > 0, "the kernel accepts a probe, but it is never hit");
    Ok(())
}
