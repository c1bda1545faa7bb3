//! Plans the probes that are events, and refuses the flags that conflict with probes.

use anyhow::{Result, bail, ensure};
use recorder_common::field::Field;

use super::Probes;
use crate::filter::Filter;
use crate::format::attr::{Flags, SampleType};
use crate::format::event_kind::EventKind;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::{Options, PrivilegeLevel, Rate};
use crate::plan::sampling::configure_sampling;
use crate::plan::{Needs, Plan, PlannedEvent, Planner, Reach};

/// The file descriptors to reserve for eBPF programs and maps. The probes themselves take whatever
/// the hard limit allows.
const DESCRIPTORS: usize = 64;

/// The fields that a filter can test on a probe's hit.
const FILTER_FIELDS: [Field; 11] = {
    use Field::*;
    [Ip, Mode, Pid, Tid, Cpu, Period, Cgroup, Uid, Gid, Wait, State]
};

/// The sample fields that only hardware or a memory access has.
const UNAVAILABLE_FIELDS: SampleType = SampleType::WEIGHT
    .union(SampleType::WEIGHT_STRUCT)
    .union(SampleType::ADDR)
    .union(SampleType::DATA_SRC)
    .union(SampleType::PHYS_ADDR)
    .union(SampleType::DATA_PAGE_SIZE)
    .union(SampleType::TRANSACTION);

fn has_probe_events(plan: &Plan) -> bool {
    plan.events.iter().any(|event| event.spec.probe.is_some())
}

pub fn has_probes(plan: &Plan) -> bool {
    plan.calls.is_some() || has_probe_events(plan)
}

/// Whether the plan needs a uprobe. It needs none if `--calls` uses only tracepoints and no event
/// is a probe.
pub fn has_uprobes(plan: &Plan) -> bool {
    plan.calls.as_ref().is_some_and(|calls| calls.has_uprobes()) || has_probe_events(plan)
}

impl Planner for Probes {
    fn has_kind(&self, kind: EventKind) -> bool {
        kind == EventKind::Probe
    }

    fn configure(
        &self,
        event: &mut PlannedEvent,
        options: &Options,
        _: &dyn Capabilities,
    ) -> Result<()> {
        ensure!(
            options.sampling.level != Some(PrivilegeLevel::Kernel),
            "--all-kernel leaves nothing of `{}`; drop one of them",
            event.spec.name
        );
        event.spec.rate = Some(Rate::Period(1));
        event.reach = Reach::WholeCpus;
        configure_sampling(&mut event.spec, options)?;
        event.spec.attr.sample_type -= UNAVAILABLE_FIELDS;
        event.spec.attr.flags |= Flags::EXCLUDE_KERNEL;
        Ok(())
    }

    fn check_filter(&self, filter: &Filter) -> Result<()> {
        match filter.terms().find(|term| !FILTER_FIELDS.contains(&term.field)) {
            Some(term) => bail!("a probe's hit has no `{}`; drop the term", term.names[0]),
            None => Ok(()),
        }
    }

    fn check_plan(&self, plan: &Plan, options: &Options) -> Result<()> {
        let Options { sampling, target, probe_budget, .. } = options;
        ensure!(
            has_probes(plan) || probe_budget.is_none(),
            "--probe-budget is about probes; add --calls, --heap, or a `uprobe:` or `sdt_` event"
        );
        ensure!(
            !has_probes(plan) || target.cgroups.iter().all(|name| *name == target.cgroups[0]),
            "probes go into the processes of one cgroup; give -G only one"
        );
        let attrs = || plan.events.iter().map(|event| &event.spec.attr);
        if has_probe_events(plan) && attrs().all(|attr| attr.event_kind().is_from_ebpf()) {
            ensure!(
                sampling.rate.is_none_or(|rate| rate == Rate::Period(1))
                    || options.records_allocations(),
                "a probe takes every hit, so -F and -c have nothing to set; use a filter, or --aggregate"
            );
            let lacking = attrs().fold(sampling.fields - SampleType::CALLCHAIN, |rest, attr| {
                rest - attr.sample_type
            });
            if let Some((field, _)) = lacking.iter_names().next() {
                bail!(
                    "a probe's hit has no `{}`; drop the flag that records it",
                    field.to_lowercase()
                );
            }
        }
        Ok(())
    }

    fn needs(&self, plan: &Plan, _: &Options) -> Needs {
        if !has_probes(plan) {
            return Needs::default();
        }
        // Some kernels attach a uprobe only with CAP_SYS_ADMIN, and each new process needs new
        // uprobes, so the capability must be kept.
        Needs { descriptors: DESCRIPTORS, mmap_wakeups: true, sys_admin: true, ..Needs::default() }
    }

    fn explain_rate(&self, _: &PlannedEvent, _: &Options) -> String {
        "a sample for each hit".into()
    }
}
