//! The table of the calls that threads are in. See `recorder_common::calls`. Userspace makes all
//! programs of a recording share these maps.
//!
//! An older verifier checks each global function even if nothing calls it, so each first tests that
//! calls are followed at all.

use core::arch::asm;
use core::hint::black_box;

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::bpf_ringbuf_output;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use recorder_common::calls::{
    CallControl, CallCounts, Caller, Ending, MAX_SUBJECTS, Report, Slot, origin, outcome,
};
use recorder_common::kernel::Architecture;
use recorder_common::lengths::{BUCKETS, bucket_of};
use recorder_common::names::Tables;

use crate::decide::{scratch, settings};
use crate::fetch::{current, now, read_user_word};
use crate::labels;
use crate::names::Processes;
use crate::task;

/// If a call's frame cannot be read, it is assumed to be swapped out, provided that it is within
/// this distance of the stack pointer. Otherwise the call is over.
const LARGEST_STACK_BYTES: u64 = 8 << 20;

/// The bits of what [`check_call`] returns.
const IN_CALL: u64 = 1;
const MAYBE_IN_CALL: u64 = 2;

/// See [`Slot`] for the keys.
#[map]
pub static CALLERS: HashMap<u64, Caller> = HashMap::with_max_entries(1, 0);

#[map]
static CALL_REPORTS: RingBuf = RingBuf::with_byte_size(1, 0);

#[map]
static CALL_CONTROL: Array<CallControl> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// One entry for each subject.
#[map]
static CALL_COUNTS: Array<CallCounts> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The start of a set of name tables, with only the entries of processes. They say in which
/// processes the probes are known to be in place.
#[map]
static CALL_PROCESSES: Array<u64> = Array::with_max_entries(1, BPF_F_MMAPABLE);

pub struct ProbedProcesses;

impl Tables for ProbedProcesses {
    #[inline(always)]
    fn word(&self, index: u32) -> Option<u64> {
        // SAFETY: the pointer is to an entry of the map, which userspace may write at any time.
        CALL_PROCESSES.get_ptr(index).map(|word| unsafe { word.read_volatile() })
    }
}

impl Processes for ProbedProcesses {
    #[inline(always)]
    fn set(&self, index: u32, value: u64) -> Option<()> {
        // SAFETY: the pointer is to an entry of the map.
        CALL_PROCESSES.get_ptr_mut(index).map(|word| unsafe { word.write_volatile(value) })
    }
}

/// Adds atomically, with the only atomic instruction that Linux 5.10 has.
#[inline(always)]
pub fn add(total: &mut u64, amount: u64) {
    // SAFETY: the pointer is to a word of a map.
    unsafe {
        asm!("lock *(u64 *)({} + 0) += {}", in(reg) &raw mut *total, in(reg) amount, options(nostack));
    }
}

/// `None` if no calls are followed.
#[inline(always)]
pub fn control() -> Option<&'static mut CallControl> {
    settings().following.is_on().then_some(())?;
    // SAFETY: the entry holds only numbers, which are changed by `add` or only ever set to 1.
    CALL_CONTROL.get_ptr_mut(0).map(|control| unsafe { &mut *control })
}

#[inline(always)]
pub fn counts(subject: u32) -> Option<&'static mut CallCounts> {
    // SAFETY: the entry holds only numbers, which are changed by `add` alone.
    CALL_COUNTS.get_ptr_mut(subject).map(|counts| unsafe { &mut *counts })
}

#[inline(always)]
pub fn caller(task: u64, slot: Slot) -> Option<&'static mut Caller> {
    if slot.is_found() && control()?.has_found_calls == 0 {
        return None;
    }
    // SAFETY: the map is preallocated, and an entry is changed only while its task runs on this CPU
    // or on none.
    CALLERS.get_ptr_mut(task + slot.0).map(|caller| unsafe { &mut *caller })
}

/// Like [`caller`], if that entry has a call.
#[inline(always)]
pub fn call(task: u64, slot: Slot) -> Option<&'static mut Caller> {
    caller(task, slot).filter(|caller| caller.start != 0)
}

/// The slots that are in use.
#[inline(always)]
pub fn slots() -> impl Iterator<Item = Slot> {
    let used = 2 * u64::from(settings().following.subjects);
    (0..2 * u64::from(MAX_SUBJECTS)).take_while(move |&slot| black_box(slot) < used).map(Slot)
}

#[inline(always)]
pub fn is_function(slot: Slot) -> bool {
    settings().following.functions >> slot.subject() & 1 != 0
}

/// The running thread's user stack pointer.
#[inline(always)]
pub fn stack_pointer() -> u64 {
    let settings = settings();
    let registers = task::user_registers(settings, task::current());
    task::member::<u64>(registers, settings.architecture.choose(152, 248))
}

#[inline(always)]
pub fn is_on_signal_stack(stack_pointer: u64) -> bool {
    let (layout, task) = (&settings().task, task::current());
    stack_pointer.wrapping_sub(task::member::<u64>(task, layout.signal_stack))
        < task::member::<u64>(task, layout.signal_stack_size)
}

/// Whether the frame of the running thread's call of a function has left the stack, whose pointer is
/// `here`.
#[inline(always)]
pub fn is_over(caller: &Caller, here: u64) -> bool {
    if here > caller.stack_pointer {
        return !is_on_signal_stack(here) || is_on_signal_stack(caller.stack_pointer);
    }
    // Once the function has returned, its caller's next call overwrites the return address.
    settings().architecture == Architecture::X86_64
        && match read_user_word(caller.stack_pointer) {
            Some(word) => word != caller.return_address,
            None => caller.stack_pointer - here > LARGEST_STACK_BYTES,
        }
}

