//! The programs that make samples of allocations, and report the frees of their blocks.
//!
//! They run on the USDT probes of a `sampler`, which has chosen the blocks, or else on every call of
//! the `allocator` itself.

/// Defines a program for the probes of single processes, and one for shared probes.
macro_rules! programs {
    ($($own:ident, $shared:ident => $on_hit:expr;)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(link_section = "uprobe")]
        fn $own(context: *mut core::ffi::c_void) -> u32 {
            ($on_hit)(context, false);
            0
        }

        #[unsafe(no_mangle)]
        #[unsafe(link_section = "uprobe")]
        fn $shared(context: *mut core::ffi::c_void) -> u32 {
            ($on_hit)(context, true);
            0
        }
    )*};
}

mod allocator;
mod sampler;

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_RB_AVAIL_DATA, BPF_RB_NO_WAKEUP};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use recorder_common::allocations::{
    Allocation, AllocationSettings, AllocationState, FREE_RING_BYTES, Free,
};
use recorder_common::field::{Field, Values};
use recorder_common::kernel::Settings;
use recorder_common::probes::ProbeControl;
use zerocopy::IntoBytes;

use super::event::take_sample;
use super::probe_settings;
use crate::any_task::{namespace_level, read};
use crate::calls::add;
use crate::decide::settings;
use crate::emit::{STATES, signal_miss};
use crate::source::Source;
use crate::{fetch, task};

// The loader replaces it.
#[unsafe(no_mangle)]
static ALLOCATION_SETTINGS: AllocationSettings =
    AllocationSettings { interval: 0, follows_frees: 0, namespace_inode: 0 };

#[map]
static ALLOCATION_STATE: Array<AllocationState> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
static FREES: RingBuf = RingBuf::with_byte_size(1, 0);

#[inline(always)]
fn allocation_settings() -> &'static AllocationSettings {
    black_box(&ALLOCATION_SETTINGS)
}

/// The lookup cannot fail.
#[inline(always)]
fn allocation_state() -> Option<&'static mut AllocationState> {
    // SAFETY: the entry holds only numbers, which programs change by `add` or by a single store.
    ALLOCATION_STATE.get_ptr_mut(0).map(|state| unsafe { &mut *state })
}

/// The running thread's register of this index in `pt_regs`.
#[inline(always)]
fn register(x86_64: u64, aarch64: u64) -> u64 {
    let settings = settings();
    let registers = task::user_registers(settings, task::current());
    task::member::<u64>(registers, 8 * settings.architecture.choose(x86_64, aarch64))
}

/// Returns whether the allocation counts, since sampling is on for this CPU.
#[inline(always)]
fn sample(context: *mut c_void, control: &ProbeControl, allocation: &Allocation) -> bool {
    let Some(state) = STATES.get_ptr_mut(fetch::cpu()) else { return false };
    // SAFETY: the state belongs to this CPU.
    let is_sampled = unsafe { (*state).rank != 0 } && control.is_on != 0;
    if is_sampled {
        take_sample(Sampled { context, allocation }, state);
    }
    is_sampled
}

/// The running process's pid as the recorder sees it, even in a pid namespace below the recorder's.
#[inline(always)]
fn own_pid() -> u64 {
    if let Some((pid, _)) = fetch::task_ids(settings()) {
        return pid.into();
    }
    let layout = &probe_settings().pids;
    let leader = read::<u64>(fetch::current() + layout.leader);
    let numbers = read::<u64>(leader + layout.own_pid) + layout.numbers;
    let levels = namespace_level(layout, leader);
    let is_ours = |&number: &u64| {
        let namespace = read::<u64>(number + 8);
        read::<u32>(namespace + allocation_settings().namespace_inode)
            == settings().pid_namespace[1]
    };
    let outer = (0..32).take_while(|&level| black_box(level) < levels);
    outer.map(|level| numbers + level * layout.number_bytes).find(is_ours).map_or(0, read::<u32>)
}

/// It is sent even while sampling is off, since the block may have been sampled before.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_free(address: u64) -> u64 {
    let free = Free { pid: own_pid(), time: fetch::now(), address };
    if FREES.output::<Free>(free, BPF_RB_NO_WAKEUP.into()).is_err()
        && let Some(state) = allocation_state()
    {
        add(&mut state.lost_frees, 1);
    }
    if FREES.query(BPF_RB_AVAIL_DATA.into()) > u64::from(FREE_RING_BYTES / 8)
        && let Some(state) = STATES.get_ptr_mut(fetch::cpu())
    {
        signal_miss(state);
    }
    black_box(0)
}

#[derive(Clone, Copy)]
struct Sampled<'a> {
    context: *mut c_void,
    allocation: &'a Allocation,
}

impl Source for Sampled<'_> {
    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.context
    }

    #[inline(always)]
    fn ip(self) -> u64 {
        self.allocation.caller
    }

    #[inline(always)]
    fn in_user_space(self) -> bool {
        true
    }

    #[inline(always)]
    fn period(self) -> u64 {
        self.allocation.weight
    }

    #[inline(always)]
    fn addr(self) -> u64 {
        self.allocation.address
    }

    #[inline(always)]
    fn with_raw<T>(self, take: impl FnOnce(&[u8]) -> T) -> T {
        take(self.allocation.as_bytes())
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
    fn may_be_merged(self) -> bool {
        false
    }

    #[inline(always)]
    fn fill_in(self, _: &Settings, values: &mut Values) {
        values.set(Field::Ip, self.ip());
        values.set(Field::Mode, 2);
        values.set(Field::Period, self.period());
        values.set(Field::Addr, self.addr());
        values.set(Field::Size, self.allocation.size);
        values.set(Field::Wait, 0);
        values.set(Field::State, 0);
    }
}
