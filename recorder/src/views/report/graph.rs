//! The call graph under a row. It is merged from the row's stacks while it is printed, so
//! branches below the threshold are never built.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::table::{Row, StackSlice, Table, function_name, name_suffix};
use super::{Options, SortKey, percent};
use crate::profile::collect::Profile;
use crate::profile::frames::{Frame, FrameId, Function};
use crate::profile::histogram::Weight;

/// In percent, as in perf.
const DEFAULT_THRESHOLD: f64 = 0.5;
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

/// The figure that is printed on each branch.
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
    pub threshold: Option<f64>,
    pub order: Option<Order>,
    pub value: Value,
}

impl Default for GraphOptions {
    fn default() -> Self {
        Self { layout: Layout::Graph, threshold: None, order: None, value: Value::Percent }
    }
}

impl GraphOptions {
    pub fn callers_first(&self, has_children: bool) -> bool {
        self.order.map_or(has_children, |order| order == Order::Caller)
    }
}

/// Stack slices that have the same functions up to and including `depth`, in printing order.
/// `slices` is empty for the `[...]` line, which is the rest of a parent in a fractal graph.
struct Branch<'s> {
    slices: &'s mut [StackSlice],
    depth: usize,
    weight: Weight,
    /// The period that the branch's percentage is relative to.
    base: u64,
}

pub struct Graph<'a> {
    profile: &'a Profile,
    table: &'a Table<'a>,
    options: GraphOptions,
    callers_first: bool,
    /// Whether the first sort key is the symbol, so that a graph need not repeat the function.
    row_names_function: bool,
    /// For each frame, the number of its function, starting at 1. Frames for different source lines
    /// of one function share a number.
    functions: Vec<u32>,
    /// The stack slices of the next rows, which are computed in batches.
    upcoming: std::vec::IntoIter<Vec<StackSlice>>,
}

fn number_functions(frames: &[Frame]) -> Vec<u32> {
    let function = |&id: &usize| (frames[id].dso, frames[id].function, frames[id].is_waker);
    let mut order = Vec::from_iter(0..frames.len());
    let mut numbers = vec![0; frames.len()];
    order.sort_unstable_by_key(function);
    for (number, lines) in (1..).zip(order.chunk_by(|a, b| function(a) == function(b))) {
        for &id in lines {
            numbers[id] = number;
        }
    }
    numbers
}

impl<'p> Graph<'p> {
    /// `None` if no call graphs are wanted. The caller must request the graph of every row of the
    /// table, in order.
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

    fn take_slices(&mut self, row: usize) -> Vec<StackSlice> {
        if self.upcoming.len() == 0 {
            let is_wanted = |row: &Row| self.reaches_threshold(row.total, self.base(row.total));
            self.upcoming = self
                .table
                .slices_from(self.profile, row, self.callers_first, is_wanted)
                .into_iter();
        }
        self.upcoming.next().unwrap_or_default()
    }

    #[inline]
    fn frame(&self, slice: StackSlice, depth: usize) -> Option<FrameId> {
        let start = slice.start as usize;
        let from_root =
            if self.callers_first { start + depth } else { start.checked_sub(depth)? };
        self.profile.stacks.frame(self.profile.bucket(slice.bucket).chain, from_root)
    }

    /// The number of the function at `depth`, or 0 past the end of the slice.
    fn function(&self, slice: StackSlice, depth: usize) -> u32 {
        self.frame(slice, depth).map_or(0, |id| self.functions[id as usize])
    }

    fn name(&self, slice: StackSlice, depth: usize) -> String {
        match self.frame(slice, depth).map(|id| self.profile.frames.get(id)) {
            Some(Frame { function: Function::Unknown(0), .. }) | None => "0".into(),
            Some(Frame { function: Function::Unknown(offset), .. }) => format!("{offset:#x}"),
            Some(frame) => function_name(self.profile, frame) + name_suffix(frame),
        }
    }

