//! The programs that record where calls begin and end. See `recorder_common::calls`.

use core::ffi::c_void;
use core::hint::black_box;

use recorder_common::calls::{Caller, Ending};

use super::count_hit;
use crate::calls::{
    CALLERS, add, caller, check_call, counts, end, is_on_signal_stack, is_over, stack_pointer,
};
use crate::decide::settings;
use crate::fetch::{self, current, now, read_user_word};

/// A tracepoint's program that returns 0 hides the hit from every other tool.
const SHOW_TO_OTHERS: u32 = 1;

macro_rules! programs {
    ($($(#[$doc:meta])* $section:literal $name:ident => $work:expr, $result:expr;)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        fn $name(_: *mut c_void) -> u32 {
            $work;
            $result
        }
    )*};
}

programs! {
    "uprobe" enter => on_entry(false), 0;
    /// For a function that can jump back to its entry point.
    "uprobe" enter_or_loop => on_entry(true), 0;
    "uprobe" leave_by_return => on_return(), 0;
    /// The function jumps away, so the call continues in code that has no probes.
    "uprobe" leave_by_jump => (count_hit(), check_call(0)), 0;
    "uprobe" catch => on_catch(), 0;
    "uprobe" start_at_marker => on_start(true), 0;
    "uprobe" end_at_marker => on_end(), 0;
    "tracepoint" start_at_tracepoint => on_start(false), SHOW_TO_OTHERS;
    "tracepoint" end_at_tracepoint => on_end(), SHOW_TO_OTHERS;
    /// On `sched_process_exit`.
    "raw_tp" exit_thread => (end(Ending::ThreadExited), CALLERS.remove(current()).ok()), 0;
}

/// On `sched_switch`. Checks the outgoing thread's call, so that its wait is not counted in a call
/// that is over. The incoming thread could not leave its call while it waited, so that call is
/// still going on now.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn switch_thread(arguments: *const u64) -> u32 {
    check_call(0);
    // SAFETY: the tracepoint's third argument is the next task.
    if let Some(next) = caller(unsafe { arguments.add(2).read() }) {
        next.last_seen = now();
    }
    0
}

/// Runs `work` on the entry with `is_changing` set.
#[inline(always)]
fn update(caller: &mut Caller, work: impl FnOnce(&mut Caller)) {
    black_box(&mut *caller).is_changing = 1;
    work(black_box(&mut *caller));
    black_box(caller).is_changing = 0;
}

/// For a probe that may begin a call: counts the hit, and finds or adds the running thread's entry.
#[inline(always)]
fn find_or_add_caller() -> Option<&'static mut Caller> {
    count_hit()?;
    let task = current();
    let entry = fetch::task_ids(settings()).and_then(|ids| {
        let add = || CALLERS.insert(task, Caller::default(), 0).ok().and_then(|()| caller(task));
        let caller = caller(task).or_else(add)?;
        (caller.pid, caller.tid) = ids;
        Some(caller)
    });
    if entry.is_none() {
        add(&mut counts()?.untracked, 1);
    }
    entry
}

/// For a probe that may end a call: counts the hit, and returns the running thread's entry if it is
/// in a call. The call ends even if the probes were turned off after it began.
#[inline(always)]
fn in_call() -> Option<&'static mut Caller> {
    count_hit();
    caller(current()).filter(|caller| caller.start != 0)
}

#[inline(always)]
fn begin(caller: &mut Caller) {
    end(Ending::Unseen);
    caller.stack_pointer = stack_pointer();
    caller.return_address = read_user_word(caller.stack_pointer).unwrap_or(0);
    (caller.depth, caller.was_sampled, caller.last_seen) = (0, 0, now());
    black_box(&mut *caller).start = caller.last_seen;
}

#[inline(always)]
fn on_entry(may_loop: bool) -> Option<()> {
    update(find_or_add_caller()?, |caller| {
        let is_same_frame = stack_pointer() == caller.stack_pointer;
        if caller.start == 0 || is_over(caller) || is_same_frame && !may_loop {
            begin(caller);
        }
    });
    Some(())
}

#[inline(always)]
fn on_return() -> Option<()> {
    update(in_call()?, |caller| {
        if is_over(caller) {
            end(Ending::Unseen);
        } else if stack_pointer() == caller.stack_pointer {
            end(Ending::Returned);
        }
    });
    Some(())
}

/// The probe is on a function that a catch handler calls. If the handler is outside the call, the
/// exception has left the call.
#[inline(always)]
fn on_catch() -> Option<()> {
    update(in_call()?, |caller| {
        let here = stack_pointer();
        if here >= caller.stack_pointer && !is_on_signal_stack(here) {
            end(Ending::Thrown);
        }
    });
    Some(())
}

/// A start that is deeper in the stack is nested in the current span. Any other start shows that
/// the current span's end was skipped.
#[inline(always)]
fn on_start(may_nest: bool) -> Option<()> {
    update(find_or_add_caller()?, |caller| {
        if may_nest && caller.start != 0 && stack_pointer() < caller.stack_pointer {
            caller.depth += 1;
        } else {
            begin(caller);
        }
    });
    Some(())
}

#[inline(always)]
fn on_end() -> Option<()> {
    update(in_call()?, |caller| match caller.depth {
        0 => end(Ending::Returned),
        _ => caller.depth -= 1,
    });
    Some(())
}
