//! Reads the labels of a call as it begins, and finds the counts of their values.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use recorder_common::calls::Slot;
use recorder_common::labels::{MAX_LABELS, MAX_LIST_BYTES, kind, value_slots};
use recorder_common::names::mix;
use recorder_common::waits::State;

use super::calls::{CALL_LABELS, are_on, counts, labels, workspace_of_call};
use super::{
    SURVEYED, describe_thread, entry_at, label_settings, padded_size, payload_word, read_all, word,
    workspace,
};
use crate::calls::add;
use crate::decide::settings;
use crate::fetch::{current, now};
use crate::task;

/// The index of each slot of `CALL_VALUES` that is in use, since Linux 5.10 has no atomic instruction
/// that could give a slot to just one of two CPUs.
#[map]
static VALUE_CLAIMS: HashMap<u32, u8> = HashMap::with_max_entries(1, 0);

/// Reads the labels of the call that the running thread is beginning. `record` is that of a
/// tracepoint, or 0.
#[inline(always)]
pub fn begin(slot: Slot, pid: u32, site: u64, record: u64) {
    let key = current() + slot.0;
    let added = || {
        add_workspace(key);
        workspace_of_call(key)
    };
    if are_on()
        && let Some(work) = workspace_of_call(key).or_else(added)
    {
        (work.is_current, work.pid, work.site, work.thread.record) = (0, pid.into(), site, record);
        read_labels_of_call(key, slot.subject().into());
    }
}

/// Called when the running thread exits or execs.
#[inline(always)]
pub fn forget(slot: Slot) {
    if are_on() {
        let _ = CALL_LABELS.remove(current() + slot.0);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_workspace(key: u64) -> u64 {
    // These programs survey no thread, so that workspace is all zeros.
    if let Some(zeros) = workspace(SURVEYED).filter(|_| are_on()) {
        let _ = CALL_LABELS.insert(key, zeros, 0);
    }
    black_box(0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_labels_of_call(key: u64, subject: u64) -> u64 {
    let Some(work) = workspace_of_call(key) else { return 0 };
    describe_thread(work, task::current());
    // A span that begins in the kernel has an object as a wait there would.
    work.in_kernel = (work.thread.record != 0).into();
    work.state = if work.thread.record != 0 { State::Sleeping } else { State::Running } as u64;
    read_all(key);
    for label in labels() {
        find_value(key, subject, label);
    }
    if label_settings().subjects > 1 {
        work.began = now();
    }
    black_box(work).is_current = 1;
    black_box(0)
}

/// Finds or claims the slot that counts the calls with this value of a label.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_value(key: u64, subject: u64, label: u64) -> u64 {
    let Some(work) = workspace_of_call(key) else { return 0 };
    let index = black_box(label) as usize % MAX_LABELS;
    work.value_slots[index] = value_slots::UNKNOWN as u16 + subject as u16;
    if usize::from(work.starts[index]) >= MAX_LIST_BYTES {
        return 0;
    }
    let hash = hash_entry(key, subject, work.starts[index].into());
    let mut found = value_slots::OTHER as u64 + subject;
    for probe in 0..value_slots::PROBES {
        let slot = u64::from(((hash >> 40) as u32 + probe) % value_slots::HASHED);
        if try_value_slot(key, label, slot, hash, subject) != 0 {
            found = slot;
            break;
        }
    }
    black_box(work).value_slots[index] = found as u16;
    black_box(0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hash_entry(key: u64, subject: u64, start: u64) -> u64 {
    let Some(work) = workspace_of_call(key) else { return 0 };
    let entry = entry_at(&mut work.list, start);
    let mut hash = mix(mix(1, subject), zerocopy::transmute!(entry.header));
    // An address means the same only in the forks of one process.
    if matches!(entry.header.kind, kind::UNREAD | kind::LOCK) {
        hash = mix(hash, word(work.thread.address_space + settings().task.main_stack_top));
    }
    let words = padded_size(&entry.header) / 8 - 1;
    for index in (0..128).take_while(|&index| index as u64 != words) {
        hash = mix(hash, payload_word(entry, index));
    }
    hash | 1
}

/// Returns 1 if the slot is now that of the value with this hash.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn try_value_slot(key: u64, label: u64, slot: u64, hash: u64, subject: u64) -> u64 {
    let Some(work) = workspace_of_call(key) else { return 0 };
    let Some(counts_here) = counts(label, slot as u32) else { return 0 };
    if counts_here.hash == 0 {
        let Some(used) = counts(label, value_slots::USED) else { return 0 };
        let index = label as u32 * value_slots::PER_LABEL + slot as u32;
        if used.hash >= value_slots::MAX_VALUES
            || VALUE_CLAIMS.insert(index, 0, BPF_NOEXIST.into()).is_err()
        {
            return 0;
        }
        add(&mut used.hash, 1);
        let start = work.starts[black_box(label) as usize % MAX_LABELS];
        let entry = entry_at(&mut work.list, start.into());
        let room = &mut counts_here.entry;
        let size = black_box(padded_size(&entry.header)).min(size_of_val(room) as u64) as u32;
        // SAFETY: the buffer has room for `size` bytes.
        unsafe {
            bpf_probe_read_kernel(room.as_mut_ptr().cast(), size, (&raw const *entry).cast())
        };
        counts_here.subject = subject;
        black_box(&mut *counts_here).hash = hash;
    } else if counts_here.hash != hash {
        return 0;
    }
    if counts_here.pid != work.pid {
        counts_here.pid = work.pid;
    }
    1
}
