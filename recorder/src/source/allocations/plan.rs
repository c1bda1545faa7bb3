//! Plans the events `alloc` and `heap`.

use anyhow::{Result, bail, ensure};
use recorder_common::allocations::DEFAULT_INTERVAL;
use recorder_common::field::Field;

use super::Allocations;
use crate::filter::Filter;
use crate::format::attr::{Attr, Flags, SampleType};
use crate::format::event_kind::EventKind;
use crate::format::event_name::HEAP;
use crate::host::clock::Clock;
use crate::plan::capabilities::Capabilities;
use crate::plan::events::{ProbePoint, Spec};
use crate::plan::options::{Options, PrivilegeLevel, Rate, Tasks};
use crate::plan::sampling::configure_sampling;
use crate::plan::{Delivery, Plan, PlannedEvent, Planner, Reach, Role};
use crate::text::byte_size;

/// The fields that a filter can test on an allocation.
const FILTER_FIELDS: [Field; 13] = {
    use Field::*;
    [Ip, Mode, Pid, Tid, Cpu, Period, Addr, Size, Cgroup, Uid, Gid, Wait, State]
};

/// The fields that describe a block.
const OF_BLOCK: SampleType = SampleType::ADDR.union(SampleType::PERIOD).union(SampleType::WEIGHT);

/// The sample fields that only hardware or a memory access has.
const UNAVAILABLE: SampleType = SampleType::WEIGHT_STRUCT
    .union(SampleType::DATA_SRC)
    .union(SampleType::PHYS_ADDR)
    .union(SampleType::DATA_PAGE_SIZE)
    .union(SampleType::TRANSACTION);

pub fn follows_frees(event: &PlannedEvent) -> bool {
    event.spec.probe == Some(ProbePoint::Allocations { follows_frees: true })
}

fn position(plan: &Plan, kind: EventKind) -> Option<usize> {
    plan.events.iter().position(|event| event.spec.attr.event_kind() == kind)
}

/// Gives `heap` the same sample fields and kind of stack as `alloc`. Must be called again whenever that
/// changes.
pub fn align_heap(plan: &mut Plan) {
    let both = position(plan, EventKind::Alloc).zip(position(plan, EventKind::Heap));
    let Some(Ok([alloc, heap])) = both.map(|it| plan.events.get_disjoint_mut(<[_; 2]>::from(it)))
    else {
        return;
    };
    heap.spec.attr = Attr::of_heap(&alloc.spec.attr);
    heap.ring_fields = alloc.ring_fields;
    heap.user_stack = alloc.user_stack;
    heap.labels.clone_from(&alloc.labels);
    heap.delivery = Delivery::Relayed;
}

impl Planner for Allocations {
    fn has_kind(&self, kind: EventKind) -> bool {
        kind == EventKind::Alloc
    }

    fn configure(
        &self,
        event: &mut PlannedEvent,
        options: &Options,
        _: &dyn Capabilities,
    ) -> Result<()> {
        let sampling = &options.sampling;
        ensure!(
            sampling.level != Some(PrivilegeLevel::Kernel)
                && sampling.stack_level != Some(PrivilegeLevel::Kernel),
            "allocations are in user space; drop --all-kernel and --kernel-callchains"
        );
        ensure!(
            sampling.aggregate.is_none(),
            "--aggregate merges samples, so they cannot keep their blocks; raise --alloc-interval instead"
        );
        ensure!(
            sampling.clock == Clock::MONOTONIC || !follows_frees(event),
            "frees are timed by the monotonic clock; drop -k"
        );
        event.spec.rate = Some(Rate::Period(1));
        event.spec.attr.sample_type |= SampleType::CALLCHAIN;
        event.reach = Reach::WholeCpus;
        configure_sampling(&mut event.spec, options)?;
        let attr = &mut event.spec.attr;
        attr.sample_type = (attr.sample_type - UNAVAILABLE) | OF_BLOCK;
        attr.flags |= Flags::EXCLUDE_KERNEL;
        attr.config2 = options.alloc_interval.unwrap_or(DEFAULT_INTERVAL);
        Ok(())
    }

    fn check_filter(&self, filter: &Filter) -> Result<()> {
        match filter.terms().find(|term| !FILTER_FIELDS.contains(&term.field)) {
            Some(term) => bail!("an allocation has no `{}`; drop the term", term.names[0]),
            None => Ok(()),
        }
    }

    fn check_plan(&self, plan: &Plan, options: &Options) -> Result<()> {
        let own = plan.events.iter().filter(|it| self.has_kind(it.spec.attr.event_kind())).count();
        let has_rate = plan.events.iter().any(|it| !it.spec.attr.event_kind().is_from_ebpf());
        ensure!(
            own <= 1,
            "allocations are asked for twice; --heap alone records `alloc` and `heap`"
        );
        ensure!(
            own == 1 || options.alloc_interval.is_none(),
            "--alloc-interval is about allocations; add --allocs or --heap"
        );
        ensure!(
            own == 0 || has_rate || options.sampling.rate.is_none(),
            "allocations are sampled by their bytes, so -F and -c have nothing to set; use --alloc-interval"
        );
        Ok(())
    }

    fn add_companions(&self, plan: &mut Plan, _: &Options) {
        if let Some(index) = plan.events.iter().position(follows_frees) {
            let alloc = &plan.events[index];
            let spec = Spec::new(HEAP, Attr::of_heap(&alloc.spec.attr));
            let mut heap =
                PlannedEvent::new(spec, &Self, Role::Samples, alloc.cpus.clone(), &Tasks::All);
            heap.companion_of = Some(index);
            plan.events.push(heap);
            align_heap(plan);
        }
    }

    fn explain_rate(&self, event: &PlannedEvent, _: &Options) -> String {
        match event.companion_of {
            Some(_) => "the samples of alloc that are not freed".into(),
            None => {
                format!("a sample for about every {} allocated", byte_size(event.spec.attr.config2))
            }
        }
    }
}
