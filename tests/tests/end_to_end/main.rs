//! End-to-end tests, in one binary so that they link once and travel to a VM as one file.

mod accounting;
mod calls;
mod carried;
mod compatibility;
mod drain;
mod events;
mod filter_model;
mod filters;
mod generated_filters;
mod hosts;
mod installed;
mod lifecycle;
mod names;
mod privileges;
mod reading;
mod refusals;
mod report;
mod runtimes;
mod safety;
mod sample_fields;
mod serve;
mod stacks;
mod targets;
mod time;
mod undecided;
mod waits;
