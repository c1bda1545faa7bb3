//! Support for CPython. The walk over a thread's frames is shared with the eBPF program, and is in
//! `recorder_common::interpreter::python`.

mod builds;
mod code;
mod frames;

use std::sync::Arc;

use recorder_common::interpreter::{Interpreter, runtime};

use super::{Build, ProcessMemory, Runtime};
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
        "the releases of CPython 3.11 to 3.14 that have the GIL"
    }

    /// Any executable may have CPython linked in, but of the shared libraries only `libpython*` is
    /// searched.
    fn may_be_in(&self, file_name: &[u8]) -> bool {
        memchr::memmem::find(file_name, b".so").is_none() || file_name.starts_with(b"libpython")
    }

    fn recognize(&self, binary: &Image) -> Option<Build> {
        builds::recognize(binary)
    }

    fn decode_code(&self, bytes: &[u8]) -> Option<Arc<dyn Code>> {
        code::decode(bytes)
    }

    fn read_frames(
        &self,
        memory: &ProcessMemory,
        interpreter: Interpreter,
        thread_pointer: u64,
    ) -> InterpretedStack {
        frames::read(memory, interpreter, thread_pointer)
    }
}
