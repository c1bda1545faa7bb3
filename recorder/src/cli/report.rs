//! `recorder report`: prints a recording's table or statistics, or opens the browser.

use std::ffi::OsStr;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgMatches;
use clap::parser::ValueSource;

use super::input::EventArg;
use super::input::{InlineArgs, InputArgs, SelectArgs, SymbolArgs, TaskArgs, stdout};
use super::trim::TrimArgs;
use super::values;
use crate::filter::label;
use crate::format::event_name::HEAP;
use crate::messages;
use crate::pipeline::Selection;
use crate::profile::collect::{Breakdown, Collector};
use crate::profile::frames::{Detail, Nameless};
use crate::views::export::OneEvent;
use crate::views::heap;
use crate::views::report::{self, GraphOptions, Layout, Options, Order, SortKey};
use crate::views::unsymbolized::UnsymbolizedSamples;
use crate::views::{ledger, stats};
use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::error::{ContextKind, ContextValue};
use clap::{Arg, Command, ValueEnum};

pub const EXAMPLES: &str = "\
Examples:
  recorder report --no-children -g none
  recorder report --sort comm,dso -n
  recorder report --stats --json";

/// How many of the last [`TABLE_FLAGS`] the browser accepts.
const BROWSER_FLAGS: usize = 6;
/// The flags that shape the table. They conflict with `--stats`.
const TABLE_FLAGS: [&str; 24] = [
    "event",
    "time_quantum",
    "hierarchy",
    "inverted",
    "hide_unresolved",
    "pid",
    "tid",
    "sort",
    "children",
    "no_children",
    "call_graph",
    "show_nr_samples",
    "field_separator",
    "percent_limit",
    "comms",
    "dsos",
    "symbols",
    "inline",
    "time",
    "call",
    "hide",
    "root",
    "native",
    "no_native",
];

#[derive(clap::Args)]
pub struct Args {
    /// Print text, as any flag that shapes the table does [default: on a terminal, the browser]
    #[arg(long)]
    stdio: bool,
    /// Open the browser, or fail
    #[arg(long, conflicts_with_all = ["stdio", "json", "stats", "header", "header_only"], conflicts_with_all = &TABLE_FLAGS[..TABLE_FLAGS.len() - BROWSER_FLAGS])]
    tui: bool,
    /// Print JSON
    #[arg(long, conflicts_with_all = ["field_separator", "header", "header_only"])]
    json: bool,
    /// Count the records of each type, and each event's samples
    #[arg(long, alias = "stat", conflicts_with_all = TABLE_FLAGS)]
    stats: bool,
    /// First describe the machine, the command and the events
    #[arg(long)]
    header: bool,
    /// Only describe them
    #[arg(long, conflicts_with = "stats", conflicts_with_all = TABLE_FLAGS)]
    header_only: bool,
    /// Group samples into rows by these keys, or by label.NAME
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',', ignore_case = true, default_value = "comm,dso,sym", value_parser = SortParser, action = clap::ArgAction::Set)]
    sort: Vec<SortArg>,
    /// The length of the steps of `--sort time` [default: 100ms]
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    time_quantum: Option<Duration>,
    /// Charge callers with their callees [default]
    #[arg(long, overrides_with = "no_children")]
    children: bool,
    /// Count a sample only where it fell
    #[arg(long)]
    no_children: bool,
    /// Nest the rows, with a level for each sort key
    #[arg(short = 'H', long, conflicts_with_all = ["children", "json", "field_separator"])]
    hierarchy: bool,
    /// Start call graphs from the outermost caller
    #[arg(short = 'G', long)]
    inverted: bool,
    /// Leave out the samples and frames that have no symbol
    #[arg(short = 'U', long)]
    hide_unresolved: bool,
    /// Call graphs: graph, fractal, flat, folded or none; a threshold in percent; caller or callee;
    /// percent, period or count [default: graph,0.5,caller, or callee with --no-children]
    #[arg(short = 'g', long, value_name = "OPTIONS", num_args = 0..=1, default_missing_value = "graph", value_parser = values::call_graph)]
    call_graph: Option<GraphOptions>,
    /// Add a column with the number of samples
    #[arg(short = 'n', long)]
    show_nr_samples: bool,
    /// Separate columns with this, which is replaced by a dot inside names
    #[arg(short = 't', long, value_name = "TEXT", value_parser = values::separator)]
    field_separator: Option<String>,
    /// Leave out rows and branches lighter than this percentage
    #[arg(long, value_name = "PERCENT", value_parser = values::percent)]
    percent_limit: Option<f64>,
    /// Show only these thread names
    #[arg(short, long, value_name = "NAMES", value_parser = values::names)]
    comms: Vec<values::NameList>,
    /// Show only these binaries
    #[arg(short, long, value_name = "NAMES", value_parser = values::names)]
    dsos: Vec<values::NameList>,
    /// Show only these functions
    #[arg(short = 'S', long, value_name = "NAMES", value_parser = values::names)]
    symbols: Vec<values::NameList>,
    #[command(flatten)]
    tasks: TaskArgs,
    #[command(flatten)]
    inlines: InlineArgs,
    #[command(flatten)]
    trim: TrimArgs,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    event: EventArg,
    #[command(flatten)]
    select: SelectArgs,
    #[command(flatten)]
    sources: SymbolArgs,
}

