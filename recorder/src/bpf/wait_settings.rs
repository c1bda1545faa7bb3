//! Tells the programs that time waits of the target, and where the kernel keeps what they read.

use log::{Level, log_enabled};
use recorder_common::field::Field;
use recorder_common::program::Program;
use recorder_common::waits::WaitSettings;

use crate::format::attr::SampleType;
use crate::host::btf::Btf;
use crate::host::cgroups::Hierarchy;
use crate::host::scheduler::Scheduler;
use crate::plan::{PlannedEvent, Timing};

/// `None` if the kernel's types lack something.
pub fn for_event(
    event: &PlannedEvent,
    timing: &Timing,
    filter: &Program,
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
    let may_drop_early = timing.has_resume_hook && !log_enabled!(Level::Trace);
    Some(WaitSettings {
        follows_everyone: timing.follows_everyone.into(),
        follows_children: timing.follows_children.into(),
        has_cgroup: event.cgroup.is_some().into(),
        tests_legacy_cgroups: (is_legacy && tests_cgroups).into(),
        least_kept_ns: match may_drop_early {
            true if event.is_changeable => u64::MAX,
            true => filter.least_kept(Field::Wait),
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
