//! Notices that the target has a Go program. A goroutine that waits for a channel, a lock or the
//! network is parked by Go's own scheduler, so no thread waits on its behalf.

use std::path::Path;

use crate::format::Pid;
use crate::symbols::image::{Image, open_regular};
use crate::target::Change;

pub const WARNING: &str = "the target has a Go program, and goroutines that Go has parked are not \
    among these waits, only the threads that run goroutines; for channels, locks and `select`, \
    use Go's block profile (runtime.SetBlockProfileRate and /debug/pprof/block)";

pub fn is_go_program(path: &Path) -> bool {
    open_regular(path).ok().and_then(|file| Image::new(&file)).is_some_and(|image| image.is_go())
}

pub fn is_go_process(pid: Pid) -> bool {
    is_go_program(format!("/proc/{}/exe", pid.0).as_ref())
}

/// Whether any process that has mapped code now runs a Go program.
pub fn has_started(changes: &[Change]) -> bool {
    let mapped_code = changes.iter().filter_map(|change| match change {
        Change::MappedCode { pid, .. } => Some(*pid),
        _ => None,
    });
    foldhash::HashSet::from_iter(mapped_code).into_iter().any(is_go_process)
}
