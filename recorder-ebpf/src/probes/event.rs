//! The program for a probe that is used as an event: it makes a sample of each hit.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use recorder_common::field::{Field, Values};
use recorder_common::kernel::{CpuState, Settings};
use zerocopy::IntoBytes;

use super::cost::Charge;
use super::{accept_hit, cookie};
use crate::calls::add;
use crate::decide::{decide, settings};
use crate::emit::{STATES, count_loss, emit};
use crate::source::Source;
use crate::{fetch, task};

/// How many runs of the program are under way on this CPU. A uprobe's program can be preempted, but
/// the scratch has room for only one run.
#[map]
static RUNS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
fn sample_hit(context: *mut c_void) -> u32 {
    on_hit(Hit { context }, false);
    0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
fn shared_sample_hit(context: *mut c_void) -> u32 {
    on_hit(Hit { context }, true);
    0
}

#[inline(always)]
fn on_hit(hit: Hit, is_shared: bool) -> Option<()> {
    let control = accept_hit(is_shared)?;
    let state = STATES.get_ptr_mut(fetch::cpu())?;
    // SAFETY: the state belongs to this CPU.
    let is_sampled = unsafe { (*state).rank != 0 } && control.is_on != 0;
    let charge = Charge::begin(control, cookie(hit.context, control.cookie_of_others))?;
    if is_sampled {
        take_sample(hit, state);
    }
    charge.finish(is_sampled);
    Some(())
}

/// `hit` must be in user space.
#[inline(always)]
pub fn take_sample(hit: impl Source, state: *mut CpuState) -> Option<()> {
    // SAFETY: the count belongs to this CPU, and is changed by `add` alone.
    let runs = unsafe { &mut *RUNS.get_ptr_mut(0)? };
    add(runs, 1);
    if *black_box(&*runs) != 1 {
        count_loss(state, hit.period());
    } else if let Some(verdict) = decide::<true>(hit, settings()) {
        emit::<true>(hit, verdict, settings(), state);
    }
    add(runs, u64::MAX);
    Some(())
}

#[derive(Clone, Copy)]
struct Hit {
    context: *mut c_void,
}

impl Source for Hit {
    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.context
    }

    #[inline(always)]
    fn ip(self) -> u64 {
        let settings = settings();
        let registers = task::user_registers(settings, task::current());
        task::member::<u64>(registers, settings.architecture.choose(128, 256))
    }

    #[inline(always)]
    fn in_user_space(self) -> bool {
        true
    }

    #[inline(always)]
    fn period(self) -> u64 {
        1
    }

    #[inline(always)]
    fn addr(self) -> u64 {
        0
    }

    #[inline(always)]
    fn with_raw<T>(self, take: impl FnOnce(&[u8]) -> T) -> T {
        take([self.period(), self.addr()].as_bytes())
    }

    #[inline(always)]
    fn has_kernel_frames(self) -> bool {
        false
    }

    #[inline(always)]
    fn state(self) -> u64 {
        0
    }

    #[inline(always)]
    fn site(self) -> u64 {
        super::site_key(cookie(self.context, 0))
    }

    #[inline(always)]
    fn may_be_merged(self) -> bool {
        true
    }

    #[inline(always)]
    fn fill_in(self, _: &Settings, values: &mut Values) {
        values.set(Field::Ip, self.ip());
        values.set(Field::Mode, 2);
        values.set(Field::Period, 1);
        values.set(Field::Wait, 0);
        values.set(Field::State, 0);
    }
}
