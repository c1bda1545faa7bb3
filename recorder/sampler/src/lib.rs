//! The sampler: a library that is preloaded in front of a program's allocator, and fires the USDT
//! probes `otel_memory:alloc` and `otel_memory:free` for a sample of its blocks. `cargo xtask
//! build-sampler` builds it into the files that the `recorder` binary embeds.
//!
//! It runs inside other people's programs, on glibc and on musl. So it allocates nothing, takes no
//! lock, makes no system call, and changes no result of the allocator.

#![cfg(feature = "preload")]
#![no_std]
#![no_builtins]
#![feature(abi_unadjusted, link_llvm_intrinsics, thread_local)]
#![expect(internal_features, reason = "Rust has no other way to a return address")]
#![expect(unsafe_code, reason = "all of it is the boundary to the C library")]

mod blocks;
mod next;
mod probes;
mod sampling;
mod wrappers;

use core::ffi::c_char;

/// Tells recorder that the probe `alloc` also has the return address, in the fourth argument's register.
#[unsafe(no_mangle)]
static RECORDER_SAMPLER_1: u8 = 0;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = start;

extern "C" fn start() {
    wrappers::look_up_all();
    sampling::start();
}

/// AddressSanitizer would refuse to start behind another library.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

unsafe extern "C" {
    safe fn abort() -> !;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
