//! `recorder diff`: compares two recordings, or two sets of them.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::export::{ViewArgs, write_file};
use super::input::{InputArgs, stdout};
use super::values;
use crate::filter::label;
use crate::format::attr::SampleType;
use crate::messages;
use crate::profile::frames::{Detail, Nameless};
use crate::profile::labels::LabelChoice;
use crate::record::ProcessExit;
use crate::text::{first_few, printable};
use crate::views::diff::{self, Comparison, Gate, Key, Outcome, Recording, Table};
use crate::views::export::Format;
use crate::views::unsymbolized::UnsymbolizedSamples;

pub const EXAMPLES: &str = "\
Examples:
  recorder diff before.data after.data
  recorder diff before.data after.data -o change.svg
  recorder diff before.data after.data --sort label.query
  recorder diff --before old-*.data --after new-*.data --fail-above 10%";

/// The exit status for a regression. 1 is for errors, and 2 for usage.
const REGRESSION: u8 = 3;
/// All recordings are in memory at once.
const MAX_PER_SIDE: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// The earlier recording
    #[arg(default_value = "perf.data.old", value_name = "BEFORE")]
    earlier: PathBuf,
    /// The later one
    #[arg(default_value = "perf.data", value_name = "AFTER")]
    later: PathBuf,
    /// Several earlier recordings, so that the noise between runs counts
    #[arg(long, value_name = "FILES", num_args = 1.., requires = "after", conflicts_with_all = ["earlier", "later"])]
    before: Vec<PathBuf>,
    /// The later ones
    #[arg(long, value_name = "FILES", num_args = 1.., requires = "before")]
    after: Vec<PathBuf>,
    /// Also draw a differential flame graph
    #[arg(short, long, value_name = "SVG", alias = "svg")]
    output: Option<PathBuf>,
    /// Group samples into rows by these keys: comm, dso, sym or label.NAME [default: dso,sym, or the
    /// label of --by]
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',', value_parser = sort_key, action = clap::ArgAction::Set)]
    sort: Vec<SortArg>,
    /// Charge callers with their callees
    #[arg(long)]
    children: bool,
    /// Exit with status 3 if the total or a row grew by more than this, and beyond noise
    #[arg(long, value_name = "PERCENT", value_parser = growth)]
    fail_above: Option<f64>,
    /// With --fail-above, test only the rows that have this much of the later total [default: 1%]
    #[arg(long, value_name = "PERCENT", value_parser = values::percent, requires = "fail_above")]
    min_share: Option<f64>,
    /// Leave out changes smaller than this many percentage points
    #[arg(long, value_name = "PERCENT", value_parser = values::percent, default_value = "0")]
    percent_limit: f64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Read files that belong to another user
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    view: ViewArgs,
}

#[derive(Clone)]
enum SortArg {
    Key(Key),
    Label(String),
}

fn sort_key(text: &str) -> Result<SortArg, &'static str> {
    Ok(match (text.strip_prefix(label::PREFIX), text.to_lowercase().as_str()) {
        (Some(name), _) => SortArg::Label(name.into()),
        (_, "comm") => SortArg::Key(Key::Comm),
        (_, "dso") => SortArg::Key(Key::Dso),
        (_, "sym" | "symbol") => SortArg::Key(Key::Sym),
        _ => return Err("give comm, dso, sym or label.NAME, which stay the same from run to run"),
    })
}

fn growth(text: &str) -> Result<f64, &'static str> {
    let percent =
        text.trim_end_matches('%').parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
    percent.ok_or("give a percentage of 0 or more, such as 10%")
}

impl Args {
    /// The keys of the rows, and the labels to collect for them and for the picture's root frames.
    fn keys(&self) -> (Vec<Key>, LabelChoice) {
        let root = self.view.root.choice();
        let mut labels =
            if let LabelChoice::Named(names) = &root { names.clone() } else { Vec::new() };
        if self.sort.is_empty() {
            return (
                if labels.is_empty() { vec![Key::Dso, Key::Sym] } else { vec![Key::Label(0)] },
                root,
            );
        }
        let keys = Vec::from_iter(self.sort.iter().map(|key| match key {
            SortArg::Key(key) => *key,
            SortArg::Label(name) => {
                labels.push(name.clone());
                Key::Label(labels.len() - 1)
            }
        }));
        (keys, if labels.is_empty() { root } else { LabelChoice::Named(labels) })
    }

    fn paths(&self) -> [&[PathBuf]; 2] {
        match self.before.is_empty() {
            true => [&self.earlier, &self.later].map(std::slice::from_ref),
            false => [&self.before, &self.after],
        }
    }

