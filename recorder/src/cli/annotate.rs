//! `recorder annotate`: shows a function's instructions with their samples.

use std::io::Write;

use anyhow::Result;
use log::warn;

use super::input::EventArg;
use super::input::{InputArgs, ReadResult, SelectArgs, SymbolArgs, stdout};
use super::values;
use crate::messages;
use crate::profile::collect::{Breakdown, Collector};
use crate::symbols::Place;
use crate::views::{annotate, ledger};

pub const EXAMPLES: &str = "\
Examples:
  recorder annotate parse_header
  recorder annotate --dsos libc.so.6 -s malloc --json";

#[derive(clap::Args)]
pub struct Args {
    /// The function [default: the most sampled one]
    #[arg(value_name = "SYMBOL")]
    name: Option<String>,
    /// The function, as a flag
    #[arg(short, long, conflicts_with = "name")]
    symbol: Option<String>,
    /// Look only in these binaries
    #[arg(short, long, value_name = "NAMES", value_parser = values::names)]
    dsos: Option<values::NameList>,
    /// Show every instruction, without folding the ranges that have no samples
    #[arg(long)]
    full: bool,
    /// Print text
    #[arg(long)]
    stdio: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    event: EventArg,
    #[command(flatten)]
    select: SelectArgs,
    #[command(flatten)]
    sources: SymbolArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let collector = Collector::new(Breakdown { machine_code: true, ..Breakdown::default() });
    let ReadResult { consumer, machine, header, summary, .. } =
        args.event.read(collector, |it| args.select.read(&args.input, &args.sources, it, true))?;
    messages::warn_of_each(ledger::warnings(&header, &summary.ledger));
    let symbols = &machine.symbols;
    let is_searched = |place: &Place| {
        let dso = symbols.dso(place.dso);
        let is_named = |name: &String| {
            [&dso.short_name, &dso.description.path].iter().any(|known| **known == name.as_bytes())
        };
        args.dsos.as_ref().is_none_or(|names| names.0.iter().any(is_named))
    };
    let samples = consumer.instructions().filter(|(_, place, _)| is_searched(place));
    let samples: Vec<_> =
        samples.map(|(context, place, weight)| (context.event as usize, place, weight)).collect();
    let functions =
        annotate::choose(symbols, &samples, args.name.as_deref().or(args.symbol.as_deref()))?;

    let mut out = stdout()?;
    if args.json {
        if functions.len() > 1 {
            warn!(
                "{} functions have that name, and this is the most sampled; choose with --dsos",
                functions.len()
            );
        }
        annotate::write_json(&mut out, &header, symbols, &functions[0], args.full)?;
    } else {
        functions.iter().try_for_each(|hits| {
            annotate::write_text(&mut out, &header, symbols, hits, args.full)
        })?;
    }
    Ok(out.flush()?)
}
