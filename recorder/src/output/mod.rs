//! Where records end up: a file or a pipe, a series of parts, a flight recorder or a window.

mod draft;
mod file;
mod flight;
mod merger;
mod parts;
mod rewrite;
mod serializer;
mod series;
mod symbolizer;
#[cfg(test)]
mod tests;
pub mod window;

use std::path::PathBuf;

use anyhow::Result;

pub use draft::{Destination, Draft, is_stdout};
pub use file::OutputFile;
pub use flight::Flight;
pub use parts::Parts;
pub use rewrite::Rewriter;
pub use serializer::{Forwarder, Serializer};
pub use series::Series;
pub use symbolizer::{Depth, Prefilter, Symbolizer};

use crate::format::Header;
use crate::format::ledger::Ledger;
use crate::machine::Machine;
use crate::text::byte_size;

/// What was written.
pub struct Written {
    pub path: PathBuf,
    pub header: Header,
    pub ledger: Ledger,
    pub bytes: u64,
}

impl Written {
    pub fn announce(&self) {
        log::info!("wrote {} ({})", self.path.display(), byte_size(self.bytes));
    }
}

/// Takes batches of whole records.
pub trait Output {
    fn write(&mut self, records: &[u8]) -> Result<()>;

    /// Finishes a file of its own with what has come up to `time`, if the output is of that kind.
    /// `machine` has seen just those records.
    fn rotate(&mut self, _machine: &Machine, _time: u64) -> Result<()> {
        Ok(())
    }

    /// Whether the names that it was given are not going to be in the files to come.
    fn wants_names_anew(&self) -> bool {
        false
    }

    /// The samples from here on come with all their names.
    fn start_names_anew(&mut self) -> Result<()> {
        Ok(())
    }

    /// How much it has written to files.
    fn bytes(&self) -> u64;

    /// Of all that it has taken.
    fn ledger(&self) -> &Ledger;

    fn finish(self: Box<Self>) -> Result<Written>;
}
