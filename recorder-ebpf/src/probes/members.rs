//! The set of the target's tasks, for probes that fire in other tasks too. Userspace adds those
//! that it knows of, and a hook adds a member's children before they first run.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use recorder_common::probes::FORKED_MEMBER;
use recorder_common::waits::WHOLE_PROCESS;

use super::probe_settings;
use crate::any_task::read;
use crate::decide::settings;
use crate::fetch;

/// See [`WHOLE_PROCESS`] and [`FORKED_MEMBER`] for the keys.
#[map]
static MEMBERS: HashMap<u64, u8> = HashMap::with_max_entries(1, 0);

/// The running process's pid in the initial namespace.
#[inline(always)]
fn global_pid() -> u64 {
    bpf_get_current_pid_tgid() >> 32
}

#[inline(always)]
pub fn has_running_thread() -> bool {
    let has = |key: u64| MEMBERS.get_ptr(key).is_some();
    let has_ids = |(pid, tid)| has(WHOLE_PROCESS | u64::from(pid)) || has(u64::from(tid));
    fetch::task_ids(settings()).is_some_and(has_ids) || has(FORKED_MEMBER | global_pid())
}

/// On `sched_process_fork`: the new task's pid in the initial namespace. `None` if it is a thread.
#[inline(always)]
pub fn forked_process(child: u64) -> Option<u64> {
    Some(read::<u32>(child + probe_settings().global_pid)).filter(|&pid| pid != global_pid())
}

/// On `sched_process_fork`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn add_forked_member(arguments: *const u64) -> u32 {
    // SAFETY: the tracepoint's second argument is the child.
    if let Some(pid) = forked_process(unsafe { arguments.add(1).read() })
        && has_running_thread()
    {
        let _ = MEMBERS.insert(FORKED_MEMBER | pid, 0, 0);
    }
    0
}

/// On `sched_process_exit`. If other threads outlive the main one, userspace has added their
/// process by then.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn remove_forked_member(_: *const u64) -> u32 {
    let key = FORKED_MEMBER | global_pid();
    if bpf_get_current_pid_tgid() as u32 == global_pid() as u32 && MEMBERS.get_ptr(key).is_some() {
        let _ = MEMBERS.remove(key);
    }
    0
}