    fn total<'a>(&self, slices: impl IntoIterator<Item = &'a StackSlice>) -> Weight {
        let mut total = Weight::default();
        for slice in slices {
            total += self.profile.bucket(slice.bucket).weight;
        }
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

    /// Whether a branch reaches the threshold for being shown.
    fn reaches_threshold(&self, weight: Weight, base: u64) -> bool {
        percent(weight.period, base) >= self.options.threshold.unwrap_or(DEFAULT_THRESHOLD)
    }

    /// A row's distinct stacks that reach the threshold, heaviest first. Each is a list of function
    /// names in printing order.
    pub fn folded(&mut self, row: usize) -> Vec<(Vec<String>, Weight)> {
        let mut slices = self.take_slices(row);
        let mut lines = Vec::new();
        let mut branches = self.branches(&mut slices, 0);
        while let Some(branch) = branches.pop() {
            let end = self.shared_depth(&branch);
            let ending = || branch.slices.iter().filter(|&&slice| self.frame(slice, end).is_none());
            let weight = self.total(ending());
            if let Some(&first) = ending().min_by_key(|slice| slice.bucket)
                && self.reaches_threshold(weight, branch.base)
            {
                lines.push((first, end, weight));
            }
            branches.extend(self.branches(branch.slices, end));
        }
        lines.sort_by_key(|(slice, _, weight)| (Reverse(weight.period), slice.bucket));
        let named = |(slice, end, weight)| {
            ((0..end).map(|depth| self.name(slice, depth)).collect(), weight)
        };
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
        let mut slices = self.take_slices(row);
        let row = &self.table.rows[row];
        let mut margin = MARGIN.to_owned();
        let mut branches = self.branches(&mut slices, 0);
        let mut is_empty = branches.is_empty();
        // A single branch that has all of the row's weight is printed without a figure.
        if branches.len() == 1 && branches[0].weight.period == row.total.period {
            let trunk = branches.remove(0);
            let end = self.shared_depth(&trunk);
            let start = self.frame(trunk.slices[0], 0).map(|id| self.profile.frames.get(id));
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
                writeln!(out, "{}", self.name(trunk.slices[0], depth))?;
            }
            branches = self.branches(trunk.slices, end);
            is_empty = first >= end && branches.is_empty();
        }
        self.write_branches(out, branches, &margin)?;
        if is_empty { Ok(()) } else { writeln!(out) }
    }

    /// Uses an explicit stack instead of recursion, since call chains can be thousands deep.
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
            let Some(&slice) = branch.slices.first() else {
                writeln!(out, "{indent} --{label}--[...]")?;
                continue;
            };
            writeln!(out, "{indent}|{:STEP$}", "")?;
            indent.push(if siblings.len() > 0 { '|' } else { ' ' });
            let end = self.shared_depth(&branch);
            writeln!(out, "{indent}--{label}--{}", self.name(slice, branch.depth))?;
            indent.extend([' '; STEP]);
            for depth in branch.depth + 1..end {
                writeln!(out, "{indent}{}", self.name(slice, depth))?;
            }
            levels.push((self.branches(branch.slices, end).into_iter(), indent.len()));
        }
        Ok(())
    }

    /// The depth at which the branch's stacks diverge or one of them ends.
    fn shared_depth(&self, branch: &Branch) -> usize {
        let agree_at = |depth| {
            let first = self.function(branch.slices[0], depth);
            first != 0 && branch.slices.iter().all(|&slice| self.function(slice, depth) == first)
        };
        (branch.depth + 1..).find(|&depth| !agree_at(depth)).unwrap_or(branch.depth + 1)
    }

    /// Groups the slices by their function at `depth`. Returns the groups that reach the threshold,
    /// heaviest first.
    fn branches<'s>(&self, slices: &'s mut [StackSlice], depth: usize) -> Vec<Branch<'s>> {
        for slice in &mut *slices {
            slice.key = self.function(*slice, depth);
        }
        // Sort by bucket too, so that each branch reads the profile's memory sequentially.
        slices.sort_unstable_by_key(|slice| (slice.key, slice.bucket));
        let is_fractal = self.options.layout == Layout::Fractal;
        let mut rest = if is_fractal { self.total(&*slices) } else { Weight::default() };
        let base = self.base(rest);
        let groups = slices.chunk_by_mut(|a, b| a.key == b.key).filter(|group| group[0].key != 0);
        let branches =
            groups.map(|slices| Branch { weight: self.total(&*slices), slices, depth, base });
        let mut heavy: Vec<_> =
            branches.filter(|branch| self.reaches_threshold(branch.weight, base)).collect();
        heavy.sort_by_key(|branch| Reverse(branch.weight.period));
        for Branch { weight, .. } in &heavy {
            rest.samples = rest.samples.saturating_sub(weight.samples);
            rest.period = rest.period.saturating_sub(weight.period);
        }
        if rest.samples > 0 && !heavy.is_empty() {
            heavy.push(Branch { slices: &mut [], depth, weight: rest, base });
        }
        heavy
    }
}
