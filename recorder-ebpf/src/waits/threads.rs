//! The table of the target's threads. Every switch on the machine looks two tasks up in it, so most
//! entries lie in an array, and only those whose place there was taken lie in a hash map.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use recorder_common::waits::{SEATS, Seat, Thread, seat_number};

use super::control;

#[map]
static THREAD_SEATS: Array<Seat> = Array::with_max_entries(SEATS, 0);

/// By task, the threads without a seat. By number, a claim on each seat that is taken: Linux 5.10
/// has no instruction that could give a seat to just one of two CPUs.
#[map]
static THREADS: HashMap<u64, Thread> = HashMap::with_max_entries(1, 0);

/// The lookup cannot fail.
#[inline(always)]
fn seat(task: u64) -> Option<&'static mut Seat> {
    // SAFETY: it holds only numbers, and belongs to the task that has claimed it.
    THREAD_SEATS.get_ptr_mut(seat_number(task)).map(|seat| unsafe { &mut *seat })
}

#[inline(always)]
pub fn thread(task: u64) -> Option<&'static mut Thread> {
    let seat = seat(task)?;
    if seat.task == task {
        return Some(&mut seat.thread);
    } else if seat.was_contested == 0 {
        return None;
    }
    // SAFETY: the map is allocated in advance, so an entry stays memory of its kind.
    THREADS.get_ptr_mut(task).map(|thread| unsafe { &mut *thread })
}

/// An entry that the task has already is made afresh.
#[inline(always)]
pub fn add_thread(task: u64) -> Option<&'static mut Thread> {
    let (seat, fresh) = (seat(task)?, Thread::default());
    let claim = u64::from(seat_number(task));
    if seat.task == task || THREADS.insert(claim, fresh, BPF_NOEXIST.into()).is_ok() {
        (seat.thread, seat.task) = (fresh, task);
        return Some(&mut seat.thread);
    }
    seat.was_contested = 1;
    if THREADS.insert(task, fresh, 0).is_err() {
        control()?.untracked += 1;
    }
    thread(task)
}

#[inline(always)]
pub fn remove_thread(task: u64) {
    let Some(seat) = seat(task) else { return };
    if seat.was_contested != 0 {
        let _ = THREADS.remove(task);
    }
    if seat.task == task {
        seat.task = 0;
        let _ = THREADS.remove(u64::from(seat_number(task)));
    }
}
