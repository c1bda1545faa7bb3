//! `record --dry-run`: what would be recorded, and where each part of a filter would run.

use super::calls::{CallBounds, CallPlan};
use super::delivery::Delivery;
use super::options::Options;
use super::placement::TestedBy;
use super::{Movable, Plan, PlannedEvent, Reach, Role};
use crate::format::attr::{SampleType, UserStack};
use crate::format::calls::CallRules;
use crate::format::labels::Declared;
use crate::interpreter::{RUNTIMES, Runtime};

impl Plan {
    pub fn explain(&self, options: &Options) -> Vec<String> {
        let events = self.events.iter().filter(|event| event.role == Role::Samples);
        let calls = self.calls.iter().flat_map(describe_calls);
        let events = events.flat_map(|event| describe(event, options));
        events.chain(self.movable.iter().map(describe_moves)).chain(calls).collect()
    }
}

fn describe_moves(movable: &Movable) -> String {
    if movable.always_suits_cpus() {
        return "events: on whole CPUs, where eBPF picks out the target's samples".into();
    }
    format!(
        "events: on the target's tasks, and on whole CPUs from {:.0} context switches a second",
        movable.least_switches()
    )
}

fn field_names(fields: SampleType) -> String {
    fields.iter_names().map(|(name, _)| name.to_lowercase()).collect::<Vec<_>>().join(", ")
}

fn describe_calls(calls: &CallPlan) -> Vec<String> {
    let CallRules { threshold_ns, is_filter, is_innermost } = calls.rules;
    let mut lines = Vec::from_iter(calls.bounds().map(|bounds| match bounds {
        CallBounds::Function(point) => format!("calls: of the {point}"),
        CallBounds::Span([start, end]) => format!("calls: from the {start} to the {end}"),
    }));
    if is_innermost {
        lines.push("  only those count that have no other inside".into());
    }
    let threshold = (threshold_ns > 0).then(|| crate::text::short_time(threshold_ns));
    if is_filter {
        lines.push("  samples outside them are dropped in the kernel, by eBPF".into());
        if let Some(threshold) = threshold {
            lines.push(format!(
                "  those in calls shorter than {threshold} are dropped in userspace"
            ));
        }
    } else if let Some(threshold) = threshold {
        lines.push(format!("  one that lasts {threshold} leads to a snapshot"));
    }
    lines
}

fn describe(event: &PlannedEvent, options: &Options) -> Vec<String> {
    let attr = &event.ring_attr();
    let rate = event.source.explain_rate(event, options);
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
    match (event.delivery, event.fallback) {
        (Delivery::Direct, _) => {}
        (_, Some(fallback)) => lines.push(format!("  {fallback}")),
        (Delivery::Relayed, None) if !event.is_filtered_by_ebpf() => {}
        (Delivery::Relayed, None) => {
            lines.push(
                "  the filter runs first, and only kept samples have their stacks walked".into(),
            );
        }
        (Delivery::Aggregated, None) => lines.push("  samples are counted in the kernel".into()),
    }
    let user_stack: Option<String> = match event.user_stack {
        UserStack::Copied => Some("all that is in use is copied, and unwound in userspace".into()),
        UserStack::Dumped => {
            Some(format!("{} bytes are dumped for unwinding", attr.user_stack_bytes))
        }
        UserStack::NeedsLeafFixup => {
            Some("by frame pointers, with a leaf's caller recovered".into())
        }
        _ => None,
    };
    if let Some(how) = user_stack {
        lines.push(format!("  user stacks: {how}"));
    }
    if event.reads_interpreters() {
        let names = RUNTIMES.map(Runtime::name).join(", ");
        lines
            .push(format!("  the frames of {names} are read by eBPF, and Java's as it is unwound"));
    }
    for Declared { name, expression } in event.labels.iter().flat_map(|it| &it.declared) {
        let source =
            if name == expression { String::new() } else { format!(", from {expression}") };
        lines.push(format!("  label: {name}{source}"));
    }
    if event.is_changeable {
        lines.push("  eBPF can be given another filter".into());
    }
    let Some(placement) = &event.filter else {
        return [lines, vec!["  no filter".into()]].concat();
    };
    if !event.fields_for_filter.is_empty() {
        lines.push(format!("  turned on for the filter: {}", field_names(event.fields_for_filter)));
    }
    lines.push("  a sample is kept if all of these hold:".into());
    for (clause, tester) in placement.filter.clauses.iter().zip(&placement.tested_by) {
        let tester = match tester {
            TestedBy::Ebpf => "in the kernel, by eBPF",
            TestedBy::EbpfThenUserspace => {
                "in the kernel, by eBPF, where it knows the names; userspace tests the rest"
            }
            TestedBy::EventFilter => "in the kernel, by the tracepoint's event filter",
            TestedBy::Userspace => "in userspace",
        };
        lines.extend([format!("    {}", clause.parsed()), format!("      runs {tester}")]);
    }
    if let Some(text) = &placement.event_filter {
        lines.push(format!("  event filter: {text}"));
    }
    lines
}
