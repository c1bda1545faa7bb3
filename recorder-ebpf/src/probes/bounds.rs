//! The programs that record where calls begin and end. See `recorder_common::calls`.

use core::ffi::c_void;
use core::hint::black_box;

use super::site_key;
use crate::labels::new_call;
use recorder_common::calls::{Caller, Ending, Report, Slot, origin, outcome};
use recorder_common::labels::key;
use recorder_common::probes::{Cookie, Trap};

use super::cost::Charge;
use super::survey::ids_of;
use super::{accept_hit, cookie, probe_control};
use crate::calls::{
    CALLERS, ProbedProcesses, add, call, caller, check_call, control, counts, end_call,
    is_function, is_on_signal_stack, is_over, send,
};
use crate::decide::settings;
use crate::fetch::{current, now, read_user_word};
use crate::names::Processes;
use crate::task;

/// A tracepoint's program that returns 0 hides the hit from every other tool.
const SHOW_TO_OTHERS: u32 = 1;

/// An accepted hit of one subject's probes.
#[derive(Clone, Copy)]
struct Hit {
    subject: u32,
    /// The stack pointer that the probed function had at its first instruction. For a span, the
    /// present one.
    here: u64,
    /// Set at an exit on a conditional jump that is about to go on with the call.
    stays: bool,
    cookie: Cookie,
    /// The record of a tracepoint that begins a span, and otherwise 0.
    record: u64,
}

/// The stack pointer of the function's first instruction, as the site's cookie gives it.
#[inline(always)]
fn stack_pointer_at_entry(cookie: Cookie) -> u64 {
    let (settings, offset) = (settings(), cookie.offset());
    let registers = task::user_registers(settings, task::current());
    let [stack, frame] =
        [settings.architecture.choose(152, 248), settings.architecture.choose(32, 232)]
            .map(|register| move || task::member::<u64>(registers, register));
    // The verifier wants each load to have a constant offset.
    offset + if cookie.is_from_frame_pointer() { black_box(frame()) } else { stack() }
}

/// See [`Hit::stays`].
#[inline(always)]
fn stays(cookie: Cookie) -> bool {
    const X86_64_FLAGS: u64 = 144;
    cookie.exit_condition().is_some_and(|condition| {
        let registers = task::user_registers(settings(), task::current());
        !condition.holds_for(task::member::<u64>(registers, X86_64_FLAGS))
    })
}

/// Passes a hit to the function `$work`, and charges its thread for that. It is a macro since the
/// compiler would not inline a closure of this size.
macro_rules! handle {
    ($control:expr, $cookie:expr, $work:ident $(, $argument:expr)?) => {{
        let cookie = $cookie;
        if let Some(charge) = Charge::begin($control, cookie) {
            let (here, stays) = (stack_pointer_at_entry(cookie), stays(cookie));
            $work(Hit { subject: $control.subject as u32, here, stays, cookie, record: 0 } $(, $argument)?);
            charge.finish($control.is_on != 0);
        }
    }};
}

/// Defines the two programs of each kind of site. `$cookie` is the member of `ProbeControl` that
/// stands in for its cookie.
macro_rules! uprobes {
    ($($name:ident, $shared_name:ident, $cookie:ident => $work:ident($($argument:expr)?);)*) => {$(
        uprobes!($name, false, $cookie, $work $(, $argument)?);
        uprobes!($shared_name, true, $cookie, $work $(, $argument)?);
    )*};
    ($name:ident, $is_shared:literal, $cookie:ident, $($work:tt)*) => {
        #[unsafe(no_mangle)]
        #[unsafe(link_section = "uprobe")]
        fn $name(context: *mut c_void) -> u32 {
            if let Some(control) = accept_hit($is_shared) {
                handle!(control, cookie(context, control.$cookie), $($work)*);
            }
            0
        }
    };
}

uprobes! {
    enter, shared_enter, cookie_of_others => on_entry(Entry::New);
    enter_or_loop, shared_enter_or_loop, cookie_of_others => on_entry(Entry::NewOrLoop);
    enter_and_leave, shared_enter_and_leave, cookie_of_others => on_whole_call();
    leave_by_return, shared_leave_by_return, cookie_of_ends => on_own_return();
    leave_after_jump, shared_leave_after_jump, cookie_of_ends => on_other_return();
    leave_by_jump, shared_leave_by_jump, cookie_of_ends => on_jump();
    start_at_marker, shared_start_at_marker, cookie_of_others => on_entry(Entry::New);
    end_at_marker, shared_end_at_marker, cookie_of_ends => on_exit();
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "tracepoint")]
fn start_at_tracepoint(record: *mut c_void) -> u32 {
    if let Some(control) = accept_hit(false) {
        handle!(control, Cookie::of(Trap::None), on_tracepoint, record as u64);
    }
    SHOW_TO_OTHERS
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "tracepoint")]
fn end_at_tracepoint(_: *mut c_void) -> u32 {
    if let Some(control) = accept_hit(false) {
        handle!(control, Cookie::of(Trap::None), on_exit);
    }
    SHOW_TO_OTHERS
}

