//! Asks the kernel what works, by opening events that take no samples.

use std::os::fd::AsFd;

use rustix::io::Errno;

use super::event::{EventFd, Subject};
use super::refusal::can_load_ebpf;
use crate::format::attr::{Attr, Flags, pmu, software};
use crate::host::cgroups::OpenCgroup;
use crate::plan::Probes;

pub const PROBES: Probes = Probes { can_sample, samples_name_cgroup, can_load_ebpf };

/// Whether this machine has the event, and can sample it. Lack of permission says nothing against it.
fn can_sample(event: &Attr, cpu: u32) -> bool {
    let flags = Flags::DISABLED | Flags::EXCLUDE_KERNEL | Flags::EXCLUDE_GUEST;
    let probe = Attr { flags, period_or_freq: 1 << 20, ..Attr::new(event.kind, event.config) };
    !matches!(
        EventFd::open(&probe, Subject::ThisThread, cpu, None),
        Err(Errno::NOENT | Errno::NODEV | Errno::NXIO | Errno::OPNOTSUPP | Errno::INVAL)
    )
}

/// Where no controller was ever enabled, cgroups lack even the implicit one of perf events.
fn samples_name_cgroup(cgroup: &OpenCgroup) -> bool {
    let attr = Attr { flags: Flags::DISABLED, ..Attr::new(pmu::SOFTWARE, software::DUMMY) };
    let cpu = rustix::thread::sched_getcpu() as u32;
    !matches!(
        EventFd::open(&attr, Subject::Cgroup(cgroup.dir.as_fd()), cpu, None),
        Err(Errno::NOENT)
    )
}
