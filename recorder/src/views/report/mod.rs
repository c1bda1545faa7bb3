//! `report`: one table for each event, weighted by period.

mod graph;
mod hierarchy;
mod json;
mod preamble;
mod table;
mod text;

use std::num::NonZero;

pub use graph::{GraphOptions, Layout, Order, Value};
pub use json::json;
pub use preamble::{why_empty, write_header};
pub use text::write_text;

use super::TaskChoice;
use crate::profile::collect::Breakdown;
use crate::profile::collect::Collector;
use crate::profile::frames::{Detail, Inlines, Nameless};
use crate::profile::labels::LabelChoice;
use crate::profile::trim::Trim;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum SortKey {
    Comm,
    /// The thread, as in perf
    Pid,
    Tid,
    /// The process
    Tgid,
    Dso,
    #[value(alias = "symbol")]
    Sym,
    Srcline,
    Cpu,
    /// In steps of --time-quantum
    Time,
    /// The keys before it order the rows first
    Overhead,
    /// The label of this index in [`Options::labels`].
    #[value(skip)]
    Label(usize),
}

#[derive(Clone, Debug)]
pub struct Options {
    /// The sort keys, except for `overhead`.
    pub sort: Vec<SortKey>,
    /// The names of the labels among them.
    pub labels: Vec<String>,
    /// How many of the sort keys came before `overhead`, and so take precedence over the weight.
    pub leading_keys: usize,
    pub time_quantum_ns: u64,
    /// Whether a function's weight includes that of its callees, if the samples have stacks.
    pub children: bool,
    /// Whether rows are nested by the sort keys, which rules out `children`.
    pub hierarchy: bool,
    /// Whether samples and frames without a symbol are left out.
    pub hides_nameless: bool,
    pub graph: GraphOptions,
    pub inlines: Inlines,
    pub trim: Trim,
    /// Whether it has a filter of its own, which sees only the samples of `--time` or `--call`.
    pub filters_excerpt: bool,
    pub show_samples: bool,
    pub separator: Option<String>,
    pub percent_limit: f64,
    /// A row is shown only if it matches `comms`, `dsos` and `symbols`. An empty list matches all.
    pub comms: Vec<String>,
    pub dsos: Vec<String>,
    pub symbols: Vec<String>,
    pub tasks: TaskChoice,
}

impl Options {
    fn sorts_by(&self, key: SortKey) -> bool {
        self.sort.contains(&key)
    }

    pub fn collector(&self) -> Collector {
        let names = Some(self.labels.clone()).filter(|names| !names.is_empty());
        Collector::new(self.breakdown())
            .with_labels(names.map_or(LabelChoice::None, LabelChoice::Named))
            .with_trim(self.trim.clone())
    }

    fn breakdown(&self) -> Breakdown {
        let thread =
            [SortKey::Pid, SortKey::Tid, SortKey::Tgid].into_iter().any(|key| self.sorts_by(key));
        Breakdown {
            comm: thread || self.sorts_by(SortKey::Comm) || !self.comms.is_empty(),
            thread: thread || !self.tasks.is_empty(),
            hides_nameless: self.hides_nameless,
            machine_code: false,
            blocks: false,
            owner: false,
            cpu: self.sorts_by(SortKey::Cpu),
            time_step_ns: if self.sorts_by(SortKey::Time) {
                NonZero::new(self.time_quantum_ns)
            } else {
                None
            },
            stack: self.children || self.graph.layout != Layout::None,
            detail: Detail {
                inlines: self.inlines,
                lines: self.sorts_by(SortKey::Srcline),
                nameless: Nameless::GroupedOrByOffset,
                ..Detail::default()
            },
        }
    }
}

fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { 100.0 * part as f64 / whole as f64 }
}
