//! The programs that mark a process's table stale when it maps code. Userspace attaches one of them
//! to the function that writes the record of a new mapping, which runs only for tasks that some
//! perf event watches, and cannot be preempted.

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;

use crate::decide::settings;
use crate::fetch::{self, read_kernel_word};
use crate::names::mark_stale;

const VM_EXEC: u64 = 4;
/// Among the flags of an event's attr.
const WANTS_MAPPINGS: u64 = 1 << 8;
/// With the recorder's trailer. The other records of a task are shorter.
const SHORTEST_MAPPING_RECORD: u32 = 104;
/// Far longer than writing the record takes.
const WRITING_NS: u64 = 20_000_000;

/// `description` is the function's second argument, which starts with the mapping.
#[inline(always)]
fn note_mapping(description: u64, delay_ns: u64) -> Option<()> {
    let settings = settings();
    let flags = read_kernel_word(read_kernel_word(description)? + settings.changes.mapping_flags)?;
    (flags & VM_EXEC != 0).then(|| note_change(delay_ns))?
}

#[inline(always)]
fn note_change(delay_ns: u64) -> Option<()> {
    let (pid, _) = fetch::task_ids(settings())?;
    // SAFETY: the helper has no preconditions.
    mark_stale(pid, unsafe { bpf_ktime_get_ns() } + delay_ns)
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "fexit")]
fn after_record(arguments: *const u64) -> u32 {
    // SAFETY: the context holds the function's arguments.
    note_mapping(unsafe { arguments.add(1).read() }, 0);
    0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "kprobe")]
fn before_record(registers: *const u64) -> u32 {
    let second_argument = registers as u64 + settings().architecture.choose(104, 8);
    read_kernel_word(second_argument).and_then(|description| note_mapping(description, WRITING_NS));
    0
}

/// On `perf_output_begin`, where that function cannot be probed. Data looks like code here.
#[unsafe(no_mangle)]
#[unsafe(link_section = "kprobe")]
fn before_any_record(registers: *const u64) -> u32 {
    let settings = settings();
    let argument = |x86_64, aarch64| {
        read_kernel_word(registers as u64 + settings.architecture.choose(x86_64, aarch64))
    };
    if argument(88, 24).is_some_and(|size| size as u32 >= SHORTEST_MAPPING_RECORD)
        && let Some(event) = argument(96, 16)
        && read_kernel_word(event + settings.changes.event_flags)
            .is_some_and(|flags| flags & WANTS_MAPPINGS != 0)
    {
        note_change(WRITING_NS);
    }
    0
}
