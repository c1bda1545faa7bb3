//! The programs that mark a process's table stale when it maps code. Userspace attaches one of them
//! to the function that writes the record of a new mapping, which runs only for tasks that some
//! perf event watches, and cannot be preempted.

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;

use crate::decide::settings;
use crate::fetch::{self, read_kernel_word};
use crate::names::mark_stale;

const VM_EXEC: u64 = 4;
/// Far longer than writing the record takes.
const WRITING_NS: u64 = 20_000_000;

/// `description` is the function's second argument, which starts with the mapping.
#[inline(always)]
fn note_mapping(description: u64, delay_ns: u64) -> Option<()> {
    let settings = settings();
    let flags = read_kernel_word(read_kernel_word(description)? + settings.changes.mapping_flags)?;
    let (pid, _) = fetch::task_ids(settings).filter(|_| flags & VM_EXEC != 0)?;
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
