//! `recorder filter`: copies the samples of a recording that satisfy a filter.

use std::path::PathBuf;

use anyhow::Result;

use super::input::{InputArgs, SymbolArgs};
use super::record::announce;
use crate::output::{EmbedLevel, Rewriter};
use crate::pipeline::filter::Filters;
use crate::pipeline::{Config, Pipeline, Undecided};

pub const EXAMPLES: &str = "\
Example:
  recorder filter -i big.data -o small.data 'comm ~ \"worker-*\" && stack == handle_request'";

#[derive(clap::Args)]
pub struct Args {
    /// Keep only the samples that satisfy this
    #[arg(value_name = "EXPR")]
    expression: String,
    /// The file to write. One that exists is kept as FILE.old
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// What to do with samples that the filter cannot decide. They are counted either way
    #[arg(long, value_name = "ACTION", ignore_case = true, default_value = "keep")]
    undecided: Undecided,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    sources: SymbolArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let texts = std::slice::from_ref(&args.expression);
    let machine = args.sources.machine()?;
    let filters = Filters::for_every_event(texts)?;
    let input = args.input.open()?;
    let mut pipeline = Pipeline::new(
        machine,
        Config { filters, undecided: args.undecided, ..Config::default() },
        Rewriter::new(&args.output, texts, Some(EmbedLevel::Names))?,
    );
    let (header, summary) = input.read(&mut pipeline, true)?;
    announce(&Rewriter::finish(pipeline, &header, &summary)?);
    Ok(())
}
