//! `--hierarchy`: a level for each sort key, in perf's layout.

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
        let (key, is_last) = (self.options.sort[level], level + 1 == self.options.sort.len());
        let (mut groups, mut places) = (Vec::<(Line, Vec<Row>)>::new(), HashMap::default());
        for row in rows {
            let text = row.cell(self.profile, key);
            // Two functions can have one name.
            let place = if is_last {
                groups.len()
            } else {
                *places.entry(text.clone()).or_insert(groups.len())
            };
            if place == groups.len() {
                groups.push((Line { level, weight: Weight::default(), text }, Vec::new()));
            }
            groups[place].0.weight += row.own;
            groups[place].1.push(row);
        }
        groups.retain(|(line, _)| {
            percent(line.weight.period, self.whole) >= self.options.percent_limit
        });
        // Those of a leading key are in order already.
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
    let (whole, deepest) = (table.whole.period, options.sort.len() - 1);
    let mut nesting = Nesting { profile, options, whole, lines: Vec::new(), leaves: Vec::new() };
    nesting.add(std::mem::take(&mut table.rows), 0);
    table.rows = nesting.leaves;

    let margin = " ".repeat(INDENT * deepest);
    let figures = if options.show_samples { "Overhead       Samples" } else { "Overhead" };
    let keys = Vec::from_iter(options.sort.iter().map(|&key| key_title(key).trim())).join(" / ");
    writeln!(out, "# {margin}{figures}  {keys}")?;
    writeln!(out, "# {}  {}\n#", ".".repeat(margin.len() + figures.len()), ".".repeat(keys.len()))?;
    let (mut graph, mut rows) = (Graph::new(profile, options, &table), 0..);
    for Line { level, weight, text } in nesting.lines {
        let (indent, share) = (&margin[..INDENT * level], percent(weight.period, whole));
        write!(out, "{indent}{share:9.2}%")?;
        if options.show_samples {
            write!(out, "{:14}", weight.samples)?;
        }
        writeln!(out, "{margin}  {text}")?;
        if let (true, Some(graph)) = (level == deepest, &mut graph) {
            graph.write(out, rows.next().unwrap_or_default())?;
        }
    }
    writeln!(out, "\n")
}
