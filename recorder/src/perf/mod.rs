//! The kernel's perf events: their descriptors and their rings.

mod catalogue;
pub mod counters;
pub mod event;
pub mod fairness;
pub mod pieces;
mod probes;
pub mod refusal;
pub mod relayed;
mod ring;
pub mod rings;
pub mod shared;

pub use catalogue::{Listed, list_events};
pub use probes::PROBES;
