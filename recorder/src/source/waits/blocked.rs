//! Reads the stack of a thread that is still waiting, and so cannot run the program that would send
//! it. The task iterator reports the registers and the kernel stack, and the user stack is read
//! from `/proc/TID/mem`.

use std::io::ErrorKind;

use recorder_common::interpreter::Thread;
use recorder_common::waits::OpenWait;

use super::wait_sample::WaitSample;
use crate::bpf::InterpreterTable;
use crate::format::attr::{Attr, Flags, SampleType, UserStack};
use crate::format::note::Cut;
use crate::format::{Pid, Tid};
use crate::host::scheduler::Scheduler;
use crate::interpreter::{ProcessMemory, runtime_with_id};
use crate::source::stopped_thread::StoppedThread;

/// The thread's kernel frames, leaf first. `bpf_get_task_stack` leaves out the scheduler's own
/// frames. They are recovered from the words of the stack that come before the first frame that it
/// does return.
fn kernel_frames(report: &OpenWait, scheduler: &Scheduler) -> Vec<u64> {
    let given = &report.frames[..report.frames.len().min(report.depth as usize)];
    let first = report.kernel_words.iter().position(|word| Some(word) == given.first());
    let before = report.kernel_words[..first.unwrap_or(0)].iter().copied();
    let mut frames = Vec::from_iter(before.filter(|word| scheduler.text.contains(word)));
    frames.dedup();
    frames.extend(given);
    frames
}

/// The sample of a waiting thread, with only what is known without reading the thread's memory.
pub fn sample_without_stack(report: &OpenWait) -> WaitSample {
    let (pid, tid) = (Pid(report.pid as i32), Tid(report.tid as i32));
    WaitSample { wait: report.wait, pid, tid, cpu: report.cpu, ..WaitSample::default() }
}

/// Adds the thread's stack to its sample. Returns false if the user stack is wanted but the
/// recorder may not read the thread's memory.
pub fn add_stack(
    wait_sample: &mut WaitSample,
    report: &OpenWait,
    attr: &Attr,
    scheduler: &Scheduler,
    interpreters: Option<&InterpreterTable>,
) -> bool {
    let has_stacks = attr.samples(SampleType::CALLCHAIN);
    if has_stacks && !attr.has(Flags::EXCLUDE_CALLCHAIN_KERNEL) {
        wait_sample.kernel_frames = kernel_frames(report, scheduler);
        wait_sample.kernel_frames.truncate(attr.frame_limit() - 1);
    }
    if report.wait.in_user_space == 0 {
        return true;
    }
    let thread = StoppedThread::new(report.pid, report.tid, &report.user);
    let is_denied =
        thread.memory.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    if has_stacks && !attr.has(Flags::EXCLUDE_CALLCHAIN_USER) {
        wait_sample.user_frames = thread.walk(attr.frame_limit() - wait_sample.kernel_frames.len());
        wait_sample.marks.cut = is_denied.then_some(Cut::BadStack);
    }
    wait_sample.dump = thread.dump(attr);
    wait_sample.copy = (attr.user_stack() == UserStack::Copied).then(|| thread.copy());
    if let Some(copy) = &mut wait_sample.copy
        && let Ok(memory) = &thread.memory
        && let Some((_, interpreter)) =
            interpreters.and_then(|it| it.find(report.user.main_stack_top))
        && let Some(runtime) = runtime_with_id(interpreter.runtime)
    {
        if runtime.splits_stacks() {
            thread.add_top(copy);
        }
        let thread =
            Thread { pointer: report.user.thread_pointer, is_main: report.pid == report.tid };
        let frames = runtime.read_frames(&ProcessMemory(memory), &interpreter, thread);
        copy.interpreted = Some(Box::new(frames));
    }
    !(is_denied && has_stacks)
}
