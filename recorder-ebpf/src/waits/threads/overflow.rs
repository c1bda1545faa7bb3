//! Keeps a thread's entry with its task, so that there is room for any number of threads.

use core::ptr::{null, null_mut};

use aya_ebpf::bindings::bpf_map_type::BPF_MAP_TYPE_TASK_STORAGE;
use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_LOCAL_STORAGE_GET_F_CREATE};
use aya_ebpf::helpers::generated::bpf_task_storage_get;
use recorder_common::waits::Thread;

use super::Task;

/// The definition of a map in BTF, which gives each number as the length of an array. aya has no
/// type for task storage.
#[repr(C)]
struct TaskStorage {
    r#type: *const [i32; BPF_MAP_TYPE_TASK_STORAGE as usize],
    map_flags: *const [i32; BPF_F_NO_PREALLOC as usize],
    key: *const i32,
    value: *const Thread,
}

// SAFETY: the pointers are never read.
unsafe impl Sync for TaskStorage {}

#[unsafe(no_mangle)]
#[unsafe(link_section = ".maps")]
static THREADS: TaskStorage =
    TaskStorage { r#type: null(), map_flags: null(), key: null(), value: null() };

#[inline(always)]
fn get(task: Task, flags: u64) -> Option<&'static mut Thread> {
    let map = (&raw const THREADS).cast_mut().cast();
    // SAFETY: the verifier checks the map and the task. A new entry is all zeros.
    unsafe {
        bpf_task_storage_get(map, task.typed as _, null_mut(), flags).cast::<Thread>().as_mut()
    }
}

#[inline(always)]
pub fn find(task: Task) -> Option<&'static mut Thread> {
    get(task, 0)
}

#[inline(always)]
pub fn add(task: Task) -> Option<&'static mut Thread> {
    get(task, BPF_LOCAL_STORAGE_GET_F_CREATE.into())
}

/// The kernel frees the entry together with its task.
#[inline(always)]
pub fn remove(_: Task) {}
