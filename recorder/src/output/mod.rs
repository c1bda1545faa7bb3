//! Where records end up: a file or a pipe, a series of parts, a flight recorder or a window.
//!
//! Each of these is an [`Output`]. The [`Serializer`] feeds it with what leaves the pipeline, and
//! the [`Symbolizer`] adds the names (the embedded symbols) that the samples need.
//!
//! An output builds its ledger from the records that it is given, with the same code that readers
//! use. So the figures that are printed at exit agree with those that are read from the file.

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
pub use symbolizer::{EmbedLevel, Prefilter, Symbolizer};

use crate::format::Header;
use crate::format::ledger::Ledger;
use crate::machine::Machine;
use crate::text::byte_size;

/// A finished output.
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

/// Where an output wants the heap's listing as it is rotated or finished. See [`crate::format::heap`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ListingPlace {
    AtEnd,
    /// In [`Output::write_listing`], with names and side-band of its own.
    Apart,
    Nowhere,
}

/// A place that records are written to, in batches of whole records.
pub trait Output {
    fn write(&mut self, records: &[u8]) -> Result<()>;

    /// Ends a part, writes a snapshot or sets a window's mark at `time`. A plain file does nothing.
    /// `machine` has seen exactly the records up to `time`.
    fn rotate(&mut self, _machine: &Machine, _time: u64) -> Result<()> {
        Ok(())
    }

    fn listing_place(&mut self) -> ListingPlace {
        ListingPlace::AtEnd
    }

    fn write_listing(&mut self, _records: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Whether names must be written again, because those written so far will be missing from later
    /// parts, snapshots or segments.
    fn needs_names_again(&self) -> bool {
        false
    }

    /// Called once the symbolizer has been reset: later samples come with all their names again.
    fn restart_names(&mut self) -> Result<()> {
        Ok(())
    }

    /// The bytes written to files so far. For a window, the bytes that it has in memory.
    fn bytes(&self) -> u64;

    /// The ledger of all records written so far, across all parts.
    fn ledger(&self) -> &Ledger;

    fn finish(self: Box<Self>) -> Result<Written>;
}
