//! The programs that mark a process's list of mappings stale when the process maps code.
//!
//! Userspace attaches one of them to `perf_event_mmap_output`, which writes the record of a new
//! mapping. That function runs only for tasks that some perf event watches, and cannot be
//! preempted.

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;

use crate::decide::settings;
use crate::fetch::{self, read_kernel_word};
use crate::names::{NameMap, Processes};

const VM_EXEC: u64 = 4;
/// The `mmap` bit in the flags of an event's attr.
const WANTS_MAPPINGS: u64 = 1 << 8;
/// The least size of a mapping's record with the recorder's trailer. A task's other records are
/// shorter.
const SHORTEST_MAPPING_RECORD: u32 = 104;
/// A kprobe runs before the record is written, so it marks the process stale until this much later.
/// That is far longer than writing the record takes.
const WRITING_NS: u64 = 20_000_000;

/// `description` is the hooked function's second argument, a `perf_mmap_event`, which starts with a
/// pointer to the mapping.
#[inline(always)]
fn mark_stale_if_code(description: u64, delay_ns: u64) -> Option<()> {
    let settings = settings();
    let flags = read_kernel_word(read_kernel_word(description)? + settings.changes.mapping_flags)?;
    (flags & VM_EXEC != 0).then(|| mark_running_stale(delay_ns))?
}

#[inline(always)]
fn mark_running_stale(delay_ns: u64) -> Option<()> {
    let (pid, _) = fetch::task_ids(settings())?;
    // SAFETY: the helper has no preconditions.
    NameMap.mark_stale(pid, unsafe { bpf_ktime_get_ns() } + delay_ns)
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "fexit")]
fn after_record(arguments: *const u64) -> u32 {
    // SAFETY: the context holds the function's arguments.
    mark_stale_if_code(unsafe { arguments.add(1).read() }, 0);
    0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "kprobe")]
fn before_record(registers: *const u64) -> u32 {
    let second_argument = registers as u64 + settings().architecture.choose(104, 8);
    read_kernel_word(second_argument)
        .and_then(|description| mark_stale_if_code(description, WRITING_NS));
    0
}

/// Runs on `perf_output_begin`, on kernels where `perf_event_mmap_output` cannot be probed. It
/// cannot tell a mapping of data from one of code.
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
        mark_running_stale(WRITING_NS);
    }
    0
}
