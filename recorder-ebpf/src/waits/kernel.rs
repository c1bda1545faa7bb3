//! Reads the ids and the cgroup of any task, not only the running one. An unreadable value is 0.

use core::hint::black_box;

use recorder_common::waits::Thread;

use super::{control, wait_settings};
use crate::any_task::{read, tid_at_level};

/// A cgroup that is nested deeper than this below the target's counts as outside the target.
const MAX_CGROUP_DEPTH: usize = 64;

/// The task's tid in the recorder's pid namespace. 0 if the task is in an outer one.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn tid_of(task: u64) -> u64 {
    control().map_or(0, |it| tid_at_level(&wait_settings().pids, task, it.namespace_level))
}

/// The id of the cgroup of a node, which is a `cgroup_subsys_state`.
#[inline(always)]
fn id_of_node(node: u64) -> u64 {
    let layout = wait_settings();
    let directory = read::<u64>(read::<u64>(node + layout.node_cgroup) + layout.cgroup_directory);
    read::<u64>(directory + layout.directory_id)
}

#[inline(always)]
pub fn cgroup_of(task: u64) -> u64 {
    let layout = wait_settings();
    id_of_node(read::<u64>(read::<u64>(task + layout.cgroups) + layout.own_node))
}

/// Whether the target is a cgroup, and the task is neither in it nor below it.
#[inline(always)]
pub fn is_outside(thread: &mut Thread, task: u64) -> bool {
    let layout = wait_settings();
    let Some(control) = (layout.has_cgroup != 0).then(control).flatten() else { return false };
    let cgroups = read::<u64>(task + layout.cgroups);
    if thread.cgroups != cgroups ^ control.cgroup {
        thread.cgroups = cgroups ^ control.cgroup;
        let node = read::<u64>(cgroups + layout.own_node);
        thread.is_outside = (lies_in(node, control.cgroup) == 0).into();
    }
    thread.is_outside != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn lies_in(mut node: u64, cgroup: u64) -> u64 {
    for _ in 0..MAX_CGROUP_DEPTH {
        if black_box(node) == 0 || wait_settings().has_cgroup == 0 {
            break;
        }
        if id_of_node(node) == cgroup {
            return 1;
        }
        node = read::<u64>(node + wait_settings().node_parent);
    }
    0
}
