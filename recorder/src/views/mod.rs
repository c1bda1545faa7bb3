//! What the commands show: tables, lines and pictures made from a profile.

pub mod ledger;
pub mod report;
pub mod select;
pub mod stats;
