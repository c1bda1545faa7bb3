//! Adds samples up for the views, in interned stacks and sparse histograms.

pub mod cache;
pub mod calls;
pub mod collect;
pub mod frames;
pub mod histogram;
pub mod intern;
pub mod labels;
pub mod stacks;
pub mod trim;
