//! The runtimes whose frames recorder reads. The rest of the code sees only interpreted frames.
//!
//! An interpreter keeps its frames apart from the native stack, so the eBPF program reads them. Each is a
//! submodule that implements [`Runtime`], which recognizes its binaries and gives their memory layouts.
//! `record::interpreters` adds each process that runs one to an eBPF map, and the program then sends
//! that process's frames after each native stack. `pipeline::unwind` merges the two.
//!
//! [`java`]'s frames are on the native stack, and are read while that is unwound.

mod exports;
#[cfg(any(test, fuzzing))]
pub mod fake;
mod frames;
pub mod java;
mod own_code;
mod php;
mod python;
mod ruby;

use std::borrow::Borrow;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use recorder_common::interpreter::{Interpreter, Layout, Memory, Thread};

pub use own_code::is_own_code;

use crate::format::interpreted::{Code, InterpretedStack};
use crate::symbols::image::Image;

pub const RUNTIMES: [&dyn Runtime; 3] = [&python::Python, &ruby::Ruby, &php::Php];

pub trait Runtime: Sync {
    /// The runtime's id in the eBPF program. See `recorder_common::interpreter::runtime`.
    fn id(&self) -> u64;

    fn name(&self) -> &'static str;

    /// The supported versions, for the message about an unsupported one.
    fn supported_versions(&self) -> &'static str;

    /// `None` if the binary does not have this interpreter in it.
    fn recognize(&self, binary: &Arc<Image>) -> Option<Build>;

    /// Decodes a code object that the eBPF program has sent.
    fn decode_code(&self, bytes: &[u8]) -> Option<Arc<dyn Code>>;

    /// Reads the frames of a blocked thread, as the eBPF program would.
    fn read_frames(
        &self,
        memory: &dyn Memory,
        interpreter: &Interpreter,
        thread: Thread,
    ) -> InterpretedStack;

    /// One layout of each kind.
    #[cfg(any(test, fuzzing))]
    fn layouts(&self) -> Vec<Layout>;

    /// Whether the eval loop leaves the work to a function that it calls, so that frames belong above that.
    fn delegates_loop(&self) -> bool {
        false
    }

    /// Whether it puts a large stack of its own on a thread's native stack, below the outermost frames.
    fn splits_stacks(&self) -> bool {
        false
    }

    /// Whether the module with this file name starts coroutines on the thread's own stack. What lies
    /// beyond such a start belongs to other coroutines.
    fn starts_coroutines(&self, _file_name: &[u8]) -> bool {
        false
    }
}

pub fn runtime_with_id(id: u64) -> Option<&'static dyn Runtime> {
    RUNTIMES.into_iter().find(|runtime| runtime.id() == id)
}

/// The interpreter in a binary, if there is one.
pub fn recognize(binary: &Arc<Image>) -> Option<Build> {
    RUNTIMES.into_iter().find_map(|runtime| runtime.recognize(binary))
}

/// One binary of an interpreter.
pub struct Build {
    pub runtime: &'static dyn Runtime,
    /// The file offsets of the native function that runs interpreted frames. If that is not known, an
    /// empty range in the binary's code.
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
pub struct ProcessMemory<F>(pub F);

impl<F: Borrow<File>> Memory for ProcessMemory<F> {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.0.borrow().read_exact_at(into, address).is_ok()
    }
}
