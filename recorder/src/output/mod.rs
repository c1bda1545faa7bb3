//! Where records end up: the output file, and the steps on the way that recording and rewriting
//! share.

mod draft;
mod flight;
mod parts;
mod rewrite;
mod series;
mod sifter;
mod sink;
mod state;

pub use draft::{Destination, Output, is_stdout, is_trusted};
pub use flight::Flight;
pub use parts::Parts;
pub use rewrite::Rewriter;
pub use series::Series;
pub use sifter::Sifter;
pub use sink::{FileSink, Sink, Written};
