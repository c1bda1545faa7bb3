//! The kernel's perf events: their descriptors and their rings.

mod capabilities;
mod catalogue;
pub mod counters;
pub mod event;
pub mod fairness;
pub mod pieces;
pub mod refusal;
pub mod relayed;
pub mod ring;
pub mod rings;
pub mod shared;
pub mod uprobe;

pub use capabilities::{HostCapabilities, may_open_events};
pub use catalogue::{Listed, list_events};
