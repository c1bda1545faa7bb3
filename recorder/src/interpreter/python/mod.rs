//! Support for CPython. The walk over a thread's frames is shared with the eBPF program, and is in
//! `recorder_common::interpreter::python`.

mod builds;
mod code;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use recorder_common::interpreter::{Interpreter, Memory, Thread, python, runtime};

use super::{Build, Runtime, frames};
use crate::format::interpreted::{Code, InterpretedStack};
use crate::symbols::image::Image;

pub struct Python;

impl Runtime for Python {
    fn id(&self) -> u64 {
        runtime::PYTHON
    }

    fn name(&self) -> &'static str {
        "Python"
    }

    fn supported_versions(&self) -> &'static str {
        "the releases of CPython 3.9 to 3.15 that have the GIL"
    }

    fn recognize(&self, binary: &Arc<Image>) -> Option<Build> {
        builds::recognize(binary)
    }

    #[cfg(any(test, fuzzing))]
    fn layouts(&self) -> Vec<recorder_common::interpreter::Layout> {
        [builds::PYTHON_3_9, builds::PYTHON_3_11, builds::PYTHON_3_12, builds::PYTHON_3_15]
            .map(|it| zerocopy::transmute!(it))
            .into()
    }

    fn decode_code(&self, bytes: &[u8]) -> Option<Arc<dyn Code>> {
        code::decode(bytes)
    }

    fn read_frames(
        &self,
        memory: &dyn Memory,
        interpreter: &Interpreter,
        thread: Thread,
    ) -> InterpretedStack {
        frames::read::<python::Reader>(self, memory, interpreter, thread)
    }

    /// Python finds a module by its file's name, so that is sure.
    fn starts_coroutines(&self, file_name: &[u8]) -> bool {
        file_name.starts_with(b"_greenlet.")
    }
}
