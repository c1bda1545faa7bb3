//! Decides how an event's user stacks are found.

use anyhow::{Result, ensure};
use log::{info, warn};

use super::PlannedEvent;
use super::capabilities::Capabilities;
use super::options::{CallGraph, PrivilegeLevel, Sampling};
use crate::format::attr::{Flags, SampleType, UserStack};
use crate::host::limits::kernel_setting;

/// The size of a stack dump where whole stacks are not available. A dump takes its full size in the
/// ring, however little of the stack is in use.
const FALLBACK_DUMP_BYTES: u32 = 32 << 10;
/// The size of the dump that is used to fix up a leaf's caller. It is enough for a leaf function's
/// frame.
const FIXUP_DUMP_BYTES: u32 = 512;

impl PlannedEvent {
    fn tests_stacks(&self) -> bool {
        self.filter.as_ref().is_some_and(|it| it.filter.tests_stacks())
    }

    /// `None` if its samples have no user stack.
    fn call_graph(&self, sampling: &Sampling) -> Option<CallGraph> {
        let own = self.spec.callchain.filter(|&wanted| wanted).map(|_| CallGraph::FramePointers);
        let needs_callers = self.tests_stacks() || self.spec.attr.needs_whole_stacks();
        let default = if needs_callers { CallGraph::Whole } else { CallGraph::FramePointers };
        (self.spec.attr.samples(SampleType::CALLCHAIN)
            && sampling.stack_level != Some(PrivilegeLevel::Kernel))
        .then(|| own.or(sampling.call_graph).unwrap_or(default))
    }

    /// Sets the stack options that must be in the attr before the event is tried on its PMU.
    pub(super) fn prepare_for_stacks(&mut self, sampling: &Sampling) -> Result<()> {
        ensure!(
            sampling.stack_level.is_none() || !self.tests_stacks(),
            "a `stack` term needs all frames; drop --user-callchains or --kernel-callchains"
        );
        let is_unwound =
            matches!(self.call_graph(sampling), Some(CallGraph::Whole | CallGraph::Dump(_)));
        let attr = &mut self.spec.attr;
        if !attr.samples(SampleType::CALLCHAIN) {
            return Ok(());
        }
        // This is the kernel's default, but a reader needs the value to recognize a stack that was
        // cut.
        attr.max_stack = kernel_setting("perf_event_max_stack").unwrap_or(0);
        attr.flags |= match sampling.stack_level {
            Some(PrivilegeLevel::User) => Flags::EXCLUDE_CALLCHAIN_KERNEL,
            Some(PrivilegeLevel::Kernel) => Flags::EXCLUDE_CALLCHAIN_USER,
            None => Flags::empty(),
        };
        if self.spec.best_precision && (is_unwound || sampling.aggregate.is_some()) {
            attr.set_precision(0);
        } else if is_unwound && attr.is_hardware() && attr.precision() > 0 {
            warn!(
                "on AMD and older Intel CPUs the registers of a precise sample are those of a later \
                 moment, so some callers of {} may be wrong; drop its `p`",
                self.spec.name
            );
        }
        Ok(())
    }

    pub(super) fn choose_user_stack(&mut self, sampling: &Sampling, host: &dyn Capabilities) {
        self.wants_interpreters = sampling.interpreters;
        match self.call_graph(sampling) {
            Some(CallGraph::Dump(bytes)) => self.request_user_stack(UserStack::Dumped, bytes),
            Some(CallGraph::Whole) if self.spec.tracepoint.is_some() => {
                self.fall_back_to_dumps("a tracepoint takes no eBPF program");
            }
            Some(CallGraph::Whole) if self.spec.attr.precision() > 0 => {
                self.fall_back_to_dumps(
                    "a precise event's stack starts from the hardware's record",
                );
            }
            Some(CallGraph::Whole) if !host.may_use_ebpf() => {
                self.fall_back_to_dumps("whole stacks need CAP_BPF and CAP_PERFMON");
            }
            Some(CallGraph::Whole) => self.request_user_stack(UserStack::Copied, 0),
            // Frame pointers miss a leaf's caller, so fix it up where that matters most: for a
            // `stack` term, at a probe, which fires before its function has a frame, and on
            // aarch64, where a leaf's caller is usually in a register.
            Some(CallGraph::FramePointers)
                if self.tests_stacks()
                    || self.spec.attr.event_kind().is_from_uprobe()
                    || cfg!(target_arch = "aarch64") =>
            {
                self.request_user_stack(UserStack::NeedsLeafFixup, FIXUP_DUMP_BYTES);
            }
            _ => {}
        }
    }

    /// Whether the event samples the kernel, but leaves kernel frames out of its stacks.
    pub(super) fn lacks_kernel_frames(&self) -> bool {
        let attr = &self.spec.attr;
        attr.has(Flags::EXCLUDE_CALLCHAIN_KERNEL) && !attr.has(Flags::EXCLUDE_KERNEL)
    }

    pub fn reads_interpreters(&self) -> bool {
        self.wants_interpreters && self.user_stack == UserStack::Copied
    }

    /// Uses the kernel's fixed-size stack dumps instead of whole stacks, and logs `why`.
    pub fn fall_back_to_dumps(&mut self, why: &str) {
        info!(
            "{why}, so the stacks of {} are cut after {} KiB and at any page that was never \
             touched; --call-graph dwarf,65528 takes the most that the kernel gives",
            self.spec.name,
            FALLBACK_DUMP_BYTES >> 10
        );
        self.request_user_stack(UserStack::Dumped, FALLBACK_DUMP_BYTES);
    }

    fn request_user_stack(&mut self, kind: UserStack, dump_bytes: u32) {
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
