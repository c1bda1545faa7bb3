//! Reads the running task through BTF pointers, whose types the verifier knows. That is far cheaper
//! than calling a helper for each word.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::{bpf_find_vma, bpf_get_current_task_btf, bpf_task_pt_regs};
use recorder_common::kernel::Settings;

use crate::decide::settings;
use crate::fetch::read_kernel_word;

#[inline(always)]
pub fn current() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_current_task_btf() as u64 }
}

/// Reads the member at `offset`. `object` is the task, its registers, or a struct that it points
/// to.
#[inline(always)]
pub fn member<T: Into<u64>>(object: u64, offset: u64) -> u64 {
    // SAFETY: the verifier checks the offset against the type, and the kernel guards the load.
    unsafe { ((object + offset) as *const T).read_volatile().into() }
}

#[inline(always)]
pub fn user_registers(_: &Settings, task: u64) -> u64 {
    // SAFETY: the verifier checks that it is a task.
    unsafe { bpf_task_pt_regs(task as _) as u64 }
}

/// Calls `callback` with the task, the mapping that contains `address`, and `word`. Does nothing if
/// there is no such mapping or the address space is locked. It works only once per interrupt.
#[inline(always)]
pub fn with_mapping(
    address: u64,
    callback: extern "C" fn(u64, u64, *mut u64) -> u64,
    word: &mut u64,
) {
    // SAFETY: the callback takes what the helper gives it, and the word outlives the call.
    unsafe {
        bpf_find_vma(current() as _, address, callback as *mut c_void, (&raw mut *word).cast(), 0);
    }
}

/// Sets `end` to the end of the mapping that contains `address`, if that can be found.
#[inline(always)]
pub fn find_mapping_end(address: u64, end: &mut u64) {
    with_mapping(address, store_mapping_end, end);
}

extern "C" fn store_mapping_end(_task: u64, mapping: u64, end: *mut u64) -> u64 {
    if let Some(found) = read_kernel_word(mapping + settings().task.mapping_end) {
        // SAFETY: the pointer is to the caller's word.
        unsafe { end.write(found) };
    }
    0
}