#[derive(Clone)]
enum SortArg {
    Key(SortKey),
    Label(String),
}

#[derive(Clone)]
struct SortParser;

impl TypedValueParser for SortParser {
    type Value = SortArg;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        text: &OsStr,
    ) -> Result<SortArg, clap::Error> {
        match text.to_str().and_then(|text| text.strip_prefix(label::PREFIX)) {
            Some(name) => Ok(SortArg::Label(name.into())),
            None => EnumValueParser::new().parse_ref(command, arg, text).map(SortArg::Key).map_err(
                |mut error| {
                    let tip = vec!["to sort by a label, write label.NAME".into()];
                    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tip));
                    error
                },
            ),
        }
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(SortKey::value_variants().iter().filter_map(SortKey::to_possible_value)))
    }
}

impl Args {
    fn options(&self) -> Options {
        let mut labels = Vec::new();
        let sort = Vec::from_iter(self.sort.iter().map(|key| match key {
            SortArg::Key(key) => *key,
            SortArg::Label(name) => {
                labels.push(name.clone());
                SortKey::Label(labels.len() - 1)
            }
        }));
        let layout = if self.json { Layout::None } else { Layout::Graph };
        let mut graph =
            self.call_graph.unwrap_or(GraphOptions { layout, ..GraphOptions::default() });
        graph.threshold = graph.threshold.or(self.percent_limit);
        if self.json && graph.layout == Layout::Fractal {
            graph.layout = Layout::Graph;
        }
        if self.inverted {
            graph.order = Some(Order::Caller);
        }
        let all =
            |lists: &[values::NameList]| lists.iter().flat_map(|list| list.0.clone()).collect();
        Options {
            labels,
            sort: sort.iter().copied().filter(|&key| key != SortKey::Overhead).collect(),
            leading_keys: sort.iter().position(|&key| key == SortKey::Overhead).unwrap_or(0),
            time_quantum_ns: self.time_quantum.map_or(100_000_000, |time| time.as_nanos() as u64),
            children: !self.no_children && !self.hierarchy,
            hierarchy: self.hierarchy,
            hides_nameless: self.hide_unresolved,
            graph,
            inlines: self.inlines.choice(&self.trim.for_text()),
            trim: self.trim.for_text(),
            filters_excerpt: (self.select.time.is_some() || self.select.call.is_some())
                && !self.select.under(&self.trim.for_text()).filter.is_empty(),
            show_samples: self.show_nr_samples,
            separator: self.field_separator.clone(),
            percent_limit: self.percent_limit.unwrap_or(0.0),
            comms: all(&self.comms),
            dsos: all(&self.dsos),
            symbols: all(&self.symbols),
            tasks: self.tasks.choice(),
        }
    }

