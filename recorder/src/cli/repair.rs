//! `recorder repair`: copies what is readable of a damaged recording to a file that perf accepts.

use std::path::PathBuf;

use anyhow::Result;

use super::input::InputArgs;
use super::record::announce;
use crate::machine::Machine;
use crate::output::Rewriter;
use crate::pipeline::{Config, Pipeline};
use crate::plan::events::restore_tracing_data;
use crate::symbols::SymbolSources;

pub const EXAMPLES: &str = "\
Example:
  recorder repair -i killed.data -o readable.data";

#[derive(clap::Args)]
pub struct Args {
    /// The file to write. One that exists is kept as FILE.old
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let input = args.input.open()?;
    let mut rewriter = Rewriter::new(&args.output, &[], None)?;
    rewriter.complete_header = restore_tracing_data;
    let machine = Machine::recorded(SymbolSources::default());
    let mut pipeline = Pipeline::new(machine, Config::default(), rewriter);
    let (header, summary) = input.read(&mut pipeline, true)?;
    announce(&Rewriter::finish(pipeline, &header, &summary)?);
    Ok(())
}
