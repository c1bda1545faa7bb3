//! Processes and their maps, interned stacks and sparse histograms.

pub mod cache;
pub mod calls;
pub mod collect;
pub mod frames;
pub mod histogram;
pub mod intern;
pub mod machine;
pub mod sieve;
pub mod space;
pub mod stacks;
