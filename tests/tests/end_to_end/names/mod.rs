//! Filters on names: threads, libraries, functions, stacks, cgroups and the fields of tracepoints.

mod exactness;
mod files;
mod language;
mod play;
mod redis;
mod targets;
mod tracepoints;
