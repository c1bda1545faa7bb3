//! The report in the layout of `perf report --stdio`.

use std::io::{self, Write};
use std::ops::Range;

use super::graph::Graph;
use super::preamble::{Coverage, why_empty};
use super::table::{Row, Table};
use super::{Options, SortKey, hierarchy, percent};
use crate::format::Header;
use crate::format::attr::Flags;
use crate::format::event_kind::SampleRole;
use crate::format::events::Event;
use crate::format::ledger::{Ledger, Tally, sum};
use crate::profile::collect::Profile;
use crate::text::byte_size;
use crate::text::counted;
use crate::text::printable;
use crate::views::{calls, ledger};

/// Longer names are printed whole, but do not widen their column.
const MAX_COLUMN_WIDTH: usize = 200;

#[derive(Clone, Copy)]
enum Column {
    Children,
    Own {
        title: &'static str,
    },
    Samples,
    /// The row's time, which includes its callees if the table has a Children column.
    Seconds,
    /// The same in bytes.
    Bytes,
    Key(SortKey),
}

pub(super) fn key_title(key: SortKey, profile: &Profile) -> &str {
    match key {
        SortKey::Label(column) => profile.labels.name(column),
        SortKey::Comm => "Command",
        SortKey::Pid => "    Pid:Command",
        SortKey::Tid => "    Tid:Command",
        SortKey::Tgid => "   Tgid:Command",
        SortKey::Dso => "Shared Object",
        SortKey::Sym => "Symbol",
        SortKey::Srcline => "Source:Line",
        SortKey::Cpu => "CPU",
        SortKey::Time => "Time",
        SortKey::Overhead => "Overhead",
    }
}

impl Column {
    fn title(self, profile: &Profile) -> &str {
        match self {
            Self::Children => "Children",
            Self::Own { title } => title,
            Self::Samples => "     Samples",
            Self::Seconds => "   Seconds",
            Self::Bytes => "     Bytes",
            Self::Key(key) => key_title(key, profile),
        }
    }

    /// The number that a row's cell is computed from. `None` for the column of a sort key.
    fn figure(self, row: &Row) -> Option<u64> {
        match self {
            Self::Children | Self::Seconds | Self::Bytes => Some(row.total.period),
            Self::Own { .. } => Some(row.own.period),
            Self::Samples => Some(row.own.samples),
            Self::Key(_) => None,
        }
    }

    fn cell(self, row: &Row, whole: u64, profile: &Profile, separator: Option<&str>) -> String {
        let figure = match (self, separator) {
            (Self::Children, _) => format!("{:.2}%", percent(row.total.period, whole)),
            (Self::Own { .. }, _) => format!("{:.2}%", percent(row.own.period, whole)),
            (Self::Samples, _) => row.own.samples.to_string(),
            (Self::Seconds, _) => format!("{:.3}", row.total.period as f64 / 1e9),
            (Self::Bytes, None) => byte_size(row.total.period),
            (Self::Bytes, Some(_)) => row.total.period.to_string(),
            (Self::Key(key), None) => return row.cell(profile, key),
            (Self::Key(key), Some(separator)) => {
                return row.cell(profile, key).replace(separator, ".");
            }
        };
        if separator.is_some() {
            format!(" {figure}")
        } else {
            format!("{figure:>0$}", self.title(profile).len())
        }
    }
}

/// The cells of one column, concatenated into one string.
struct Cells {
    text: String,
    ranges: Vec<Range<usize>>,
    width: usize,
}

impl Cells {
    fn new(column: Column, table: &Table, profile: &Profile, separator: Option<&str>) -> Self {
        let mut cells = Self {
            text: String::new(),
            ranges: Vec::new(),
            width: column.title(profile).len().min(MAX_COLUMN_WIDTH),
        };
        let mut last_figure = None;
        let mut range = 0..0;
        for row in &table.rows {
            // Most rows of a long table repeat the figure of the row above, and reuse its text.
            let figure = column.figure(row);
            if figure.is_none() || figure != last_figure {
                last_figure = figure;
                let cell = column.cell(row, table.whole.period, profile, separator);
                cells.width = cell.chars().count().clamp(cells.width, MAX_COLUMN_WIDTH);
                range = range.end..range.end + cell.len();
                cells.text += &cell;
            }
            cells.ranges.push(range.clone());
        }
        cells
    }

    fn get(&self, row: usize) -> &str {
        &self.text[self.ranges[row].clone()]
    }
}

/// The columns that a name filter restricts to a single value. That value is printed once, above
/// the tables, instead of in a column.
fn constant_columns(options: &Options) -> Vec<(SortKey, &'static str, &str)> {
    let lists = [
        (SortKey::Comm, "comm", &options.comms),
        (SortKey::Dso, "dso", &options.dsos),
        (SortKey::Sym, "symbol", &options.symbols),
    ];
    let single =
        lists.into_iter().filter(|(key, _, names)| names.len() == 1 && options.sorts_by(*key));
    let constant: Vec<_> =
        single.map(|(key, label, names)| (key, label, names[0].as_str())).collect();
    if constant.len() == options.sort.len() { Vec::new() } else { constant }
}

