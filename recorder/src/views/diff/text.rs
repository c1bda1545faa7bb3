//! The comparison as a table.

use std::io::{self, Write};

use super::change::Means;
use super::{Comparison, Key, Row, Table};
use crate::format::event_kind::Unit;
use crate::text::{byte_size, printable};

const NOISE_MARK: char = '~';
const MAX_COLUMN_WIDTH: usize = 60;

/// Formats a difference with its sign, and with its unit if it has one.
pub fn amount(difference: f64, unit: Unit) -> String {
    let sign = if difference < 0.0 { '-' } else { '+' };
    match (unit, difference.abs()) {
        (Unit::Occurrences, _) => format!("{difference:+.0}"),
        (Unit::Bytes, bytes) => format!("{sign}{}", byte_size(bytes as u64).replace(' ', "")),
        (Unit::Nanoseconds, 1e9..) => format!("{:+.2}s", difference / 1e9),
        (Unit::Nanoseconds, 1e6..) => format!("{:+.1}ms", difference / 1e6),
        (Unit::Nanoseconds, _) => format!("{:+.0}us", difference / 1e3),
    }
}

pub fn relative(means: &Means) -> String {
    if means.relative().is_infinite() { "new".into() } else { format!("{:+.1}%", means.relative()) }
}

/// Marks `text` if the change is noise. Otherwise colours an increase red and a decrease blue.
fn cell(text: String, means: &Means, colour: bool) -> String {
    if means.is_noise() && means.difference() != 0.0 {
        return format!("{text}{NOISE_MARK}");
    }
    match means.difference() {
        0.005.. if colour => format!("\x1b[31m{text}\x1b[0m "),
        ..-0.005 if colour => format!("\x1b[34m{text}\x1b[0m "),
        _ => format!("{text} "),
    }
}

impl Comparison<'_> {
    /// What a difference must exceed.
    pub(super) fn kind_of_noise(&self) -> &'static str {
        if self.runs.len() > 2 { "the noise of sampling or between runs" } else { "sampling noise" }
    }

    /// `None` if the events count different things.
    pub(super) fn describe_total(&self) -> Option<String> {
        let total = &self.total.period;
        let remark = if total.is_noise() {
            format!(", which is within {}", self.kind_of_noise())
        } else {
            String::new()
        };
        Some(format!(
            "change: {} in all ({}){remark}",
            amount(total.difference(), self.unit()?),
            relative(total)
        ))
    }

    fn title(&self, key: Key) -> &str {
        match key {
            Key::Comm => "Command",
            Key::Dso => "Shared Object",
            Key::Sym => "Symbol",
            Key::Label(column) => self.last().profile.labels.name(column),
        }
    }
}

pub fn write_text(
    out: &mut impl Write,
    comparison: &Comparison,
    table: &Table,
    colour: bool,
) -> io::Result<()> {
    for (run, recording) in comparison.runs.iter().zip(comparison.recordings()) {
        let (side, chosen) = (["before", "after "][run.side], &recording.chosen);
        writeln!(
            out,
            "# {side}: {}; {} {} in all",
            chosen.caption(),
            run.whole.weight.period,
            chosen.unit()
        )?;
    }
    for (from, to) in comparison.matching.renames() {
        writeln!(out, "# {} is compared with {}", printable(from), printable(to))?;
    }
    if let Some(total) = comparison.describe_total() {
        writeln!(out, "# {total}")?;
    }
    if comparison.runs.len() > 2 {
        writeln!(out, "# each figure is the mean of its side's recordings")?;
    }
    writeln!(
        out,
        "# {NOISE_MARK} marks a difference that is within {}",
        comparison.kind_of_noise()
    )?;
    let titles = Vec::from_iter(table.keys.iter().map(|&key| comparison.title(key)));
    let widths = Vec::from_iter(titles.iter().enumerate().map(|(column, title)| {
        let lengths = table.rows.iter().map(|row| row.cells[column].shown.chars().count());
        lengths.fold(title.len(), usize::max).min(MAX_COLUMN_WIDTH)
    }));
    let columns = |texts: &mut dyn Iterator<Item = &str>| {
        let padded = texts.zip(&widths).enumerate().map(|(column, (text, &width))| {
            format!("  {text:0$}", if column + 1 < widths.len() { width } else { 0 })
        });
        String::from_iter(padded)
    };
    writeln!(
        out,
        "#\n#  Before     After     Delta      Change   Relative {}",
        columns(&mut titles.into_iter())
    )?;
    let unit = comparison.unit();
    for Row { cells, change } in &table.rows {
        let (share, period) = (&change.share, &change.period);
        let delta = cell(format!("{:+8.2}%", share.difference()), share, colour);
        let [difference, relative] = match unit {
            Some(unit) => [amount(period.difference(), unit), relative(period)]
                .map(|text| cell(format!("{text:>10}"), period, colour)),
            None => ["-"; 2].map(|text| format!("{text:>10} ")),
        };
        let names = columns(&mut cells.iter().map(|it| it.shown.as_str()));
        writeln!(
            out,
            "{:8.2}% {:8.2}% {delta} {difference}{relative}{names}",
            share.before, share.after
        )?;
    }
    Ok(())
}
