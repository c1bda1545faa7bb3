//! The same functions as in `overflow.rs`, with a hash map of a fixed size.

use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use recorder_common::waits::Thread;

use super::Task;

#[map]
static THREADS_BY_ADDRESS: HashMap<u64, Thread> = HashMap::with_max_entries(1, 0);

#[inline(always)]
pub fn find(task: Task) -> Option<&'static mut Thread> {
    // SAFETY: the map is preallocated, so an entry's memory always holds a `Thread`.
    THREADS_BY_ADDRESS.get_ptr_mut(task.address).map(|thread| unsafe { &mut *thread })
}

#[inline(always)]
pub fn add(task: Task) -> Option<&'static mut Thread> {
    THREADS_BY_ADDRESS.insert(task.address, Thread::default(), 0).ok()?;
    find(task)
}

#[inline(always)]
pub fn remove(task: Task) {
    let _ = THREADS_BY_ADDRESS.remove(task.address);
}
