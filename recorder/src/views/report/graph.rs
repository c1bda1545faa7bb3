//! The call graph under a row. It is merged from the row's stacks while it is printed, so
//! branches below the threshold are never built.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::table::{Part, Row, Table, function_name, mark};
use super::{Options, SortKey, percent};
use crate::profile::collect::Profile;
use crate::profile::frames::{Frame, FrameId, Function};
use crate::profile::histogram::Weight;

const MARGIN: &str = "            ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    None,
    Graph,
    /// A graph in which each branch is a share of its parent.
    Fractal,
    Flat,
    Folded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Caller,
    Callee,
}

/// What labels a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Percent,
    Period,
    Count,
}

#[derive(Clone, Copy, Debug)]
pub struct GraphOptions {
    pub layout: Layout,
    /// Branches lighter than this percentage of the event are left out.
    pub threshold: f64,
    pub order: Option<Order>,
    pub value: Value,
}

impl Default for GraphOptions {
    fn default() -> Self {
        Self { layout: Layout::Graph, threshold: 0.5, order: None, value: Value::Percent }
    }
}

impl GraphOptions {
    pub fn callers_first(&self, has_children: bool) -> bool {
        self.order.map_or(has_children, |order| order == Order::Caller)
    }
}

/// Parts that agree in their first `depth` frames, in printing order. None for what a fractal
/// graph leaves of a parent.
struct Branch<'s> {
    parts: &'s mut [Part],
    depth: usize,
    weight: Weight,
    /// The period that its percentage is of.
    base: u64,
}

pub struct Graph<'a> {
    profile: &'a Profile,
    table: &'a Table<'a>,
    options: GraphOptions,
    callers_first: bool,
    /// Whether the row names the function, so that a graph need not start with it.
    row_names_function: bool,
    /// For each frame, a number from 1 on that it shares with the other lines of its function.
    functions: Vec<u32>,
    /// The parts of the rows that come next.
    upcoming: std::vec::IntoIter<Vec<Part>>,
}

fn number_functions(frames: &[Frame]) -> Vec<u32> {
    let function = |&id: &usize| (frames[id].dso, frames[id].function, frames[id].is_waker);
    let (mut order, mut numbers) = (Vec::from_iter(0..frames.len()), vec![0; frames.len()]);
    order.sort_unstable_by_key(function);
    for (number, lines) in (1..).zip(order.chunk_by(|a, b| function(a) == function(b))) {
        lines.iter().for_each(|&id| numbers[id] = number);
    }
    numbers
}

impl<'p> Graph<'p> {
    /// `None` if no graphs are wanted. It must be asked for each row of the table in turn.
    pub fn new(profile: &'p Profile, options: &Options, table: &'p Table) -> Option<Self> {
        (options.graph.layout != Layout::None).then(|| Self {
            profile,
            table,
            options: options.graph,
            callers_first: options.graph.callers_first(table.has_children),
            row_names_function: options.sort.first() == Some(&SortKey::Sym),
            functions: number_functions(profile.frames.all()),
            upcoming: Vec::new().into_iter(),
        })
    }

    fn take_parts(&mut self, row: usize) -> Vec<Part> {
        if self.upcoming.len() == 0 {
            let is_wanted = |row: &Row| self.is_heavy(row.total, self.base(row.total));
            self.upcoming =
                self.table.parts_from(self.profile, row, self.callers_first, is_wanted).into_iter();
        }
        self.upcoming.next().unwrap_or_default()
    }

    #[inline]
    fn frame(&self, part: Part, depth: usize) -> Option<FrameId> {
        let start = part.start as usize;
        let from_root =
            if self.callers_first { start + depth } else { start.checked_sub(depth)? };
        self.profile.stacks.frame(self.profile.bucket(part.bucket).chain, from_root)
    }

    /// 0 past the part's end.
    fn function(&self, part: Part, depth: usize) -> u32 {
        self.frame(part, depth).map_or(0, |id| self.functions[id as usize])
    }

    fn name(&self, part: Part, depth: usize) -> String {
        match self.frame(part, depth).map(|id| self.profile.frames.get(id)) {
            Some(Frame { function: Function::Unknown(0), .. }) | None => "0".into(),
            Some(Frame { function: Function::Unknown(offset), .. }) => format!("{offset:#x}"),
            Some(frame) => function_name(self.profile, frame) + mark(frame),
        }
    }

