//! A self-contained HTML page with a heat map of time, a flame graph and a table of functions. Its
//! script draws them for any choice of time, call, thread, label and state.
//!
//! The data is in two parts: *facts* in JSON, and *numbers* in LEB128, which `script/data.js` decodes.
//! Both are in Base64, so no text from the recording can be taken for markup.

mod blocks;
mod grid;
mod groups;
mod history;
mod sums;

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use base64::write::EncoderWriter;
use serde_json::{Value, json};

use grid::Grid;
use groups::Groups;
pub use history::{History, HtmlCollector};
use sums::Sums;

use super::folded::FoldedLines;
use super::markers::Loss;
use super::tree::{legend, whole_period};
use super::{ChosenEvent, FlameGraphOptions, SEARCH_SCRIPT};
use crate::format::Header;
use crate::format::attr::{SampleType, pmu};
use crate::format::calls::Call;
use crate::profile::collect::Profile;
use crate::text::printable;
use crate::views::calls::ending_key;

const PAGE: &str = include_str!("page.html");
/// They make one script, in which each uses only those before it until the last starts the page.
const SCRIPTS: [&str; 10] = [
    SEARCH_SCRIPT,
    include_str!("script/data.js"),
    include_str!("script/view.js"),
    include_str!("script/figures.js"),
    include_str!("script/text.js"),
    include_str!("script/map.js"),
    include_str!("script/flame.js"),
    include_str!("script/table.js"),
    include_str!("script/served.js"),
    include_str!("script/controls.js"),
];

/// How many of the slowest calls can be chosen.
const MAX_CALLS: usize = 1000;

/// Where a page's samples come from.
pub enum Provenance {
    /// A file. These flags of `report` give the same samples and frames, apart from their time.
    File { flags: Vec<String> },
    /// `serve`. Asking for these two times again gives the same page.
    Window { pinned: Option<[String; 2]> },
}

pub struct PageOptions {
    pub picture: FlameGraphOptions,
    pub provenance: Provenance,
    pub warnings: Vec<String>,
}

/// Writes LEB128 numbers.
struct Numbers<W>(W);

impl<W: Write> Numbers<W> {
    #[inline]
    fn put(&mut self, numbers: impl IntoIterator<Item = u64>) -> io::Result<()> {
        numbers.into_iter().try_for_each(|number| {
            let mut bytes = [0; 10];
            prost::encoding::encode_varint(number, &mut &mut bytes[..]);
            self.0.write_all(&bytes[..prost::encoding::encoded_len_varint(number)])
        })
    }

    fn put_table<const N: usize>(&mut self, rows: &[[u32; N]]) -> io::Result<()> {
        self.put([rows.len() as u64])?;
        self.put(rows.as_flattened().iter().copied().map(u64::from))
    }
}

/// The losses in each cell, as `[cell, text]` pairs.
fn losses(losses: &[(u64, Loss)], grid: &Grid) -> Value {
    let mut sums = BTreeMap::<_, u64>::new();
    // A loss is recorded shortly after it happens, so allow for a second past the end of the grid.
    for (time, Loss { what, count }) in losses.iter().filter(|loss| loss.0 >= grid.start) {
        if time.saturating_sub(grid.end()) < 1_000_000_000 {
            let sum = sums.entry((grid.cell(*time), what)).or_default();
            *sum = sum.saturating_add(*count);
        }
    }
    sums.into_iter()
        .map(|((cell, what), count)| json!([cell, format!("{what}: {count}")]))
        .collect()
}

/// The calls that can be chosen, with their ranks.
fn slow_calls(chosen: &ChosenEvent) -> Vec<(usize, Call)> {
    let is_in_excerpt = |(_, call): &(usize, Call)| {
        chosen.excerpt.as_ref().map(|(it, _)| &it.selection).is_none_or(|selection| {
            selection.has_thread(call.tid) && selection.clip(call.end(), call.length).is_some()
        })
    };
    (1..).zip(chosen.slow_calls.iter().copied()).filter(is_in_excerpt).take(MAX_CALLS).collect()
}

fn why_no_map(chosen: &ChosenEvent) -> Option<&'static str> {
    let attr = &chosen.event.attr;
    if !attr.samples(SampleType::TIME) || attr.is_aggregated() {
        return Some("these samples have no times of their own, as with --aggregate");
    }
    let has_ranges = chosen.excerpt.as_ref().is_some_and(|(it, _)| it.selection.ranges().len() > 1);
    (has_ranges && chosen.has_waits)
        .then_some("a wait's parts in several ranges of --time are joined; export one range")
}

