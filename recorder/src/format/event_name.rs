//! perf's names for the generic events, and how to name an event that a recording gives no name.

use super::attr::{Attr, Flags, pmu};

pub const UNKNOWN_TRACEPOINT: &str = "unknown tracepoint";
pub const WAITS: &str = "offcpu-time";
pub const WAKERS: &str = "offcpu-waker";
pub const ALLOC: &str = "alloc";
pub const HEAP: &str = "heap";
/// The name that views show for on-CPU and off-CPU time added together.
pub const WALL: &str = "wall-clock";

/// The names of each hardware event, in the order of its config. The first is the usual one.
pub const HARDWARE: &[&[&str]] = &[
    &["cycles", "cpu-cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];

pub const SOFTWARE: &[&[&str]] = &[
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
    &["dummy"],
    &["bpf-output"],
    &["cgroup-switches"],
];

/// A cache event's config is a cache, an operation and a result, one byte each.
pub const CACHES: &[&[&str]] = &[
    &["L1-dcache", "l1-d", "l1d", "L1-data"],
    &["L1-icache", "l1-i", "l1i", "L1-instruction"],
    &["LLC", "L2"],
    &["dTLB", "d-tlb", "Data-TLB"],
    &["iTLB", "i-tlb", "Instruction-TLB"],
    &["branch", "bpu", "btb", "bpc"],
    &["node"],
];

/// The singular name comes first and the plural second.
pub const CACHE_OPERATIONS: &[&[&str]] = &[
    &["load", "loads", "read"],
    &["store", "stores", "write"],
    &["prefetch", "prefetches", "speculative-read", "speculative-load"],
];

pub const CACHE_RESULTS: &[&[&str]] =
    &[&["refs", "reference", "ops", "access"], &["misses", "miss"]];

pub fn cache_name(config: u64) -> Option<String> {
    let [cache, operation, result, ..] = config.to_le_bytes().map(usize::from);
    let cache = CACHES.get(cache)?[0];
    let operation = CACHE_OPERATIONS.get(operation)?;
    match result {
        0 => Some(format!("{cache}-{}", operation[1])),
        1 => Some(format!("{cache}-{}-misses", operation[0])),
        _ => None,
    }
}

/// Splits a name such as `cpu_atom/cycles/P` into its PMU and the name that the event has on a
/// non-hybrid machine (`cycles:P`). `None` unless the PMU belongs to one type of core.
pub fn split_core_pmu(name: &str) -> Option<(&str, String)> {
    let (pmu, rest) = name.split_once('/')?;
    let (event, modifiers) = rest.rsplit_once('/')?;
    let is_core_pmu = ["cpu_", "armv", "apple_"].iter().any(|start| pmu.starts_with(start));
    let separator = if modifiers.is_empty() { "" } else { ":" };
    is_core_pmu.then(|| (pmu, [event, separator, modifiers].concat()))
}

/// The name that perf would give an event with this attr.
pub fn describe(attr: &Attr) -> String {
    let listed = |table: &[&[&str]]| Some(table.get(attr.config as u32 as usize)?[0].to_owned());
    let known = match attr.kind {
        pmu::HARDWARE => listed(HARDWARE),
        pmu::SOFTWARE => listed(SOFTWARE),
        pmu::CACHE => cache_name(attr.config),
        pmu::RAW => Some(format!("raw {:#x}", attr.config)),
        pmu::BREAKPOINT => Some(format!("mem:{:#x}", attr.config1)),
        pmu::TRACEPOINT => return UNKNOWN_TRACEPOINT.to_owned(),
        _ => None,
    };
    match (known, modifiers(attr)) {
        (None, _) => format!("unknown attr type: {}", attr.kind),
        (Some(name), modifiers) if modifiers.is_empty() => name,
        (Some(name), modifiers) => format!("{name}:{modifiers}"),
    }
}

/// The modifiers as perf prints them, which leaves out any that the other modifiers imply.
fn modifiers(attr: &Attr) -> String {
    let included = |levels: &[(Flags, char)]| -> String {
        levels.iter().filter(|(excluded, _)| !attr.has(*excluded)).map(|level| level.1).collect()
    };
    let levels =
        [(Flags::EXCLUDE_KERNEL, 'k'), (Flags::EXCLUDE_USER, 'u'), (Flags::EXCLUDE_HV, 'h')];
    let restricted = levels.iter().any(|(excluded, _)| attr.has(*excluded));
    let mut text = if restricted { included(&levels) } else { String::new() };
    text.push_str(&"p".repeat(attr.precision().into()));
    let implies_host_only = restricted || attr.precision() > 0;
    if attr.has(Flags::EXCLUDE_HOST) || attr.has(Flags::EXCLUDE_GUEST) == implies_host_only {
        text.push_str(&included(&[(Flags::EXCLUDE_HOST, 'H'), (Flags::EXCLUDE_GUEST, 'G')]));
    }
    text
}
