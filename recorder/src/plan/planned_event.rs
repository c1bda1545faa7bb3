//! One event of a plan: what it is opened on, its filter, and how its samples are delivered.

use std::sync::Arc;

use anyhow::Result;
use recorder_common::calls::Following;

use super::LabelPlan;
use super::capabilities::Capabilities;
use super::events::Spec;
use super::options::{Options, Tasks};
use super::placement::KernelFiltering;
use super::{Delivery, Placement, Planner};
use crate::format::attr::{Flags, SampleType, UserStack};
use crate::host::cgroups::OpenCgroup;
use crate::host::cpus::CpuList;

/// What an event is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Samples,
    /// Context switches come as fast as samples, so they share the samples' ring.
    Switches,
    /// Mappings, thread names, forks and exits.
    SideBand,
    /// The same of every process, for naming the samples of those outside the target. It has rings
    /// of its own, so that they cannot crowd out the target's records.
    Bystanders,
}

impl Role {
    pub fn is_side_band(self) -> bool {
        matches!(self, Self::SideBand | Self::Bystanders)
    }
}

/// What an event's descriptors are opened on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// One descriptor for each CPU, for all tasks.
    WholeCpus,
    /// One descriptor for each thread and CPU, since an event that writes to a ring must be bound
    /// to that ring's CPU.
    ThreadsByCpu,
    /// One descriptor for each thread. Its samples are relayed, so it needs no ring and no copy for
    /// each CPU. The side-band event then watches whole CPUs.
    Threads,
}

pub struct PlannedEvent {
    pub spec: Spec,
    pub source: &'static dyn Planner,
    pub role: Role,
    pub reach: Reach,
    pub cpus: CpuList,
    /// The index of its group's leader. `None` if it is a leader itself, or in no group.
    pub leader: Option<usize>,
    pub cgroup: Option<OpenCgroup>,
    pub filter: Option<Placement>,
    /// Whether its eBPF program can be given another filter during the recording.
    pub is_changeable: bool,
    /// The sample fields that were enabled only because the filter needs them.
    pub fields_for_filter: SampleType,
    pub delivery: Delivery,
    pub user_stack: UserStack,
    pub(super) wants_interpreters: bool,
    /// The fields of its samples in the ring. The event itself may ask for fewer.
    pub ring_fields: SampleType,
    /// The fields that its source can keep under `--aggregate`, besides the usual ones.
    pub mergeable_fields: SampleType,
    /// Whether its rings contain raw records, which its source must first turn into samples.
    pub has_raw_rings: bool,
    /// Set for a companion event, such as the wakers of waits: the index of the event whose program
    /// takes this event's samples, and whose rings they are written to.
    pub companion_of: Option<usize>,
    /// If the kernel lacks the cheapest way to take its samples, a description of the way that is
    /// used.
    pub fallback: Option<&'static str>,
    /// The calls that its samples must be inside to be kept, if any.
    pub following: Following,
    /// Set if its samples have labels.
    pub labels: Option<Arc<LabelPlan>>,
}

impl PlannedEvent {
    pub fn new(
        spec: Spec,
        source: &'static dyn Planner,
        role: Role,
        cpus: CpuList,
        tasks: &Tasks,
    ) -> Self {
        Self {
            spec,
            source,
            role,
            reach: if matches!(tasks, Tasks::All) { Reach::WholeCpus } else { Reach::ThreadsByCpu },
            cpus,
            leader: None,
            cgroup: None,
            filter: None,
            is_changeable: false,
            fields_for_filter: SampleType::empty(),
            delivery: Delivery::Direct,
            user_stack: UserStack::Walked,
            wants_interpreters: false,
            ring_fields: SampleType::empty(),
            mergeable_fields: SampleType::empty(),
            has_raw_rings: false,
            companion_of: None,
            fallback: None,
            following: Following::NOTHING,
            labels: None,
        }
    }

    pub fn waits_for_exec(&self) -> bool {
        self.spec.attr.has(Flags::ENABLE_ON_EXEC)
    }

    pub fn is_filtered_by_ebpf(&self) -> bool {
        self.following.is_on() || self.filter.as_ref().is_some_and(Placement::uses_ebpf)
    }

    pub fn has_program(&self) -> bool {
        let needs_one = self.is_filtered_by_ebpf()
            || self.is_changeable
            || self.delivery != Delivery::Direct
            || self.user_stack == UserStack::Copied;
        needs_one && self.companion_of.is_none()
    }

    pub fn event_filter(&self) -> Option<&str> {
        self.filter.as_ref()?.event_filter.as_deref()
    }

    pub(super) fn set_filter(
        &mut self,
        texts: &[String],
        options: &Options,
        host: &dyn Capabilities,
    ) -> Result<()> {
        let is_tracepoint = self.spec.tracepoint.is_some();
        self.is_changeable = options.filters_may_change() && !is_tracepoint && host.may_use_ebpf();
        if texts.is_empty() {
            return Ok(());
        }
        let kernel_filtering = if self.is_changeable {
            KernelFiltering::Changeable
        } else if is_tracepoint && options.filter_file.is_some() {
            // A tracepoint's event filter could not be replaced when the file is read again.
            KernelFiltering::Off
        } else {
            KernelFiltering::Fixed
        };
        let placement = Placement::new(texts, self, kernel_filtering, host)?;
        let attr = &mut self.spec.attr;
        // If either of two sample fields satisfies a need, take the lower bit, which is the simpler
        // field.
        let lacking = placement
            .filter
            .needs()
            .filter_map(|need| need.bits)
            .filter(|&bits| !attr.samples(bits));
        self.fields_for_filter = lacking.filter_map(|bits| bits.iter().next()).collect();
        attr.sample_type |= self.fields_for_filter;
        if attr.samples(SampleType::WEIGHT_STRUCT) {
            attr.sample_type -= SampleType::WEIGHT;
        }
        self.filter = Some(placement);
        Ok(())
    }
}
