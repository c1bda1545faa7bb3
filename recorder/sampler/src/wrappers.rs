//! The functions that take the place of the allocator's: those of C, and C++'s operators.
//!
//! An allocator's own interface, such as jemalloc's `mallocx`, is not wrapped. Programs test for
//! those names to learn which allocator they have.

use core::sync::atomic::{AtomicBool, Ordering};

use crate::next::{
    DLOPEN, Function, Next, definition_near, fail, first_definition, is_in_one_library,
};
use crate::sampling::{observe, pass_over, release};
use crate::symbol_table::SymbolTable;
use crate::{blocks, probes};

unsafe extern "unadjusted" {
    #[link_name = "llvm.returnaddress"]
    safe fn return_address(level: u32) -> *const u8;
}

/// Defines the wrappers, each with a module of its name for its [`Next`].
///
/// A wrapper with nothing to do jumps to the next function. Everything else is in `observed`, so that
/// the jump needs no frame.
macro_rules! wrappers {
    ($(
        $($name:ident),+ or $fallback:ident:
        |$next:ident, $caller:ident, $a:ident, $b:ident, $c:ident| if $is_wanted:expr => $observed:expr;
    )*) => {
        $($(
            #[allow(non_snake_case, reason = "the mangled names of C++")]
            mod $name {
                use super::*;

                pub static NEXT: Next =
                    Next::new(c_name(concat!(stringify!($name), "\0")), $fallback);

                #[unsafe(export_name = stringify!($name))]
                extern "C" fn wrapper($a: usize, $b: usize, $c: usize) -> usize {
                    match NEXT.known() {
                        Some(next) if !$is_wanted => next($a, $b, $c),
                        _ => observed($a, $b, $c, return_address(0) as usize),
                    }
                }

                #[inline(never)]
                extern "C" fn observed($a: usize, $b: usize, $c: usize, $caller: usize) -> usize {
                    let $next = &NEXT;
                    $observed
                }
            }
        )+)*

        pub static WRAPPED: &[&Next] = &[$($(&$name::NEXT,)+)*];
    };
}

const fn c_name(name: &str) -> &core::ffi::CStr {
    match core::ffi::CStr::from_bytes_with_nul(name.as_bytes()) {
        Ok(name) => name,
        Err(_) => panic!("a name ends with its only NUL"),
    }
}

wrappers! {
    malloc or fail:
        |next, caller, size, b, c| if is_on() && !(NEXT.is_leaf() && pass_over(size)) =>
            allocate(next, [size, b, c], size, caller);
    valloc, pvalloc or fail:
        |next, caller, size, b, c| if is_on() => allocate(next, [size, b, c], size, caller);
    calloc or fail:
        |next, caller, count, size, c| if is_on() =>
            allocate(next, [count, size, c], count.wrapping_mul(size), caller);
    memalign, aligned_alloc or fail:
        |next, caller, alignment, size, c| if is_on() =>
            allocate(next, [alignment, size, c], size, caller);
    posix_memalign or fail:
        |next, caller, out, alignment, size| if is_on() =>
            allocate_into(next, [out, alignment, size], caller);
    realloc or fail:
        |next, caller, block, size, c| if is_on() || blocks::may_have(block) =>
            reallocate(next, [block, size, c], size, caller);
    reallocarray or fail:
        |next, caller, block, count, size| if is_on() || blocks::may_have(block) =>
            reallocate(next, [block, count, size], count.wrapping_mul(size), caller);
    free or fail:
        |next, _caller, block, b, c| if blocks::may_have(block) => deallocate(next, [block, b, c]);
    free_sized, free_aligned_sized,
    _ZdlPv, _ZdlPvm, _ZdlPvSt11align_val_t, _ZdlPvmSt11align_val_t,
    _ZdlPvRKSt9nothrow_t, _ZdlPvSt11align_val_tRKSt9nothrow_t,
    _ZdaPv, _ZdaPvm, _ZdaPvSt11align_val_t, _ZdaPvmSt11align_val_t,
    _ZdaPvRKSt9nothrow_t, _ZdaPvSt11align_val_tRKSt9nothrow_t or delete_by_free:
        |next, _caller, block, b, c| if blocks::may_have(block) => deallocate(next, [block, b, c]);
    _Znwm, _Znam or new_by_malloc:
        |next, caller, size, b, c|
        if NEXT.is_fallback() || are_operators_on() && !(NEXT.is_leaf() && pass_over(size)) =>
            allocate_or_throw(next, [size, b, c], caller);
    _ZnwmSt11align_val_t, _ZnamSt11align_val_t or new_by_memalign:
        |next, caller, size, alignment, c| if are_operators_on() || NEXT.is_fallback() =>
            allocate_or_throw(next, [size, alignment, c], caller);
    _ZnwmRKSt9nothrow_t, _ZnamRKSt9nothrow_t or new_by_malloc:
        |next, caller, size, b, c| if are_operators_on() => allocate(next, [size, b, c], size, caller);
    _ZnwmSt11align_val_tRKSt9nothrow_t, _ZnamSt11align_val_tRKSt9nothrow_t or new_by_memalign:
        |next, caller, size, alignment, c| if are_operators_on() =>
            allocate(next, [size, alignment, c], size, caller);
}

