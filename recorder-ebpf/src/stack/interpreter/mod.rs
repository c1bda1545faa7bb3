//! Sends the running thread's interpreted frames. See `recorder_common::interpreter`.
//!
//! The loops are split into global functions, which the verifier checks once each.

mod php;
mod python;
mod ruby;

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_probe_read_user;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::interpreter::{
    CodeWithTexts, Entry, FrameReader, Interpreter, MAX_ENTRIES, MAX_NEW_CODES, Memory, Step,
    Thread, WAYS, Workspace, ending, first_index, runtime, slot_of,
};
use recorder_common::stack::piece;

use super::copy::write;
use super::extent::{leave_out, task_word};
use crate::decide::{scratch, settings};
use crate::source::Source;
use crate::task::member;

#[map]
static INTERPRETERS: Array<Interpreter> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// One workspace for each CPU that is sampled.
#[map]
static WALKS: Array<Workspace> = Array::with_max_entries(1, 0);

const GO_ON: u64 = 0;
/// A code object is ready to be sent.
const SEND: u64 = 1;
const DONE: u64 = 2;
const NO_INTERPRETER: u64 = 3;
/// How many steps one call of a global function takes.
const STEPS_PER_CALL: usize = 64;

struct UserMemory;

impl Memory for UserMemory {
    #[inline(always)]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        // SAFETY: the buffer has the given size, and the helper checks the address.
        unsafe {
            bpf_probe_read_user(into.as_mut_ptr().cast(), into.len() as u32, address as _) == 0
        }
    }
}

#[inline(always)]
fn workspace() -> Option<&'static mut Workspace> {
    let rank = scratch().filter(|_| settings().reads_interpreters != 0)?.rank as u32;
    // SAFETY: the entry belongs to this CPU, like the scratch.
    WALKS.get_ptr_mut(rank - 1).map(|work| unsafe { &mut *work })
}

#[inline(always)]
fn running_thread() -> Thread {
    let ids = bpf_get_current_pid_tgid();
    Thread {
        pointer: task_word(settings().task.thread_pointer),
        is_main: (ids >> 32) as u32 == ids as u32,
    }
}

/// Looks for the running thread's frames. This comes before the native stack is sent, since it can show
/// that a part of that is not needed.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_frames() -> u64 {
    let progress = if find_interpreter() == DONE { NO_INTERPRETER } else { find_thread() };
    let Some(work) = workspace() else { return DONE };
    work.progress = progress;
    if progress == GO_ON && work.interpreter.runtime == runtime::RUBY {
        leave_out(work.ruby.reader.vm_stack());
    }
    black_box(progress)
}

/// `None` if the ring had no room. Nothing is sent for a process that the table lacks.
#[inline(always)]
pub fn send(source: impl Source) -> Option<()> {
    let progress = workspace()?.progress;
    if progress == NO_INTERPRETER {
        return Some(());
    }
    if progress == GO_ON {
        for _ in 0..MAX_NEW_CODES {
            if walk_frames() != SEND {
                break;
            }
            let work = workspace()?;
            let len = (black_box(work.code_header.len) as usize).min(size_of::<CodeWithTexts>());
            // SAFETY: the code follows its header.
            unsafe { write(source, &raw mut work.code_header, len)? };
            work.sent[slot_of(work.code.code.fingerprint)] = work.code.code.fingerprint;
        }
    }
    let work = workspace()?;
    let len = (black_box(work.entries_header.len) as usize).min(size_of_val(&work.entries));
    // SAFETY: the entries follow their header.
    unsafe { write(source, &raw mut work.entries_header, len) }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_interpreter() -> u64 {
    let Some(work) = workspace() else { return DONE };
    let layout = &settings().task;
    let key = member::<u64>(task_word(layout.address_space), layout.main_stack_top);
    for index in (first_index(key)..).take(WAYS as usize) {
        if let Some(entry) = INTERPRETERS.get(index).filter(|entry| entry.key == key && key != 0) {
            work.interpreter = *entry;
            // Userspace clears the key while it rewrites an entry, so check it again after the
            // copy.
            return if black_box(entry).key == key { GO_ON } else { DONE };
        }
    }
    DONE
}

/// Starts the walk at the thread's innermost frame. Returns `DONE` if the thread has no frames, or
/// was not found.
#[inline(always)]
fn find_thread() -> u64 {
    let Some(work) = workspace() else { return DONE };
    let header = &mut work.entries_header;
    (header.flags, header.len, header.end) = (piece::INTERPRETED_FRAMES, 0, ending::TOO_DEEP);
    match work.interpreter.runtime {
        runtime::PYTHON => python::find_python_thread(),
        runtime::RUBY => ruby::find_ruby_thread(),
        runtime::PHP => php::find_php_thread(),
        _ => DONE,
    }
}

/// Reads the next entry into [`Workspace::reading`]. Returns a [`Step`].
#[inline(always)]
fn step() -> u64 {
    match workspace().map(|work| work.interpreter.runtime) {
        Some(runtime::PYTHON) => python::step_python(),
        Some(runtime::RUBY) => ruby::step_ruby(),
        Some(runtime::PHP) => php::step_php(),
        _ => Step::Broken as u64,
    }
}

/// Writes the code object of the latest frame to [`Workspace::code`], and returns its size.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn describe_code() -> u64 {
    let Some(work) = workspace() else { return 0 };
    match work.interpreter.runtime {
        runtime::PYTHON => work.python.reader.locate_code(&UserMemory, &mut work.reading.code),
        runtime::RUBY => work.ruby.reader.locate_code(&UserMemory, &mut work.reading.code),
        _ => {}
    }
    work.reading.code.copy(&UserMemory, &mut work.code) as u64
}

/// Adds entries until one has a code object that userspace lacks, and then returns `SEND`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_frames() -> u64 {
    for _ in (0..=MAX_ENTRIES / STEPS_PER_CALL).take_while(|_| settings().reads_interpreters != 0) {
        let outcome = add_entries();
        if outcome != GO_ON {
            return outcome;
        }
    }
    DONE
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_entries() -> u64 {
    for _ in (0..STEPS_PER_CALL).take_while(|_| settings().reads_interpreters != 0) {
        let outcome = add_entry();
        if outcome != GO_ON {
            return outcome;
        }
    }
    GO_ON
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_entry() -> u64 {
    let step = step();
    let Some(work) = workspace() else { return DONE };
    let (header, entry) = (&mut work.entries_header, work.reading.entry);
    if step == Step::Skipped as u64 {
        return GO_ON;
    } else if step != Step::Moved as u64 {
        header.end = if step == Step::Ended as u64 { ending::WHOLE } else { ending::BROKEN };
        return DONE;
    }
    if header.len as usize >= size_of_val(&work.entries) {
        return DONE;
    }
    work.entries[black_box(header.len) as usize / size_of::<Entry>() % MAX_ENTRIES] = entry;
    header.len += size_of::<Entry>() as u32;
    if entry.fingerprint == 0 || work.sent[slot_of(entry.fingerprint)] == entry.fingerprint {
        return GO_ON;
    }
    work.code_header.len = describe_code() as u32;
    work.code_header.address = work.interpreter.runtime;
    work.code_header.flags = piece::INTERPRETED_CODE;
    SEND
}
