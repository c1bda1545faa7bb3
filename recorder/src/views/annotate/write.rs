//! Writes an annotated function as text or as JSON.

use std::io::Write;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Hits, Row, describe_line};
use crate::format::Header;
use crate::profile::histogram::Weight;
use crate::symbols::{SourceFiles, Symbols};
use crate::text::counted;
use crate::text::printable;

const COLUMN_WIDTH: usize = 8;

/// The events that have samples in the function.
fn columns(hits: &Hits) -> Vec<usize> {
    (0..hits.totals.len()).filter(|&event| hits.totals[event].samples > 0).collect()
}

pub fn write_text(
    out: &mut impl Write,
    header: &Header,
    symbols: &Symbols,
    hits: &Hits,
    full: bool,
) -> Result<()> {
    let columns = columns(hits);
    let dso = printable(&symbols.dso(hits.symbol.dso).short_name);
    let describe = |&event: &usize| {
        format!(
            "{} ({})",
            printable(header.events[event].name.as_bytes()),
            counted(hits.totals[event].samples, "sample", "samples")
        )
    };
    let events: Vec<_> = columns.iter().map(describe).collect();
    let width = COLUMN_WIDTH * columns.len();
    let title = format!(
        "{:>width$} |\tSource code & Disassembly of {dso} for {}, percent of the function's period",
        "Percent",
        events.join(", ")
    );
    let mut heading = Some(format!(
        "{title}\n{}\n{:width$} : <{}>:",
        "-".repeat(title.len()),
        "",
        printable(&symbols.name(hits.symbol))
    ));
    let mut sources = SourceFiles::default();
    let mut last_line = None;
    hits.walk(symbols, full, |row| {
        if let Some(heading) = heading.take() {
            writeln!(out, "{heading}")?;
        }
        match row {
            Row::Folded { bytes, .. } => writeln!(
                out,
                "{:width$} :   ... {bytes} bytes without samples; --full shows them",
                ""
            )?,
            Row::Instruction { address, text, line, weights, .. } => {
                if let Some(line) = line.filter(|line| last_line.as_ref() != Some(line)) {
                    let text =
                        describe_line(&mut sources, symbols, hits.symbol, last_line.insert(line));
                    writeln!(out, "{:width$} : {text}", "")?;
                }
                for &event in &columns {
                    write!(
                        out,
                        "{:COLUMN_WIDTH$.2}",
                        100.0 * weights[event].period as f64
                            / hits.totals[event].period.max(1) as f64
                    )?;
                }
                writeln!(out, " :   {address:x}:   {text}")?;
            }
        }
        Ok(())
    })?;
    Ok(writeln!(out)?)
}

/// Adds `samples` and `period`, summed over all events, to `value`, and each event's own figures
/// under `events`.
fn weights_json(mut value: Value, header: &Header, columns: &[usize], weights: &[Weight]) -> Value {
    let mut sum = Weight::default();
    for &weight in weights {
        sum += weight;
    }
    let of_event = |&event: &usize| json!({ "name": header.events[event].name, "samples": weights[event].samples, "period": weights[event].period });
    value["samples"] = sum.samples.into();
    value["period"] = sum.period.into();
    value["events"] =
        columns.iter().filter(|&&event| weights[event].samples > 0).map(of_event).collect();
    value
}

/// Streams the instructions out, since a full listing can have millions.
pub fn write_json(
    out: &mut impl Write,
    header: &Header,
    symbols: &Symbols,
    hits: &Hits,
    full: bool,
) -> Result<()> {
    let columns = columns(hits);
    let range = hits.symbol.range();
    let function = json!({
        "symbol": printable(&symbols.name(hits.symbol)),
        "dso": printable(&symbols.dso(hits.symbol.dso).description.path),
        "size": range.end.wrapping_sub(range.start),
    });
    let function = weights_json(function, header, &columns, &hits.totals).to_string();
    // What to write before the next instruction: first the start of the object, then a comma.
    let mut before = format!("{},\"instructions\":[", &function[..function.len() - 1]);
    let mut folded = Vec::new();
    hits.walk(symbols, full, |row| {
        match row {
            Row::Folded { offset, bytes } => folded.push(json!({ "offset": offset, "bytes": bytes })),
            Row::Instruction { offset, text, line, weights, .. } => {
                let instruction = json!({ "offset": offset, "text": text, "srcline": line.map(|line| line.short()) });
                write!(out, "{before}{}", weights_json(instruction, header, &columns, weights))?;
                before = ",".into();
            }
        }
        Ok(())
    })?;
    Ok(writeln!(out, "{}],\"folded\":{}}}", before.trim_start_matches(','), Value::from(folded))?)
}
