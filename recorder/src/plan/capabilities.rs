//! What this kernel, its PMUs and this user allow. A plan asks nothing else, so the answers can be
//! those of a machine that is not at hand.

use anyhow::Result;
use rustix::io::Errno;

use super::events::Pmus;
use crate::format::attr::{Attr, Flags, ReadFormat, SampleType, pmu, software};
use crate::host::cgroups::OpenCgroup;
use crate::host::cpus::CpuList;
use crate::host::kernel_types::{KernelTypes, pid_namespace, prepares_samples};

/// An event to open and close again, without taking a sample.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub attr: &'a Attr,
    /// `None` for any.
    pub cpu: Option<u32>,
    /// If not, it is opened on the calling thread.
    pub is_on_whole_cpu: bool,
    pub leader: Option<&'a Attr>,
}

pub trait Capabilities {
    fn online(&self) -> Result<CpuList>;
    fn pmus(&self) -> Pmus;
    fn types(&self) -> &KernelTypes;
    fn try_event(&self, trial: Trial) -> Result<(), Errno>;
    /// Whether the samples of a cgroup's tasks carry its id.
    fn samples_name_cgroup(&self, cgroup: &OpenCgroup) -> bool;
    /// Whether we have the capabilities for eBPF.
    fn may_use_ebpf(&self) -> bool;
    /// Whether the kernel then really takes a program.
    fn runs_ebpf(&self) -> bool;
}

impl dyn Capabilities + '_ {
    fn try_idle_event(&self, adjust: impl FnOnce(&mut Attr)) -> Result<(), Errno> {
        let flags = Flags::DISABLED | Flags::EXCLUDE_KERNEL;
        let mut attr = Attr { flags, ..Attr::new(pmu::SOFTWARE, software::DUMMY) };
        adjust(&mut attr);
        self.try_event(Trial { attr: &attr, cpu: None, is_on_whole_cpu: false, leader: None })
    }

    /// Lack of permission says nothing against it.
    fn knows(&self, adjust: impl FnOnce(&mut Attr)) -> bool {
        self.try_idle_event(adjust) != Err(Errno::INVAL)
    }

    /// Whether an event can be asked how many of its records were lost, as from Linux 6.0 on.
    pub fn counts_losses(&self) -> bool {
        self.knows(|attr| attr.read_format = ReadFormat::LOST)
    }

    /// From Linux 5.12 on.
    pub fn mappings_have_build_ids(&self) -> bool {
        self.knows(|attr| attr.flags |= Flags::MMAP2 | Flags::BUILD_ID)
    }

    pub fn knows_fields(&self, fields: SampleType) -> bool {
        self.knows(|attr| attr.sample_type = fields)
    }

    pub fn allows_only_user_space(&self) -> bool {
        self.try_idle_event(|attr| attr.flags -= Flags::EXCLUDE_KERNEL) == Err(Errno::ACCESS)
    }

    /// Whether this machine has the event, and can sample it.
    pub fn can_sample(&self, event: &Attr, cpu: u32) -> bool {
        [Flags::EXCLUDE_GUEST, Flags::empty()].into_iter().any(|guests| {
            let flags = Flags::DISABLED | Flags::EXCLUDE_KERNEL | guests;
            let attr =
                &Attr { flags, period_or_freq: 1 << 20, ..Attr::new(event.kind, event.config) };
            let trial = Trial { attr, cpu: Some(cpu), is_on_whole_cpu: false, leader: None };
            !self.try_event(trial).is_err_and(is_unsupported)
        })
    }

    /// Whether an eBPF program can tell the pid and tid of every task, whatever its namespace.
    pub fn knows_all_task_ids(&self) -> bool {
        pid_namespace().is_none() || self.types().btf().is_some_and(prepares_samples)
    }
}

/// Whether the kernel means that it has no such event, for anyone.
pub fn is_unsupported(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NODEV | Errno::NXIO | Errno::OPNOTSUPP | Errno::INVAL)
}
