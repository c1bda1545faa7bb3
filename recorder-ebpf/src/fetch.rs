//! Gathers the fields that the filter tests.

use aya_ebpf::helpers::generated::bpf_get_current_cgroup_id;
use aya_ebpf::helpers::{
    bpf_get_current_pid_tgid, bpf_get_current_uid_gid, bpf_get_smp_processor_id,
};
use recorder_common::field::{Field, Values};
use recorder_common::kernel::Settings;

use crate::context::{Context, read_kernel_word};

const LOW_HALF: u64 = u32::MAX as u64;

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn direct_fields(context: Context, settings: &Settings, values: &mut Values) {
    let wanted = |field| settings.direct.contains(field);
    if wanted(Field::Ip) {
        values.set(Field::Ip, context.ip());
    }
    if wanted(Field::Period) {
        values.set(Field::Period, context.period());
    }
    if wanted(Field::Addr) {
        values.set(Field::Addr, context.addr());
    }
    if wanted(Field::Cpu) {
        values.set(Field::Cpu, cpu().into());
    }
    if wanted(Field::Pid) || wanted(Field::Tid) {
        let both = bpf_get_current_pid_tgid();
        values.set(Field::Pid, both >> 32);
        values.set(Field::Tid, both & LOW_HALF);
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
pub fn prepared_fields(context: Context, settings: &Settings, values: &mut Values) {
    if settings.prepared_len == 0 {
        return;
    }
    let Some(sample) = context.prepared_sample() else { return };
    for field in settings.prepared.iter().take(settings.prepared_len as usize) {
        if let Some(word) = read_kernel_word(sample + field.byte_offset) {
            values.set_slot(field.slot as usize, word & field.mask);
        }
    }
}
