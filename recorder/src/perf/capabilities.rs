//! Answers the planner's questions about what this machine allows, mostly by trying to open events.

use std::os::fd::AsFd;

use anyhow::Result;
use aya::programs::ProgramType;
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::event::{EventFd, Subject};
use crate::format::attr::{Attr, Flags, pmu, software};
use crate::host::cgroups::OpenCgroup;
use crate::host::cpus::CpuList;
use crate::host::kernel_types::KernelTypes;
use crate::host::privileges::is_capable;
use crate::plan::capabilities::{Capabilities, Trial};
use crate::plan::events::Pmus;

#[derive(Default)]
pub struct HostCapabilities {
    types: KernelTypes,
}

/// Whether this thread may open any event at all.
pub fn may_open_events() -> bool {
    let flags = Flags::DISABLED | Flags::EXCLUDE_KERNEL;
    let attr = Attr { flags, ..Attr::new(pmu::SOFTWARE, software::DUMMY) };
    let opened = EventFd::open(&attr, Subject::ThisThread, None, None);
    !matches!(opened, Err(Errno::ACCESS | Errno::PERM))
}

impl Capabilities for HostCapabilities {
    fn online(&self) -> Result<CpuList> {
        CpuList::online()
    }

    fn pmus(&self) -> Pmus {
        Pmus::of_this_machine()
    }

    fn types(&self) -> &KernelTypes {
        &self.types
    }

    fn try_event(&self, trial: Trial) -> Result<(), Errno> {
        let subject = if trial.is_on_whole_cpu { Subject::Everyone } else { Subject::ThisThread };
        let leader = trial.leader.map(|leader| EventFd::open(leader, subject, trial.cpu, None));
        let leader = leader.transpose()?;
        EventFd::open(trial.attr, subject, trial.cpu, leader.as_ref()).map(drop)
    }

    /// Tests for the perf_event controller. It is implicit in version 2, but a cgroup lacks even
    /// that one if no controller was ever enabled for it.
    fn samples_have_cgroup_id(&self, cgroup: &OpenCgroup) -> bool {
        let attr = Attr { flags: Flags::DISABLED, ..Attr::new(pmu::SOFTWARE, software::DUMMY) };
        let cpu = rustix::thread::sched_getcpu() as u32;
        !matches!(
            EventFd::open(&attr, Subject::Cgroup(cgroup.dir.as_fd()), cpu, None),
            Err(Errno::NOENT)
        )
    }

    fn may_use_ebpf(&self) -> bool {
        is_capable(CapabilitySet::BPF) && is_capable(CapabilitySet::PERFMON)
    }

    fn runs_ebpf(&self) -> bool {
        aya::sys::is_program_supported(ProgramType::PerfEvent).unwrap_or(false)
    }
}
