//! Plans the events of waits and of their wakers. No perf event takes their samples, so their
//! descriptors only give them ids.

use anyhow::{Result, bail, ensure};
use log::{info, warn};
use recorder_common::field::Field;
use recorder_common::wait_sampling::Limits;

use super::Waits;
use super::settings::sampling_limits;
use crate::filter::Filter;
use crate::format::attr::{Attr, Flags, SampleType};
use crate::format::event_kind::EventKind;
use crate::format::event_name::{WAITS, WAKERS};
use crate::host::clock::Clock;
use crate::plan::capabilities::Capabilities;
use crate::plan::events::Spec;
use crate::plan::options::{Options, Tasks};
use crate::plan::sampling::always_sampled;
use crate::plan::{Delivery, Needs, Plan, PlannedEvent, Planner, Reach, Role};
use crate::text::short_time;

/// The file descriptors to reserve for the scheduler's hooks.
const DESCRIPTORS: usize = 24;

/// The fields that a filter can test on a wait.
const FILTER_FIELDS: [Field; 12] = {
    use Field::*;
    [Ip, Mode, Pid, Tid, Cpu, Time, Period, Cgroup, Uid, Gid, Wait, State]
};

/// The sample fields that a wait can have besides [`USUAL`].
const OPTIONAL: SampleType = SampleType::CPU.union(SampleType::CGROUP);
const USUAL: SampleType = SampleType::IDENTIFIER
    .union(SampleType::TIME)
    .union(SampleType::PERIOD)
    .union(SampleType::WEIGHT)
    .union(SampleType::CALLCHAIN);

fn configure_attr(spec: &mut Spec, options: &Options) -> Result<()> {
    let Options { sampling, waiting, .. } = options;
    let attr = &mut spec.attr;
    ensure!(
        spec.rate.is_none(),
        "{WAITS} takes every wait, so it has no rate; use a filter such as 'wait >= 1ms'"
    );
    ensure!(
        attr.flags.is_empty() && sampling.level.is_none(),
        "a wait is in the kernel and in user space alike; drop the modifiers of {WAITS}, --all-user \
         and --all-kernel, or use --user-callchains"
    );
    ensure!(sampling.clock == Clock::MONOTONIC, "waits are timed by the monotonic clock; drop -k");
    attr.period_or_freq = 1;
    attr.config2 = waiting.threshold.map_or(0, |threshold| (threshold.as_nanos() as u64).max(1));
    attr.sample_type = always_sampled(options) | USUAL | (sampling.fields & OPTIONAL);
    attr.sample_type.set(SampleType::CALLCHAIN, spec.callchain.unwrap_or(!waiting.no_stacks));
    attr.user_regs = sampling.user_regs;
    attr.sample_type.set(SampleType::REGS_USER, attr.user_regs != 0);
    Ok(())
}

fn is_wait(event: &PlannedEvent) -> bool {
    event.spec.attr.event_kind() == EventKind::Wait
}

/// The index of the waits' event in the plan.
pub fn waits_in(plan: &Plan) -> Option<usize> {
    plan.events.iter().position(is_wait)
}

pub fn wakers_in(plan: &Plan) -> Option<usize> {
    plan.events.iter().position(|event| event.spec.attr.event_kind() == EventKind::Waker)
}

/// Gives the wakers' event the same sample fields and kind of stack as the waits' event. Must be
/// called again whenever the waits' event changes.
pub fn align_wakers(plan: &mut Plan) {
    let Some((waits, wakers)) = waits_in(plan).zip(wakers_in(plan)) else { return };
    let Ok([waits, wakers]) = plan.events.get_disjoint_mut([waits, wakers]) else { return };
    wakers.spec.attr = Attr::of_wakers(&waits.spec.attr);
    wakers.ring_fields = Attr::of_wakers(&waits.ring_attr()).sample_type;
    wakers.user_stack = waits.user_stack;
    wakers.delivery = Delivery::Relayed;
}

impl Planner for Waits {
    fn has_kind(&self, kind: EventKind) -> bool {
        matches!(kind, EventKind::Wait | EventKind::Waker)
    }

    fn configure(
        &self,
        event: &mut PlannedEvent,
        options: &Options,
        _: &dyn Capabilities,
    ) -> Result<()> {
        ensure!(is_wait(event), "{WAKERS} is no event to name; use --wakers");
        event.reach = Reach::WholeCpus;
        event.has_raw_rings = true;
        // A wait's length is its weight.
        event.mergeable_fields = SampleType::WEIGHT;
        configure_attr(&mut event.spec, options)
    }

    fn check_filter(&self, filter: &Filter) -> Result<()> {
        match filter.terms().find(|term| !FILTER_FIELDS.contains(&term.field)) {
            Some(term) => bail!(
                "a wait has no `{}`; give each event its own filter, as in -e EVENT --filter A --off-cpu --filter B",
                term.names[0]
            ),
            None => Ok(()),
        }
    }

