//! The iterator over tasks, with which userspace adds the target's threads to the table and finds
//! those that are still waiting. See `recorder_common::waits::pass`.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::helpers::generated::bpf_get_task_stack;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use recorder_common::waits::{
    ALREADY_WAITING, Control, OpenWait, State, WHOLE_PROCESS, Wait, kind, pass,
};

use super::kernel::{cgroup_of, is_outside, tid_of};
use super::threads::{Task, add_thread, thread};
use super::{argument, control, set_ip, wait_settings};
use crate::any_task::{copy, namespace_level, output, read, read_user_state};
use crate::calls::announce_calls_of;
use crate::decide::settings;
use crate::fetch::current;
use crate::labels;

/// The target's pids and tids (see [`WHOLE_PROCESS`]). The value is 1 for a command that has yet to
/// start.
#[map]
static WANTED: HashMap<u64, u64> = HashMap::with_max_entries(1, 0);

/// Room to build a report in. One entry is enough, since only one iteration runs at a time.
#[map]
static REPORT: Array<OpenWait> = Array::with_max_entries(1, 0);

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
fn survey(context: *mut c_void) -> u32 {
    let typed_task = argument(context, 1);
    if typed_task != 0
        && let (Some(control), Some(report)) = (control(), REPORT.get_ptr_mut(0))
    {
        // SAFETY: nothing else uses the entry.
        let report = unsafe { &mut *report };
        let task = Task::new(typed_task, &mut report.wait.task);
        if read::<u32>(task.address + wait_settings().exit_state) != 0 {
            return 0;
        }
        match control.pass {
            pass::ENROL => enrol(task, control),
            pass::VERIFY => report_missed_claim(context, task, control, report),
            _ => report_wait(context, task, control, report),
        };
    }
    0
}

#[inline(always)]
fn pid_of(task: u64) -> u64 {
    tid_of(read::<u64>(task + wait_settings().pids.leader))
}

#[inline(always)]
fn is_on_cpu(task: u64) -> bool {
    read::<u8>(task + wait_settings().on_cpu) != 0
}

#[inline(always)]
fn enrol(entry: Task, control: &mut Control) -> Option<()> {
    let (layout, task) = (wait_settings(), entry.address);
    control.namespace_level = namespace_level(&layout.pids, current());
    let awaits_exec = layout.follows_everyone == 0 && {
        let wanted = WANTED
            .get_ptr(tid_of(task))
            .or_else(|| WANTED.get_ptr(WHOLE_PROCESS | pid_of(task)))?;
        // SAFETY: the pointer is to an entry of the map.
        unsafe { *wanted != 0 }
    };
    let thread = thread(entry).or_else(|| add_thread(entry))?;
    if awaits_exec {
        thread.awaited_exec = read::<u64>(task + layout.exec_count) + 1;
    } else if thread.since == 0 && !is_outside(thread, task) && !is_on_cpu(task) {
        thread.state = State::of_task(read::<u32>(task + layout.state)) as u32;
        thread.since = ALREADY_WAITING;
    }
    Some(())
}

#[inline(always)]
fn report_wait(
    context: *mut c_void,
    entry: Task,
    control: &Control,
    report: &mut OpenWait,
) -> Option<()> {
    let task = entry.address;
    let thread = thread(entry).filter(|thread| thread.since != 0 && !is_on_cpu(task))?;
    let has_piece = report.wait.measure(thread, control, thread.reported..control.time).is_some();
    if control.pass != pass::LOOK {
        (has_piece && report.wait.length >= control.least_length).then_some(())?;
        announce_calls_of(task);
        report.wait.kind = kind::WHOLE;
        output(context, report, size_of::<Wait>())?;
        if control.pass == pass::CLAIM {
            thread.reported = report.wait.time;
        }
    } else if control.least_length == 0 || has_piece && report.wait.length >= control.least_length {
        (report.pid, report.tid) = (pid_of(task) as u32, tid_of(task) as u32);
        report.wait.kind = kind::WHOLE;
        describe(entry.typed, report);
        output(context, report, size_of::<OpenWait>())?;
        if let Some(list) = labels::of_waiting_thread(entry.typed, report) {
            output(context, list, size_of_val(list));
        }
    }
    Some(())
}

#[inline(always)]
fn report_missed_claim(
    context: *mut c_void,
    task: Task,
    control: &Control,
    report: &OpenWait,
) -> Option<()> {
    let time = control.time.min(control.ceiling);
    let thread = thread(task).filter(|thread| thread.reported == time)?;
    let is_still_waiting = (1..time).contains(&thread.since);
    if is_still_waiting || black_box(thread).honoured == time {
        return None;
    }
    output(context, report, size_of::<Wait>())
}

/// Fills in what userspace needs to make a sample of a waiting thread. `typed_task` is the task as
/// a pointer whose type the verifier knows.
#[inline(always)]
fn describe(typed_task: u64, report: &mut OpenWait) {
    let (layout, settings, task) = (wait_settings(), settings(), report.wait.task);
    let credentials = read::<u64>(task + layout.credentials);
    report.wait.uid = read::<u32>(credentials + layout.uid) as u32;
    report.wait.gid = read::<u32>(credentials + layout.gid) as u32;
    (report.wait.cgroup, report.cpu) = (cgroup_of(task), read::<u32>(task + layout.cpu) as u32);
    let address_space = read_user_state(task, typed_task, &mut report.user);
    let ip = report.user.registers[settings.architecture.choose(16, 32) as usize];
    set_ip(&mut report.wait, address_space, ip);
    // The used part of the kernel stack can be shorter than `kernel_words`, and an unreadable guard
    // page follows it.
    let innermost = read::<u64>(task + layout.saved_stack_pointer);
    let base = read::<u64>(task + settings.task.kernel_stack);
    let used = (base + settings.task.user_registers).wrapping_sub(innermost);
    copy(&mut report.kernel_words, innermost, used / 8);
    let (frames, room) = (report.frames.as_mut_ptr().cast(), size_of_val(&report.frames) as u32);
    // SAFETY: the buffer has the given size.
    let bytes = unsafe { bpf_get_task_stack(typed_task as _, frames, room, 0) };
    report.depth = bytes.max(0) as u32 / 8;
}
