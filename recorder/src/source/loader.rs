//! Loads each event's eBPF program, and falls back to a simpler program where the kernel refuses
//! one.

use std::sync::Arc;

use anyhow::Result;
use aya::Ebpf;
use log::{debug, info};

use crate::bpf::labels::LabelMaps;
use crate::bpf::{CallTable, KernelFilter, Object};
use crate::format::attr::UserStack;
use crate::perf::refusal;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::Options;
use crate::plan::{Delivery, Plan, PlannedEvent, Planner};

pub struct Loader<'a> {
    pub options: &'a Options,
    pub plan: &'a mut Plan,
    pub kernel: Kernel<'a>,
    /// For each event of the plan, its filter in the kernel, once that is loaded.
    pub filters: Vec<Option<KernelFilter>>,
}

/// The kernel that programs are loaded into, and the maps that they all share.
pub struct Kernel<'a> {
    pub machine: &'a dyn Capabilities,
    /// The table of `--calls`, in which every event's program looks up whether a sample is in a
    /// call.
    pub calls: Option<CallTable>,
    pub labels: Option<Arc<LabelMaps>>,
}

impl Kernel<'_> {
    /// Creates an object's maps. The source loads the object's programs itself.
    pub fn load(&self, event: &PlannedEvent, object: Object) -> Result<(KernelFilter, Ebpf)> {
        let shared = (self.calls.as_ref(), self.labels.as_deref());
        KernelFilter::load(event, object, shared, self.machine)
    }
}

impl<'a> Loader<'a> {
    pub fn new(
        options: &'a Options,
        plan: &'a mut Plan,
        machine: &'a dyn Capabilities,
    ) -> Result<Self> {
        let is_read_by_ebpf =
            plan.calls.is_some() || plan.events.iter().any(PlannedEvent::relays_labels);
        let labels = plan.labels.as_ref().filter(|_| is_read_by_ebpf);
        let labels = labels.map(|it| LabelMaps::load(it, machine).map(Arc::new)).transpose()?;
        let calls =
            plan.calls.as_ref().map(|it| CallTable::load(it.following(), labels.as_ref(), machine));
        let kernel = Kernel { machine, calls: calls.transpose()?, labels };
        let filters = plan.events.iter().map(|_| None).collect();
        Ok(Self { options, plan, kernel, filters })
    }

    /// Calls `load` for each of a source's events that needs a program. If that fails, the event
    /// gives up an optional feature, and `load` is called again.
    ///
    /// Returns the indexes of the events that have programs, each with what `load` made.
    pub fn load_events<T>(
        &mut self,
        source: &dyn Planner,
        mut load: impl FnMut(&mut PlannedEvent, &Kernel) -> Result<(KernelFilter, T)>,
    ) -> Result<Vec<(usize, T)>> {
        let mut loaded = Vec::new();
        for (index, event) in self.plan.events.iter_mut().enumerate() {
            while source.has_kind(event.spec.attr.event_kind()) && event.has_program() {
                match check_privileges(event, &self.kernel).and_then(|()| load(event, &self.kernel))
                {
                    Ok((filter, made)) => {
                        debug!("loaded the filter of {} into the kernel", event.spec.name);
                        self.filters[index] = Some(filter);
                        loaded.push((index, made));
                        break;
                    }
                    Err(error) => fall_back(event, error)?,
                }
            }
        }
        Ok(loaded)
    }
}

fn check_privileges(event: &PlannedEvent, kernel: &Kernel) -> Result<()> {
    if kernel.machine.may_use_ebpf() {
        return Ok(());
    }
    let feature = if event.spec.attr.event_kind().is_from_ebpf() {
        &event.spec.name
    } else if event.delivery == Delivery::Aggregated {
        "--aggregate"
    } else {
        "--filter"
    };
    Err(refusal::ebpf_privilege(feature))
}

/// Gives up one optional feature of an event whose program failed to load. Returns `error` if no
/// such feature is left.
fn fall_back(event: &mut PlannedEvent, error: anyhow::Error) -> Result<()> {
    if event.is_changeable {
        debug!("{error:#}");
        info!("the kernel refused the eBPF program whose filter can be changed");
        event.is_changeable = false;
    } else if event.user_stack == UserStack::Copied {
        debug!("{error:#}");
        event.fall_back_to_dumps("the kernel refused the eBPF program that copies stacks");
    } else {
        return Err(error);
    }
    Ok(())
}
