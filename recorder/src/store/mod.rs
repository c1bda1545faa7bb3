//! Where records end up: the output file, and the steps on the way that recording and rewriting
//! share.

mod output;
mod rewrite;
mod sifter;
mod sink;

pub use output::{Destination, Output, is_stdout};
pub use rewrite::Rewriter;
pub use sifter::Sifter;
pub use sink::{FileSink, Sink, Written};
