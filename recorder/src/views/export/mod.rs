//! `export`: one event of a recording, in the formats that other tools read.

mod chosen;
mod firefox;
pub mod flame;
pub mod folded;
pub mod html;
mod markers;
mod one_event;
mod pprof;
pub mod svg;
mod title;
pub mod tree;

use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;

pub use chosen::{ChosenEvent, Excerpt};
pub use firefox::Timeline;
pub use folded::write_folded;
pub use one_event::{OneEvent, choose_events};
pub use pprof::{Limits, PprofOptions, write_pprof};
pub use title::title;

/// The script that searches names, in the SVG and in the page.
const SEARCH_SCRIPT: &str = include_str!("search.js");

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// A line for each stack: .folded, .txt
    Folded,
    /// An interactive flame graph: .svg
    Svg,
    /// A heat map of time above a flame graph, in one page: .html
    Html,
    /// For pprof, Pyroscope and Parca: .pb.gz, .pprof
    Pprof,
    /// For the Firefox Profiler: .json, .json.gz
    Firefox,
}

impl Format {
    pub fn of_name(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        Some(match name.trim_end_matches(".gz").rsplit_once('.')?.1 {
            "folded" | "collapsed" | "txt" => Self::Folded,
            "svg" => Self::Svg,
            "html" | "htm" => Self::Html,
            "pb" | "pprof" | "prof" => Self::Pprof,
            "json" => Self::Firefox,
            _ => return None,
        })
    }
}

/// Calls `write` with a buffered writer for `out`, which gzips the data if `compressed` is set.
pub fn write_to(
    out: impl Write,
    compressed: bool,
    write: impl FnOnce(&mut BufWriter<&mut dyn Write>) -> Result<()>,
) -> Result<()> {
    let buffered = |inner: &mut dyn Write| {
        let mut out = BufWriter::with_capacity(1 << 18, inner);
        write(&mut out).and_then(|()| Ok(out.flush()?))
    };
    let mut out = out;
    if compressed {
        let mut gzip = GzEncoder::new(&mut out, Compression::fast());
        buffered(&mut gzip)?;
        gzip.finish()?;
        Ok(out.flush()?)
    } else {
        buffered(&mut out)
    }
}

/// The user's options for a flame graph.
pub struct FlameGraphOptions {
    pub title: String,
    /// Whether stacks are merged starting from the leaf instead of the root.
    pub is_reversed: bool,
}
