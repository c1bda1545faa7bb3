//! What the kernel, its PMUs and the user's privileges allow. A plan opens no event itself and asks
//! this trait instead, so tests can plan for a simulated host.

use anyhow::Result;
use rustix::io::Errno;

use super::events::Pmus;
use crate::format::attr::{Attr, Flags, ReadFormat, SampleType, pmu, software};
use crate::host::cgroups::OpenCgroup;
use crate::host::cpus::CpuList;
use crate::host::kernel_types::{KernelTypes, pid_namespace, prepares_samples};

/// An event to open and close again, to see whether the kernel accepts it.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub attr: &'a Attr,
    /// `None` for any CPU.
    pub cpu: Option<u32>,
    /// If false, the event is opened on the calling thread.
    pub is_on_whole_cpu: bool,
    pub leader: Option<&'a Attr>,
}

pub trait Capabilities {
    fn online(&self) -> Result<CpuList>;
    fn pmus(&self) -> Pmus;
    fn types(&self) -> &KernelTypes;
    fn try_event(&self, trial: Trial) -> Result<(), Errno>;
    /// Whether the samples of a cgroup's tasks contain that cgroup's id.
    fn samples_have_cgroup_id(&self, cgroup: &OpenCgroup) -> bool;
    /// Whether we have the capabilities for eBPF.
    fn may_use_ebpf(&self) -> bool;
    /// Whether the kernel actually accepts an eBPF program from us.
    fn runs_ebpf(&self) -> bool;
}

impl dyn Capabilities + '_ {
    fn try_idle_event(&self, adjust: impl FnOnce(&mut Attr)) -> Result<(), Errno> {
        let flags = Flags::DISABLED | Flags::EXCLUDE_KERNEL;
        let mut attr = Attr { flags, ..Attr::new(pmu::SOFTWARE, software::DUMMY) };
        adjust(&mut attr);
        self.try_event(Trial { attr: &attr, cpu: None, is_on_whole_cpu: false, leader: None })
    }

    /// Whether the kernel supports an attr setting. Only EINVAL counts as no; a lack of permission
    /// does not.
    fn supports(&self, adjust: impl FnOnce(&mut Attr)) -> bool {
        self.try_idle_event(adjust) != Err(Errno::INVAL)
    }

    /// Whether an event can report how many of its records were lost (Linux 6.0 and later).
    pub fn counts_losses(&self) -> bool {
        self.supports(|attr| attr.read_format = ReadFormat::LOST)
    }

    /// Whether MMAP2 records can contain build ids (Linux 5.12 and later).
    pub fn mappings_have_build_ids(&self) -> bool {
        self.supports(|attr| attr.flags |= Flags::MMAP2 | Flags::BUILD_ID)
    }

    pub fn supports_fields(&self, fields: SampleType) -> bool {
        self.supports(|attr| attr.sample_type = fields)
    }

    pub fn allows_only_user_space(&self) -> bool {
        self.try_idle_event(|attr| attr.flags -= Flags::EXCLUDE_KERNEL) == Err(Errno::ACCESS)
    }

    /// Whether the host has the event, and can sample it.
    pub fn can_sample(&self, event: &Attr, cpu: u32) -> bool {
        [Flags::EXCLUDE_GUEST, Flags::empty()].into_iter().any(|guests| {
            let flags = Flags::DISABLED | Flags::EXCLUDE_KERNEL | guests;
            let attr =
                &Attr { flags, period_or_freq: 1 << 20, ..Attr::new(event.kind, event.config) };
            let trial = Trial { attr, cpu: Some(cpu), is_on_whole_cpu: false, leader: None };
            !self.try_event(trial).is_err_and(is_unsupported)
        })
    }

    /// Whether an eBPF program can get the pid and tid of every task, whatever its pid namespace.
    pub fn knows_all_task_ids(&self) -> bool {
        pid_namespace().is_none() || self.types().btf().is_some_and(prepares_samples)
    }
}

/// Whether this error from `perf_event_open` means that the event does not exist for any user.
pub fn is_unsupported(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NODEV | Errno::NXIO | Errno::OPNOTSUPP | Errno::INVAL)
}
