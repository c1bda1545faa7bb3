//! Sends the stack of a waker: a thread that ends another's wait. The stack is sent before the wait
//! has a verdict, and userspace pairs the two.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use recorder_common::field::{Field, Values};
use recorder_common::program::Verdict;
use recorder_common::waits::{State, kind};

use super::kernel::tid_of;
use super::threads::thread;
use super::{Hook, argument, control, set_ip_of_running, this_cpu, wait_settings};
use crate::decide::{Subject, evaluate, scratch, settings};
use crate::emit::{STATES, count_loss, relay, send_stack};
use crate::fetch;

/// The wakers' own `Values`. The scratch may be in use by a program that this one has interrupted.
#[map]
pub static WAKER_VALUES: PerCpuArray<Values> = PerCpuArray::with_max_entries(1, 0);

/// On `sched_waking`, which runs in the waker.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn wake(context: *mut c_void) -> u32 {
    on_wake(context);
    0
}

#[inline(always)]
fn on_wake(context: *mut c_void) -> Option<()> {
    let task = argument(context, 0);
    let thread = thread(task).filter(|it| it.since != 0 && it.state != State::Preempted as u32)?;
    let cpu = this_cpu()?;
    // SAFETY: the helper has no preconditions.
    cpu.other.measure(thread, control()?, unsafe { bpf_ktime_get_ns() })?;
    (cpu.other.kind, cpu.other.woken) = (kind::WAKING, tid_of(task) as u32);
    // The wait goes on until the thread has a CPU, so a wait of twice the length is tried too.
    if may_be_kept(cpu.other.length) == 0 && may_be_kept(2 * cpu.other.length) == 0 {
        return None;
    }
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

/// Returns 1 unless the filter is certain to drop the woken thread's wait if it has this length.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn may_be_kept(length: u64) -> u64 {
    let (Some(values), Some(cpu)) = (WAKER_VALUES.get_ptr_mut(0), this_cpu()) else { return 0 };
    // SAFETY: the entry belongs to this CPU, whose interrupts are off.
    let values = unsafe { &mut *values };
    values.forget();
    values.set(Field::Wait, length);
    values.set(Field::State, cpu.other.state.into());
    values.set(Field::Tid, cpu.other.woken.into());
    (evaluate(settings(), Subject::Waking, values, &mut 0) != Verdict::Drop).into()
}