/// A lookup that fails wants memory for its message, and frees it later. It gets none while `malloc` is
/// still unknown.
pub fn prepare_for_lookups() {
    free::NEXT.get();
}

/// Looks up all functions, and `malloc` last. A later lookup would take the dynamic linker's lock, which
/// a thread could hold while it waits for this one.
pub fn look_up_all() {
    prepare_for_lookups();
    let others = [&DLOPEN, &FIRST_FREE, &FIRST_MEMALIGN, &FIRST_MALLOC];
    WRAPPED.iter().rev().chain(&others).for_each(|function| _ = function.get());
}

/// A program without C++ may load a library with it later. The sampler's operators would come before
/// that library's own, and there would be no next ones to call.
fn withdraw_those_without_next() {
    let missing = || WRAPPED.iter().filter(|it| it.is_fallback());
    if let Some(own) = SymbolTable::own() {
        own.change(|symbol| missing().any(|it| symbol.is_named(it.name)).then_some(0));
    }
}

pub fn start() {
    look_up_all();
    withdraw_those_without_next();
    let is_own = |name| first_definition(name).is_some_and(|it| is_in_one_library(it, fail));
    let pass_on = !_Znwm::NEXT.is_fallback()
        && !is_in_one_library(_Znwm::NEXT.get(), malloc::NEXT.get())
        && ![c"malloc", c"_Znwm", c"_Znam", c"_ZdlPv", c"_ZdaPv"].into_iter().all(is_own);
    PASSES_ON_OPERATORS.store(pass_on, Ordering::Relaxed);
}

/// Set if the program has its own `malloc` or some operators of its own, and the next operators lead to
/// those. What they return is then not the block that is freed, or it is sampled further down.
static PASSES_ON_OPERATORS: AtomicBool = AtomicBool::new(false);

#[inline(always)]
fn are_operators_on() -> bool {
    is_on() && !PASSES_ON_OPERATORS.load(Ordering::Relaxed)
}

#[inline(always)]
fn is_on() -> bool {
    probes::are_allocations_wanted()
}

#[inline(always)]
fn allocate(next: &Next, [a, b, c]: [usize; 3], size: usize, caller: usize) -> usize {
    observe(next, size, caller, || [next.get()(a, b, c); 2])
}

#[inline(always)]
fn allocate_into(next: &Next, [out, alignment, size]: [usize; 3], caller: usize) -> usize {
    observe(next, size, caller, || {
        let status = next.get()(out, alignment, size);
        // SAFETY: on success, the function has stored the block there.
        [status, if status as u32 == 0 { unsafe { *(out as *const usize) } } else { 0 }]
    })
}

/// The old block counts as freed and the new one as allocated, even if they have one address.
#[inline(always)]
fn reallocate(next: &Next, arguments: [usize; 3], size: usize, caller: usize) -> usize {
    if blocks::may_have(arguments[0]) {
        release(arguments[0]);
    }
    allocate(next, arguments, size, caller)
}

#[inline(always)]
fn deallocate(next: &Next, [block, b, c]: [usize; 3]) -> usize {
    release(block);
    next.get()(block, b, c)
}

// A library can bind to an operator that has no next one before the sampler has withdrawn it. The
// sampler then does what the standard library would.

static FIRST_MALLOC: Next = Next::first(c"malloc");
static FIRST_MEMALIGN: Next = Next::first(c"memalign");
static FIRST_FREE: Next = Next::first(c"free");

extern "C" fn new_by_malloc(size: usize, _: usize, _: usize) -> usize {
    FIRST_MALLOC.get()(size.max(1), 0, 0)
}

extern "C" fn new_by_memalign(size: usize, alignment: usize, _: usize) -> usize {
    FIRST_MEMALIGN.get()(alignment, size.max(1), 0)
}

extern "C" fn delete_by_free(block: usize, _: usize, _: usize) -> usize {
    FIRST_FREE.get()(block, 0, 0)
}

/// Only a fallback can return null. The caller's own operator then gets to throw.
#[inline(always)]
fn allocate_or_throw(next: &Next, arguments: [usize; 3], caller: usize) -> usize {
    match allocate(next, arguments, arguments[0], caller) {
        0 if next.is_fallback() => own_operator(next, caller)(arguments[0], arguments[1], 0),
        block => block,
    }
}

#[cold]
fn own_operator(next: &Next, caller: usize) -> Function {
    definition_near(caller, next.name).unwrap_or_else(|| crate::abort())
}
