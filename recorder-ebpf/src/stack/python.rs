//! Sends the running thread's Python frames. See `recorder_common::python`.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_probe_read_user;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::names::mix;
use recorder_common::python::{
    CodeWithTexts, Entry, Interpreter, MAX_ENTRIES, MAX_NEW_CODES, MAX_THREADS, Memory, Search,
    Step, WAYS, Workspace, ending, first_place, slot_of,
};
use recorder_common::stack::piece;

use super::copy::write;
use super::extent::task_word;
use crate::decide::{scratch, settings};
use crate::source::Source;
use crate::task::member;

#[map]
static INTERPRETERS: Array<Interpreter> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// One for each CPU that is sampled.
#[map]
static PYTHON: Array<Workspace> = Array::with_max_entries(1, 0);

const GO_ON: u64 = 0;
/// A code object is ready to be sent.
const SEND: u64 = 1;
const DONE: u64 = 2;
/// How many steps one call takes.
const RUN: usize = 64;

struct User;

impl Memory for User {
    #[inline(always)]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        // SAFETY: the buffer is as large as is said, and the helper checks the address.
        unsafe {
            bpf_probe_read_user(into.as_mut_ptr().cast(), into.len() as u32, address as _) == 0
        }
    }
}

#[inline(always)]
fn workspace() -> Option<&'static mut Workspace> {
    let rank = scratch().filter(|_| settings().reads_python != 0)?.rank as u32;
    // SAFETY: the entry belongs to this CPU, like the scratch.
    PYTHON.get_ptr_mut(rank - 1).map(|work| unsafe { &mut *work })
}

/// `None` if the ring had no room. Nothing is sent for a process that the table lacks.
#[inline(always)]
pub fn send(source: impl Source) -> Option<()> {
    if find_interpreter() == DONE {
        return Some(());
    }
    if find_python_thread() == GO_ON {
        for _ in 0..MAX_NEW_CODES {
            if walk_python() != SEND {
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
    for place in (first_place(key)..).take(WAYS as usize) {
        if let Some(entry) = INTERPRETERS.get(place).filter(|entry| entry.key == key && key != 0) {
            work.reader.interpreter = *entry;
            work.reader.thread_pointer = task_word(layout.thread_pointer);
            // Userspace takes the key away while it writes the rest.
            return if black_box(entry).key == key { GO_ON } else { DONE };
        }
    }
    DONE
}

/// Only a state of the newest interpreter is remembered, since one of a newer one would go first.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_python_thread() -> u64 {
    let Some(work) = workspace() else { return DONE };
    let header = &mut work.entries_header;
    (header.flags, header.len, header.end) = (piece::PYTHON_ENTRIES, 0, ending::TOO_DEEP);
    let reader = &mut work.reader;
    reader.begin(&User);
    let tag = mix(mix(bpf_get_current_pid_tgid(), reader.interpreter.key), reader.next_interpreter);
    let known = &mut work.threads[(tag >> 32) as usize % work.threads.len()];
    reader.thread = known[1];
    if known[0] == tag && reader.try_thread(&User).is_some() {
        return GO_ON;
    }
    reader.thread = 0;
    search_python_thread();
    let after_newest = black_box(&*reader).next_interpreter;
    for _ in 0..MAX_THREADS / RUN {
        let outcome = search_python_threads();
        if outcome == Search::Found as u64 {
            if black_box(&*reader).next_interpreter == after_newest {
                *known = [tag, reader.thread];
            }
            return GO_ON;
        } else if outcome == Search::Exhausted as u64 {
            header.end = ending::WHOLE;
            break;
        }
    }
    DONE
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_python_threads() -> u64 {
    for _ in (0..RUN).take_while(|_| settings().reads_python != 0) {
        let outcome = search_python_thread();
        if outcome != Search::GoOn as u64 {
            return outcome;
        }
    }
    Search::GoOn as u64
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_python_thread() -> u64 {
    workspace().map_or(Search::Exhausted, |work| work.reader.search(&User)) as u64
}

/// Adds entries, up to one whose code object is new.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_python() -> u64 {
    for _ in (0..=MAX_ENTRIES / RUN).take_while(|_| settings().reads_python != 0) {
        let outcome = add_python_entries();
        if outcome != GO_ON {
            return outcome;
        }
    }
    DONE
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_python_entries() -> u64 {
    for _ in (0..RUN).take_while(|_| settings().reads_python != 0) {
        let outcome = add_python_entry();
        if outcome != GO_ON {
            return outcome;
        }
    }
    GO_ON
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_python_entry() -> u64 {
    let step = step_python();
    let Some(work) = workspace() else { return DONE };
    let (header, entry) = (&mut work.entries_header, work.reader.entry);
    if step != Step::Moved as u64 {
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
    work.code_header.len = work.reader.describe(&User, &mut work.code) as u32;
    work.code_header.flags = piece::PYTHON_CODE;
    SEND
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn step_python() -> u64 {
    workspace().map_or(Step::Broken, |work| work.reader.step(&User)) as u64
}
