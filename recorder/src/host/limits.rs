//! What this process is allowed: resource limits and the kernel's perf settings.

use std::str::FromStr;

use log::info;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Reads a file in /proc/sys/kernel.
pub fn kernel_setting<T: FromStr>(name: &str) -> Option<T> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

/// In hertz. The kernel lowers it by itself if samples take long.
pub fn highest_sample_rate() -> Option<u64> {
    kernel_setting("perf_event_max_sample_rate")
}

/// Raises a soft limit to the hard one, and says so. Returns whether that changed it.
pub fn raise(resource: Resource, what: &str) -> bool {
    let Rlimit { current, maximum } = getrlimit(resource);
    let raised =
        current != maximum && setrlimit(resource, Rlimit { current: maximum, maximum }).is_ok();
    if raised {
        info!("raised the soft limit on {what} to the hard limit");
    }
    raised
}

/// Raises the limit on locked memory as far as this process may.
pub fn raise_memlock_limit() {
    let hard = getrlimit(Resource::Memlock).maximum;
    let set = |limit| setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit });
    let _ = set(None).or_else(|_| set(hard));
}

/// Makes sure that `count` more descriptors can be opened.
pub fn reserve_descriptors(count: usize) -> anyhow::Result<()> {
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let needed = (open + count) as u64;
    let limit = || getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    if limit() < needed {
        raise(Resource::Nofile, "open files");
    }
    anyhow::ensure!(
        limit() >= needed,
        "the limit on open files (RLIMIT_NOFILE) is {}, and this recording needs {needed}: one for \
         each event and thread, and without eBPF for each CPU too\n  raise it with `ulimit -n {needed}`, or record whole CPUs with -a",
        limit()
    );
    Ok(())
}
