//! Decides how an event's samples get from the kernel to the file: directly, through a relay, or
//! aggregated in the kernel.
//!
//! The kernel walks a sample's stack before it runs the eBPF program. So where it can, a filtered
//! event asks for no stack, and the program hands each kept sample to a relay that does.
//!
//! Up to three attrs describe the samples on their way: the one that is opened, the layout in the
//! ring, and the one in the file.

use anyhow::{Result, bail, ensure};
use log::debug;
use recorder_common::field::Field;
pub use recorder_common::kernel::Delivery;

use super::options::Sampling;
use super::placement::has_only_cgroup_facts;
use super::{PlannedEvent, Reach};
use crate::format::attr::{Attr, SampleType, UserStack, pmu};
use crate::host::clock::Clock;

/// The expensive fields. A relayed event leaves these to its relay.
const DEFERRED: SampleType =
    SampleType::CALLCHAIN.union(SampleType::REGS_USER).union(SampleType::STACK_USER);

/// The fields that an aggregated sample can keep.
const AGGREGATED: SampleType = SampleType::IDENTIFIER
    .union(SampleType::IP)
    .union(SampleType::TID)
    .union(SampleType::TIME)
    .union(SampleType::CPU)
    .union(SampleType::PERIOD)
    .union(SampleType::CALLCHAIN);

impl PlannedEvent {
    pub(super) fn choose_delivery(&mut self, sampling: &Sampling) {
        if sampling.aggregate.is_some() {
            self.spec.attr.sample_type |= SampleType::CPU;
        }
        self.ring_fields = self.spec.attr.sample_type;
        // Samples with labels, or with stacks to unwind, are aggregated afterwards, in userspace.
        if sampling.aggregate.is_some() && !self.user_stack.is_raw() && self.labels.is_none() {
            self.ring_fields = self.spec.attr.sample_type & AGGREGATED | SampleType::PERIOD;
            self.ring_fields |= self.mergeable_fields;
            let tests_cgroups = self.filter.iter().any(|it| !it.filter.cgroup_facts().is_empty());
            self.ring_fields.set(SampleType::CGROUP, tests_cgroups);
            self.delivery = Delivery::Aggregated;
        } else if self.reach == Reach::Threads
            || self.spec.attr.event_kind().is_from_ebpf()
            || self.relays_labels()
        {
            self.delivery = Delivery::Relayed;
        } else if self.is_filtered_by_ebpf() && self.spec.attr.samples(SampleType::CALLCHAIN) {
            match self.obstacle_to_relay() {
                Some(obstacle) => debug!(
                    "{}: {obstacle}, so stacks take the plain path and are walked before the filter runs",
                    self.spec.name
                ),
                None => {
                    debug!(
                        "{}: the filter runs first, and only kept samples have their stacks walked",
                        self.spec.name
                    );
                    self.delivery = Delivery::Relayed;
                }
            }
        }
        if self.delivery != Delivery::Direct {
            self.spec.attr.sample_type -= DEFERRED;
        }
        if self.has_program() {
            self.spec.attr = Self::unbatched(self.spec.attr);
        }
    }

    /// For an event that has an eBPF program. Intel's PEBS could otherwise batch several samples, and
    /// run the program only for the last.
    pub(super) fn unbatched(mut attr: Attr) -> Attr {
        if attr.precision() > 0 {
            attr.wakeup_after = i32::MAX as u32;
        }
        attr
    }

    /// Why the event's samples cannot be relayed, or `None` if they can.
    pub(super) fn obstacle_to_relay(&self) -> Option<&'static str> {
        let attr = &self.spec.attr;
        let mut terms = self.filter.iter().flat_map(|placement| placement.filter.terms());
        let of_hardware = SampleType::WEIGHT
            | SampleType::WEIGHT_STRUCT
            | SampleType::DATA_SRC
            | SampleType::TRANSACTION;
        if attr.event_kind().is_from_ebpf() {
            None
        } else if attr.kind == pmu::TRACEPOINT {
            Some("a tracepoint takes no eBPF program")
        } else if attr.precision() > 0 && attr.samples(DEFERRED) {
            Some("a precise event's stack comes from the hardware's own record")
        } else if self.spec.has_non_core_pmu || attr.is_hardware() && attr.samples(of_hardware) {
            Some("its PMU may add to its samples")
        } else if attr.samples(SampleType::PHYS_ADDR | SampleType::DATA_PAGE_SIZE) {
            Some("only the event itself can look up its data address")
        } else if terms.any(|term| matches!(term.field, Field::Time | Field::Id)) {
            Some("a relayed sample would not have the very `time` and `id` that were tested")
        } else {
            None
        }
    }

    pub(super) fn check_aggregation(&self, sampling: &Sampling) -> Result<()> {
        let name = &self.spec.name;
        let attr = &self.spec.attr;
        ensure!(
            attr.kind != pmu::TRACEPOINT,
            "--aggregate cannot count the tracepoint `{name}`, which takes no eBPF filter; drop one of them"
        );
        ensure!(
            sampling.clock == Clock::MONOTONIC,
            "--aggregate stamps samples with the monotonic clock; drop -k"
        );
        ensure!(
            attr.precision() == 0 || !attr.samples(SampleType::CALLCHAIN),
            "--aggregate cannot walk the stacks of the precise event `{name}`; drop its `p`"
        );
        let unmergeable =
            attr.sample_type - self.fields_for_filter - AGGREGATED - self.mergeable_fields;
        if let Some((field, _)) = unmergeable.iter_names().next() {
            bail!(
                "--aggregate merges samples, so they cannot keep their `{}`; drop the flag that records it",
                field.to_lowercase()
            );
        }
        let mut needs = self
            .filter
            .iter()
            .flat_map(|placement| &placement.in_userspace)
            .flat_map(|filter| &filter.clauses)
            .filter(|clause| !has_only_cgroup_facts(clause))
            .flat_map(|clause| clause.needs());
        if let Some(need) = needs.find(|need| {
            need.bits.is_some_and(|bits| {
                !bits.is_empty() && !(AGGREGATED | SampleType::CGROUP).intersects(bits)
            })
        }) {
            bail!(
                "with --aggregate, userspace never sees `{}`; make it a clause of its own, apart from names",
                need.term
            );
        }
        Ok(())
    }

    /// The layout of the event's samples once they are drained.
    pub fn ring_attr(&self) -> Attr {
        let mut attr = self.spec.attr;
        if self.delivery != Delivery::Direct {
            attr.sample_type = self.ring_fields;
        }
        if self.delivery == Delivery::Aggregated {
            attr.mark_aggregated();
        }
        attr.sample_type.set(SampleType::AUX, self.relays_labels());
        attr.mark_user_stack(self.user_stack);
        attr
    }

    /// The attr that is written to the file. Raw stacks have become call chains by then, unless
    /// stack dumps are to be kept.
    pub fn file_attr(&self, sampling: &Sampling) -> Attr {
        let mut attr = self.ring_attr();
        let keeps_dumps = self.user_stack == UserStack::Dumped && sampling.keep_stacks;
        if self.user_stack.is_raw() && !keeps_dumps {
            attr = attr.with_finished_stacks();
            if sampling.user_regs == 0 {
                attr.user_regs = 0;
                attr.sample_type -= SampleType::REGS_USER;
            }
        }
        if sampling.aggregate.is_some() && self.delivery != Delivery::Aggregated {
            attr.sample_type = attr.sample_type & AGGREGATED | SampleType::PERIOD;
            attr.mark_aggregated();
        }
        attr.sample_type.set(SampleType::AUX, self.labels.is_some());
        attr
    }
}
