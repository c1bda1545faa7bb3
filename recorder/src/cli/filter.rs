//! `recorder filter`

use std::path::PathBuf;

use anyhow::Result;

use super::input::{InputArgs, SymbolArgs};
use super::record::announce;
use crate::output::Rewriter;
use crate::profile::sieve::Sieve;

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
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    sources: SymbolArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let texts = std::slice::from_ref(&args.expression);
    let (sieve, input) =
        (Sieve::for_recording(args.sources.sources()?, texts)?, args.input.open()?);
    let mut rewriter = Rewriter::new(&args.output, sieve, texts)?;
    let (header, _) = input.read(&mut rewriter, true)?;
    announce(&rewriter.finish(&header)?);
    Ok(())
}
