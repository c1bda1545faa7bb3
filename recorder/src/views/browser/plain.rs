//! `top --stdio`: prints the hottest functions as plain text after each update.

use std::io::{self, Write};
use std::sync::atomic::Ordering;

use anyhow::Result;

use super::page;
use super::page::Page;
use super::tree::Folds;
use super::{POLL_INTERVAL, ProfileSource, SourceUpdate, events, termination_flag};
use crate::text::printable;
use crate::views::ledger;

/// Prints at most `entries` functions of each event, until the source ends or a signal comes.
pub fn print_regularly(
    out: &mut impl Write,
    source: &mut dyn ProfileSource,
    entries: usize,
) -> Result<()> {
    let should_quit = termination_flag()?;
    while !should_quit.load(Ordering::Relaxed) && !source.has_ended() {
        std::thread::sleep(POLL_INTERVAL);
        if !matches!(source.update()?, SourceUpdate::None) {
            print(out, source, entries)?;
        }
    }
    Ok(())
}

fn print(out: &mut impl Write, source: &dyn ProfileSource, entries: usize) -> io::Result<()> {
    let page = Page::Functions { by_total: false };
    let header = source.header();
    let ledger = source.ledger();
    for line in ledger::table(header, ledger).into_iter().chain(ledger::warnings(header, ledger)) {
        writeln!(out, "# {line}")?;
    }
    for (index, event, _) in events(source) {
        let [own, total, rest] = page.columns();
        writeln!(out, "#\n# {}\n# {own:>6} {total:>8}  {rest}", printable(event.name.as_bytes()))?;
        for line in page
            .lines(source.call_graphs(), source.symbols(), index, &Folds::default())
            .iter()
            .take(entries)
        {
            let [own, total] = line.shares.map(|share| share.unwrap_or(0.0));
            writeln!(
                out,
                "{own:7.2}% {total:7.2}%  {}",
                line.text(source.call_graphs(), usize::MAX)
            )?;
        }
        let calls = source.call_graphs();
        let graph = calls.graphs.get(index).filter(|_| event.attr.has_labels());
        for line in graph.map(|graph| page::labels(calls, graph, entries)).unwrap_or_default() {
            match (line.shares[0], line.text(calls, usize::MAX)) {
                (Some(share), value) => writeln!(out, "{share:7.2}%  {value}")?,
                (None, name) => writeln!(out, "#\n# {name}")?,
            }
        }
    }
    writeln!(out)?;
    out.flush()
}
