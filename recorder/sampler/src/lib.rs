//! The sampler: a library that is preloaded in front of a program's allocator, and fires the USDT
//! probes `otel_memory:alloc` and `otel_memory:free` for a sample of its blocks. `cargo xtask
//! build-sampler` builds it into the files that the `recorder` binary embeds.
//!
//! It runs inside other people's programs, on glibc and on musl. So it allocates nothing, takes no
//! lock, and changes no result of the allocator. Once started, it makes no system call, except for
//! [`deep_binding`].

#![cfg(feature = "preload")]
#![no_std]
#![no_builtins]
#![feature(abi_unadjusted, explicit_tail_calls, link_llvm_intrinsics, thread_local)]
#![expect(internal_features, reason = "Rust has no other way to a return address")]
#![expect(incomplete_features, reason = "nothing else promises a tail call")]
#![expect(unsafe_code, reason = "all of it is the boundary to the C library")]

mod blocks;
mod deep_binding;
mod next;
mod probes;
mod sampling;
mod symbol_table;
mod wrappers;

use core::ffi::{c_char, c_int};

/// Tells recorder that the probe `alloc` also has the return address, in the fourth argument's register.
#[unsafe(no_mangle)]
static RECORDER_SAMPLER_1: u8 = 0;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = start;

extern "C" fn start() {
    wrappers::prepare_for_lookups();
    spare_free_threaded_python();
    wrappers::start();
    sampling::start();
}

/// A Python without the GIL refuses to start with `PYTHONMALLOC=malloc`, and ignores an empty value.
fn spare_free_threaded_python() {
    // SAFETY: the name ends with a NUL. So does the value, which is in the program's writable memory.
    unsafe {
        let value = getenv(c"PYTHONMALLOC".as_ptr());
        if !value.is_null()
            && strcmp(value, c"malloc".as_ptr()) == 0
            && next::first_definition(c"_Py_DecRefShared").is_some()
        {
            *value = 0;
        }
    }
}

/// AddressSanitizer would refuse to start behind another library.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

unsafe extern "C" {
    safe fn abort() -> !;
    fn getenv(name: *const c_char) -> *mut c_char;
    fn strcmp(first: *const c_char, second: *const c_char) -> c_int;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
