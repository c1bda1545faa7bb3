//! Builds the lines of each page of the browser. `draw` puts them on the screen.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::tree::{self, Folds};
use crate::format::Tid;
use crate::format::labels::Value;
use crate::format::record::Mode;
use crate::profile::calls::{BranchId, CallGraph, CallGraphs, FunctionId};
use crate::profile::histogram::{Histogram, Weight};
use crate::profile::labels::ValueId;
use crate::symbols::{SourceFiles, SymbolId, Symbols};
use crate::text::{printable, shortened};
use crate::views::annotate::{Hits, Row, describe_line};

const MIN_NAME_CHARS: usize = 12;
const MAX_INDENT: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Page {
    Functions { by_total: bool },
    Calls(FunctionId),
    Assembly(FunctionId),
    Tree,
    Threads,
    Thread(Tid),
    Labels,
    Label(ValueId),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    /// A function, whose name is formatted only when the line is shown or searched.
    Function(FunctionId),
    /// A node of the call tree. `is_open` is `None` if it has no callees.
    Branch {
        id: BranchId,
        function: FunctionId,
        depth: usize,
        is_open: Option<bool>,
    },
    Thread(Tid),
    Label(ValueId),
    Heading(String),
    Code(String),
}

#[derive(Clone, Debug)]
pub struct Line {
    /// The two percentage columns. The first determines the line's colour.
    pub shares: [Option<f64>; 2],
    pub content: Content,
}

impl Line {
    pub fn heading(text: impl Into<String>) -> Self {
        Self { shares: [None; 2], content: Content::Heading(text.into()) }
    }

    pub fn function(&self) -> Option<FunctionId> {
        match self.content {
            Content::Function(id) | Content::Branch { function: id, .. } => Some(id),
            _ => None,
        }
    }

    /// The line's text. A function's name is shortened to make it fit in `width` characters.
    pub fn text(&self, calls: &CallGraphs, width: usize) -> String {
        let with_name = |front: String, id| {
            let room = width.saturating_sub(front.chars().count()).max(MIN_NAME_CHARS);
            front + &shortened(&name(calls, id), room)
        };
        match self.content {
            Content::Function(id) => {
                let function = calls.function(id);
                let level = if function.state.is_some() {
                    'w'
                } else if function.mode == Mode::Kernel {
                    'k'
                } else {
                    '.'
                };
                with_name(
                    format!("{:<22} [{level}] ", shortened(&printable(&function.binary), 22)),
                    id,
                )
            }
            Content::Branch { function, depth, is_open, .. } => {
                let sign = is_open.map_or(' ', |is_open| if is_open { '-' } else { '+' });
                // Indentation wraps at `MAX_INDENT`, and a prefix shows the depth that it skips.
                let indent = depth % MAX_INDENT;
                let skipped = depth - indent;
                let prefix = if skipped > 0 { format!("{skipped}> ") } else { String::new() };
                with_name(format!("{prefix}{:indent$}{sign} ", ""), function)
            }
            Content::Thread(tid) => format!("{:>7}  {}", tid.0, thread_name(calls, tid)),
            Content::Label(id) => {
                shortened(&label_value(calls, id), width.max(MIN_NAME_CHARS)).into()
            }
            Content::Heading(ref text) | Content::Code(ref text) => text.clone(),
        }
    }
}

fn thread_name(calls: &CallGraphs, tid: Tid) -> String {
    printable(calls.thread_names.get(&tid).map_or(&[], Vec::as_slice)).into()
}

fn label_value(calls: &CallGraphs, id: ValueId) -> String {
    calls.labels.as_ref().map(|labels| labels.value(id).shown()).unwrap_or_default()
}

pub fn name(calls: &CallGraphs, id: FunctionId) -> String {
    printable(&calls.function(id).name).into()
}

pub fn share(part: Weight, whole: Weight) -> Option<f64> {
    Some(100.0 * part.period as f64 / whole.period.max(1) as f64)
}