pub fn write_text(
    out: &mut impl Write,
    header: &Header,
    ledger: &Ledger,
    profile: &Profile,
    options: &Options,
) -> io::Result<()> {
    for (_, label, name) in constant_columns(options) {
        writeln!(out, "# {label}: {}", printable(name.as_bytes()))?;
    }
    let parts = [ledger::table, ledger::wait_histograms, calls::full_report, ledger::warnings];
    for line in parts.iter().flat_map(|part| part(header, ledger)) {
        writeln!(out, "# {line}")?;
    }
    let lost = sum(ledger::sampled_events(header, ledger).map(|(.., tally)| tally.lost));
    writeln!(out, "#\n# Total Lost Samples: {lost}\n#")?;
    let mut is_empty = true;
    for (index, ..) in ledger::sampled_events(header, ledger) {
        let wall = header.events.wall().filter(|both| both.contains(&index));
        let indexes = wall.map_or(vec![index], Vec::from);
        if indexes[0] != index {
            continue;
        }
        let table = Table::new(profile, &indexes, options);
        if table.whole.samples > 0 {
            is_empty = false;
            let (event, tally) = &ledger::merged(header, ledger, &indexes);
            let amount = match event.attr.role() {
                SampleRole::Memory => Some(Column::Bytes),
                SampleRole::OnCpu if wall.is_none() => None,
                _ => Some(Column::Seconds),
            };
            if options.filters_excerpt && tally.kept > table.whole.samples {
                writeln!(
                    out,
                    "# Of the ledger's {} kept, {} are in the table. The rest are outside --time or --call, and this command's filter did not test them",
                    tally.kept, table.whole.samples
                )?;
            }
            write_summary(out, event, tally, &table)?;
            if options.hierarchy {
                hierarchy::write(out, table, profile, options)?;
            } else {
                write_table(out, &table, profile, options, amount)?;
            }
        }
    }
    if is_empty {
        writeln!(out, "# {}", why_empty(header, ledger))?;
    }
    Ok(())
}

fn write_summary(
    out: &mut impl Write,
    event: &Event,
    tally: &Tally,
    table: &Table,
) -> io::Result<()> {
    let mut samples = table.whole.samples;
    let mut unit = ' ';
    for larger in ['K', 'M', 'G'] {
        if samples > 1000 {
            samples /= 1000;
            unit = larger;
        }
    }
    writeln!(out, "# Samples: {samples}{unit} of event '{}'", printable(event.name.as_bytes()))?;
    writeln!(out, "# Event count (approx.): {}", table.whole.period)?;
    if event.attr.role() == SampleRole::Cause {
        return writeln!(out, "# Each waker counts for the length of the wait that it ended\n#");
    }
    let coverage = Coverage::new(table.shown.period, tally, !event.attr.has(Flags::FREQ));
    let about = if coverage.is_estimate { "about " } else { "" };
    // A choice of binaries or functions can leave rows that have all their weight in their callees.
    let is_chosen = table.has_children && table.shown.period < table.whole.period;
    let subject = if is_chosen { "The column Self" } else { "The table" };
    writeln!(
        out,
        "# {subject} covers {about}{:.2}% of the event's weight: {} filtered and {} lost\n#",
        coverage.percent,
        counted(tally.filtered, "sample was", "samples were"),
        tally.lost
    )
}

fn write_table(
    out: &mut impl Write,
    table: &Table,
    profile: &Profile,
    options: &Options,
    amount: Option<Column>,
) -> io::Result<()> {
    let separator = options.separator.as_deref();
    let mut columns = if table.has_children {
        vec![Column::Children, Column::Own { title: "    Self" }]
    } else {
        vec![Column::Own { title: "Overhead" }]
    };
    columns.extend(amount);
    if options.show_samples {
        columns.push(Column::Samples);
    }
    let constant = constant_columns(options);
    columns.extend(
        options
            .sort
            .iter()
            .filter(|key| !constant.iter().any(|fixed| fixed.0 == **key))
            .map(|&key| Column::Key(key)),
    );

    let cells: Vec<_> =
        columns.iter().map(|&column| Cells::new(column, table, profile, separator)).collect();
    let line = |texts: Vec<String>| {
        let padded =
            texts.iter().zip(&cells).map(|(text, cells)| format!("{text:<0$}", cells.width));
        padded.collect::<Vec<_>>().join(separator.unwrap_or("  "))
    };
    writeln!(
        out,
        "# {}",
        line(columns.iter().map(|column| column.title(profile).into()).collect())
    )?;
    if separator.is_none() {
        writeln!(
            out,
            "# {}\n#",
            line(cells.iter().map(|cells| ".".repeat(cells.width)).collect())
        )?;
    }
    let mut graph = Graph::new(profile, options, table);
    for index in 0..table.rows.len() {
        let mut padding = 0;
        let mut gap = if separator.is_some() { "" } else { "  " };
        for column in &cells {
            let text = column.get(index);
            let parts = [&[b' '; MAX_COLUMN_WIDTH][..padding], gap.as_bytes(), text.as_bytes()];
            parts.iter().try_for_each(|part| out.write_all(part))?;
            padding = column.width.saturating_sub(text.chars().count());
            gap = separator.unwrap_or("  ");
        }
        out.write_all(b"\n")?;
        if let Some(graph) = &mut graph {
            graph.write(out, index)?;
        }
    }
    writeln!(out, "\n")
}
