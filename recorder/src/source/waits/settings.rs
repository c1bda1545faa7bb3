//! The settings of the eBPF programs that time waits: which threads to follow, and the offsets of
//! the kernel's fields that they read.

use log::{Level, log_enabled};
use recorder_common::field::Field;
use recorder_common::wait_sampling::{LONG_WAIT_NS, Limits};
use recorder_common::waits::WaitSettings;

use crate::bpf::settings::pid_layout;
use crate::format::attr::SampleType;
use crate::host::btf::Btf;
use crate::host::cgroups::Hierarchy;
use crate::host::procfs;
use crate::host::scheduler::Scheduler;
use crate::plan::PlannedEvent;
use crate::plan::options::{Options, Tasks};

/// Without task storage, the kernel's table has room for this many threads, or for four times the
/// target's present threads if that is more.
const MIN_THREADS: usize = 1 << 14;

/// Whose waits are timed, and how.
#[derive(Clone, Debug)]
pub struct Tracking {
    pub follows_everyone: bool,
    pub follows_children: bool,
    pub has_wakers: bool,
    pub sampling: Limits,
    /// How many threads the kernel's table has room for, if it has a limit.
    pub max_threads: usize,
    /// How many pids and tids the map that lists the target has room for.
    pub max_target_ids: usize,
    /// Whether the kernel has a resume hook. If not, each wait's stack is taken as the wait begins.
    pub has_resume_hook: bool,
}

/// With wakers every wait is kept, since a chain of them goes through the waits of other threads.
pub fn sampling_limits(Options { waiting, purpose, .. }: &Options) -> Limits {
    let is_on = waiting.may_sample && !waiting.has_wakers;
    let threshold_ns = waiting.threshold.map_or(u64::MAX, |it| it.as_nanos() as u64);
    Limits {
        gap_ns: if is_on { 1_000_000_000 / purpose.short_wait_rate() } else { 0 },
        burst: purpose.short_wait_burst(),
        long_ns: LONG_WAIT_NS.min(threshold_ns),
    }
}

impl Tracking {
    pub fn new(options @ Options { target, waiting, .. }: &Options) -> Self {
        let follows_everyone = matches!(target.tasks, Tasks::All);
        let mut lister = target.lister(None);
        let threads = if follows_everyone {
            procfs::thread_count().unwrap_or(0)
        } else {
            lister.threads().len()
        };
        Self {
            follows_everyone,
            follows_children: target.inherit,
            has_wakers: waiting.has_wakers,
            sampling: sampling_limits(options),
            max_threads: MIN_THREADS.max(4 * threads),
            max_target_ids: 2 * (lister.whole_processes().len() + lister.single_threads().len())
                + 256,
            has_resume_hook: true,
        }
    }
}

/// Returns `None` if the kernel's BTF lacks a type or a field that the programs need.
pub fn for_event(
    event: &PlannedEvent,
    tracking: &Tracking,
    scheduler: &Scheduler,
    possible_cpus: u32,
    btf: &Btf,
) -> Option<WaitSettings> {
    let members = ["on_cpu", "exit_state", "self_exec_id", "thread", "cred", "cgroups"];
    let [on_cpu, exit_state, exec_count, thread, credentials, cgroups] =
        btf.offsets("task_struct", members)?;
    let in_task = |member| btf.offset("task_struct", member);
    let in_thread = if cfg!(target_arch = "aarch64") {
        btf.offset("thread_struct", "cpu_context")? + btf.offset("cpu_context", "sp")?
    } else {
        btf.offset("thread_struct", "sp")?
    };
    let [uid, gid] = btf.offsets("cred", ["uid", "gid"])?;
    let [node_parent, node_cgroup] = btf.offsets("cgroup_subsys_state", ["parent", "cgroup"])?;
    let is_legacy = Hierarchy::find().is_ok_and(|found| found.is_legacy);
    let own_node = if is_legacy {
        btf.offset("css_set", "subsys")? + 8 * Hierarchy::controller_index()?
    } else {
        // `struct cgroup` starts with its own `cgroup_subsys_state`.
        btf.offset("css_set", "dfl_cgrp")?
    };
    let tests_cgroups = event.is_changeable && event.ring_attr().samples(SampleType::CGROUP)
        || event.filter.as_ref().is_some_and(|it| it.filter.tests_cgroups());
    // A wait that is too short for the filter, whatever its other fields, is dropped at the context
    // switch by one comparison. That cannot be done when tracing, since only the filter can log the
    // reason for a drop. Nor can it without a resume hook, since a stack that was sent needs its
    // end.
    let drops_early = tracking.has_resume_hook && !log_enabled!(Level::Trace);
    let least_kept_ns = if event.is_changeable {
        // The program then takes the limit from the present filter.
        u64::MAX
    } else {
        event.filter.as_ref().map_or(0, |it| it.filter.program().least_kept(Field::Wait))
    };
    Some(WaitSettings {
        follows_everyone: tracking.follows_everyone.into(),
        follows_children: tracking.follows_children.into(),
        has_cgroup: event.cgroup.is_some().into(),
        tests_legacy_cgroups: (is_legacy && tests_cgroups).into(),
        least_kept_ns,
        drops_early: drops_early.into(),
        own_sample_ns: event.spec.attr.least_unmerged_period(),
        sampling: tracking.sampling,
        scheduler: scheduler.address,
        possible_cpus: possible_cpus.into(),
        state: in_task("__state").or_else(|| in_task("state"))?,
        on_cpu,
        cpu: in_task("cpu")
            .or_else(|| Some(in_task("thread_info")? + btf.offset("thread_info", "cpu")?))?,
        exit_state,
        exec_count,
        saved_stack_pointer: thread + in_thread,
        credentials,
        cgroups,
        pids: pid_layout(btf)?,
        uid,
        gid,
        own_node,
        node_parent,
        node_cgroup,
        cgroup_directory: btf.offset("cgroup", "kn")?,
        directory_id: btf.offset("kernfs_node", "id")?,
    })
}