    /// Reads the recording again, for who held the heap at a time.
    fn holders_at(&self, time: u64) -> Result<Vec<(Vec<String>, u64)>> {
        let selection = Selection::until(self.select.selection(&self.input)?.as_ref(), time);
        let trim = self.trim.for_text();
        let detail = Detail { nameless: Nameless::Grouped, ..Detail::default() };
        let heap = OneEvent::new(
            Some(HEAP),
            Collector::new(Breakdown { stack: true, detail, ..Breakdown::default() })
                .with_trim(trim.clone()),
        );
        let read = messages::muted(|| {
            self.select.under(&trim).read_selected(
                Some(selection),
                &self.input,
                &self.sources,
                heap,
                false,
            )
        })?;
        Ok(heap::holders(&read.consumer.into_inner(&read.header)?.finish(read.machine)))
    }

    /// Whether to open the browser. It does not use the flags that shape a text report, so any of
    /// those flags selects text.
    fn wants_browser(&self, matches: &ArgMatches) -> bool {
        let is_given = |flag: &&str| matches.value_source(flag) == Some(ValueSource::CommandLine);
        let wants_text = TABLE_FLAGS[..TABLE_FLAGS.len() - BROWSER_FLAGS]
            .iter()
            .chain(&["stdio", "json", "stats", "header", "header_only"])
            .any(is_given);
        let has_screen = std::env::var_os("TERM").is_some_and(|name| name != "dumb");
        !wants_text
            && has_screen
            && std::io::stdin().is_terminal()
            && std::io::stdout().is_terminal()
            && self.input.is_file()
    }
}

pub fn run(args: &Args, matches: &ArgMatches) -> Result<()> {
    if args.wants_browser(matches) {
        return super::browse::run(&args.input, &args.select, &args.sources, &args.trim.for_text());
    }
    ensure!(!args.tui, "--tui needs a terminal, and a recording that is a file; use --stdio");
    let options = args.options();
    let mut out = stdout()?;
    ensure!(!options.sort.is_empty(), "--sort needs a key besides `overhead`, such as `sym`");
    ensure!(
        args.time_quantum.is_none() || options.sort.contains(&SortKey::Time),
        "--time-quantum sets the steps of a key that is not there; add --sort time"
    );
    let (profile, header, summary) = if args.stats || args.header_only {
        let read = args.select.read(&args.input, &args.sources, stats::CountOnly, true)?;
        (None, read.header, read.summary)
    } else {
        let mut read = args.event.read(options.collector(), |it| {
            args.select.under(&options.trim).read(&args.input, &args.sources, it, true)
        })?;
        options.trim.check(&read.header)?;
        if let Some(history) =
            read.summary.ledger.heap_history.as_mut().filter(|it| it.peak_bytes > 0)
        {
            history.peak_holders = args.holders_at(history.peak_time)?;
        }
        (Some(read.consumer.finish(read.machine)), read.header, read.summary)
    };
    if args.header || args.header_only {
        report::write_header(&mut out, &header, summary.span)?;
    }
    match (&profile, args.json) {
        (Some(profile), true) => {
            writeln!(out, "{}", report::json(&header, &summary, profile, &options))?;
        }
        (Some(profile), false) => {
            report::write_text(&mut out, &header, &summary.ledger, profile, &options)?;
        }
        (None, true) => writeln!(out, "{}", stats::json(&header, &summary))?,
        (None, false) if args.stats => {
            stats::write_text(&mut out, &header, &summary)?;
            messages::warn_of_each(ledger::warnings(&header, &summary.ledger));
        }
        (None, false) => {}
    }
    out.flush()?;
    messages::warn_of_each(profile.iter().flat_map(|it| it.warnings()));
    if let Some(profile) = profile
        && options.sort.contains(&SortKey::Sym)
    {
        UnsymbolizedSamples::of_profile(&profile).log(&profile.machine.symbols);
    }
    Ok(())
}
