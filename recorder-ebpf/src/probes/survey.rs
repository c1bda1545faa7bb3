//! The iterator over tasks that lists threads, so that userspace can look for calls on their stacks.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::probes::{ListedThread, SURVEYED_WORDS, SurveyControl};

use super::probe_settings;
use crate::any_task::{namespace_level, output, read, read_user_state, tid_at_level};
use crate::fetch::current;

#[map]
static SURVEY: Array<SurveyControl> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The lookup cannot fail.
#[inline(always)]
fn survey_control() -> Option<&'static mut SurveyControl> {
    // SAFETY: the entry holds only numbers, and only one iteration runs at a time.
    SURVEY.get_ptr_mut(0).map(|control| unsafe { &mut *control })
}

/// A task's pid in the upper half and its tid in the lower, in the recorder's pid namespace. The
/// iterator must have run once before.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ids_of(task: u64) -> u64 {
    let Some(level) = survey_control().map(|control| control.namespace_level) else { return 0 };
    let layout = &probe_settings().pids;
    let leader = read::<u64>(task + layout.leader);
    tid_at_level(layout, leader, level) << 32 | tid_at_level(layout, task, level)
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
fn list_threads(context: *mut c_void) -> u32 {
    // SAFETY: the context's second word is the task.
    let typed_task = unsafe { context.cast::<u64>().add(1).read() };
    if typed_task != 0 {
        list(context, typed_task);
    }
    0
}

#[inline(always)]
fn list(context: *mut c_void, typed_task: u64) -> Option<()> {
    let (layout, control) = (probe_settings(), survey_control()?);
    control.namespace_level = namespace_level(&layout.pids, current());
    // Storing the pointer in a map and reading it back makes it a plain number.
    control.thread.task = typed_task;
    let task = black_box(&mut *control).thread.task;
    let ids = ids_of(task);
    let (pid, control) = ((ids >> 32) as u32, survey_control()?);
    let is_wanted = control.pids[pid as usize / 64 % SURVEYED_WORDS] >> (pid % 64) & 1 != 0;
    (is_wanted && read::<u32>(task + layout.exit_state) == 0).then_some(())?;
    let thread = &mut control.thread;
    (thread.pid, thread.tid) = (pid, ids as u32);
    // These come first, so that an equal count later shows that the registers have not changed.
    thread.switches = read::<u64>(task + layout.voluntary_switches)
        + read::<u64>(task + layout.involuntary_switches);
    thread.is_on_cpu = read::<u8>(task + layout.on_cpu) as u32;
    thread.is_runnable = (read::<u32>(task + layout.state) == 0).into();
    read_user_state(task, typed_task, &mut thread.user);
    output(context, thread, size_of::<ListedThread>())
}
