//! The programs for a process without a sampler, which run at every call of its allocator.
//!
//! A call is chosen at its entry, where its size is known, and sampled at its `ret`, where the block
//! is. If one of these functions calls another, the later entry replaces the earlier, so the block
//! counts once.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_get_prandom_u32;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, LruHashMap};
use recorder_common::allocations::{Allocation, is_sampled, weight};
use recorder_common::kernel::Architecture;
use recorder_common::probes::ProbeControl;

use super::{allocation_settings, allocation_state, register, sample, send_free};
use crate::calls::add;
use crate::decide::settings;
use crate::fetch::read_user_word;
use crate::probes::cost::Charge;
use crate::probes::{accept_hit, cookie, probe_control};

/// A chosen call that has yet to return.
struct Pending {
    size: u64,
    /// Where the function stores the block, or 0 if it returns it.
    out: u64,
    stack_pointer: u64,
    /// The function's first instruction.
    entry: u64,
}

/// By thread.
#[map]
static PENDING: LruHashMap<u64, Pending> = LruHashMap::with_max_entries(1, 0);

/// The process and the address of each sampled block that is not freed yet.
#[map]
static BLOCKS: HashMap<[u64; 2], u8> = HashMap::with_max_entries(1, 0);

/// The usual `vm.mmap_min_addr`.
const LOWEST_BLOCK: u64 = 1 << 16;
/// Above these bits, aarch64 may sign a return address.
const ADDRESS_BITS: u64 = (1 << 48) - 1;

programs! {
    enter_malloc, shared_enter_malloc => entry(|| _ = choose_call(argument(0), 0));
    enter_calloc, shared_enter_calloc =>
        entry(|| _ = choose_call(argument(0).wrapping_mul(argument(1)), 0));
    enter_memalign, shared_enter_memalign => entry(|| _ = choose_call(argument(1), 0));
    enter_posix_memalign, shared_enter_posix_memalign =>
        entry(|| _ = choose_call(argument(2), argument(0)));
    enter_realloc, shared_enter_realloc => entry(|| {
        release_block(argument(0));
        choose_call(argument(1), 0);
    });
    enter_free, shared_enter_free => entry(|| _ = release_block(argument(0)));
    leave_allocator, shared_leave_allocator => on_exit::<false>;
    clear_block, shared_clear_block => on_exit::<true>;
}

#[inline(always)]
fn argument(number: usize) -> u64 {
    register([14, 13, 12][number], number as u64)
}

#[inline(always)]
fn stack_pointer() -> u64 {
    register(19, 31)
}

/// A library's allocator is probed for single processes even while the event's other probes are
/// shared. If both kinds of probe fire, the second hit changes nothing.
#[inline(always)]
fn accept(is_shared: bool) -> Option<&'static ProbeControl> {
    if is_shared { accept_hit(true) } else { accept_hit(probe_control()?.is_shared != 0) }
}

#[inline(always)]
fn entry(work: impl Fn()) -> impl Fn(*mut c_void, bool) -> Option<()> {
    move |context, is_shared| {
        let control = accept(is_shared)?;
        let charge = Charge::begin(control, cookie(context, control.cookie_of_others))?;
        work();
        charge.finish(false);
        Some(())
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn choose_call(size: u64, out: u64) -> u64 {
    let thread = bpf_get_current_pid_tgid();
    let call = Pending { size, out, stack_pointer: stack_pointer(), entry: register(16, 32) };
    if let Some(earlier) = PENDING.get_ptr(thread) {
        // SAFETY: only this thread changes its entry.
        let earlier = unsafe { &*earlier };
        let has_returned = earlier.stack_pointer < call.stack_pointer
            || (earlier.stack_pointer, earlier.entry) == (call.stack_pointer, call.entry);
        if has_returned && let Some(state) = allocation_state() {
            add(&mut state.unseen_returns, 1);
        }
        let _ = PENDING.remove(thread);
    }
    // SAFETY: the helper has no preconditions.
    if is_sampled(size, allocation_settings().interval, unsafe { bpf_get_prandom_u32() }) {
        let _ = PENDING.insert(thread, call, 0);
    }
    black_box(0)
}

#[inline(always)]
fn key_of(block: u64) -> [u64; 2] {
    [bpf_get_current_pid_tgid() >> 32, block]
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn release_block(block: u64) -> u64 {
    let was_sampled =
        BLOCKS.get_ptr(key_of(block)).is_some() && BLOCKS.remove(key_of(block)).is_ok();
    if was_sampled || block != 0 && allocation_state().is_some_and(|it| it.sends_all_frees != 0) {
        send_free(block);
    }
    black_box(0)
}

#[inline(always)]
fn on_exit<const IS_JUMP: bool>(context: *mut c_void, is_shared: bool) -> Option<()> {
    let control = accept(is_shared)?;
    let charge = Charge::begin(control, cookie(context, control.cookie_of_ends))?;
    let mut allocation = Allocation { weight: 0, address: 0, size: 0, caller: 0 };
    let is_chosen = finish_call::<IS_JUMP>(&mut allocation).is_some();
    charge.finish(is_chosen && sample(context, control, &allocation));
    Some(())
}

/// 0 if the call has failed.
#[inline(always)]
fn returned_block(call: &Pending) -> Option<u64> {
    let result = register(10, 0);
    match call.out {
        0 => Some(result),
        out if result as u32 == 0 => read_user_word(out),
        _ => Some(0),
    }
}

/// glibc's `calloc` ends with a jump to `memset(block, 0, length)`. A jump to another allocating
/// function has no such arguments.
#[inline(always)]
fn cleared_block(call: &Pending) -> Option<u64> {
    let block = argument(0);
    (argument(1) as u32 == 0 && block != call.size && block >= LOWEST_BLOCK).then_some(block)
}

/// Describes the block that is being returned. `None` unless the call was chosen, and has succeeded.
#[inline(always)]
fn finish_call<const IS_JUMP: bool>(allocation: &mut Allocation) -> Option<()> {
    let thread = bpf_get_current_pid_tgid();
    // SAFETY: only this thread changes its entry.
    let call = unsafe { &*PENDING.get_ptr(thread)? };
    (call.stack_pointer == stack_pointer()).then_some(())?;
    let size = call.size;
    allocation.address = if IS_JUMP { cleared_block(call) } else { returned_block(call) }?;
    let _ = PENDING.remove(thread);
    (allocation.address != 0).then_some(())?;
    let return_address = match settings().architecture {
        Architecture::X86_64 => read_user_word(stack_pointer())?,
        Architecture::Aarch64 => register(0, 30) & ADDRESS_BITS,
    };
    allocation.caller = return_address.wrapping_sub(1);
    allocation.size = size;
    allocation.weight = weight(size, allocation_settings().interval);
    if allocation_settings().follows_frees != 0
        && BLOCKS.insert(key_of(allocation.address), 0, 0).is_err()
    {
        allocation_state()?.sends_all_frees = 1;
    }
    Some(())
}
