//! `recorder report` on a terminal: gives a recording to the browser, and reads it again whenever
//! the filter changes.

use anyhow::Result;

use super::input::{InputArgs, ReadResult, SelectArgs, SymbolArgs};
use crate::format::Header;
use crate::format::ledger::Ledger;
use crate::profile::calls::{CallCollector, CallGraphs};
use crate::profile::trim::Trim;
use crate::symbols::Symbols;
use crate::views::browser::{ProfileSource, browse};
use crate::views::unsymbolized::UnsymbolizedSamples;

struct Recording<'a> {
    input: &'a InputArgs,
    select: &'a SelectArgs,
    sources: &'a SymbolArgs,
    trim: &'a Trim,
    filter: String,
    reading: ReadResult<CallCollector<false>>,
}

impl<'a> Recording<'a> {
    fn read(
        input: &'a InputArgs,
        select: &'a SelectArgs,
        sources: &'a SymbolArgs,
        trim: &'a Trim,
        filter: &str,
        may_show_progress: bool,
    ) -> Result<Self> {
        let texts = if filter.is_empty() { Vec::new() } else { vec![filter.to_owned()] };
        let chosen = SelectArgs { filter: texts, ..select.clone() }.under(trim);
        let collector = CallCollector(CallGraphs::new(trim.clone()));
        let reading = chosen.read(input, sources, collector, may_show_progress)?;
        trim.check(&reading.header)?;
        let symbols = &reading.machine.symbols;
        UnsymbolizedSamples::of_calls(&reading.consumer.0, symbols).log(symbols);
        Ok(Self { input, select, sources, trim, filter: filter.into(), reading })
    }
}

impl ProfileSource for Recording<'_> {
    fn name(&self) -> String {
        self.input.input.as_ref().map_or("perf.data".into(), |path| path.display().to_string())
    }

    fn header(&self) -> &Header {
        &self.reading.header
    }

    fn ledger(&self) -> &Ledger {
        &self.reading.summary.ledger
    }

    fn call_graphs(&self) -> &CallGraphs {
        &self.reading.consumer.0
    }

    fn symbols(&self) -> &Symbols {
        &self.reading.machine.symbols
    }

    fn filter(&self) -> &str {
        &self.filter
    }

    fn set_filter(&mut self, text: &str) -> Result<()> {
        *self = Self::read(self.input, self.select, self.sources, self.trim, text, false)?;
        Ok(())
    }
}

pub fn run(
    input: &InputArgs,
    select: &SelectArgs,
    sources: &SymbolArgs,
    trim: &Trim,
) -> Result<()> {
    crate::filter::check_syntax(&select.filter)?;
    // Hold warnings back for the browser to show. Otherwise its screen would cover them.
    crate::messages::hold(true);
    let recording = Recording::read(input, select, sources, trim, &select.filter.join(", "), true);
    browse(&mut recording.inspect_err(|_| crate::messages::hold(false))?)
}
