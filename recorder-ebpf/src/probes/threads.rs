//! The hooks that keep the table of calls up to date as threads switch, fork, exec and exit.

use core::hint::black_box;

use recorder_common::calls::{Caller, Ending, Slot, origin};

use super::members::forked_process;
use super::survey::ids_of;
use crate::calls::{CALLERS, call, caller, check_call, control, end_call, slots};
use crate::fetch::{current, now};

/// On `sched_switch`. Checks the outgoing thread's calls, so that its wait is not counted in a call
/// that is over. The incoming thread could not leave its calls while it waited, so they are still
/// going on now.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn switch_thread(arguments: *const u64) -> u32 {
    // SAFETY: the tracepoint's third argument is the next task.
    let next = unsafe { arguments.add(2).read() };
    for slot in slots() {
        switch_slot(slot.0, next);
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn switch_slot(slot: u64, next: u64) -> u64 {
    check_call(slot, 0);
    if let Some(next) = call(next, Slot(slot)) {
        next.last_seen = now();
    }
    black_box(0)
}

/// On `sched_process_fork`. A new process has a copy of its parent's stack, and so is in the same
/// calls.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn fork_thread(arguments: *const u64) -> u32 {
    // SAFETY: the tracepoint's second argument is the child.
    let child = unsafe { arguments.add(1).read() };
    for slot in slots() {
        inherit_call(slot.0, child);
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn inherit_call(slot: u64, child: u64) -> u64 {
    if check_call(slot, 0) != 0
        && forked_process(child).is_some()
        && let ids = ids_of(child)
        && let (Some(control), Some(parent)) = (control(), call(current(), Slot(slot)))
    {
        let time = now();
        let inherited = Caller {
            pid: (ids >> 32) as u32,
            tid: ids as u32,
            start: time,
            last_seen: time,
            origin: parent.origin.max(origin::PARENT),
            announced: 0,
            is_counted: control.is_counting as u16,
            is_changing: 0,
            ..*parent
        };
        control.has_found_calls = 1;
        let _ = CALLERS.insert(child + Slot::found(Slot(slot).subject()).0, inherited, 0);
    }
    black_box(0)
}

/// On `sched_process_exec`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn exec_thread(_: *const u64) -> u32 {
    for slot in slots() {
        forget_slot(slot.0);
    }
    0
}

/// On `sched_process_exit`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn exit_thread(_: *const u64) -> u32 {
    for slot in slots() {
        forget_slot(slot.0);
    }
    0
}

/// Ends the running thread's call, and removes its entry, since its program has ended.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn forget_slot(slot: u64) -> u64 {
    if caller(current(), Slot(slot)).is_some() {
        end_call(slot, Ending::ThreadExited as u64);
        let _ = CALLERS.remove(current() + slot);
        crate::labels::new_call::forget(Slot(slot));
    }
    black_box(0)
}
