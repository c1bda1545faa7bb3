//! Tells the programs that time waits of the target, and where the kernel keeps what they read.

use log::{Level, log_enabled};
use recorder_common::field::Field;
use recorder_common::waits::WaitSettings;

use crate::format::attr::SampleType;
use crate::host::btf::Btf;
use crate::host::cgroups::Hierarchy;
use crate::host::procfs;
use crate::host::scheduler::Scheduler;
use crate::plan::PlannedEvent;
use crate::plan::options::{Options, Tasks};

/// The table of threads has room for so many, or for four times those that there are.
const LEAST_THREADS: usize = 1 << 14;

/// Whose waits are timed, and how.
#[derive(Clone, Debug)]
pub struct Tracking {
    pub follows_everyone: bool,
    pub follows_children: bool,
    pub has_wakers: bool,
    /// For how many threads the kernel's table has room, and how many ids may name the target.
    pub max_threads: usize,
    pub max_target_ids: usize,
    /// If not, each wait's stack is taken as it begins.
    pub has_resume_hook: bool,
}

impl Tracking {
    pub fn new(Options { target, waiting, .. }: &Options) -> Self {
        let follows_everyone = matches!(target.tasks, Tasks::All);
        let mut lister = target.lister(None);
        let threads = match follows_everyone {
            true => procfs::thread_count().unwrap_or(0),
            false => lister.threads().len(),
        };
        Self {
            follows_everyone,
            follows_children: target.inherit,
            has_wakers: waiting.has_wakers,
            max_threads: LEAST_THREADS.max(4 * threads),
            max_target_ids: 2 * (lister.whole_processes().len() + lister.single_threads().len())
                + 256,
            has_resume_hook: true,
        }
    }
}

/// `None` if the kernel's types lack something.
pub fn for_event(
    event: &PlannedEvent,
    tracking: &Tracking,
    scheduler: &Scheduler,
    possible_cpus: u32,
    btf: &Btf,
) -> Option<WaitSettings> {
    let members = [
        "on_cpu",
        "exit_state",
        "self_exec_id",
        "thread",
        "thread_pid",
        "group_leader",
        "cred",
        "cgroups",
    ];
    let [on_cpu, exit_state, exec_count, thread, own_pid, leader, credentials, cgroups] =
        btf.offsets("task_struct", members)?;
    let in_task = |member| btf.offset("task_struct", member);
    let in_thread = match cfg!(target_arch = "aarch64") {
        true => btf.offset("thread_struct", "cpu_context")? + btf.offset("cpu_context", "sp")?,
        false => btf.offset("thread_struct", "sp")?,
    };
    let [pid_level, pid_numbers] = btf.offsets("pid", ["level", "numbers"])?;
    let [uid, gid] = btf.offsets("cred", ["uid", "gid"])?;
    let [node_parent, node_cgroup] = btf.offsets("cgroup_subsys_state", ["parent", "cgroup"])?;
    let is_legacy = Hierarchy::find().is_ok_and(|found| found.is_legacy);
    let own_node = match is_legacy {
        true => btf.offset("css_set", "subsys")? + 8 * Hierarchy::controller_index()?,
        // A cgroup starts with its own node.
        false => btf.offset("css_set", "dfl_cgrp")?,
    };
    let tests_cgroups = event.is_changeable && event.ring_attr().samples(SampleType::CGROUP)
        || event.filter.as_ref().is_some_and(|it| it.filter.tests_cgroups());
    // The filter has to be asked for the reason of a drop, and a stack that was sent needs its end.
    let may_drop_early = tracking.has_resume_hook && !log_enabled!(Level::Trace);
    Some(WaitSettings {
        follows_everyone: tracking.follows_everyone.into(),
        follows_children: tracking.follows_children.into(),
        has_cgroup: event.cgroup.is_some().into(),
        tests_legacy_cgroups: (is_legacy && tests_cgroups).into(),
        least_kept_ns: match may_drop_early {
            true if event.is_changeable => u64::MAX,
            true => {
                event.filter.as_ref().map_or(0, |it| it.filter.program().least_kept(Field::Wait))
            }
            false => 0,
        },
        own_sample_ns: event.spec.attr.least_unmerged_period(),
        scheduler: scheduler.address,
        possible_cpus: possible_cpus.into(),
        state: in_task("__state").or_else(|| in_task("state"))?,
        on_cpu,
        cpu: in_task("cpu")
            .or_else(|| Some(in_task("thread_info")? + btf.offset("thread_info", "cpu")?))?,
        exit_state,
        exec_count,
        saved_stack_pointer: thread + in_thread,
        own_pid,
        leader,
        credentials,
        cgroups,
        pid_level,
        pid_numbers,
        pid_number_bytes: btf.size("upid")?,
        uid,
        gid,
        own_node,
        node_parent,
        node_cgroup,
        cgroup_folder: btf.offset("cgroup", "kn")?,
        folder_id: btf.offset("kernfs_node", "id")?,
    })
}
