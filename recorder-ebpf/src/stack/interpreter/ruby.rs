//! Finds the running thread's execution context in Ruby, and steps through its frames.

use core::hint::black_box;

use recorder_common::interpreter::ruby::{KnownProcess, MAX_SLOTS};
use recorder_common::interpreter::{FrameReader, Search, Step, ending};
use recorder_common::names::mix;

use super::{DONE, GO_ON, STEPS_PER_CALL, UserMemory, running_thread, workspace};
use crate::decide::settings;

/// For how many samples a thread is not searched again after its search has failed.
const PAUSE: u64 = 15;

/// Returns `GO_ON` if the thread has a context. All threads of a process have it in the same slot.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_ruby_thread() -> u64 {
    let Some(work) = workspace() else { return DONE };
    let (thread, key, reader) = (running_thread(), work.interpreter.key, &mut work.ruby.reader);
    reader.begin(&UserMemory, &work.interpreter, thread);
    let known =
        &mut work.ruby.processes[black_box(mix(0, key) >> 32) as usize % work.ruby.processes.len()];
    if known.key != key {
        *known = KnownProcess { key, slot: 0, failed_thread: 0, pause: 0 };
    }
    if known.slot != 0 {
        reader.slot = known.slot - 1;
        if search_ruby_slot() == Search::Found as u64 {
            return GO_ON;
        }
    } else if known.failed_thread == thread.pointer && known.pause > 0 {
        known.pause -= 1;
    } else if search_all_slots() {
        known.slot = black_box(&*reader).slot;
        return GO_ON;
    } else {
        (known.failed_thread, known.pause) = (thread.pointer, PAUSE);
    }
    work.entries_header.end = ending::WHOLE;
    DONE
}

#[inline(always)]
fn search_all_slots() -> bool {
    for _ in 0..MAX_SLOTS as usize / STEPS_PER_CALL {
        let outcome = search_ruby_slots();
        if outcome != Search::GoOn as u64 {
            return outcome == Search::Found as u64;
        }
    }
    false
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_ruby_slots() -> u64 {
    for _ in (0..STEPS_PER_CALL).take_while(|_| settings().reads_interpreters != 0) {
        let outcome = search_ruby_slot();
        if outcome != Search::GoOn as u64 {
            return outcome;
        }
    }
    Search::GoOn as u64
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_ruby_slot() -> u64 {
    workspace().map_or(Search::Exhausted, |work| work.ruby.reader.search(&UserMemory)) as u64
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn step_ruby() -> u64 {
    let Some(work) = workspace() else { return Step::Broken as u64 };
    work.ruby.reader.step(&UserMemory, &mut work.reading) as u64
}
