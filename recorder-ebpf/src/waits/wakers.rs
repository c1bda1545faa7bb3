//! Sends the stack of a waker: a thread that ends another's wait. The stack is sent before the wait
//! has a verdict, and userspace pairs the two.

use core::ffi::c_void;

use recorder_common::waits::{State, kind};

use super::kernel::tid_of;
use super::switches::is_too_short;
use super::threads::{Task, thread};
use super::{Hook, control, set_ip_of_running, task_argument, this_cpu, wait_settings};
use crate::decide::{scratch, settings};
use crate::emit::{STATES, count_loss, relay, send_stack};
use crate::fetch::{self, now};

/// A waker is sent unless its wait is too short for the filter even at this many times its length.
/// The wait goes on until the thread has a CPU. And even if it is dropped, the thread may go on to
/// wake another, a part of whose wait is then put down to this waker.
const LENGTH_FACTOR: u64 = 10;

/// On `sched_waking`, which runs in the waker.
#[unsafe(no_mangle)]
#[cfg_attr(feature = "portable", unsafe(link_section = "raw_tp"))]
#[cfg_attr(not(feature = "portable"), unsafe(link_section = "tp_btf"))]
fn wake(context: *mut c_void) -> u32 {
    on_wake(context);
    0
}

#[inline(always)]
fn on_wake(context: *mut c_void) -> Option<()> {
    let task = task_argument(context, 0, this_cpu()?);
    let woken = thread(task).filter(|it| it.since != 0 && it.state != State::Preempted as u32)?;
    let wait = &mut this_cpu()?.other;
    wait.measure(woken, control()?, 0..now())?;
    if is_too_short(LENGTH_FACTOR * wait.length) {
        return None;
    }
    let is_in_target = thread(Task::current()).is_some_and(|waker| waker.is_outside == 0);
    wait.kind = if is_in_target { kind::WAKING } else { kind::WAKING_FROM_OUTSIDE };
    wait.woken = tid_of(task.address) as u32;
    let (settings, cpu) = (settings(), this_cpu()?);
    let state = STATES.get_ptr_mut(wait_settings().possible_cpus as u32 + fetch::cpu())?;
    set_ip_of_running(&mut cpu.other, settings);
    let hook = Hook { context, wait: &cpu.other };
    let is_nested = cpu.is_resuming != 0 && settings.copies_stacks != 0;
    if !is_nested && settings.copies_stacks != 0 {
        scratch()?.extent.is_known = 0;
    }
    if is_nested || !(send_stack(hook, settings, state) && relay(hook)) {
        count_loss(state, 0);
    }
    Some(())
}