impl Page {
    pub fn title(self, calls: &CallGraphs) -> String {
        match self {
            Self::Functions { by_total: false } => "Functions, by their own samples".into(),
            Self::Functions { by_total: true } => "Functions, with their callees".into(),
            Self::Calls(id) => format!("Callers and callees of {}", name(calls, id)),
            Self::Assembly(id) => format!("Instructions of {}", name(calls, id)),
            Self::Tree => "The call tree".into(),
            Self::Threads => "Threads".into(),
            Self::Labels => "Labels".into(),
            Self::Label(id) => format!("Functions under {}", label_value(calls, id)),
            Self::Thread(tid) => {
                format!("Functions of thread {} ({})", tid.0, thread_name(calls, tid))
            }
        }
    }

    pub fn columns(self) -> [&'static str; 3] {
        match self {
            Self::Functions { .. } => ["Self", "Total", "Binary                     Function"],
            Self::Tree => ["Total", "Self", "Function"],
            Self::Threads => ["Of all", "", " Thread  Name"],
            Self::Labels => ["Of all", "", "Value"],
            Self::Calls(_) | Self::Thread(_) | Self::Label(_) => {
                ["Of all", "Of it", "Binary                     Function"]
            }
            Self::Assembly(_) => ["Of it", "", "  Offset  Instruction"],
        }
    }

    pub fn lines(
        self,
        calls: &CallGraphs,
        symbols: &Symbols,
        event: usize,
        folds: &Folds,
    ) -> Vec<Line> {
        let Some(graph) = calls.graphs.get(event) else { return Vec::new() };
        match self {
            Self::Functions { by_total } => functions(graph, by_total),
            Self::Calls(id) => callers_and_callees(graph, id),
            Self::Tree => tree::lines(graph, folds),
            Self::Threads => threads(graph),
            Self::Thread(tid) => {
                let own = graph.by_thread.iter().filter(|it| it.0.0 == tid);
                functions_among(graph, own.map(|(&(_, function), weight)| (function, weight)))
            }
            Self::Labels => labels(calls, graph, usize::MAX),
            Self::Label(id) => {
                let has_it =
                    |set| calls.labels.as_ref().is_some_and(|it| it.id(set, id.column) == id);
                let own = graph.by_labels.iter().filter(|it| has_it(it.0.0));
                functions_among(graph, own.map(|(&(_, function), weight)| (function, weight)))
            }
            Self::Assembly(id) => {
                match calls.function(id).start.map(|start| symbols.symbol_at(start)) {
                    Some(Some(symbol)) => assembly(symbols, graph, symbol),
                    Some(None) => {
                        vec![Line::heading("Its program has ended, and its binary is gone.")]
                    }
                    None => vec![Line::heading("This code has no symbol, so it cannot be listed.")],
                }
            }
        }
    }
}

fn functions(graph: &CallGraph, by_total: bool) -> Vec<Line> {
    let own: HashMap<_, _> = graph.own.iter().collect();
    let mut rows: Vec<_> = graph
        .total
        .iter()
        .map(|(id, total)| (*id, own.get(id).copied().unwrap_or_default(), total))
        .collect();
    rows.sort_by_key(|&(_, own, total)| {
        Reverse(if by_total { (total.period, own.period) } else { (own.period, total.period) })
    });
    let line = |(id, own, total)| Line {
        shares: [share(own, graph.whole), share(total, graph.whole)],
        content: Content::Function(id),
    };
    rows.into_iter().map(line).collect()
}

fn threads(graph: &CallGraph) -> Vec<Line> {
    let mut totals = Histogram::default();
    for (&(tid, _), weight) in graph.by_thread.iter() {
        totals.add(tid, weight);
    }
    let mut rows = Vec::from_iter(totals.iter());
    rows.sort_by_key(|(_, weight)| Reverse(weight.period));
    let line = |(&tid, weight)| Line {
        shares: [share(weight, graph.whole), None],
        content: Content::Thread(tid),
    };
    rows.into_iter().map(line).collect()
}

