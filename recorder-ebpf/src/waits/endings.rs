//! Asks the filter about a wait, and reports it. Userspace attaches one of these programs.

use core::ffi::c_void;

use aya_ebpf::helpers::bpf_get_current_uid_gid;
use recorder_common::kernel::CpuState;
use recorder_common::program::Verdict;
use recorder_common::waits::{Thread, fate, kind};

use super::kernel::cgroup_of;
use super::switches::{arrive, lose_pending};
use super::threads::thread;
use super::{Hook, argument, control, locate, this_cpu};
use crate::decide::{decide, scratch, settings};
use crate::emit::{STATES, count_drop, count_loss, emit, relay, send_stack, signal_miss};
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
    let (cpu, task) = (this_cpu()?, current());
    // Some kernels run no program at a switch away from certain tasks.
    if cpu.arrival != task {
        lose_pending(cpu);
        arrive(cpu, task, 0);
    }
    let cpu = this_cpu().filter(|cpu| cpu.is_pending != 0)?;
    cpu.is_resuming = 1;
    let settings = settings();
    locate(&mut cpu.ended, settings);
    let hook = Hook { context, wait: &cpu.ended };
    let verdict = decide::<true>(hook, settings)?;
    emit::<true>(hook, verdict, settings, STATES.get_ptr_mut(fetch::cpu())?);
    let cpu = this_cpu()?;
    (cpu.is_pending, cpu.is_resuming) = (0, 0);
    Some(())
}

/// On `sched_switch`, after the program that keeps the table, where there is neither of those.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn without_resume(context: *mut c_void) -> u32 {
    if let Some(state) = STATES.get_ptr_mut(fetch::cpu()) {
        send_end(context, state);
        if let Some(fate) = send_beginning(context)
            && let Some(thread) = thread(argument(context, 1))
        {
            thread.fate = fate;
        }
    }
    0
}

#[inline(always)]
fn send_end(context: *mut c_void, state: *mut CpuState) -> Option<()> {
    let cpu = this_cpu().filter(|cpu| cpu.is_pending != 0)?;
    (cpu.is_pending, cpu.ended.kind) = (0, kind::END);
    match cpu.fate as u16 {
        fate::DROPPED => count_drop(state, cpu.ended.period),
        fate::SENT if relay(Hook { context, wait: &cpu.ended }) => {}
        _ => count_loss(state, cpu.ended.period),
    }
    Some(())
}

/// Returns its fate.
#[inline(always)]
fn send_beginning(context: *mut c_void) -> Option<u16> {
    let (settings, task) = (settings(), argument(context, 1));
    let &mut Thread { since: since @ 1.., state, .. } = thread(task)? else { return None };
    let wait =
        &mut this_cpu().filter(|_| control().is_some_and(|it| it.sends_beginnings != 0))?.other;
    (wait.kind, wait.task, wait.since, wait.state) = (kind::BEGINNING, task, since, state);
    let owner = bpf_get_current_uid_gid();
    (wait.uid, wait.gid, wait.cgroup) = (owner as u32, (owner >> 32) as u32, cgroup_of(task));
    locate(wait, settings);
    let hook = Hook { context, wait };
    if let Verdict::Drop = decide::<true>(hook, settings)? {
        return Some(fate::DROPPED);
    }
    let state = STATES.get_ptr_mut(fetch::cpu())?;
    if scratch()?.saw_unknown != 0 {
        signal_miss(state);
    }
    Some(if send_stack(hook, settings, state) && relay(hook) { fate::SENT } else { fate::LOST })
}
