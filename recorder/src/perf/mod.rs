//! The kernel's perf events: their descriptors and their rings.

mod catalogue;
pub mod counters;
pub mod event;
pub mod fairness;
pub mod pieces;
mod probe;
pub mod refusal;
pub mod relayed;
pub mod ring;
pub mod rings;
pub mod shared;
pub mod uprobe;

pub use catalogue::{Listed, list_events};
pub use probe::{Probe, may_open_events};