/// For each label, a heading and its `most` heaviest values.
pub fn labels(calls: &CallGraphs, graph: &CallGraph, most: usize) -> Vec<Line> {
    let Some(labels) = &calls.labels else {
        return vec![Line::heading("The samples have no labels: record with --label")];
    };
    let mut totals = Histogram::default();
    for (&(set, _), weight) in graph.by_labels.iter() {
        labels.ids(set).for_each(|id| totals.add(id, weight));
    }
    let mut lines = Vec::new();
    for (column, name) in labels.names().enumerate() {
        let mut rows = Vec::from_iter(totals.iter().filter(|(id, _)| id.column == column));
        if rows.iter().any(|(id, _)| labels.value(**id) != Value::None) {
            rows.sort_by_key(|(_, weight)| Reverse(weight.period));
            lines.push(Line::heading(format!("{name}:")));
            lines.extend(rows.into_iter().take(most).map(|(&id, weight)| Line {
                shares: [share(weight, graph.whole), None],
                content: Content::Label(id),
            }));
        }
    }
    lines
}

/// The functions of some of the samples, such as those of one thread.
fn functions_among(
    graph: &CallGraph,
    own: impl Iterator<Item = (FunctionId, Weight)>,
) -> Vec<Line> {
    let (mut functions, mut total) = (Histogram::default(), Weight::default());
    for (function, weight) in own {
        functions.add(function, weight);
        total += weight;
    }
    let mut rows = Vec::from_iter(functions.iter());
    rows.sort_by_key(|(_, weight)| Reverse(weight.period));
    let line = |(&id, weight)| Line {
        shares: [share(weight, graph.whole), share(weight, total)],
        content: Content::Function(id),
    };
    rows.into_iter().map(line).collect()
}

/// The lines of [`Page::Calls`]: a function's callers, its own samples and its callees.
fn callers_and_callees(graph: &CallGraph, function: FunctionId) -> Vec<Line> {
    let find = |histogram: &Histogram<FunctionId>| {
        histogram.iter().find(|found| *found.0 == function).map(|found| found.1)
    };
    let total = find(&graph.total).unwrap_or_default();
    let line = |(id, weight)| Line {
        shares: [share(weight, graph.whole), share(weight, total)],
        content: Content::Function(id),
    };
    let list = |other_end: &dyn Fn(FunctionId, FunctionId) -> Option<FunctionId>| {
        let mut rows: Vec<_> = graph
            .calls
            .iter()
            .filter_map(|(&(caller, callee), weight)| Some((other_end(caller, callee)?, weight)))
            .collect();
        rows.sort_by_key(|(_, weight)| Reverse(weight.period));
        rows.into_iter().map(line).collect::<Vec<_>>()
    };
    let has_stacks = graph.calls.iter().next().is_some();
    [
        vec![Line::heading(if has_stacks {
            "Called by"
        } else {
            "The samples have no stacks: record with -g to see calls"
        })],
        list(&|caller, callee| (callee == function).then_some(caller)),
        vec![
            Line::heading("Its own samples (Enter shows the instructions)"),
            line((function, find(&graph.own).unwrap_or_default())),
            Line::heading("Calls"),
        ],
        list(&|caller, callee| (caller == function).then_some(callee)),
    ]
    .concat()
}

fn assembly(symbols: &Symbols, graph: &CallGraph, symbol: SymbolId) -> Vec<Line> {
    let samples = graph
        .instructions
        .iter()
        .filter(|(place, _)| place.dso == symbol.dso)
        .map(|(&place, weight)| (0, place, weight));
    let Some(hits) = Hits::gather(symbols, samples, |other| other == symbol).pop() else {
        return vec![Line::heading("No sample fell in the function itself.")];
    };
    let mut lines = Vec::new();
    let mut sources = SourceFiles::default();
    let mut last_source = None;
    let walked = hits.walk(symbols, false, |row| {
        match row {
            Row::Folded { bytes, .. } => {
                lines.push(Line::heading(format!("... {bytes} bytes without samples")));
            }
            Row::Instruction { offset, text, line, weights, .. } => {
                if let Some(line) = line.filter(|line| last_source.as_ref() != Some(line)) {
                    lines.push(Line::heading(describe_line(
                        &mut sources,
                        symbols,
                        symbol,
                        last_source.insert(line),
                    )));
                }
                let is_sampled = weights[0].samples > 0;
                let shares =
                    [if is_sampled { share(weights[0], hits.totals[0]) } else { None }, None];
                lines.push(Line { shares, content: Content::Code(format!("{offset:8x}  {text}")) });
            }
        }
        Ok(())
    });
    if let Err(error) = walked {
        lines.push(Line::heading(error.to_string()));
    }
    lines
}
