//! Evaluates the filter on a wait, and reports the wait. Userspace attaches one of these three
//! programs: a resume hook, which runs in a thread that has just got a CPU, or the fallback.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::helpers::bpf_get_current_uid_gid;
use aya_ebpf::helpers::generated::bpf_get_prandom_u32;
use recorder_common::kernel::CpuState;
use recorder_common::names::mix;
use recorder_common::program::Verdict;
use recorder_common::wait_sampling::stratum;
use recorder_common::waits::{Thread, WaitCpu, kind, stack_outcome};

use super::kernel::cgroup_of;
use super::switches::{count_pending_as_lost, switch_in};
use super::threads::{Task, thread};
use super::{Hook, control, set_ip_of_running, this_cpu, wait_settings};
use crate::calls::stack_pointer;
use crate::decide::{decide, scratch, settings};
use crate::emit::{
    STATES, count_drop, count_loss, emit, relay, relay_with_labels, send_stack, signal_miss,
};
use crate::fetch::{self, current};

/// On `sched_exit_tp`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn resume(context: *mut c_void) -> u32 {
    on_resume(context);
    0
}

/// On `finish_task_switch`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "kprobe")]
fn resume_probed(context: *mut c_void) -> u32 {
    on_resume(context);
    0
}

#[inline(always)]
fn on_resume(context: *mut c_void) -> Option<()> {
    let cpu = this_cpu()?;
    // Some kernels run no program at a switch away from certain tasks, so this switch was missed.
    if cpu.last_incoming != current() {
        count_pending_as_lost(cpu);
        switch_in(cpu, Task::current(), 0);
    }
    let cpu = this_cpu().filter(|cpu| cpu.is_pending != 0)?;
    cpu.is_resuming = 1;
    let settings = settings();
    set_ip_of_running(&mut cpu.ended, settings);
    let hook = Hook { context, wait: &cpu.ended };
    let verdict = decide::<true>(hook, settings)?;
    if verdict == Verdict::Drop || weigh_wait() != 0 {
        emit::<true>(hook, verdict, settings, STATES.get_ptr_mut(fetch::cpu())?);
    }
    let cpu = this_cpu()?;
    (cpu.is_pending, cpu.is_resuming) = (0, 0);
    Some(())
}

/// Samples the wait that has ended, if waits come too fast. Returns 0 if it is not kept, and
/// otherwise makes its weight its period.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weigh_wait() -> u64 {
    let limits = &wait_settings().sampling;
    let Some(WaitCpu { ended, ended_bucket, sampler, .. }) =
        this_cpu().filter(|_| limits.gap_ns != 0)
    else {
        return black_box(1);
    };
    // The last piece of a long wait is kept like the others.
    if ended.period < ended.length {
        return 1;
    }
    let stratum = || stratum(mix(ended.ip, stack_pointer()), *ended_bucket);
    // SAFETY: the helper has no preconditions.
    let random = || unsafe { bpf_get_prandom_u32() };
    ended.period = sampler.weigh(limits, [ended.time, ended.length], stratum, random);
    ended.period
}

/// The fallback for kernels with no resume hook. It runs on `sched_switch`, after the program that
/// keeps the table of threads.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn without_resume(context: *mut c_void) -> u32 {
    if let Some(state) = STATES.get_ptr_mut(fetch::cpu()) {
        send_end(context, state);
        if let Some(stack_outcome) = send_beginning(context)
            && let Some(thread) = thread(Task::current())
        {
            thread.stack_outcome = stack_outcome;
        }
    }
    0
}

#[inline(always)]
fn send_end(context: *mut c_void, state: *mut CpuState) -> Option<()> {
    let cpu = this_cpu().filter(|cpu| cpu.is_pending != 0)?;
    (cpu.is_pending, cpu.ended.kind) = (0, kind::END);
    match cpu.stack_outcome as u16 {
        stack_outcome::DROPPED => count_drop(state, cpu.ended.period),
        stack_outcome::SENT if relay(Hook { context, wait: &cpu.ended }) => {}
        _ => count_loss(state, cpu.ended.period),
    }
    Some(())
}

/// Sends the stack of the outgoing thread, unless the filter drops its wait. Returns one of
/// [`stack_outcome`].
#[inline(always)]
fn send_beginning(context: *mut c_void) -> Option<u16> {
    let (settings, task) = (settings(), current());
    let &mut Thread { since: since @ 1.., state, .. } = thread(Task::current())? else {
        return None;
    };
    let wait =
        &mut this_cpu().filter(|_| control().is_some_and(|it| it.sends_beginnings != 0))?.other;
    (wait.kind, wait.task, wait.since, wait.state) = (kind::BEGINNING, task, since, state);
    let owner = bpf_get_current_uid_gid();
    (wait.uid, wait.gid, wait.cgroup) = (owner as u32, (owner >> 32) as u32, cgroup_of(task));
    set_ip_of_running(wait, settings);
    let hook = Hook { context, wait };
    if let Verdict::Drop = decide::<true>(hook, settings)? {
        return Some(stack_outcome::DROPPED);
    }
    let state = STATES.get_ptr_mut(fetch::cpu())?;
    if scratch()?.missed_name != 0 {
        signal_miss(state);
    }
    Some(if send_stack(hook, settings, state) && relay_with_labels(hook) {
        stack_outcome::SENT
    } else {
        stack_outcome::LOST
    })
}
