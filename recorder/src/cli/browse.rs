//! `recorder report` on a terminal.

use anyhow::Result;

use super::input::{InputArgs, SelectArgs, SymbolArgs};
use crate::format::Header;
use crate::format::ledger::Ledger;
use crate::profile::calls::Calls;
use crate::views::browser::{Source, browse};

struct Recording<'a> {
    input: &'a InputArgs,
    select: &'a SelectArgs,
    sources: &'a SymbolArgs,
    filter: String,
    header: Header,
    ledger: Ledger,
    calls: Calls,
}

impl<'a> Recording<'a> {
    fn read(
        input: &'a InputArgs,
        select: &'a SelectArgs,
        sources: &'a SymbolArgs,
        filter: &str,
        may_draw: bool,
    ) -> Result<Self> {
        let texts = Some(filter.to_owned()).into_iter().filter(|text| !text.is_empty()).collect();
        let mut calls = Calls::new(sources.sources()?);
        let (header, summary) = SelectArgs { filter: texts, time: select.time.clone() }
            .read(input, sources, &mut calls, may_draw)?;
        Ok(Self {
            input,
            select,
            sources,
            filter: filter.into(),
            header,
            ledger: summary.ledger,
            calls,
        })
    }
}

impl Source for Recording<'_> {
    fn name(&self) -> String {
        self.input.input.as_ref().map_or("perf.data".into(), |path| path.display().to_string())
    }

    fn header(&self) -> &Header {
        &self.header
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn calls(&self) -> &Calls {
        &self.calls
    }

    fn filter(&self) -> &str {
        &self.filter
    }

    fn set_filter(&mut self, text: &str) -> Result<()> {
        Self::read(self.input, self.select, self.sources, text, false).map(|again| *self = again)
    }
}

pub fn run(input: &InputArgs, select: &SelectArgs, sources: &SymbolArgs) -> Result<()> {
    crate::filter::check_syntax(&select.filter)?;
    // The warnings are shown in the browser, which would otherwise cover them.
    crate::messages::hold(true);
    let recording = Recording::read(input, select, sources, &select.filter.join(", "), true);
    browse(&mut recording.inspect_err(|_| crate::messages::hold(false))?)
}
