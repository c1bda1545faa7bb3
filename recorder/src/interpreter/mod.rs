//! The interpreters whose frames recorder reads. Each is a submodule that implements [`Runtime`],
//! and the rest of the code sees only interpreted frames.
//!
//! A runtime recognizes its binaries and gives their memory layouts. `record::interpreters` adds
//! each process that runs an interpreter to an eBPF map, and the eBPF program then sends that
//! process's frames after each native stack. `pipeline::unwind` merges the two.

mod python;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use recorder_common::interpreter::{Interpreter, Layout, Memory};

use crate::format::interpreted::{Code, InterpretedStack};
use crate::symbols::image::Image;

pub const RUNTIMES: [&dyn Runtime; 1] = [&python::Python];

pub trait Runtime: Sync {
    /// The runtime's id in the eBPF program. See `recorder_common::interpreter::runtime`.
    fn id(&self) -> u64;

    fn name(&self) -> &'static str;

    /// The supported versions, for the message about an unsupported one.
    fn supported_versions(&self) -> &'static str;

    /// Whether a binary with this file name is worth searching for the interpreter.
    fn may_be_in(&self, file_name: &[u8]) -> bool;

    /// `None` if the binary is not this interpreter.
    fn recognize(&self, binary: &Image) -> Option<Build>;

    /// Decodes a code object that the eBPF program has sent.
    fn decode_code(&self, bytes: &[u8]) -> Option<Arc<dyn Code>>;

    /// Reads the frames of a blocked thread, as the eBPF program would.
    fn read_frames(
        &self,
        memory: &ProcessMemory,
        interpreter: Interpreter,
        thread_pointer: u64,
    ) -> InterpretedStack;
}

pub fn runtime_with_id(id: u64) -> Option<&'static dyn Runtime> {
    RUNTIMES.into_iter().find(|runtime| runtime.id() == id)
}

/// One binary of an interpreter.
pub struct Build {
    pub runtime: &'static dyn Runtime,
    /// The file offsets of the native function that runs interpreted frames.
    pub eval_loop: Range<u64>,
    /// How to read the frames. If they cannot be read, the error names the version for a message.
    pub frame_access: Result<FrameAccess, String>,
}

/// How to read a build's frames.
#[derive(Clone, Copy)]
pub struct FrameAccess {
    /// The address of the interpreter's global state, minus the address of its eval loop.
    pub state_distance: u64,
    pub layout: Layout,
}

/// A process's `/proc/PID/mem`.
pub struct ProcessMemory<'a>(pub &'a File);

impl Memory for ProcessMemory<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.0.read_exact_at(into, address).is_ok()
    }
}
