//! What a plan asks of the rings: which events share one, and how large a record can be.

use recorder_common::interpreter::{Entry, MAX_ENTRIES};
use recorder_common::stack::PAGE_BYTES;

use super::{Delivery, Plan, PlannedEvent, Role};
use crate::format::attr::{SampleType, UserStack, pmu};
use crate::host::limits::kernel_setting;

impl Plan {
    /// The lanes: sets of events that share one ring on each CPU. A companion is in the lane of its
    /// event. These events get a lane of their own:
    ///
    /// - the side-band events;
    /// - relayed events, since the drain must correct their samples' ids;
    /// - software events of which there are several of one kind, for the same reason: Linux 6.12
    ///   gives them all the id of whichever sampled first;
    /// - events whose stacks are copied;
    /// - every event, if only a ring's LOST records count losses.
    pub fn lanes(&self) -> Vec<Vec<usize>> {
        let kind = |event: &PlannedEvent| (event.spec.attr.kind, event.spec.attr.config);
        let stands_alone = |&index: &usize| {
            let event = &self.events[index];
            let shares_its_kind =
                || self.events.iter().filter(|other| kind(other) == kind(event)).count() > 1;
            let attr = &event.spec.attr;
            event.role.is_side_band()
                || !self.events_count_losses
                || event.delivery != Delivery::Direct
                || event.user_stack == UserStack::Copied
                || event.role == Role::Samples
                    && attr.kind == pmu::SOFTWARE
                    && !attr.is_clock()
                    && shares_its_kind()
        };
        let all = || 0..self.events.len();
        let writers = all().filter(|&index| self.events[index].companion_of.is_none());
        let (alone, shared): (Vec<_>, Vec<_>) = writers.partition(stands_alone);
        let lane_of = |event| {
            let companions = all().filter(|&other| self.events[other].companion_of == Some(event));
            [event].into_iter().chain(companions).collect()
        };
        let lanes = alone.into_iter().map(lane_of).chain([shared]);
        lanes.filter(|lane| !lane.is_empty()).collect()
    }

    /// An upper bound on the size of a record in a sample ring.
    pub fn largest_sample(&self) -> usize {
        const FIXED_FIELDS: usize = 256;
        const MAX_RAW_BYTES: usize = 8192;
        let frames = || kernel_setting::<usize>("perf_event_max_stack").unwrap_or(127) + 16;
        let size = |event: &PlannedEvent| {
            let attr = event.ring_attr();
            let registers = (attr.user_regs.count_ones() + attr.intr_regs.count_ones()) as usize;
            let frames = if attr.samples(SampleType::CALLCHAIN) { frames() } else { 0 };
            let raw =
                if attr.samples(SampleType::RAW | SampleType::AUX) { MAX_RAW_BYTES } else { 0 };
            let piece = if event.reads_interpreters() {
                MAX_ENTRIES * size_of::<Entry>()
            } else if attr.user_stack() == UserStack::Copied {
                PAGE_BYTES
            } else {
                0
            };
            FIXED_FIELDS + 8 * (registers + frames) + raw + piece + attr.user_stack_bytes as usize
        };
        self.events.iter().map(size).max().unwrap_or(0)
    }
}
