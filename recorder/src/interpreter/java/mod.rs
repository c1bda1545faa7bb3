//! Reads the frames of HotSpot, the JVM of OpenJDK, from outside. It needs no flag and does not stop
//! the process.
//!
//! HotSpot exports a description of its own structs, which gives the [`layout`]. With that, the
//! [`code_cache`] finds the compiled method at an address, and the [`walk`] steps over its frame in a
//! copy of the stack. The process is read a moment after the sample, and is not trusted. So every step is
//! checked, and what fails the check is a missing frame.

mod blob;
mod code_cache;
#[cfg(any(test, fuzzing))]
pub mod fake;
mod layout;
mod leaf;
mod memory;
mod methods;
#[cfg(test)]
mod tests;
mod walk;

use recorder_common::interpreter::Memory;

pub use layout::{Exports, Failure};

use code_cache::CodeCache;
use layout::Layout;
use memory::Process;
use methods::Methods;

pub const NAME: &str = "Java";
pub const SUPPORTED_VERSIONS: &str = "HotSpot 17, 21 and 25";

/// One process's JVM, with what has been read of it.
pub struct Jvm {
    process: Process,
    layout: Layout,
    code: CodeCache,
    methods: Methods,
    /// The return address that was confirmed last.
    confirmed: u64,
}

impl Jvm {
    /// `anchor` is where the process has [`Exports::anchor`]. The JVM must have started.
    pub fn open(memory: Box<dyn Memory>, exports: &Exports, anchor: u64) -> Result<Self, Failure> {
        let process = Process::new(memory);
        let layout = Layout::read(&process, exports, anchor)?;
        Ok(Self::new(process, layout))
    }

    fn new(process: Process, layout: Layout) -> Self {
        Self {
            process,
            layout,
            code: CodeCache::default(),
            methods: Methods::default(),
            confirmed: 0,
        }
    }

    /// The memory that its caches take.
    pub fn bytes(&self) -> usize {
        self.code.bytes + self.methods.bytes
    }

    pub fn clear_caches(&mut self) {
        (self.code, self.methods) = Default::default();
    }

    /// Called before each stack, with the time of its sample.
    pub fn advance_to(&mut self, time: u64) {
        self.process.advance_to(time);
    }
}
