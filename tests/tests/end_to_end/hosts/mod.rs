//! The kinds of host that people record on, and the habits that they bring from perf.

mod files;
mod habits;
mod hardware;
mod hybrid;
mod ordinary;
mod threads;
