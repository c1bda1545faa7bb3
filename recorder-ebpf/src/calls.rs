//! The table of the calls that threads are in. See `recorder_common::calls`. Userspace makes all
//! programs of a recording share these three maps.

use core::arch::asm;
use core::hint::black_box;

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_RB_NO_WAKEUP};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use recorder_common::calls::{CallCounts, Caller, Ending, Following, Report};
use recorder_common::kernel::Architecture;
use recorder_common::lengths::{BUCKETS, bucket_of};

use crate::decide::settings;
use crate::fetch::{current, now, read_user_word};
use crate::task;

/// If a call's frame cannot be read, it is assumed to be swapped out, provided that it is within
/// this distance of the stack pointer. Otherwise the call is over.
const LARGEST_STACK_BYTES: u64 = 8 << 20;

/// The key is the address of the thread's `task_struct`.
#[map]
pub static CALLERS: HashMap<u64, Caller> = HashMap::with_max_entries(1, 0);

#[map]
static CALL_REPORTS: RingBuf = RingBuf::with_byte_size(1, 0);

#[map]
static CALL_COUNTS: Array<CallCounts> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// Adds atomically, with the only atomic instruction that Linux 5.10 has.
#[inline(always)]
pub fn add(total: &mut u64, amount: u64) {
    // SAFETY: the pointer is to a word of a map.
    unsafe {
        asm!("lock *(u64 *)({} + 0) += {}", in(reg) &raw mut *total, in(reg) amount, options(nostack));
    }
}

/// The lookup cannot fail.
#[inline(always)]
pub fn counts() -> Option<&'static mut CallCounts> {
    // SAFETY: the entry holds only numbers, which are changed by `add` alone.
    CALL_COUNTS.get_ptr_mut(0).map(|counts| unsafe { &mut *counts })
}

#[inline(always)]
pub fn caller(task: u64) -> Option<&'static mut Caller> {
    // SAFETY: the map is preallocated, and an entry is changed only while its task runs on this CPU
    // or on none.
    CALLERS.get_ptr_mut(task).map(|caller| unsafe { &mut *caller })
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

/// Whether the frame of the running thread's call has left the stack.
#[inline(always)]
pub fn is_over(caller: &Caller) -> bool {
    let (settings, here) = (settings(), stack_pointer());
    if settings.following != Following::Function {
        return false;
    } else if here > caller.stack_pointer {
        return !is_on_signal_stack(here) || is_on_signal_stack(caller.stack_pointer);
    }
    // Once the function has returned, its caller's next call overwrites the return address.
    settings.architecture == Architecture::X86_64
        && match read_user_word(caller.stack_pointer) {
            Some(word) => word != caller.return_address,
            None => caller.stack_pointer - here > LARGEST_STACK_BYTES,
        }
}

/// Ends the running thread's call, if it is in one.
#[inline(always)]
pub fn end(ending: Ending) {
    end_call(ending as u64);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn end_call(ending: u64) -> u64 {
    let following = settings().following;
    if following != Following::Nothing
        && let (Some(caller), Some(counts)) = (caller(current()), counts())
        && let start @ 1.. = caller.start
    {
        // No sample is kept for the call after this store, so the `was_sampled` that is read below
        // is final.
        black_box(&mut *caller).start = 0;
        let (&mut Caller { pid, tid, last_seen, was_sampled, .. }, closed_at) =
            (black_box(caller), now());
        let has_left = ending == Ending::Unseen as u64 && following == Following::Function;
        let length = if has_left { last_seen } else { closed_at }.saturating_sub(start);
        let report = Report { pid, tid, start, length, closed_at, ending };
        if counts.threshold_ns != 0
            && (length >= counts.threshold_ns || was_sampled != 0)
            && CALL_REPORTS.output::<Report>(&report, BPF_RB_NO_WAKEUP.into()).is_err()
        {
            add(&mut counts.lost_reports, 1);
        }
        count_call(length, ending);
    }
    black_box(0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_call(length: u64, ending: u64) -> u64 {
    if settings().following != Following::Nothing
        && let Some(counts) = counts()
        && let bucket @ ..BUCKETS = black_box(bucket_of(length))
    {
        add(&mut counts.lengths[bucket][0], 1);
        add(&mut counts.lengths[bucket][1], length);
        if let Some(total) = counts.endings.get_mut(black_box(ending) as usize) {
            add(total, 1);
        }
    }
    black_box(0)
}

/// Ends the running thread's call if it is over. Returns 1 if the thread is still in a call, and
/// marks that call as sampled if `is_sampled` is 1.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn check_call(is_sampled: u64) -> u64 {
    if settings().following == Following::Nothing {
        return 0;
    }
    let Some(caller) = caller(current()).filter(|caller| caller.start != 0) else { return 0 };
    if caller.is_changing == 0 && is_over(caller) {
        end(Ending::Unseen);
        return 0;
    }
    caller.last_seen = now();
    caller.was_sampled |= is_sampled as u16;
    1
}

/// Whether a sample of the running thread must be dropped because the thread is in no call. If it
/// is in one, the call is marked as sampled.
#[inline(always)]
pub fn excludes_running() -> bool {
    settings().following != Following::Nothing && check_call(1) == 0
}

/// Like [`excludes_running`], for a waiting thread. Its call was checked when it left its CPU.
#[cfg(feature = "waits")]
#[inline(always)]
pub fn excludes_waiting(task: u64) -> bool {
    let mark = |caller: &mut Caller| caller.was_sampled = 1;
    settings().following != Following::Nothing
        && caller(task).filter(|caller| caller.start != 0).map(mark).is_none()
}