#[inline(always)]
pub fn send(report: &Report, control: &mut CallControl) {
    send_bytes(((&raw const *report).cast_mut().cast(), size_of::<Report>() as u64), control);
}

#[inline(always)]
fn send_bytes((data, len): (*mut u8, u64), control: &mut CallControl) {
    let reports = (&raw const CALL_REPORTS).cast_mut().cast();
    // SAFETY: the data has the given length, and is only read.
    if unsafe { bpf_ringbuf_output(reports, data.cast(), len, BPF_RB_NO_WAKEUP.into()) } != 0 {
        add(&mut control.lost_reports, 1);
    }
}

/// Ends the running thread's call in a slot, if it has one. `outcome` is an [`Ending`] or
/// [`outcome::DISCARDED`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn end_call(slot: u64, outcome: u64) -> u64 {
    end(Slot(slot), outcome as u16);
    black_box(0)
}

#[inline(always)]
fn end(slot: Slot, outcome: u16) -> Option<()> {
    let (control, caller) = (control()?, call(current(), slot)?);
    let mut report = Report::ongoing(caller, slot, control.lost_reports);
    // No sample is kept for the call after this store, so the `announced` that is read below is
    // final.
    black_box(&mut *caller).start = 0;
    let caller = black_box(caller);
    report.closed_at = now();
    let has_left = outcome == Ending::Unseen as u16 && is_function(slot);
    if has_left {
        caller.highest_abandoned = caller.highest_abandoned.max(caller.stack_pointer);
    }
    let end = if has_left { caller.last_seen } else { report.closed_at };
    (report.length, report.outcome) = (end.saturating_sub(report.start), outcome);
    report.is_counted |= control.is_counting as u16;
    let is_slow = control.threshold_ns != 0 && report.length >= control.threshold_ns;
    if is_slow && let Some(labelled) = labels::calls::after_report(&report, slot) {
        send_bytes(labelled, control);
    } else if caller.announced != 0 || is_slow && !slot.is_found() {
        send(&report, control);
    }
    if slot.is_found() {
        let _ = CALLERS.remove(current() + slot.0);
    } else {
        let mut bucket = BUCKETS as u64;
        if report.is_counted != 0 {
            bucket = count_call(slot.subject().into(), report.length, outcome.into());
        }
        labels::calls::end(slot, bucket, report.length);
    }
    Some(())
}

/// Returns the bucket that the call is counted in, or [`BUCKETS`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_call(subject: u64, length: u64, outcome: u64) -> u64 {
    let Some(counts) = control().and_then(|_| counts(subject as u32)) else { return black_box(0) };
    if outcome == outcome::DISCARDED.into() {
        add(&mut counts.nested, 1);
    } else if let bucket @ ..BUCKETS = black_box(bucket_of(length))
        && let Some(total) = counts.endings.get_mut(black_box(outcome) as usize)
    {
        add(total, 1);
        add(&mut counts.lengths[bucket][0], 1);
        add(&mut counts.lengths[bucket][1], length);
        return bucket as u64;
    }
    black_box(BUCKETS as u64)
}

/// Reports that a task's call is going on, since it has a sample. It is reported once, and again
/// whenever reports have been lost.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn announce(task: u64, slot: u64) -> u64 {
    if let Some(control) = control()
        && let Some(caller) = call(task, Slot(slot))
        && caller.announced != control.lost_reports as u32 + 1
    {
        let report = Report::ongoing(caller, Slot(slot), control.lost_reports);
        caller.announced = report.losses + 1;
        send(&report, control);
    }
    black_box(0)
}

/// Ends the running thread's call in a slot if it is over. Returns [`IN_CALL`] or [`MAYBE_IN_CALL`]
/// if it is not, and then announces the call if `is_sampled` is 1.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn check_call(slot: u64, is_sampled: u64) -> u64 {
    let Some(caller) = control().and_then(|_| call(current(), Slot(slot))) else { return 0 };
    let is_unknown = caller.origin == origin::UNKNOWN;
    if is_function(Slot(slot))
        && !is_unknown
        && caller.is_changing == 0
        && is_over(caller, stack_pointer())
    {
        end_call(slot, Ending::Unseen as u64);
        return 0;
    }
    caller.last_seen = now();
    if is_sampled != 0 {
        announce(current(), slot);
    }
    if is_unknown { MAYBE_IN_CALL } else { IN_CALL }
}

/// Returns 1 unless the running thread is certain to be in no call.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn check_sampled_thread(is_in_user_mode: u64) -> u64 {
    let mut found = 0;
    for slot in slots() {
        // A span that was found in the kernel cannot be going on once its thread has left that.
        if is_in_user_mode != 0
            && slot.is_found()
            && settings().following.in_kernel >> slot.subject() & 1 != 0
        {
            end_call(slot.0, outcome::DISCARDED.into());
        }
        found |= check_call(slot.0, 1);
    }
    let Some(scratch) = control().and_then(|_| scratch()) else { return 1 };
    scratch.is_call_uncertain = (found & IN_CALL == 0).into();
    let needs_probes = settings().following.has_uprobes != 0;
    (found != 0 || needs_probes && ProbedProcesses.pid_if_current(settings()).is_none()).into()
}

/// Whether a sample of the running thread must be dropped because the thread is in no call.
#[inline(always)]
pub fn excludes_running(is_in_user_mode: bool) -> bool {
    settings().following.is_on() && check_sampled_thread(is_in_user_mode.into()) == 0
}

/// Announces the calls of a waiting thread, whose sample userspace makes. They were checked when it
/// left its CPU.
#[cfg(feature = "waits")]
#[inline(always)]
pub fn announce_calls_of(task: u64) {
    for slot in slots() {
        announce(task, slot.0);
    }
}
