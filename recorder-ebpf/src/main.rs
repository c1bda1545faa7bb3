//! The eBPF programs of recorder. `cargo xtask build-ebpf` builds them into the objects that the
//! `recorder` binary embeds. With the feature `waits` the programs run on the scheduler's hooks,
//! with `probes` on probes, and otherwise on perf events. With `portable` they use only the helpers
//! of Linux 5.10.
//!
//! A source fills in a sample's fields, `decide` gives a verdict, and `emit` acts on it.
//!
//! The verifier checks a loop's body once for each iteration, but a global function only once,
//! however often it is called. So the work on a stack is done in global functions: those that have
//! `no_mangle` and no section. They take and return only numbers, and share the rest in `Scratch`.
//! They need the object's BTF, which is why `build-ebpf` compiles with debug information.

#![cfg_attr(target_arch = "bpf", no_std, no_main, feature(asm_experimental_arch))]
#![cfg_attr(target_arch = "bpf", expect(unsafe_code, reason = "all of it is kernel boundary"))]

#[cfg(target_arch = "bpf")]
mod aggregate;
#[cfg(all(target_arch = "bpf", any(feature = "waits", feature = "probes")))]
mod any_task;
#[cfg(target_arch = "bpf")]
mod calls;
#[cfg(target_arch = "bpf")]
mod decide;
#[cfg(target_arch = "bpf")]
mod emit;
#[cfg(target_arch = "bpf")]
mod fetch;
#[cfg(all(target_arch = "bpf", not(feature = "portable")))]
mod files;
#[cfg(target_arch = "bpf")]
mod hooks;
#[cfg(target_arch = "bpf")]
mod labels;
#[cfg(target_arch = "bpf")]
mod live;
#[cfg(target_arch = "bpf")]
mod names;
#[cfg(all(target_arch = "bpf", not(feature = "waits"), not(feature = "probes")))]
mod on_cpus;
#[cfg(all(target_arch = "bpf", not(feature = "waits"), not(feature = "probes")))]
mod perf_event;
#[cfg(all(target_arch = "bpf", feature = "probes"))]
mod probes;
#[cfg(target_arch = "bpf")]
mod side_band;
#[cfg(target_arch = "bpf")]
mod source;
#[cfg(target_arch = "bpf")]
mod stack;
#[cfg(target_arch = "bpf")]
#[cfg_attr(feature = "portable", path = "task_portable.rs")]
mod task;
#[cfg(all(target_arch = "bpf", feature = "waits"))]
mod waits;

#[cfg(target_arch = "bpf")]
#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}

#[cfg(not(target_arch = "bpf"))]
fn main() -> std::process::ExitCode {
    eprintln!("this crate runs in the kernel: build it with `cargo xtask build-ebpf`");
    std::process::ExitCode::FAILURE
}
