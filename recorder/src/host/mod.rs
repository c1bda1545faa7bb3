//! What this machine is and allows: its processes, CPUs, cgroups, clocks, limits and kernel.

pub mod btf;
pub mod cgroups;
pub mod clock;
pub mod cpus;
pub mod kernel_types;
pub mod limits;
pub mod packages;
pub mod privileges;
pub mod procfs;
pub mod programs;
pub mod root;
pub mod running_kernel;
pub mod scheduler;
pub mod sockets;
pub mod sys;
pub mod users;
