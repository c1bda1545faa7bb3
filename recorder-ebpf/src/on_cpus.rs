//! The program for a movable event's descriptors on whole CPUs. It drops the samples of other tasks,
//! and passes the target's on to the event's filter. See `recorder_common::on_cpus`.
//!
//! It calls no function of its own, since older kernels allow no tail call from such a program.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated::bpf_tail_call;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, ProgramArray};
use recorder_common::on_cpus::{MAX_TASK_EVENTS, TargetCounts, TargetTest};

use crate::decide::settings;
use crate::fetch::{self, read_kernel_word};
use crate::perf_event::Context;
use crate::source::Source;

/// `PERF_EVENT_STATE_OFF`.
const DISABLED: i32 = -1;

// The loader replaces it.
#[unsafe(no_mangle)]
static TARGET_TEST: TargetTest = zerocopy::transmute!([0u8; size_of::<TargetTest>()]);

/// One entry for each possible CPU.
#[map]
static TARGET_COUNTS: Array<TargetCounts> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The event's own program, if it has one.
#[map]
static EVENT_PROGRAM: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
fn test_target(pointer: *mut c_void) -> u32 {
    if count_if_of_target(Context::new(pointer, settings())).is_none() {
        return 0;
    }
    // SAFETY: the map holds a program of the same type. If it is empty, the call returns.
    unsafe { bpf_tail_call(pointer, (&raw const EVENT_PROGRAM).cast_mut().cast(), 0) };
    1
}

/// `Some` if the sample is the target's, at a privilege level that is wanted.
#[inline(always)]
fn count_if_of_target(context: Context) -> Option<()> {
    let test = black_box(&TARGET_TEST);
    // SAFETY: the entry belongs to this CPU, and userspace only reads it.
    let counts = unsafe { &mut *TARGET_COUNTS.get_ptr_mut(fetch::cpu())? };
    counts.all_samples += 1;
    let task_events = read_kernel_word(fetch::current() + test.context).filter(|&it| it != 0)?;
    let event = context.event()?;
    let copy = find_copy(test, event, task_events, counts)?;
    (read_kernel_word(copy + test.state)? as i32 == DISABLED).then_some(())?;
    let period = context.period();
    let missed = match test.timer_expiry {
        0 => 0,
        offset => fetch::now().saturating_sub(read_kernel_word(event + offset)?) / period.max(1),
    };
    counts.target_samples += 1;
    counts.missed_ticks += missed;
    counts.count += (1 + missed) * period;
    let is_excluded =
        if context.in_user_space() { test.excludes_user } else { test.excludes_kernel };
    (is_excluded == 0).then_some(())
}

/// Finds an event of the running task that has the same PMU as `event`, and was opened by the same
/// thread or inherited from one that was.
#[inline(always)]
fn find_copy(
    test: &TargetTest,
    event: u64,
    task_events: u64,
    counts: &mut TargetCounts,
) -> Option<u64> {
    let member = |event: u64, offset: u64| read_kernel_word(event + offset);
    let (pmu, owner) = (member(event, test.pmu)?, member(event, test.owner)?);
    let head = task_events + test.event_list;
    let mut node = head;
    for _ in 0..MAX_TASK_EVENTS {
        node = read_kernel_word(node).filter(|&next| next != head)?;
        let candidate = node - test.event_entry;
        if member(candidate, test.pmu)? == pmu {
            let parent = member(candidate, test.parent)?;
            if member(if parent == 0 { candidate } else { parent }, test.owner)? == owner {
                return Some(candidate);
            }
        }
    }
    counts.unsure_samples += 1;
    None
}
