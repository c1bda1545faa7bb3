//! Keeps the table of threads up to date at context switches and forks. These programs run for
//! every task of the machine, so for a task that is not in the table they do only a lookup.

use core::ffi::c_void;
use core::hint::black_box;

use recorder_common::lengths::{BUCKETS, bucket_of};
use recorder_common::waits::{ALREADY_WAITING, State, Thread, WaitCpu, stack_outcome};

use super::kernel::is_outside;
use super::threads::{Task, add_thread, remove_thread, thread};
use super::{argument, control, task_argument, this_cpu, wait_settings};
use crate::emit::{STATES, count_drop, count_loss};
use crate::fetch::{self, now};
use crate::task;

/// On `sched_switch`, from Linux 5.18 on.
#[unsafe(no_mangle)]
#[cfg_attr(feature = "portable", unsafe(link_section = "raw_tp"))]
#[cfg_attr(not(feature = "portable"), unsafe(link_section = "tp_btf"))]
fn switch(context: *mut c_void) -> u32 {
    on_switch(context, || argument(context, 3));
    0
}

/// On `sched_switch` before Linux 5.18, where the tracepoint has no argument for the state.
#[unsafe(no_mangle)]
#[cfg_attr(feature = "portable", unsafe(link_section = "raw_tp"))]
#[cfg_attr(not(feature = "portable"), unsafe(link_section = "tp_btf"))]
fn switch_without_state(context: *mut c_void) -> u32 {
    on_switch(context, || task::member::<u32>(task::current(), wait_settings().state));
    0
}

#[inline(always)]
fn on_switch(context: *mut c_void, state: impl FnOnce() -> u64) -> Option<()> {
    let cpu = this_cpu()?;
    // A wait is still pending if the resume hook did not run: the kernel skips a kprobe while a CPU
    // is inside a map system call.
    count_pending_as_lost(cpu);
    let (mut time, task) = (0, task_argument(context, 1, cpu));
    if let Some(thread) = outgoing_thread(task) {
        let is_preempted = argument(context, 0) as u8 != 0;
        time = now();
        // No hook saw the thread resume, so all that is known is that its last wait is over by now.
        if thread.since > ALREADY_WAITING {
            end_wait(cpu, task.address, thread, time);
            count_pending_as_lost(cpu);
        }
        thread.state = if is_preempted { State::Preempted } else { State::of_task(state()) } as u32;
        (thread.since, thread.stack_outcome) = (time, stack_outcome::SENT);
    }
    let incoming = task_argument(context, 2, cpu);
    switch_in(cpu, incoming, time)
}

/// Ends the wait of the task that is switched in on this CPU. `time` is 0 if the clock is yet to be
/// read.
#[inline(always)]
pub fn switch_in(cpu: &mut WaitCpu, task: Task, time: u64) -> Option<()> {
    cpu.last_incoming = task.address;
    let thread = thread(task).filter(|thread| thread.since != 0)?;
    end_wait(cpu, task.address, thread, if time == 0 { now() } else { time });
    thread.since = 0;
    Some(())
}

#[inline(always)]
pub fn count_pending_as_lost(cpu: &mut WaitCpu) {
    if cpu.is_pending != 0
        && let Some(state) = STATES.get_ptr_mut(fetch::cpu())
    {
        cpu.is_pending = 0;
        count_loss(state, cpu.ended.period);
    }
}

/// The entry of the task that is being switched out, if its wait is to be timed.
#[inline(always)]
fn outgoing_thread(task: Task) -> Option<&'static mut Thread> {
    let (layout, thread) = (wait_settings(), thread(task)?);
    if task::member::<u32>(task::current(), layout.exit_state) != 0 {
        remove_thread(task);
        return None;
    }
    let awaits_exec = thread.awaited_exec != 0
        && thread.awaited_exec == task::member::<u64>(task::current(), layout.exec_count) + 1;
    (!awaits_exec && !is_outside(thread, task.address)).then_some(thread)
}

#[inline(always)]
fn end_wait(cpu: &mut WaitCpu, task: u64, thread: &mut Thread, time: u64) -> Option<()> {
    // Userspace may claim a piece at any moment, so this is read only once.
    // SAFETY: it is a number in a map.
    let reported = unsafe { (&raw const thread.reported).read_volatile() };
    if reported > thread.since {
        thread.honoured = reported;
    }
    let state = STATES.get_ptr_mut(fetch::cpu())?;
    // SAFETY: the state belongs to this CPU.
    let is_sampled = unsafe { (*state).rank != 0 };
    cpu.ended.measure(thread, control()?, reported..time).filter(|()| is_sampled)?;
    if wait_settings().drops_early != 0 && is_too_short(cpu.ended.length) {
        count_drop(state, cpu.ended.period);
    } else {
        (cpu.ended.task, cpu.stack_outcome, cpu.is_pending) =
            (task, thread.stack_outcome.into(), 1);
    }
    count_length();
    Some(())
}

/// Whether the filter drops every wait of this length or less.
#[inline(always)]
pub fn is_too_short(length: u64) -> bool {
    length < wait_settings().least_kept_ns
        && crate::live::filter()
            .is_none_or(|it| it.version % 2 == 0 && length < it.contents.least_kept_ns)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_length() -> u64 {
    if let Some(cpu) = this_cpu()
        && let bucket @ ..BUCKETS = black_box(bucket_of(cpu.ended.length))
    {
        cpu.ended_bucket = bucket as u64;
        cpu.lengths[bucket][0] += 1;
        cpu.lengths[bucket][1] += cpu.ended.period;
    }
    black_box(0)
}

/// On `sched_process_fork`. A new thread starts by waiting for a CPU.
#[unsafe(no_mangle)]
#[cfg_attr(feature = "portable", unsafe(link_section = "raw_tp"))]
#[cfg_attr(not(feature = "portable"), unsafe(link_section = "tp_btf"))]
fn fork(context: *mut c_void) -> u32 {
    let Some(cpu) = this_cpu() else { return 0 };
    // This program can be interrupted by the others, so it does not share their scratch word.
    let (layout, child) = (wait_settings(), Task::new(argument(context, 1), &mut cpu.forked));
    let is_followed = layout.follows_everyone != 0
        || layout.follows_children != 0 && thread(Task::current()).is_some();
    if !is_followed {
        // The child may reuse the address of a thread that was added to the table as it exited.
        remove_thread(child);
    } else if let Some(thread) = add_thread(child)
        && !is_outside(thread, child.address)
        // Without a resume hook, nothing could send the stack of this wait.
        && control().is_some_and(|control| control.sends_beginnings == 0)
    {
        (thread.since, thread.state) = (now(), State::Preempted as u32);
    }
    0
}
