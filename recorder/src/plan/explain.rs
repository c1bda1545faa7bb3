//! `record --dry-run`: what would be recorded, and where each part of a filter would run.

use super::delivery::Delivery;
use super::placement::Site;
use super::{Plan, PlannedEvent, Reach, Role};
use crate::format::attr::{Flags, SampleType, UserStack};

impl Plan {
    pub fn explain(&self) -> Vec<String> {
        self.events.iter().filter(|event| event.role == Role::Samples).flat_map(describe).collect()
    }
}

fn field_names(fields: SampleType) -> String {
    fields.iter_names().map(|(name, _)| name.to_lowercase()).collect::<Vec<_>>().join(", ")
}

fn describe(event: &PlannedEvent) -> Vec<String> {
    let attr = &event.ring_attr();
    let rate = match attr.period_or_freq {
        _ if attr.is_wait() => "a sample for each wait".into(),
        _ if attr.is_waker() => "a sample for the waker of each wait that is kept".into(),
        rate if attr.has(Flags::FREQ) => format!("{rate} samples a second"),
        period => format!("{period} occurrences a sample"),
    };
    let mut lines = vec![
        format!("{}: {rate}, on CPUs {}", event.spec.name, event.cpus),
        format!("  sample fields: {}", field_names(attr.sample_type)),
    ];
    if attr.precision() > 0 {
        lines.push(format!("  precision: {}", attr.precision()));
    }
    if event.reach == Reach::Threads {
        lines.push("  one descriptor for each thread, whose samples eBPF relays".into());
    }
    lines.extend(match event.delivery {
        Delivery::Direct => None,
        _ if event.takes_stacks_early() => {
            Some("  stacks are taken as waits begin, and times are tested in userspace".into())
        }
        Delivery::Relayed if !event.is_filtered_by_ebpf() => None,
        Delivery::Relayed => {
            Some("  the filter runs first, and only kept samples have their stacks walked".into())
        }
        Delivery::Aggregated => Some("  samples are counted in the kernel".into()),
    });
    let user_stack = match event.user_stack {
        UserStack::Copied => Some("all that is in use is copied, and unwound in userspace".into()),
        UserStack::Dumped => {
            Some(format!("{} bytes are dumped for unwinding", attr.user_stack_bytes))
        }
        UserStack::ToBeMended => Some("by frame pointers, with a leaf's caller recovered".into()),
        _ => None,
    };
    lines.extend(user_stack.map(|how: String| format!("  user stacks: {how}")));
    let Some(placement) = &event.filter else {
        return [lines, vec!["  no filter".into()]].concat();
    };
    if !event.fields_for_filter.is_empty() {
        lines.push(format!("  turned on for the filter: {}", field_names(event.fields_for_filter)));
    }
    lines.push("  a sample is kept if all of these hold:".into());
    for (clause, site) in placement.filter.clauses.iter().zip(&placement.sites) {
        let site = match site {
            Site::Ebpf => "in the kernel, by eBPF",
            Site::EbpfThenUserspace => {
                "in the kernel, by eBPF, where it knows the names; userspace settles the rest"
            }
            Site::EventFilter => "in the kernel, by the tracepoint's event filter",
            Site::Userspace => "in userspace",
        };
        lines.extend([format!("    {}", clause.parsed()), format!("      runs {site}")]);
    }
    lines.extend(placement.event_filter.as_ref().map(|text| format!("  event filter: {text}")));
    lines
}
