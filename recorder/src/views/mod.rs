//! What the commands show: tables, lines and pictures made from a profile.

pub mod annotate;
pub mod browser;
pub mod diff;
pub mod export;
pub mod ledger;
pub mod report;
pub mod script;
pub mod shortfall;
pub mod stats;
