//! `recorder repair`

use std::path::PathBuf;

use anyhow::Result;

use super::input::InputArgs;
use super::record::announce;
use crate::output::Rewriter;
use crate::plan::events::restore_tracing_data;
use crate::profile::sieve::Sieve;
use crate::symbols::Sources;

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
    let mut rewriter =
        Rewriter::new(&args.output, Sieve::for_recording(Sources::default(), &[])?, &[])?;
    rewriter.complete_header = restore_tracing_data;
    let (header, _) = input.read(&mut rewriter, true)?;
    announce(&rewriter.finish(&header)?);
    Ok(())
}
