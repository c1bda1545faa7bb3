//! Decides how an event's user stacks are found.

use log::info;

use super::options::{CallGraph, Sampling};
use super::{PlannedEvent, Probes};
use crate::format::attr::{Flags, SampleType, UserStack};
use crate::host::limits::kernel_setting;

/// Where whole stacks cannot be had. A dump takes its full size in the ring, however little is used.
const FALLBACK_DUMP_BYTES: u32 = 32 << 10;
/// Enough for the frames of the functions that call no others.
const TOP_BYTES: u32 = 512;

impl PlannedEvent {
    pub(super) fn choose_user_stack(&mut self, sampling: &Sampling, probes: Probes) {
        if !self.spec.attr.samples(SampleType::CALLCHAIN) {
            return;
        }
        // It is the default, but a reader must know it to tell a stack that was cut.
        self.spec.attr.max_stack = kernel_setting("perf_event_max_stack").unwrap_or(0);
        let tests_stacks = self.filter.as_ref().is_some_and(|it| it.filter.tests_stacks());
        let own = self.spec.callchain.filter(|&wanted| wanted).map(|_| CallGraph::FramePointers);
        match own.or(sampling.call_graph).or(tests_stacks.then_some(CallGraph::Whole)) {
            Some(CallGraph::Dump(bytes)) => self.ask_for(UserStack::Dumped, bytes),
            Some(CallGraph::Whole) if self.spec.tracepoint.is_some() => {
                self.settle_for_dumps("a tracepoint takes no eBPF program");
            }
            Some(CallGraph::Whole) if self.spec.attr.precision() > 0 => {
                self.settle_for_dumps("a precise event's stack starts from the hardware's record");
            }
            Some(CallGraph::Whole) if !(probes.can_load_ebpf)() => {
                self.settle_for_dumps("whole stacks need CAP_BPF and CAP_PERFMON");
            }
            Some(CallGraph::Whole) => self.ask_for(UserStack::Copied, 0),
            // On aarch64 a leaf's caller is in a register as a rule.
            _ if tests_stacks || cfg!(target_arch = "aarch64") => {
                self.ask_for(UserStack::ToBeMended, TOP_BYTES);
            }
            _ => {}
        }
    }

    /// Takes the kernel's dumps in place of whole stacks.
    pub fn settle_for_dumps(&mut self, why: &str) {
        info!(
            "{why}, so the stacks of {} are cut after {} KiB and at any page that was never \
             touched; --call-graph dwarf,65528 takes the most that the kernel gives",
            self.spec.name,
            FALLBACK_DUMP_BYTES >> 10
        );
        self.ask_for(UserStack::Dumped, FALLBACK_DUMP_BYTES);
    }

    fn ask_for(&mut self, kind: UserStack, dump_bytes: u32) {
        let attr = &mut self.spec.attr;
        self.user_stack = kind;
        attr.user_regs = crate::registers::samplable().map(|(number, _)| 1 << number).sum();
        attr.user_stack_bytes = dump_bytes;
        attr.flags.set(Flags::EXCLUDE_CALLCHAIN_USER, !kind.is_walked());
        let mut fields = SampleType::REGS_USER;
        fields.set(SampleType::STACK_USER, dump_bytes > 0);
        self.ring_fields |= fields;
        if self.delivery == super::Delivery::Direct {
            attr.sample_type |= fields;
        }
    }
}
