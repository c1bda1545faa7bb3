//! Reads any task, not only the running one, given its address. An unreadable value is 0.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::helpers::bpf_probe_read_kernel;
use aya_ebpf::helpers::generated::{self, bpf_seq_write};
use recorder_common::tasks::{PidLayout, UserState};

use crate::decide::settings;
use crate::task;

const MAX_NAMESPACE_LEVEL: u64 = 32;

#[inline(always)]
pub fn read<T: Into<u64>>(address: u64) -> u64 {
    // SAFETY: the helper returns an error for an address that cannot be read.
    unsafe { bpf_probe_read_kernel(address as *const T) }.map_or(0, T::into)
}

/// The nesting level of the task's pid namespace.
#[inline(always)]
pub fn namespace_level(layout: &PidLayout, task: u64) -> u64 {
    read::<u32>(read::<u64>(task + layout.own_pid) + layout.level).min(MAX_NAMESPACE_LEVEL)
}

/// The task's tid in its pid namespace of this `level`. 0 if the task is in an outer one.
#[inline(always)]
pub fn tid_at_level(layout: &PidLayout, task: u64, level: u64) -> u64 {
    if namespace_level(layout, task) < level {
        return 0;
    }
    let numbers = read::<u64>(task + layout.own_pid) + layout.numbers;
    read::<u32>(numbers + level * layout.number_bytes)
}

/// `typed_task` is the task as a pointer whose type the verifier knows. Returns its address space.
#[inline(always)]
pub fn read_user_state(task: u64, typed_task: u64, state: &mut UserState) -> u64 {
    let settings = settings();
    let address_space = read::<u64>(task + settings.task.address_space);
    state.main_stack_top = read::<u64>(address_space + settings.task.main_stack_top);
    state.thread_pointer = read::<u64>(task + settings.task.thread_pointer);
    let registers = task::user_registers(settings, typed_task);
    copy(&mut state.registers, registers, settings.architecture.choose(21, 36));
    address_space
}

#[inline(always)]
pub fn copy<const N: usize>(room: &mut [u64; N], from: u64, words: u64) {
    let bytes = black_box(8 * words).min(size_of_val(room) as u64);
    // SAFETY: the buffer is large enough, and the helper checks the address.
    unsafe { generated::bpf_probe_read_kernel(room.as_mut_ptr().cast(), bytes as u32, from as _) };
}

/// Writes the first `bytes` of a value to the output of an iterator over tasks. `None` if there is
/// no room, in which case the kernel runs the program again for the same task.
#[inline(always)]
pub fn output<T>(context: *mut c_void, value: &T, bytes: usize) -> Option<()> {
    // SAFETY: the context starts with a pointer to `bpf_iter_meta`, which starts with the
    // `seq_file`. The verifier checks the size.
    let status = unsafe {
        let file = context.cast::<*const u64>().read().read();
        bpf_seq_write(file as _, (&raw const *value).cast(), bytes as u32)
    };
    (status == 0).then_some(())
}