    /// Also warns of a filter that drops every sample of another event.
    fn check_plan(&self, plan: &Plan, options: &Options) -> Result<()> {
        let Options { sampling, waiting, .. } = options;
        let (waits, others): (Vec<_>, Vec<_>) =
            plan.events.iter().partition(|event| is_wait(event));
        for event in &others {
            if event.filter.as_ref().is_some_and(|it| it.filter.keeps_only_waits()) {
                warn!(
                    "the filter drops every sample of {}, which is no wait; add `|| state == running` \
                     to keep those, or record only -e {WAITS}",
                    event.spec.name
                );
            }
        }
        let flags =
            [(waiting.has_wakers, "--wakers"), (waiting.threshold.is_some(), "--off-cpu-thresh")];
        if let Some((_, flag)) = flags.iter().find(|(is_given, _)| *is_given && waits.is_empty()) {
            bail!("{flag} is about waits; add --off-cpu, --wall or -e {WAITS}");
        }
        ensure!(
            waits.len() <= 1,
            "waits are asked for twice; keep one of --off-cpu, --wall and -e {WAITS}"
        );
        ensure!(
            !waiting.has_wakers || sampling.aggregate.is_none(),
            "--aggregate merges waits, so they cannot keep their wakers; drop one of them"
        );
        ensure!(
            !waiting.has_wakers || plan.sample_cpus == plan.online,
            "a waker can run on any CPU; drop -C, or use a filter on `cpu` in its place"
        );
        let has_kernel_frames = |Spec { attr, .. }: &Spec| {
            attr.samples(SampleType::CALLCHAIN) && !attr.has(Flags::EXCLUDE_CALLCHAIN_KERNEL)
        };
        ensure!(
            !waiting.has_wakers || has_kernel_frames(&waits[0].spec),
            "--wakers tells an interrupt from a thread by its kernel frames; record those too"
        );
        let is_exact = sampling_limits(options).gap_ns == 0;
        if waiting.threshold.is_some() && sampling.aggregate.is_none() && is_exact {
            info!(
                "each wait is a sample of its own, even below --off-cpu-thresh; to drop the short ones, \
                 use a filter such as 'wait >= 1ms'"
            );
        }
        if others.is_empty() {
            ensure!(
                sampling.rate.is_none(),
                "{WAITS} takes every wait, so -F and -c have nothing to set; use a filter such as 'wait >= 1ms'"
            );
            let mut lacking = sampling.fields - USUAL - OPTIONAL - SampleType::WEIGHT_STRUCT;
            lacking.set(SampleType::REGS_INTR, sampling.intr_regs != 0);
            if let Some((field, _)) = lacking.iter_names().next() {
                bail!("a wait has no `{}`; drop the flag that records it", field.to_lowercase());
            }
        }
        Ok(())
    }

    fn needs(&self, plan: &Plan, options: &Options) -> Needs {
        if waits_in(plan).is_none() {
            return Needs::default();
        }
        let bystanders = options.waiting.has_wakers && !matches!(options.target.tasks, Tasks::All);
        // Any perf event on a thread makes each of its context switches more expensive, and waits
        // need none. But on whole CPUs a bystander can overflow the side-band, so no verdict may
        // depend on that.
        let tests_no_name = |event: &PlannedEvent| {
            let filter = event.filter.as_ref().map(|placement| &placement.filter);
            !event.is_changeable && filter.is_none_or(|filter| filter.facts().next().is_none())
        };
        let side_band_on_cpus = !bystanders
            && plan.calls.is_none()
            && plan.events.iter().all(|event| is_wait(event) && tests_no_name(event));
        Needs { descriptors: DESCRIPTORS, bystanders, side_band_on_cpus, ..Needs::default() }
    }

    fn add_companions(&self, plan: &mut Plan, options: &Options) {
        if let Some(index) = waits_in(plan)
            && options.waiting.has_wakers
        {
            let waits = &plan.events[index];
            let spec = Spec::new(WAKERS, Attr::of_wakers(&waits.spec.attr));
            let mut wakers =
                PlannedEvent::new(spec, &Self, Role::Samples, waits.cpus.clone(), &Tasks::All);
            wakers.companion_of = Some(index);
            plan.events.push(wakers);
            align_wakers(plan);
        }
    }

    fn explain_rate(&self, event: &PlannedEvent, options: &Options) -> String {
        match sampling_limits(options) {
            _ if !is_wait(event) => "a sample for the waker of each wait that is kept".into(),
            Limits { gap_ns: 0, .. } => "a sample for each wait".into(),
            Limits { gap_ns, long_ns, .. } => format!(
                "a sample for each wait, but for those under {} only {} a second and CPU",
                short_time(long_ns),
                1_000_000_000 / gap_ns
            ),
        }
    }
}
