//! What recorder and its eBPF programs share: the compiled filter, its one evaluator, and the
//! structures that cross into the kernel.
//!
//! The crate is internal. Its items follow the embedded eBPF object and are not a stable API.

#![no_std]

#[doc(hidden)]
pub mod aggregate;
#[doc(hidden)]
pub mod allocations;
#[doc(hidden)]
pub mod calls;
#[doc(hidden)]
pub mod field;
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod interpreter;
#[doc(hidden)]
pub mod kernel;
#[doc(hidden)]
pub mod labels;
#[doc(hidden)]
pub mod lengths;
#[doc(hidden)]
pub mod live;
#[doc(hidden)]
pub mod names;
#[doc(hidden)]
pub mod on_cpus;
#[doc(hidden)]
pub mod probes;
#[doc(hidden)]
pub mod program;
#[doc(hidden)]
pub mod stack;
#[doc(hidden)]
pub mod tasks;
#[doc(hidden)]
pub mod wait_sampling;
#[doc(hidden)]
pub mod waits;
