//! Adds samples up: interned stacks and sparse histograms.

pub mod cache;
pub mod calls;
pub mod collect;
pub mod frames;
pub mod histogram;
pub mod intern;
pub mod stacks;
