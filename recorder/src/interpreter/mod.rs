//! The interpreters whose frames recorder reads. Each is a folder behind [`Runtime`], and the rest
//! of the code sees only interpreted frames.
//!
//! A runtime recognises its binaries and gives their layouts. `record::interpreters` enters each
//! process that runs one into the kernel's table, and the eBPF program then sends that process's
//! frames after each native stack. `pipeline::unwind` merges the two.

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
    /// How the eBPF program knows it. See `recorder_common::interpreter::runtime`.
    fn id(&self) -> u64;

    fn name(&self) -> &'static str;

    /// The versions that it can read, for a message about one that it cannot.
    fn supported_versions(&self) -> &'static str;

    /// Whether a binary with this file name is worth searching for it.
    fn may_be_in(&self, file_name: &[u8]) -> bool;

    /// `None` if the binary is not this interpreter.
    fn recognize(&self, binary: &Image) -> Option<Build>;

    /// Decodes what the eBPF program has sent of a function.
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
    /// An error names the version, whose frames cannot be read.
    pub reading: Result<Reading, String>,
}

/// How to read a build's frames.
#[derive(Clone, Copy)]
pub struct Reading {
    /// How far the interpreter's global state lies after its eval loop, in memory.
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
