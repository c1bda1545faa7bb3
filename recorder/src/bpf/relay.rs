//! The events that write samples and stacks on the eBPF program's behalf.
//!
//! The kernel walks a sample's stack before it runs the filter. So the sampling event asks for no
//! stack, and the program passes the samples that it keeps to a relay: a `bpf-output` event that
//! does ask for one. The same kernel code builds the sample, so its frames are the same as without
//! a relay.
//!
//! Copies of user stacks go through a second `bpf-output` event, the stack output event.

use anyhow::{Context, Result};

use super::KernelFilter;
use crate::format::attr::{Attr, Flags, SampleType, pmu, software};
use crate::host::privileges::remedy;
use crate::perf::event::{EventFd, Subject};
use crate::perf::pieces::Assembler;
use crate::perf::relayed::Repair;
use crate::perf::rings::{Rings, SampleRing};
use crate::plan::PlannedEvent;

/// Opens a relay on each of an event's rings.
pub fn open(
    event: usize,
    planned: &PlannedEvent,
    rings: &mut Rings,
    filter: &mut KernelFilter,
) -> Result<Vec<EventFd>> {
    let wanted = &planned.ring_attr();
    let repair = if planned.has_raw_rings { None } else { Repair::new(wanted) };
    let has_raw_data = repair.is_some() || planned.has_raw_rings;
    let attr = Attr {
        period_or_freq: 1,
        sample_type: (wanted.sample_type - SampleType::AUX)
            | if has_raw_data { SampleType::RAW } else { SampleType::empty() },
        flags: wanted.flags
            & (Flags::SAMPLE_ID_ALL
                | Flags::USE_CLOCKID
                | Flags::EXCLUDE_CALLCHAIN_USER
                | Flags::EXCLUDE_CALLCHAIN_KERNEL),
        clock_id: wanted.clock_id,
        user_regs: wanted.user_regs,
        user_stack_bytes: wanted.user_stack_bytes,
        intr_regs: wanted.intr_regs,
        ..Attr::new(pmu::SOFTWARE, software::BPF_OUTPUT)
    };
    let mut relays = Vec::new();
    for samples in rings.samples.iter_mut().filter(|samples| samples.writers[0] == event) {
        let relay = open_on(samples, &attr)?;
        filter.set_relay(samples.ring.cpu, &relay)?;
        samples.repair = repair;
        relays.push(relay);
    }
    Ok(relays)
}

/// Opens a stack output event on each of an event's rings. `sampling_attr` is the attr of that
/// event.
pub fn open_stack_outputs(
    event: usize,
    sampling_attr: &Attr,
    rings: &mut Rings,
    filter: &mut KernelFilter,
) -> Result<Vec<EventFd>> {
    let attr = Attr {
        period_or_freq: 1,
        sample_type: SampleType::IDENTIFIER | SampleType::RAW,
        flags: Flags::USE_CLOCKID,
        clock_id: sampling_attr.clock_id,
        ..Attr::new(pmu::SOFTWARE, software::BPF_OUTPUT)
    };
    let mut stack_outputs = Vec::new();
    for samples in rings.samples.iter_mut().filter(|samples| samples.writers[0] == event) {
        let stack_output = open_on(samples, &attr)?;
        filter.set_stack_output(samples.ring.cpu, &stack_output)?;
        samples.assembler = Some(Assembler::new(event, stack_output.id()?));
        stack_outputs.push(stack_output);
    }
    Ok(stack_outputs)
}

fn open_on(samples: &SampleRing, attr: &Attr) -> Result<EventFd> {
    let opened = EventFd::open(attr, Subject::Everyone, samples.ring.cpu, None);
    let writer = opened.and_then(|writer| writer.write_to(&samples.ring.owner).map(|()| writer));
    writer.with_context(|| format!("cannot open a bpf-output event; {}", remedy("CAP_PERFMON")))
}
