//! The call graph under a row. It is merged from the row's stacks while it is printed, so
//! branches below the threshold are never built.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::table::{Row, Table, function_name, inline_mark};
use super::{Options, SortKey, percent};
use crate::profile::collect::Profile;
use crate::profile::frames::{Frame, FrameId, Function};
use crate::profile::histogram::{Histogram, Weight};
use crate::symbols::DsoId;

const MARGIN: &str = "            ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    None,
    Graph,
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

type Stack<'a> = (&'a [FrameId], Weight);

/// Stacks that agree in their first `depth` frames, in printing order.
struct Branch<'a, 's> {
    stacks: &'s mut [Stack<'a>],
    depth: usize,
    weight: Weight,
}

pub struct Graph<'a> {
    profile: &'a Profile,
    options: GraphOptions,
    callers_first: bool,
    whole_period: u64,
    /// Whether the row names the function, so that a graph need not start with it.
    row_names_function: bool,
}

fn total(stacks: &[Stack]) -> Weight {
    stacks.iter().fold(Weight::default(), |mut sum, &(_, weight)| {
        sum += weight;
        sum
    })
}

impl<'p> Graph<'p> {
    pub fn new(profile: &'p Profile, options: &Options, table: &Table) -> Self {
        let callers_first = options.graph.callers_first(table.has_children);
        let row_names_function = options.sort.first() == Some(&SortKey::Sym);
        Self {
            profile,
            options: options.graph,
            callers_first,
            whole_period: table.whole.period,
            row_names_function,
        }
    }

    fn frame(&self, stack: &[FrameId], depth: usize) -> Option<&Frame> {
        let index = if self.callers_first { stack.len().checked_sub(depth + 1)? } else { depth };
        Some(self.profile.frames.get(*stack.get(index)?))
    }

    fn function(&self, stack: &[FrameId], depth: usize) -> Option<(DsoId, Function)> {
        self.frame(stack, depth).map(|frame| (frame.dso, frame.function))
    }

    fn name(&self, stack: &[FrameId], depth: usize) -> String {
        match self.frame(stack, depth) {
            Some(Frame { function: Function::Unknown(0), .. }) | None => "0".into(),
            Some(Frame { function: Function::Unknown(offset), .. }) => format!("{offset:#x}"),
            Some(frame) => function_name(self.profile, frame) + inline_mark(frame),
        }
    }

    fn label(&self, weight: Weight) -> String {
        match self.options.value {
            Value::Percent => format!("{:.2}%", percent(weight.period, self.whole_period)),
            Value::Period => weight.period.to_string(),
            Value::Count => weight.samples.to_string(),
        }
    }

    fn is_heavy(&self, weight: Weight) -> bool {
        percent(weight.period, self.whole_period) >= self.options.threshold
    }

    /// Each distinct stack that is heavy enough, as names in printing order. Heaviest first.
    pub fn folded(&self, stacks: &[Stack]) -> Vec<(Vec<String>, Weight)> {
        let mut merged = Histogram::default();
        for &(stack, weight) in stacks {
            merged.add(Functions { graph: self, stack }, weight);
        }
        let names =
            |stack: &[FrameId]| (0..stack.len()).map(|depth| self.name(stack, depth)).collect();
        let heavy = merged.iter().filter(|&(_, weight)| self.is_heavy(weight));
        let mut lines: Vec<_> = heavy.map(|(key, weight)| (names(key.stack), weight)).collect();
        lines.sort_by_key(|(_, weight)| Reverse(weight.period));
        lines
    }

    pub fn write(&self, out: &mut impl Write, row: &mut Row) -> io::Result<()> {
        if row.stacks.is_empty() {
            return Ok(());
        }
        let (stacks, row_period) = (&mut row.stacks[..], row.total.period);
        if self.options.layout == Layout::Folded {
            for (names, weight) in self.folded(stacks) {
                let names: Vec<_> = names.iter().map(|name| name.replace(';', ":")).collect();
                writeln!(out, "{} {}", self.label(weight), names.join(";"))?;
            }
            return Ok(());
        }
        let mut margin = MARGIN.to_owned();
        let mut branches = self.branches(stacks, 0);
        let mut is_empty = branches.is_empty();
        // A trunk that carries the whole row needs no figure.
        if branches.len() == 1 && branches[0].weight.period == row_period {
            let trunk = branches.remove(0);
            let end = self.shared_depth(&trunk);
            let starts_with_row =
                self.function(trunk.stacks[0].0, 0) == Some((row.frame.dso, row.frame.function));
            let first = usize::from(self.row_names_function && starts_with_row);
            for depth in first..end {
                if depth == first {
                    write!(out, "{margin}|\n{margin}---")?;
                    margin += "   ";
                } else {
                    write!(out, "{margin}")?;
                }
                writeln!(out, "{}", self.name(trunk.stacks[0].0, depth))?;
            }
            branches = self.branches(trunk.stacks, end);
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
            writeln!(out, "{indent}|{:STEP$}", "")?;
            indent.push(if siblings.len() > 0 { '|' } else { ' ' });
            let (stack, end) = (branch.stacks[0].0, self.shared_depth(&branch));
            writeln!(
                out,
                "{indent}--{}--{}",
                self.label(branch.weight),
                self.name(stack, branch.depth)
            )?;
            indent.extend([' '; STEP]);
            for depth in branch.depth + 1..end {
                writeln!(out, "{indent}{}", self.name(stack, depth))?;
            }
            levels.push((self.branches(branch.stacks, end).into_iter(), indent.len()));
        }
        Ok(())
    }

    /// The depth at which the branch's stacks part or one of them ends.
    fn shared_depth(&self, branch: &Branch) -> usize {
        let agree_at = |depth| {
            let first = self.function(branch.stacks[0].0, depth);
            first.is_some()
                && branch.stacks.iter().all(|(stack, _)| self.function(stack, depth) == first)
        };
        (branch.depth + 1..).find(|&depth| !agree_at(depth)).unwrap_or(branch.depth + 1)
    }

    /// The heavy branches at `depth`, heaviest first.
    fn branches<'a, 's>(&self, stacks: &'s mut [Stack<'a>], depth: usize) -> Vec<Branch<'a, 's>> {
        stacks.sort_unstable_by_key(|(stack, _)| self.function(stack, depth));
        let groups =
            stacks.chunk_by_mut(|a, b| self.function(a.0, depth) == self.function(b.0, depth));
        let branches = groups.filter(|group| depth < group[0].0.len()).map(|stacks| Branch {
            weight: total(stacks),
            stacks,
            depth,
        });
        let mut heavy: Vec<_> = branches.filter(|branch| self.is_heavy(branch.weight)).collect();
        heavy.sort_by_key(|branch| Reverse(branch.weight.period));
        heavy
    }
}

/// A stack that compares by its functions alone, whatever the lines in them.
struct Functions<'a> {
    graph: &'a Graph<'a>,
    stack: &'a [FrameId],
}

impl Functions<'_> {
    fn iter(&self) -> impl Iterator<Item = Option<(DsoId, Function)>> {
        (0..self.stack.len()).map(|depth| self.graph.function(self.stack, depth))
    }
}

impl PartialEq for Functions<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Functions<'_> {}

impl std::hash::Hash for Functions<'_> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.iter().for_each(|function| function.hash(state));
    }
}
