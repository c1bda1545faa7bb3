//! Finds the running thread in CPython's state, and steps through its frames.

use core::hint::black_box;

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use recorder_common::interpreter::python::KnownThread;
use recorder_common::interpreter::{FrameReader, MAX_SEARCH_STEPS, Search, Step, ending};
use recorder_common::names::mix;

use super::{DONE, GO_ON, STEPS_PER_CALL, UserMemory, running_thread, workspace};
use crate::decide::settings;

/// Finds the running thread's `PyThreadState`. Returns `GO_ON` if it has one with frames.
///
/// The search starts at the newest interpreter, and only a state of that one is cached. A cached
/// state of an older interpreter could hide one that the search would find first. A search
/// that failed is cached too, if there is only one interpreter.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_python_thread() -> u64 {
    let Some(work) = workspace() else { return DONE };
    let header = &mut work.entries_header;
    let reader = &mut work.python.reader;
    reader.begin(&UserMemory, &work.interpreter, running_thread());
    let tag = mix(mix(bpf_get_current_pid_tgid(), work.interpreter.key), reader.next_interpreter);
    let known = &mut work.python.threads[(tag >> 32) as usize % work.python.threads.len()];
    let (is_known, newest) = (known.tag == tag, reader.next_interpreter);
    search_python_thread();
    let (first, after_newest) = (black_box(&*reader).thread, black_box(&*reader).next_interpreter);
    reader.thread = known.state;
    if is_known && known.state != 0 && reader.try_thread(&UserMemory).is_some() {
        return GO_ON;
    }
    reader.thread = first;
    if is_known && known.state == 0 && after_newest == 0 {
        reader.skip_settled(&UserMemory, newest, known.settled);
    }
    for _ in 0..MAX_SEARCH_STEPS / STEPS_PER_CALL {
        let outcome = search_python_threads();
        if outcome == Search::Found as u64 {
            if black_box(&*reader).next_interpreter == after_newest {
                *known = KnownThread { tag, state: reader.thread, settled: 0 };
            }
            return GO_ON;
        } else if outcome == Search::Exhausted as u64 {
            *known = KnownThread { tag, state: 0, settled: black_box(&*reader).settled() };
            header.end = ending::WHOLE;
            break;
        }
    }
    DONE
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_python_threads() -> u64 {
    for _ in (0..STEPS_PER_CALL).take_while(|_| settings().reads_interpreters != 0) {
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
    workspace().map_or(Search::Exhausted, |work| work.python.reader.search(&UserMemory)) as u64
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn step_python() -> u64 {
    let Some(work) = workspace() else { return Step::Broken as u64 };
    work.python.reader.step(&UserMemory, &mut work.reading) as u64
}
