//! The table of the target's threads. Every context switch on the machine looks up two tasks in it.
//! So most entries lie in an array, and only those whose slot there was taken lie in a hash map.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use recorder_common::waits::{THREAD_SLOTS, Thread, ThreadSlot, slot_index};

use super::control;

/// The array part of the table.
#[map]
static THREAD_SEATS: Array<ThreadSlot> = Array::with_max_entries(THREAD_SLOTS, 0);

/// Holds two kinds of entries. Keyed by task: the threads whose slot was taken. Keyed by slot
/// index: a claim on each slot in use, since Linux 5.10 has no atomic instruction that could give a
/// slot to just one of two CPUs.
#[map]
static THREADS: HashMap<u64, Thread> = HashMap::with_max_entries(1, 0);

/// The lookup cannot fail.
#[inline(always)]
fn slot(task: u64) -> Option<&'static mut ThreadSlot> {
    // SAFETY: the slot holds only numbers, and belongs to the task that has claimed it.
    THREAD_SEATS.get_ptr_mut(slot_index(task)).map(|slot| unsafe { &mut *slot })
}

#[inline(always)]
pub fn thread(task: u64) -> Option<&'static mut Thread> {
    let slot = slot(task)?;
    if slot.task == task {
        return Some(&mut slot.thread);
    } else if slot.had_collision == 0 {
        return None;
    }
    // SAFETY: the map is preallocated, so an entry's memory always holds a `Thread`.
    THREADS.get_ptr_mut(task).map(|thread| unsafe { &mut *thread })
}

/// Adds an entry for the task. If the task already has one, it is reset.
#[inline(always)]
pub fn add_thread(task: u64) -> Option<&'static mut Thread> {
    let (slot, fresh) = (slot(task)?, Thread::default());
    let claim = u64::from(slot_index(task));
    if slot.task == task || THREADS.insert(claim, fresh, BPF_NOEXIST.into()).is_ok() {
        (slot.thread, slot.task) = (fresh, task);
        return Some(&mut slot.thread);
    }
    slot.had_collision = 1;
    if THREADS.insert(task, fresh, 0).is_err() {
        control()?.untracked += 1;
    }
    thread(task)
}

#[inline(always)]
pub fn remove_thread(task: u64) {
    let Some(slot) = slot(task) else { return };
    if slot.had_collision != 0 {
        let _ = THREADS.remove(task);
    }
    if slot.task == task {
        slot.task = 0;
        let _ = THREADS.remove(u64::from(slot_index(task)));
    }
}
