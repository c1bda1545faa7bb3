//! The programs for the USDT probes `otel_memory:alloc` and `otel_memory:free`.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use recorder_common::allocations::{Allocation, Operands, site_key};
use recorder_common::labels::path::start;

use super::{register, sample, send_free};
use crate::decide::settings;
use crate::fetch::{read_kernel_word, read_user_word};
use crate::probes::cost::Charge;
use crate::probes::{accept_hit, cookie};
use crate::task;

#[map]
static OPERANDS: HashMap<u64, Operands> = HashMap::with_max_entries(1, 0);

programs! {
    sampled_alloc, shared_sampled_alloc => on_alloc;
    sampled_free, shared_sampled_free => on_free;
}

#[inline(always)]
fn key_of_site(context: *mut c_void) -> u64 {
    site_key(register(16, 32), cookie(context, 0).tag())
}

#[inline(always)]
fn on_alloc(context: *mut c_void, is_shared: bool) -> Option<()> {
    let control = accept_hit(is_shared)?;
    let charge = Charge::begin(control, cookie(context, control.cookie_of_others))?;
    let key = key_of_site(context);
    let allocation = Allocation {
        address: read_operand(key, 0),
        size: read_operand(key, 1),
        weight: read_operand(key, 2),
        caller: read_operand(key, 3),
    };
    charge.finish(sample(context, control, &allocation));
    Some(())
}

#[inline(always)]
fn on_free(context: *mut c_void, is_shared: bool) -> Option<()> {
    let control = accept_hit(is_shared)?;
    let charge = Charge::begin(control, cookie(context, control.cookie_of_others))?;
    send_free(read_operand(key_of_site(context), 0));
    charge.finish(false);
    Some(())
}

/// An operand is a constant, a register or a word that registers lead to. It is 0 if it cannot be read.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_operand(key: u64, number: u64) -> u64 {
    let Some(operands) = OPERANDS.get_ptr(key) else { return 0 };
    // SAFETY: an entry never changes while a probe uses it.
    let path = unsafe { &(*operands)[black_box(number) as usize % 4] };
    let mut value = 0u64;
    if path.start == start::REGISTER {
        let registers = task::user_registers(settings(), task::current());
        let register = |index: u8| read_kernel_word(registers + 8 * u64::from(index)).unwrap_or(0);
        let index = register(path.index_register).wrapping_mul(path.scale.into());
        value = register(path.register).wrapping_add(index);
    }
    if path.loads != 0 {
        value = read_user_word(value.wrapping_add(path.offsets[0])).unwrap_or(0);
    }
    let shifted = value.wrapping_add(path.addend).wrapping_shl(path.left_shift.into());
    shifted.wrapping_shr(path.right_shift.into())
}