    fn read(&self, paths: &[PathBuf], labels: &LabelChoice) -> Result<Vec<Recording>> {
        ensure!(
            paths.len() <= MAX_PER_SIDE,
            "a side has at most {MAX_PER_SIDE} recordings; give fewer"
        );
        let trim = self.view.trim.for_pictures();
        let detail = Detail {
            inlines: self.view.inlines.choice(&trim),
            nameless: Nameless::Grouped,
            ..Detail::default()
        };
        let read = |path: &PathBuf| {
            let input = InputArgs { input: Some(path.clone()), force: self.force };
            let (profile, _, chosen) =
                self.view.collect(&input, detail, &trim, labels.clone()).map_err(|error| {
                    let (text, name) = (format!("{error:#}"), path.display().to_string());
                    if text.contains(&name) { error } else { error.context(name) }
                })?;
            ensure!(
                !self.children || chosen.event.attr.samples(SampleType::CALLCHAIN),
                "--children needs stacks, and {} has none; record with -g or --call-graph dwarf",
                path.display()
            );
            Ok(Recording { profile, chosen })
        };
        paths.iter().map(read).collect()
    }

    fn print(
        &self,
        comparison: &Comparison,
        table: &Table,
        outcome: Option<&Outcome>,
    ) -> Result<()> {
        let mut out = stdout()?;
        if self.json {
            writeln!(out, "{}", diff::json(comparison, table, outcome))?;
        } else if !self.draws_to_stdout() {
            let colour = std::io::stdout().is_terminal() && messages::allows_colour();
            diff::write_text(&mut out, comparison, table, colour)?;
        }
        Ok(out.flush()?)
    }

    fn draws_to_stdout(&self) -> bool {
        self.output.as_deref().is_some_and(crate::output::is_stdout)
    }
}

fn announce(Outcome { regressions, within_noise }: &Outcome, limit: f64) {
    let list = |entries: &[String]| String::from_iter(entries.iter().map(|it| format!("\n  {it}")));
    if !within_noise.is_empty() {
        messages::say(&format!(
            "recorder: these grew by over {limit}%, but that may be noise; longer or more recordings would tell:{}\n",
            list(within_noise)
        ));
    }
    messages::say(&match regressions.is_empty() {
        true => format!("recorder: passed: nothing grew by over {limit}% beyond noise\n"),
        false => format!(
            "recorder: failed: these grew by over {limit}%, and beyond noise:{}\n",
            list(regressions)
        ),
    });
}

pub fn run(args: &Args) -> Result<ProcessExit> {
    ensure!(
        !(args.json && args.draws_to_stdout()),
        "--json and `-o -` both write to standard output; give -o a file"
    );
    ensure!(
        args.output.as_deref().and_then(Format::of_name).is_none_or(|format| format == Format::Svg),
        "diff draws only SVG; give -o a name that ends in .svg"
    );
    let (keys, labels) = args.keys();
    let before = args.read(args.paths()[0], &labels)?;
    let after = args.read(args.paths()[1], &labels)?;
    let comparison = Comparison::new([&before, &after], args.children);
    messages::warn_of_each(comparison.warnings());
    let last = &after[after.len() - 1].profile;
    UnsymbolizedSamples::of_profile(last).log(&last.machine.symbols);
    let mut table = comparison.table(&keys);
    let gate = args
        .fail_above
        .map(|max_growth| Gate { max_growth, min_share: args.min_share.unwrap_or(1.0) });
    let outcome = gate.map(|gate| gate.judge(&comparison, &table)).transpose()?;
    table.limit(args.percent_limit);
    let drawn = args.output.as_ref().map_or(Ok(()), |path| {
        let [from, to] = args.paths().map(|side| {
            first_few(side.iter().map(|it| printable(it.as_os_str().as_encoded_bytes())))
        });
        write_file(path, false, |out| {
            diff::write_svg(
                out,
                &comparison,
                &format!("From {from} to {to}"),
                args.view.root.choice() != LabelChoice::None,
            )
        })
    });
    // A reader that closes the pipe must not make the gate pass.
    let printed = drawn.and_then(|()| args.print(&comparison, &table, outcome.as_ref()));
    printed.or_else(|error| if super::is_closed_pipe(&error) { Ok(()) } else { Err(error) })?;
    let Some((outcome, limit)) = outcome.zip(args.fail_above) else {
        return Ok(ProcessExit::Exited(0));
    };
    announce(&outcome, limit);
    Ok(ProcessExit::Exited(if outcome.regressions.is_empty() { 0 } else { REGRESSION }))
}
