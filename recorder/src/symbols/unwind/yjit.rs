//! Finds the caller of code that Ruby's YJIT has generated. On x86-64 that code keeps no frame pointer.
//! But it has one frame for each entry from the interpreter, of three saved registers, and pushes others
//! only around calls and in pairs.

use recorder_common::kernel::Architecture;

use super::{Caller, Frame, Memory, ProcessCode};
use crate::symbols::jit::Runtime;

const SAVED_BYTES: u64 = 24;
const MAX_PAIRS: u64 = 6;

/// `None` if the frame is in other code, or no return address in Ruby's own code is found.
pub fn caller(frame: &Frame, memory: &Memory, code: &impl ProcessCode) -> Option<Caller> {
    let symbols = code.symbols();
    let runtime = symbols.dso(code.locate(frame.address).dso).compiler.runtime;
    (runtime == Some(Runtime::Ruby) && frame.architecture() == Architecture::X86_64)
        .then_some(())?;
    (0..=MAX_PAIRS).find_map(|pairs| {
        let slot = frame.stack_pointer().checked_add(SAVED_BYTES + 16 * pairs)?;
        let address = memory.word(slot).ok()?;
        let place = code.locate(address);
        let is_return =
            symbols.runtime_of_dso(place.dso) == runtime && symbols.follows_call(place)?;
        // With `--yjit-perf` there is a frame pointer, and the caller's is saved.
        let frame_pointer = match frame.frame_pointer() {
            Some(own) if own == slot - 8 => memory.word(own).ok(),
            callers => callers,
        };
        is_return.then_some(Caller { address, stack_pointer: slot + 8, frame_pointer })
    })
}
