//! `report --hierarchy`: nests the rows, with a level for each sort key, in perf's layout.

use std::cmp::Reverse;
use std::io::{self, Write};

use foldhash::HashMap;

use super::graph::Graph;
use super::table::{Row, Table};
use super::text::key_title;
use super::{Options, percent};
use crate::profile::collect::Profile;
use crate::profile::histogram::Weight;

const INDENT: usize = 3;

struct Line {
    level: usize,
    weight: Weight,
    text: String,
}

/// Builds the lines of a hierarchy, in printing order.
struct Nesting<'a> {
    profile: &'a Profile,
    options: &'a Options,
    whole: u64,
    lines: Vec<Line>,
    /// The row of each line of the last level.
    leaves: Vec<Row<'a>>,
}

impl<'a> Nesting<'a> {
    fn add(&mut self, rows: Vec<Row<'a>>, level: usize) {
        let key = self.options.sort[level];
        let is_last = level + 1 == self.options.sort.len();
        let mut groups = Vec::<(Line, Vec<Row>)>::new();
        let mut index_by_text = HashMap::default();
        for row in rows {
            let text = row.cell(self.profile, key);
            // Rows of the last level are never merged, since two functions can share a name.
            let index = if is_last {
                groups.len()
            } else {
                *index_by_text.entry(text.clone()).or_insert(groups.len())
            };
            if index == groups.len() {
                groups.push((Line { level, weight: Weight::default(), text }, Vec::new()));
            }
            groups[index].0.weight += row.own;
            groups[index].1.push(row);
        }
        groups.retain(|(line, _)| {
            percent(line.weight.period, self.whole) >= self.options.percent_limit
        });
        // The groups of a leading sort key are already in order.
        if level >= self.options.leading_keys {
            groups.sort_by_key(|(line, _)| Reverse(line.weight.period));
        }
        for (line, rows) in groups {
            self.lines.push(line);
            if is_last { self.leaves.extend(rows) } else { self.add(rows, level + 1) }
        }
    }
}

pub fn write<'a>(
    out: &mut impl Write,
    mut table: Table<'a>,
    profile: &'a Profile,
    options: &'a Options,
) -> io::Result<()> {
    let whole = table.whole.period;
    let deepest = options.sort.len() - 1;
    let mut nesting = Nesting { profile, options, whole, lines: Vec::new(), leaves: Vec::new() };
    nesting.add(std::mem::take(&mut table.rows), 0);
    table.rows = nesting.leaves;

    let margin = " ".repeat(INDENT * deepest);
    let figures = if options.show_samples { "Overhead       Samples" } else { "Overhead" };
    let keys =
        Vec::from_iter(options.sort.iter().map(|&key| key_title(key, profile).trim())).join(" / ");
    writeln!(out, "# {margin}{figures}  {keys}")?;
    writeln!(out, "# {}  {}\n#", ".".repeat(margin.len() + figures.len()), ".".repeat(keys.len()))?;
    let mut graph = Graph::new(profile, options, &table);
    let mut rows = 0..;
    for Line { level, weight, text } in nesting.lines {
        let indent = &margin[..INDENT * level];
        let share = percent(weight.period, whole);
        write!(out, "{indent}{share:9.2}%")?;
        if options.show_samples {
            write!(out, "{:14}", weight.samples)?;
        }
        writeln!(out, "{margin}  {text}")?;
        if level == deepest
            && let Some(graph) = &mut graph
        {
            graph.write(out, rows.next().unwrap_or_default())?;
        }
    }
    writeln!(out, "\n")
}
