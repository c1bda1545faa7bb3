//! `recorder archive`: copies a recording, and embeds the lines and code of what was sampled.

use std::path::PathBuf;

use anyhow::Result;

use super::input::{InputArgs, SymbolArgs};
use super::record::announce;
use crate::output::{EmbedLevel, Rewriter};
use crate::pipeline::{Config, Pipeline};

pub const EXAMPLES: &str = "\
The copy has the source lines, the inlined functions and the code of what was sampled, so that
annotate, --inline and srcline need no other file. It also has the text of those lines: as root,
only from the files that everyone, or the user who ran sudo, can reach and read.

Examples:
  recorder archive -o whole.data
  recorder archive -i from-server.data -o whole.data --debuginfod";

#[derive(clap::Args)]
pub struct Args {
    /// The file to write. One that exists is kept as FILE.old
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    sources: SymbolArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let machine = args.sources.machine()?;
    let input = args.input.open()?;
    let rewriter = Rewriter::new(&args.output, &[], Some(EmbedLevel::Archive))?;
    let mut pipeline = Pipeline::new(machine, Config::default(), rewriter);
    let (header, summary) = input.read(&mut pipeline, true)?;
    announce(&Rewriter::finish(pipeline, &header, &summary)?);
    Ok(())
}
