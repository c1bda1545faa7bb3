//! Keeps the table of threads up to date at context switches and forks. These programs run for
//! every task of the machine, so for a task that is not in the table they do only a lookup.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use recorder_common::lengths::{BUCKETS, bucket_of};
use recorder_common::waits::{ALREADY_WAITING, State, Thread, WaitCpu, stack_outcome};

use super::kernel::is_outside;
use super::threads::{add_thread, remove_thread, thread};
use super::{argument, control, this_cpu, wait_settings};
use crate::emit::{STATES, count_drop, count_loss};
use crate::fetch::{self, now};
use crate::task;

/// On `sched_switch`, from Linux 5.18 on.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn switch(context: *mut c_void) -> u32 {
    on_switch(context, || argument(context, 3));
    0
}

/// On `sched_switch` before Linux 5.18, where the tracepoint has no argument for the state.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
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
    let (mut time, task) = (0, argument(context, 1));
    if let Some(thread) = outgoing_thread(task) {
        let is_preempted = argument(context, 0) as u8 != 0;
        time = now();
        // No hook saw the thread resume, so all that is known is that its last wait is over by now.
        if thread.since > ALREADY_WAITING {
            end_wait(cpu, task, thread, time);
            count_pending_as_lost(cpu);
        }
        thread.state = if is_preempted { State::Preempted } else { State::of_task(state()) } as u32;
        (thread.since, thread.stack_outcome) = (time, stack_outcome::SENT);
    }
    switch_in(cpu, argument(context, 2), time)
}

/// Ends the wait of the task that is switched in on this CPU. `time` is 0 if the clock is yet to be
/// read.
#[inline(always)]
pub fn switch_in(cpu: &mut WaitCpu, task: u64, time: u64) -> Option<()> {
    cpu.last_incoming = task;
    let thread = thread(task).filter(|thread| thread.since != 0)?;
    end_wait(cpu, task, thread, if time == 0 { now() } else { time });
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
fn outgoing_thread(task: u64) -> Option<&'static mut Thread> {
    let (layout, known) = (wait_settings(), thread(task));
    // An idle task has pid 0, and is not timed.
    if known.is_none() && (layout.follows_everyone == 0 || bpf_get_current_pid_tgid() == 0) {
        return None;
    }
    if task::member::<u32>(task::current(), layout.exit_state) != 0 {
        remove_thread(task);
        return None;
    }
    let thread = known.or_else(|| add_thread(task))?;
    let awaits_exec = thread.awaited_exec != 0
        && thread.awaited_exec == task::member::<u64>(task::current(), layout.exec_count) + 1;
    (!awaits_exec && !is_outside(thread, task)).then_some(thread)
}

#[inline(always)]
fn end_wait(cpu: &mut WaitCpu, task: u64, thread: &Thread, time: u64) -> Option<()> {
    let state = STATES.get_ptr_mut(fetch::cpu())?;
    // SAFETY: the state belongs to this CPU.
    let is_sampled = unsafe { (*state).rank != 0 };
    cpu.ended.measure(thread, control()?, time).filter(|()| is_sampled)?;
    if cpu.ended.length < wait_settings().least_kept_ns && is_too_short_now(cpu.ended.length) {
        count_drop(state, cpu.ended.period);
    } else {
        (cpu.ended.task, cpu.stack_outcome, cpu.is_pending) =
            (task, thread.stack_outcome.into(), 1);
    }
    count_length();
    Some(())
}

/// Checks a changeable filter's current threshold, which the settings cannot hold. Always true for
/// a fixed filter.
#[inline(always)]
fn is_too_short_now(length: u64) -> bool {
    crate::live::filter().is_none_or(|it| it.version % 2 == 0 && length < it.contents.least_kept_ns)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_length() -> u64 {
    if let Some(cpu) = this_cpu()
        && let bucket @ ..BUCKETS = black_box(bucket_of(cpu.ended.length))
    {
        cpu.lengths[bucket][0] += 1;
        cpu.lengths[bucket][1] += cpu.ended.period;
    }
    black_box(0)
}

/// On `sched_process_fork`. A new thread starts by waiting for a CPU.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn fork(context: *mut c_void) -> u32 {
    let (layout, child) = (wait_settings(), argument(context, 1));
    let is_followed = layout.follows_everyone != 0
        || layout.follows_children != 0 && thread(argument(context, 0)).is_some();
    if !is_followed {
        // The child may reuse the address of a thread that was added to the table as it exited.
        remove_thread(child);
    } else if let Some(thread) = add_thread(child)
        && !is_outside(thread, child)
        // Without a resume hook, nothing could send the stack of this wait.
        && control().is_some_and(|control| control.sends_beginnings == 0)
    {
        (thread.since, thread.state) = (now(), State::Preempted as u32);
    }
    0
}
