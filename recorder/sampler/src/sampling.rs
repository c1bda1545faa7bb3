//! Decides which allocations are sampled. See `recorder_common::allocations`.

use core::arch::asm;
use core::cell::Cell;
use core::ffi::{c_char, c_int};
use core::sync::atomic::{AtomicU64, Ordering};

use recorder_common::allocations::{
    DEFAULT_INTERVAL, INTERVAL_VARIABLE, MAX_INTERVAL, is_sampled, weight,
};

use crate::next::{self, Next};
use crate::{blocks, getenv, probes};

/// A good multiplier for a multiplicative generator modulo 2^64, by Steele and Vigna.
const MULTIPLIER: u64 = 0xf135_7aea_2e62_a9c5;

static INTERVAL: AtomicU64 = AtomicU64::new(DEFAULT_INTERVAL);

/// The state of the thread's generator. It is odd, or 0 until it is seeded. A state of 0 seems to
/// sample every block, so the fast path needs no test for it.
#[thread_local]
static RANDOM: Cell<u64> = Cell::new(0);

/// Set while a wrapper waits for the allocator, which may call another wrapper, as `operator new`
/// calls `malloc`. Only the outermost reports the block. Each clears this as it returns, so after an
/// exception at most one allocation is missed.
#[thread_local]
static IS_INSIDE: Cell<bool> = Cell::new(false);

unsafe extern "C" {
    fn strtoull(text: *const c_char, end: *mut *const c_char, base: c_int) -> u64;
}

pub fn start() {
    // SAFETY: the name and the value end with a NUL.
    unsafe {
        let (value, mut end) = (getenv(INTERVAL_VARIABLE.as_ptr()), core::ptr::null());
        if !value.is_null()
            && let interval @ 1..=MAX_INTERVAL = strtoull(value, &raw mut end, 10)
            && *end == 0
        {
            INTERVAL.store(interval, Ordering::Relaxed);
        }
    }
    // The first is glibc's, and also takes the library, which is never unloaded.
    let names = [c"__register_atfork", c"pthread_atfork"];
    if let Some(register) = names.into_iter().find_map(next::first_definition) {
        type Register = extern "C" fn(usize, usize, extern "C" fn(), usize) -> c_int;
        // SAFETY: both take the three handlers first.
        let register = unsafe { core::mem::transmute::<next::Function, Register>(register) };
        register(0, 0, forget_seed, 0);
    }
}

/// Otherwise all children of a process would sample alike.
extern "C" fn forget_seed() {
    RANDOM.set(0);
}

/// Not from `clock_gettime`, which a sanitizer may have intercepted before it is ready for the call.
fn ticks() -> u64 {
    let ticks;
    // SAFETY: it reads the counter that the vDSO's clock reads.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("rdtsc", out("rax") ticks, out("rdx") _);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, cntvct_el0", out(reg) ticks);
    }
    ticks
}

fn seed() {
    let mut seed = RANDOM.as_ptr() as u64;
    for word in [ticks(), 0, 0] {
        seed = (seed ^ seed >> 32 ^ word).wrapping_mul(MULTIPLIER);
    }
    RANDOM.set(seed | 1);
}

#[inline(always)]
fn next_random() -> u64 {
    RANDOM.get().wrapping_mul(MULTIPLIER)
}

#[inline(always)]
fn is_drawn(size: usize, random: u64) -> bool {
    is_sampled(size as u64, INTERVAL.load(Ordering::Relaxed), (random >> 32) as u32)
}

#[inline(always)]
fn draw(size: usize) -> bool {
    RANDOM.set(next_random());
    is_drawn(size, RANDOM.get())
}

/// Stands in for [`observe`] if the block is not to be reported, and the next function calls no wrapper.
/// If it returns false, it has changed nothing.
#[inline(always)]
pub fn pass_over(size: usize) -> bool {
    let random = next_random();
    if IS_INSIDE.get() {
        IS_INSIDE.set(false);
    } else if is_drawn(size, random) {
        return false;
    } else {
        RANDOM.set(random);
    }
    true
}

/// Calls `allocate`, which returns its result and the block, and reports the block if it is sampled.
#[inline(always)]
pub fn observe(
    next: &Next,
    size: usize,
    caller: usize,
    allocate: impl FnOnce() -> [usize; 2],
) -> usize {
    let is_due = !IS_INSIDE.replace(true) && draw(size);
    let [result, block] = allocate();
    next.note_call(!IS_INSIDE.replace(false));
    if is_due {
        report(block, size, caller);
    }
    result
}

#[cold]
#[inline(never)]
fn report(block: usize, size: usize, caller: usize) {
    let is_unseeded = RANDOM.get() == 0;
    if is_unseeded {
        seed();
    }
    if block != 0 && !next::is_looking_up() && (!is_unseeded || draw(size)) {
        if probes::are_frees_wanted() {
            blocks::add(block);
        }
        probes::alloc(block, size, weight(size as u64, INTERVAL.load(Ordering::Relaxed)), caller);
    }
}

/// Must be called before the block is freed, since another thread may then get its address.
#[cold]
#[inline(never)]
pub fn release(block: usize) {
    if blocks::remove(block) {
        probes::free(block);
    }
}