/// What a hit at the start of a call can mean.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
enum Entry {
    /// A new call, which may be nested in another.
    New,
    /// The same, or the function has jumped back to its first instruction.
    NewOrLoop,
    /// A new span, which is never nested, since the user stack says nothing about a tracepoint.
    Flat,
}

/// Runs `work` on the entry with `is_changing` set.
#[inline(always)]
fn update<T>(caller: &mut Caller, work: impl FnOnce(&mut Caller) -> T) -> T {
    black_box(&mut *caller).is_changing = 1;
    let result = work(black_box(&mut *caller));
    black_box(caller).is_changing = 0;
    result
}

/// Makes sure that the running thread has an entry for a subject, and notes the hit in it. Returns 0
/// if there is no room.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn note_hit(subject: u64, here: u64) -> u64 {
    let slot = Slot::seen(subject as u32);
    let added = || {
        add_caller(slot.0);
        caller(current(), slot)
    };
    let Some(caller) = caller(current(), slot).or_else(added) else { return 0 };
    let Some(control) = control() else { return 0 };
    if caller.survey != control.survey as u32 {
        (caller.highest_hit, caller.survey) = (0, control.survey as u32);
    }
    if !is_function(slot) || settings().following.is_innermost != 0 {
        // From any hit on, the table has all that matters.
        caller.highest_hit = u64::MAX;
    } else if !is_on_signal_stack(here) {
        caller.highest_hit = caller.highest_hit.max(here);
    }
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_caller(slot: u64) -> u64 {
    let ids = ids_of(current());
    let caller = Caller { pid: (ids >> 32) as u32, tid: ids as u32, ..Caller::default() };
    if CALLERS.insert(current() + slot, caller, 0).is_err()
        && let Some(counts) = counts(Slot(slot).subject())
    {
        add(&mut counts.untracked, 1);
        give_up_on(ids >> 32, outcome::UNTRACKED.into());
    }
    black_box(0)
}

/// Stops dropping the samples of a process, for the reason that `outcome` gives.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn give_up_on(pid: u64, outcome: u64) -> u64 {
    if let Some(control) = control() {
        ProbedProcesses.mark_stale(pid as u32, u64::MAX);
        let (pid, start, outcome) = (pid as u32, now(), outcome as u16);
        send(&Report { pid, start, outcome, ..Report::default() }, control);
    }
    black_box(0)
}

#[inline(always)]
fn on_tracepoint(hit: Hit, record: u64) {
    on_entry(Hit { record, ..hit }, Entry::Flat);
}

#[inline(always)]
fn on_entry(Hit { subject, here, cookie, record, .. }: Hit, entry: Entry) {
    let (seen, found) = (Slot::seen(subject), Slot::found(subject));
    if note_hit(subject.into(), here) != 0
        && continues_call(found.0, entry as u64, here) == 0
        && continues_call(seen.0, entry as u64, here) == 0
        && let (Some(control), Some(caller)) = (control(), caller(current(), seen))
    {
        let is_tracepoint = entry == Entry::Flat;
        let site =
            if is_tracepoint { key::of_tracepoint(subject.into()) } else { site_key(cookie) };
        new_call::begin(seen, caller.pid, site, record);
        update(caller, |caller| {
            caller.stack_pointer = here;
            if is_function(seen) {
                caller.return_address = read_user_word(here).unwrap_or(0);
            }
            (caller.depth, caller.announced, caller.last_seen) = (0, 0, now());
            caller.is_counted = control.is_counting as u16;
            black_box(&mut *caller).start = caller.last_seen;
        });
    }
}

/// Returns 1 if a hit at the start of a call is part of the call in `slot`. Otherwise ends that
/// call, if there is one.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn continues_call(slot: u64, entry: u64, here: u64) -> u64 {
    let Some(caller) = call(current(), Slot(slot)) else { return 0 };
    let is_function = is_function(Slot(slot));
    let is_innermost = settings().following.is_innermost != 0;
    let outcome = if caller.origin == origin::UNKNOWN {
        // A function may have been called by itself, so the thread may still be in an outer call.
        if is_function && !is_innermost {
            return 0;
        }
        outcome::DISCARDED
    } else if is_function && is_over(caller, here) {
        Ending::Unseen as u16
    } else if here == caller.stack_pointer && entry == Entry::NewOrLoop as u64 {
        return 1;
    } else if entry == Entry::Flat as u64
        || here == caller.stack_pointer
        || here > caller.stack_pointer && !is_on_signal_stack(here)
    {
        // The call has ended without passing a probe.
        Ending::Unseen as u16
    } else if is_innermost {
        outcome::DISCARDED
    } else {
        caller.depth = caller.depth.saturating_add(1);
        caller.highest_abandoned = caller.highest_abandoned.max(here);
        if let Some(counts) = counts(Slot(slot).subject())
            && control().is_some_and(|control| control.is_counting != 0)
        {
            add(&mut counts.nested, 1);
        }
        return 1;
    };
    end_from_probe(Slot(slot), caller, outcome);
    0
}

