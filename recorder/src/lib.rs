//! A Linux sampling profiler that filters in the kernel, accounts for every sample and writes
//! perf.data. The command line is the interface; `docs/architecture.md` maps the code.

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("recorder runs on Linux, on x86-64 and little-endian aarch64");

mod bpf;
mod calendar;
mod cli;
mod filter;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod glob;
mod host;
mod interpreter;
mod label;
#[cfg(test)]
mod layers;
mod machine;
mod mapped;
mod messages;
mod near_misses;
mod output;
mod perf;
mod pipeline;
mod plan;
mod profile;
mod quantity;
mod queue;
mod record;
mod registers;
mod serve;
mod source;
mod symbols;
#[cfg(test)]
mod synthetic;
mod target;
mod text;
mod text_file;
mod views;

#[doc(hidden)]
pub use cli::{command, main};
