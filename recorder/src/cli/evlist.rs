//! `recorder evlist`: lists the events of a recording.

use std::io::Write;

use anyhow::Result;

use super::input::{InputArgs, stdout};
use crate::machine::Machine;
use crate::pipeline::{Config, Pipeline};
use crate::symbols::SymbolSources;
use crate::views::evlist::{self, Detail};
use crate::views::stats::CountOnly;

#[derive(clap::Args)]
pub struct Args {
    /// Show each event's rate
    #[arg(short = 'F', long)]
    freq: bool,
    /// Show each event's attributes
    #[arg(short, long)]
    verbose: bool,
    /// Show groups in braces
    #[arg(short, long, conflicts_with_all = ["freq", "verbose"])]
    group: bool,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let input = args.input.open()?;
    let mut header = input.reader.header().clone();
    // A pipe declares its events among its records.
    if header.events.is_empty() {
        let machine = Machine::recorded(SymbolSources::default());
        let mut pipeline = Pipeline::new(machine, Config::default(), CountOnly);
        header = input.read(&mut pipeline, true)?.0;
    }
    let details =
        [(args.verbose, Detail::Attrs), (args.freq, Detail::Rates), (args.group, Detail::Groups)];
    let detail = details.into_iter().find(|it| it.0).map_or(Detail::Names, |it| it.1);
    let mut out = stdout()?;
    evlist::write(&mut out, &header, detail)?;
    Ok(out.flush()?)
}
