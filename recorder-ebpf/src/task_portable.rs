//! The same functions as in `task.rs`, using only the helpers of Linux 5.10.

use aya_ebpf::helpers::bpf_probe_read_kernel;
use aya_ebpf::helpers::generated::bpf_get_current_task;
use recorder_common::kernel::Settings;

#[inline(always)]
pub fn current() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_current_task() }
}

#[inline(always)]
pub fn member<T: Into<u64>>(object: u64, offset: u64) -> u64 {
    // SAFETY: the helper returns an error for an address that cannot be read.
    unsafe { bpf_probe_read_kernel((object + offset) as *const T) }.map_or(0, T::into)
}

#[inline(always)]
pub fn user_registers(settings: &Settings, task: u64) -> u64 {
    member::<u64>(task, settings.task.kernel_stack) + settings.task.user_registers
}

#[inline(always)]
pub fn find_mapping_end(_address: u64, _end: &mut u64) {}