/// Ends a call, so that a sample which interrupts the probe does not end it too.
#[inline(always)]
fn end_from_probe(slot: Slot, caller: &mut Caller, outcome: u16) {
    black_box(&mut *caller).is_changing = 1;
    end_call(slot.0, outcome.into());
    // The entry of a found call has been removed, and its memory may have been reused.
    if !slot.is_found() {
        black_box(caller).is_changing = 0;
    }
}

/// Returns whether the hit belongs to a call in the table.
#[inline(always)]
fn on_exit(Hit { subject, here, .. }: Hit) -> bool {
    note_hit(subject.into(), here);
    leave_call(Slot::seen(subject).0, here) != 0 || leave_call(Slot::found(subject).0, here) != 0
}

#[inline(always)]
fn on_own_return(hit: Hit) {
    if !hit.stays && (!on_exit(hit) || leave_nested_call(hit.subject.into()) == 0) {
        check_unexpected_return(hit.subject.into(), hit.here);
    }
}

#[inline(always)]
fn on_other_return(hit: Hit) {
    if !hit.stays {
        on_exit(hit);
    }
}

#[inline(always)]
fn on_whole_call(hit: Hit) {
    on_entry(hit, Entry::New);
    on_own_return(hit);
}

/// For a return that belongs to a call in the table. Returns 0 if it lies inside that call, though no
/// other has begun there.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn leave_nested_call(subject: u64) -> u64 {
    let Some(outer) = call(current(), Slot::seen(subject as u32)) else { return 1 };
    let depth = outer.depth;
    // Once the count has overflowed, it says nothing.
    outer.depth -= u16::from((1..u16::MAX).contains(&depth));
    depth.into()
}

/// For a return of the function itself whose call the table does not have. That is to be expected
/// with `--innermost`, and of a call that began before the probes, whose frame lies above those of
/// all later calls. Otherwise the call had been suspended on another stack.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn check_unexpected_return(subject: u64, here: u64) -> u64 {
    let subject = subject as u32;
    if settings().following.is_innermost == 0
        && let (Some(control), Some(counts)) = (control(), counts(subject))
        && let Some(caller) = caller(current(), Slot::seen(subject))
        && here <= caller.highest_abandoned
        && control.is_counting != 0
        && call(current(), Slot::found(subject)).is_none()
    {
        add(&mut counts.resumed, 1);
        give_up_on(caller.pid.into(), outcome::RESUMED.into());
    }
    black_box(0)
}

/// For a hit at a return or at the end of a span: ends the call in `slot` if this is its end.
/// Returns 1 if the hit belongs to that call.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn leave_call(slot: u64, here: u64) -> u64 {
    let slot = Slot(slot);
    let Some(caller) = call(current(), slot) else { return 0 };
    if !is_function(slot) {
        if caller.depth > 0 {
            caller.depth -= 1;
            return 1;
        }
        // An end without a start shows that the thread was in a span after all.
        if caller.origin == origin::UNKNOWN {
            caller.origin = origin::STACK;
        }
    } else if caller.origin == origin::UNKNOWN {
        return 0;
    } else if is_over(caller, here) {
        end_from_probe(slot, caller, Ending::Unseen as u16);
        return 0;
    } else if here != caller.stack_pointer {
        return 1;
    }
    end_from_probe(slot, caller, Ending::Returned as u16);
    1
}

/// The function jumps away, so the call continues in code that has no probes.
#[inline(always)]
fn on_jump(Hit { subject, .. }: Hit) {
    check_call(Slot::seen(subject).0, 0);
    check_call(Slot::found(subject).0, 0);
}

/// On a function that a catch handler calls. It is attached to single processes, whichever kind the
/// other probes are.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
fn catch(context: *mut c_void) -> u32 {
    if let Some(control) = probe_control() {
        handle!(control, cookie(context, control.cookie_of_others), on_catch);
    }
    0
}

#[inline(always)]
fn on_catch(Hit { subject, here, .. }: Hit) {
    end_if_thrown(Slot::seen(subject).0, here);
    end_if_thrown(Slot::found(subject).0, here);
}

/// If the handler is outside the call, the exception has left the call.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn end_if_thrown(slot: u64, here: u64) -> u64 {
    if let Some(caller) = call(current(), Slot(slot))
        && caller.origin != origin::UNKNOWN
        && here >= caller.stack_pointer
        && !is_on_signal_stack(here)
    {
        end_from_probe(Slot(slot), caller, Ending::Thrown as u16);
    }
    black_box(0)
}
