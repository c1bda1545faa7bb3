//! The table of the target's threads. Every context switch on the machine looks up two tasks in it.
//! So most entries lie in an array, and only those whose slot there was taken lie in the overflow,
//! which is slower to search.

#[cfg_attr(feature = "portable", path = "overflow_portable.rs")]
mod overflow;

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use recorder_common::waits::{THREAD_SLOTS, Thread, ThreadSlot, slot_index};

use super::control;
use crate::calls::add;
use crate::{fetch, task};

/// The array part of the table.
#[map]
static THREAD_SEATS: Array<ThreadSlot> = Array::with_max_entries(THREAD_SLOTS, 0);

/// The index of each slot that is in use, since Linux 5.10 has no atomic instruction that could give
/// a slot to just one of two CPUs.
#[map]
static CLAIMS: HashMap<u32, u8> = HashMap::with_max_entries(THREAD_SLOTS, 0);

/// A `task_struct`, in the two forms that the verifier tells apart.
#[derive(Clone, Copy)]
pub struct Task {
    /// A plain number, which can be hashed.
    pub address: u64,
    /// A pointer whose type the verifier knows, as task storage needs. Only the portable programs,
    /// which have no task storage, may have a plain number here.
    pub typed: u64,
}

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        Self { address: fetch::current(), typed: task::current() }
    }

    /// Storing a pointer in a map's `word` and reading it back makes it a plain number.
    #[inline(always)]
    pub fn new(typed: u64, word: &mut u64) -> Self {
        // SAFETY: it is a reference. The accesses are volatile only so that both are made.
        let address = unsafe {
            (&raw mut *word).write_volatile(typed);
            (&raw const *word).read_volatile()
        };
        Self { address, typed }
    }
}

/// The lookup cannot fail.
#[inline(always)]
fn slot(task: Task) -> Option<&'static mut ThreadSlot> {
    // SAFETY: the slot holds only numbers, and belongs to the task that has claimed it.
    THREAD_SEATS.get_ptr_mut(slot_index(task.address)).map(|slot| unsafe { &mut *slot })
}

#[inline(always)]
pub fn thread(task: Task) -> Option<&'static mut Thread> {
    let slot = slot(task)?;
    if slot.task == task.address {
        Some(&mut slot.thread)
    } else if slot.had_collision == 0 {
        None
    } else {
        overflow::find(task)
    }
}

/// Adds an entry for the task. If the task already has one, it is reset. It may allocate memory, so
/// it must not be called at a context switch.
#[inline(always)]
pub fn add_thread(task: Task) -> Option<&'static mut Thread> {
    let slot = slot(task)?;
    let claim = || CLAIMS.insert(slot_index(task.address), 0, BPF_NOEXIST.into()).is_ok();
    if slot.task == task.address || claim() {
        (slot.thread, slot.task) = (Thread::default(), task.address);
        return Some(&mut slot.thread);
    }
    slot.had_collision = 1;
    let added = overflow::add(task);
    if added.is_none() {
        add(&mut control()?.untracked, 1);
    }
    added
}

#[inline(always)]
pub fn remove_thread(task: Task) {
    let Some(slot) = slot(task) else { return };
    if slot.had_collision != 0 {
        overflow::remove(task);
    }
    if slot.task == task.address {
        slot.task = 0;
        let _ = CLAIMS.remove(slot_index(task.address));
    }
}
