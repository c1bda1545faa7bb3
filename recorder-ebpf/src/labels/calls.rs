//! The labels of calls. They are read as a call begins, and kept until it ends: for its samples, for
//! its report, and to count its length under each of their values.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LruHashMap};
use recorder_common::calls::{MAX_SUBJECTS, Report, Slot};
use recorder_common::labels::{
    MAX_LABELS, MAX_LIST_BYTES, Origin, ValueCounts, Workspace, kind, value_slots,
};
use recorder_common::lengths::BUCKETS;
use zerocopy::IntoBytes;

use super::{entry_at, label_settings, open_entry, padded_size, with_front, workspace_for};
use crate::calls::add;
use crate::decide::settings;
use crate::fetch::current;

/// The keys are those of the table of calls.
#[map]
pub(super) static CALL_LABELS: LruHashMap<u64, Workspace> = LruHashMap::with_max_entries(1, 0);

/// See [`value_slots`].
#[map]
static CALL_VALUES: Array<ValueCounts> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
pub(super) fn are_on() -> bool {
    label_settings().subjects != 0
}

#[inline(always)]
pub(super) fn workspace_of_call(key: u64) -> Option<&'static mut Workspace> {
    // SAFETY: the map is preallocated, and an entry is changed only while its task runs on this CPU.
    if are_on() { CALL_LABELS.get_ptr_mut(key).map(|work| unsafe { &mut *work }) } else { None }
}

#[inline(always)]
fn of_current_call(key: u64) -> Option<&'static mut Workspace> {
    workspace_of_call(key).filter(|work| work.is_current != 0)
}

#[inline(always)]
pub(super) fn counts(label: u64, slot: u32) -> Option<&'static mut ValueCounts> {
    let index = label as u32 * value_slots::PER_LABEL + slot;
    // SAFETY: the entry holds only numbers. It is filled once it is claimed, and then changed by `add`.
    CALL_VALUES.get_ptr_mut(index).map(|counts| unsafe { &mut *counts })
}

#[inline(always)]
pub(super) fn labels() -> impl Iterator<Item = u64> {
    (0..MAX_LABELS as u64).take_while(|&label| black_box(label) < label_settings().count)
}

/// Copies a label of the thread's latest call into the open entry, and returns its kind.
#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn copy_label_of_call(owner: u64, label: u64) -> u64 {
    let Some(work) = workspace_for(owner, Origin::CallArgument) else { return 0 };
    work.cursor = [0; 3];
    for subject in
        (0..MAX_SUBJECTS).take_while(|&it| u64::from(black_box(it)) < label_settings().subjects)
    {
        note_if_later(owner, work.thread.task + Slot::seen(subject).0);
    }
    let Some(of_call) = of_current_call(black_box(&*work).cursor[0]) else {
        // Where only the samples in calls are kept, this call's start was not seen.
        return if settings().following.is_on() { kind::UNKNOWN } else { kind::NONE }.into();
    };
    let start = u64::from(of_call.starts[black_box(label) as usize % MAX_LABELS]);
    let Some(room) = open_entry(work).filter(|_| start < MAX_LIST_BYTES as u64) else { return 0 };
    let entry = entry_at(&mut of_call.list, start);
    let size = black_box(padded_size(&entry.header)) as u32 % 1024;
    // SAFETY: an entry has room for any such size.
    unsafe { bpf_probe_read_kernel((&raw mut *room).cast(), size, (&raw const *entry).cast()) };
    entry.header.kind.into()
}

/// The cursor holds the key of the latest call so far, and when it began.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn note_if_later(owner: u64, key: u64) -> u64 {
    if let Some(work) = workspace_for(owner, Origin::CallArgument)
        && let Some(of_call) = of_current_call(key).filter(|it| it.began >= work.cursor[1])
    {
        (work.cursor[0], work.cursor[1]) = (key, of_call.began);
    }
    black_box(0)
}

/// The report of the running thread's call followed by its labels, as an address and a size. `None` if
/// the call has none.
#[inline(always)]
pub fn after_report(report: &Report, slot: Slot) -> Option<(*mut u8, u64)> {
    Some(with_front(&mut of_current_call(current() + slot.0)?.list, report.as_bytes()))
}

/// Called when the running thread's call in a slot has ended. It is counted in `bucket`, unless that
/// is [`BUCKETS`].
#[inline(always)]
pub fn end(slot: Slot, bucket: u64, length: u64) {
    if are_on() {
        end_labels_of_call(slot.0, bucket, length);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn end_labels_of_call(slot: u64, bucket: u64, length: u64) -> u64 {
    for label in labels().take_while(|_| are_on() && bucket < BUCKETS as u64) {
        count_for_value(slot, label, bucket, length);
    }
    if let Some(work) = workspace_of_call(current() + slot) {
        work.is_current = 0;
    }
    black_box(0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_for_value(slot: u64, label: u64, bucket: u64, length: u64) -> u64 {
    let index = match of_current_call(current() + slot) {
        Some(work) => work.value_slots[black_box(label) as usize % MAX_LABELS].into(),
        None => value_slots::UNKNOWN + Slot(slot).subject(),
    };
    if are_on()
        && let Some(counts) = counts(label, index)
        && let bucket @ ..BUCKETS = black_box(bucket as usize)
    {
        add(&mut counts.lengths[bucket][0], 1);
        add(&mut counts.lengths[bucket][1], length);
    }
    black_box(0)
}