    fn total<'a>(&self, parts: impl IntoIterator<Item = &'a Part>) -> Weight {
        let mut total = Weight::default();
        parts.into_iter().for_each(|part| total += self.profile.bucket(part.bucket).weight);
        total
    }

    fn base(&self, parent: Weight) -> u64 {
        if self.options.layout == Layout::Fractal { parent } else { self.table.whole }.period
    }

    fn label(&self, weight: Weight, base: u64) -> String {
        match self.options.value {
            Value::Percent => format!("{:.2}%", percent(weight.period, base)),
            Value::Period => weight.period.to_string(),
            Value::Count => weight.samples.to_string(),
        }
    }

    fn is_heavy(&self, weight: Weight, base: u64) -> bool {
        percent(weight.period, base) >= self.options.threshold
    }

    /// Each distinct stack of a row that is heavy enough, as names in printing order. Heaviest first.
    pub fn folded(&mut self, row: usize) -> Vec<(Vec<String>, Weight)> {
        let (mut parts, mut lines) = (self.take_parts(row), Vec::new());
        let mut branches = self.branches(&mut parts, 0);
        while let Some(branch) = branches.pop() {
            let end = self.shared_depth(&branch);
            let ending = || branch.parts.iter().filter(|&&part| self.frame(part, end).is_none());
            let weight = self.total(ending());
            if let Some(&first) = ending()
                .min_by_key(|part| part.bucket)
                .filter(|_| self.is_heavy(weight, branch.base))
            {
                lines.push((first, end, weight));
            }
            branches.extend(self.branches(branch.parts, end));
        }
        lines.sort_by_key(|(part, _, weight)| (Reverse(weight.period), part.bucket));
        let named =
            |(part, end, weight)| ((0..end).map(|depth| self.name(part, depth)).collect(), weight);
        lines.into_iter().map(named).collect()
    }

    pub fn write(&mut self, out: &mut impl Write, row: usize) -> io::Result<()> {
        if !matches!(self.options.layout, Layout::Folded | Layout::Flat) {
            return self.write_tree(out, row);
        }
        for (names, weight) in self.folded(row) {
            let label = self.label(weight, self.table.whole.period);
            if self.options.layout == Layout::Flat {
                writeln!(out, "{}{label}", &MARGIN[1..])?;
                names.iter().try_for_each(|name| writeln!(out, "{MARGIN}    {name}"))?;
                writeln!(out)?;
            } else {
                let names: Vec<_> = names.iter().map(|name| name.replace(';', ":")).collect();
                writeln!(out, "{label} {}", names.join(";"))?;
            }
        }
        Ok(())
    }

    fn write_tree(&mut self, out: &mut impl Write, row: usize) -> io::Result<()> {
        let (mut parts, row) = (self.take_parts(row), &self.table.rows[row]);
        let mut margin = MARGIN.to_owned();
        let mut branches = self.branches(&mut parts, 0);
        let mut is_empty = branches.is_empty();
        // A trunk that carries the whole row needs no figure.
        if branches.len() == 1 && branches[0].weight.period == row.total.period {
            let trunk = branches.remove(0);
            let end = self.shared_depth(&trunk);
            let start = self.frame(trunk.parts[0], 0).map(|id| self.profile.frames.get(id));
            let starts_with_row = start
                .is_some_and(|it| (it.dso, it.function) == (row.frame.dso, row.frame.function));
            let first = usize::from(self.row_names_function && starts_with_row);
            for depth in first..end {
                if depth == first {
                    write!(out, "{margin}|\n{margin}---")?;
                    margin += "   ";
                } else {
                    write!(out, "{margin}")?;
                }
                writeln!(out, "{}", self.name(trunk.parts[0], depth))?;
            }
            branches = self.branches(trunk.parts, end);
            is_empty = first >= end && branches.is_empty();
        }
        self.write_branches(out, branches, &margin)?;
        if is_empty { Ok(()) } else { writeln!(out) }
    }

    /// Walks with a list of its own, since stacks can be thousands of frames deep.
    fn write_branches(
        &self,
        out: &mut impl Write,
        branches: Vec<Branch>,
        margin: &str,
    ) -> io::Result<()> {
        const STEP: usize = 10;
        let mut indent = margin.to_owned();
        let mut levels = vec![(branches.into_iter(), indent.len())];
        while let Some((siblings, indent_len)) = levels.last_mut() {
            indent.truncate(*indent_len);
            let Some(branch) = siblings.next() else {
                levels.pop();
                continue;
            };
            let label = self.label(branch.weight, branch.base);
            let Some(&part) = branch.parts.first() else {
                writeln!(out, "{indent} --{label}--[...]")?;
                continue;
            };
            writeln!(out, "{indent}|{:STEP$}", "")?;
            indent.push(if siblings.len() > 0 { '|' } else { ' ' });
            let end = self.shared_depth(&branch);
            writeln!(out, "{indent}--{label}--{}", self.name(part, branch.depth))?;
            indent.extend([' '; STEP]);
            for depth in branch.depth + 1..end {
                writeln!(out, "{indent}{}", self.name(part, depth))?;
            }
            levels.push((self.branches(branch.parts, end).into_iter(), indent.len()));
        }
        Ok(())
    }

    /// The depth at which the branch's stacks part or one of them ends.
    fn shared_depth(&self, branch: &Branch) -> usize {
        let agree_at = |depth| {
            let first = self.function(branch.parts[0], depth);
            first != 0 && branch.parts.iter().all(|&part| self.function(part, depth) == first)
        };
        (branch.depth + 1..).find(|&depth| !agree_at(depth)).unwrap_or(branch.depth + 1)
    }

    /// The heavy branches at `depth`, heaviest first.
    fn branches<'s>(&self, parts: &'s mut [Part], depth: usize) -> Vec<Branch<'s>> {
        for part in &mut *parts {
            part.key = self.function(*part, depth);
        }
        // By bucket too, so that each branch reads the profile's memory in order.
        parts.sort_unstable_by_key(|part| (part.key, part.bucket));
        let is_fractal = self.options.layout == Layout::Fractal;
        let mut rest = if is_fractal { self.total(&*parts) } else { Weight::default() };
        let base = self.base(rest);
        let groups = parts.chunk_by_mut(|a, b| a.key == b.key).filter(|group| group[0].key != 0);
        let branches =
            groups.map(|parts| Branch { weight: self.total(&*parts), parts, depth, base });
        let mut heavy: Vec<_> =
            branches.filter(|branch| self.is_heavy(branch.weight, base)).collect();
        heavy.sort_by_key(|branch| Reverse(branch.weight.period));
        for Branch { weight, .. } in &heavy {
            rest.samples = rest.samples.saturating_sub(weight.samples);
            rest.period = rest.period.saturating_sub(weight.period);
        }
        if rest.samples > 0 && !heavy.is_empty() {
            heavy.push(Branch { parts: &mut [], depth, weight: rest, base });
        }
        heavy
    }
}