/// Times are text, since JavaScript would round them.
fn call_facts(&(rank, call): &(usize, Call)) -> Value {
    json!({
        "rank": rank,
        "tid": call.tid.0,
        "start": call.start.to_string(),
        "length": call.length,
        "atLeast": call.is_lower_bound(),
        "ending": ending_key(call.ending),
    })
}

fn excerpt_facts(chosen: &ChosenEvent) -> Option<Value> {
    let (excerpt, _) = chosen.excerpt.as_ref()?;
    let ranges =
        excerpt.selection.ranges().iter().map(|it| [it.start(), it.end()].map(u64::to_string));
    let tid = excerpt.selection.thread().map(|tid| tid.0);
    Some(
        json!({ "text": excerpt.text(), "ranges": Vec::from_iter(ranges), "tid": tid, "call": excerpt.call }),
    )
}

pub fn write(
    out: &mut impl Write,
    (profile, history): (Profile, History),
    header: &Header,
    chosen: &ChosenEvent,
    options: &PageOptions,
) -> Result<()> {
    let samples = history.samples.len + history.blocks.len() as u64;
    let mean_period = (whole_period([&profile])? / samples.max(1)).max(1);
    let lines = FoldedLines::for_pictures(&profile);
    let tree = groups::tree(&lines, mean_period);
    let legend = legend(&tree, &lines, chosen);
    let calls = slow_calls(chosen);
    let first_instant = history.samples.iter().find(|it| !it.is_interval).map(|it| it.weight);
    let usual_period = first_instant.map_or(0, |it| it.period / it.samples.max(1));
    let attr = &chosen.event.attr;
    let grid = Grid::over(
        history.span.unwrap_or_default(),
        if attr.is_clock() { usual_period } else { 0 },
    );

    write!(out, "{PAGE}<script type=\"text/plain\" id=\"numbers\">")?;
    let (tables, sum_count) = {
        let mut numbers =
            Numbers(io::BufWriter::new(EncoderWriter::new(&mut *out, &BASE64_STANDARD)));
        let Groups { of_source, facts: tables } =
            Groups::write(&mut numbers, tree, &lines, &history)?;
        blocks::write(&mut numbers, &history.blocks, &grid, &of_source)?;
        let mut sums = Sums {
            out: &mut numbers,
            profile: &profile,
            history: &history,
            group_of_source: &of_source,
            grid: &grid,
            calls: &calls,
            usual_period,
            count: 0,
        };
        sums.write()?;
        let count = sums.count;
        numbers.0.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?;
        (tables, count)
    };

    let (flags, served) = match &options.provenance {
        Provenance::File { flags } => (Some(flags), None),
        Provenance::Window { pinned } => (None, Some(json!({ "pinned": pinned }))),
    };
    let facts = json!({
        "title": options.picture.title,
        "caption": chosen.caption(),
        "warnings": Vec::from_iter(options.warnings.iter().map(|it| printable(it.as_bytes()))),
        "isInverted": options.picture.is_reversed,
        "flags": flags,
        "served": served,
        "excerpt": excerpt_facts(chosen),
        // A tracepoint's field can hide a term of the same name.
        "termPrefix": if header.events.iter().any(|it| it.attr.kind == pmu::TRACEPOINT) { "sample." } else { "" },
        "unit": chosen.unit(),
        "whyNoMap": why_no_map(chosen),
        "hasWaits": chosen.has_waits,
        "isWall": chosen.is_wall(),
        "isOfCalls": chosen.call_restriction.is_some(),
        "heap": chosen.heap_history.as_ref().map(|it| blocks::facts(it, &history.blocks, &grid)),
        "legend": legend,
        "tables": tables,
        "start": grid.start.to_string(),
        "wallStart": header.features.wall_clock(grid.start),
        "cellNs": grid.cell_ns,
        "cells": grid.cells,
        "rows": grid.rows,
        "usualPeriod": usual_period,
        "sums": sum_count,
        "losses": losses(&history.losses, &grid),
        "calls": Value::from_iter(calls.iter().map(call_facts)),
    });
    let facts = BASE64_STANDARD.encode(facts.to_string());
    let script = SCRIPTS.join("\n");
    Ok(write!(
        out,
        "</script>\n<script type=\"text/plain\" id=\"facts\">{facts}</script>\n<script>\n{script}</script>\n"
    )?)
}
