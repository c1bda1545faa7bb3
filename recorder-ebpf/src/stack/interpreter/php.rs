//! Steps through PHP's frames.

use recorder_common::interpreter::{FrameReader, Search, Step, ending};

use super::{DONE, GO_ON, UserMemory, running_thread, workspace};

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_php_thread() -> u64 {
    let Some(work) = workspace() else { return DONE };
    work.php.begin(&UserMemory, &work.interpreter, running_thread());
    if work.php.search(&UserMemory) == Search::Found {
        return GO_ON;
    }
    work.entries_header.end = ending::WHOLE;
    DONE
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn step_php() -> u64 {
    let Some(work) = workspace() else { return Step::Broken as u64 };
    work.php.step(&UserMemory, &mut work.reading) as u64
}
