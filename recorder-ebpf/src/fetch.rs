//! Gathers the fields that depend on the running task and its CPU alone.

use aya_ebpf::bindings::bpf_pidns_info;
use aya_ebpf::helpers::generated::{
    bpf_get_current_cgroup_id, bpf_get_current_comm, bpf_get_current_task,
    bpf_get_ns_current_pid_tgid, bpf_ktime_get_ns,
};
use aya_ebpf::helpers::{
    bpf_get_current_pid_tgid, bpf_get_current_uid_gid, bpf_get_smp_processor_id,
    bpf_probe_read_kernel, bpf_probe_read_user,
};
use recorder_common::field::{Field, Values};
use recorder_common::kernel::Settings;

const LOW_HALF: u64 = u32::MAX as u64;

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// The address of the running task, as a plain number rather than a pointer that the verifier
/// tracks.
#[inline(always)]
pub fn current() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_current_task() }
}

#[inline(always)]
pub fn comm() -> [u64; 2] {
    let mut name = [0u64; 2];
    // SAFETY: the buffer has the 16 bytes that are written.
    unsafe { bpf_get_current_comm(name.as_mut_ptr().cast(), 16) };
    name
}

/// The running task's pid and tid, as the recorder sees them. If the recorder is in a pid
/// namespace, this is `None` for a task of any other namespace, even a nested one.
#[inline(always)]
pub fn task_ids(settings: &Settings) -> Option<(u32, u32)> {
    let [device, inode] = settings.pid_namespace;
    if inode == 0 {
        let both = bpf_get_current_pid_tgid();
        return Some(((both >> 32) as u32, both as u32));
    }
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the struct has the given size.
    let status =
        unsafe { bpf_get_ns_current_pid_tgid(device, inode, &mut ids, size_of_val(&ids) as u32) };
    (status == 0).then_some((ids.tgid, ids.pid))
}

#[inline(always)]
pub fn task_fields(settings: &Settings, values: &mut Values) {
    let wanted = |field| settings.direct.contains(field);
    if wanted(Field::Cpu) {
        values.set(Field::Cpu, cpu().into());
    }
    if (wanted(Field::Pid) || wanted(Field::Tid))
        && let Some((pid, tid)) = task_ids(settings)
    {
        values.set(Field::Pid, pid.into());
        values.set(Field::Tid, tid.into());
    }
    if wanted(Field::Uid) || wanted(Field::Gid) {
        let both = bpf_get_current_uid_gid();
        values.set(Field::Gid, both >> 32);
        values.set(Field::Uid, both & LOW_HALF);
    }
    if wanted(Field::Cgroup) {
        // SAFETY: the helper has no preconditions.
        values.set(Field::Cgroup, unsafe { bpf_get_current_cgroup_id() });
    }
}

#[inline(always)]
pub fn read_kernel_word(address: u64) -> Option<u64> {
    // SAFETY: the helper returns an error for an address that cannot be read.
    unsafe { bpf_probe_read_kernel(address as *const u64) }.ok()
}

#[inline(always)]
pub fn read_user_word(address: u64) -> Option<u64> {
    // SAFETY: the helper returns an error for an address that cannot be read.
    unsafe { bpf_probe_read_user(address as *const u64) }.ok()
}
