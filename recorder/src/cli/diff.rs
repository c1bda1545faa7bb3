//! `recorder diff`: compares two recordings.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::export::{ViewArgs, write_file};
use super::input::{InputArgs, stdout};
use super::values;
use crate::messages;
use crate::profile::frames::{Detail, Nameless};
use crate::profile::labels::LabelChoice;
use crate::text::printable;
use crate::views::diff;
use crate::views::export::flame;

pub const EXAMPLES: &str = "\
Examples:
  recorder diff before.data after.data
  recorder diff before.data after.data -o change.svg
  recorder diff before.data after.data --by query";

#[derive(clap::Args)]
pub struct Args {
    /// The earlier recording
    #[arg(default_value = "perf.data.old")]
    before: PathBuf,
    /// The later one
    #[arg(default_value = "perf.data")]
    after: PathBuf,
    /// Also draw a differential flame graph
    #[arg(short, long, value_name = "SVG", alias = "svg")]
    output: Option<PathBuf>,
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

pub fn run(args: &Args) -> Result<()> {
    let draws_to_stdout = args.output.as_deref().is_some_and(crate::output::is_stdout);
    ensure!(
        !(args.json && draws_to_stdout),
        "--json and `-o -` both write to standard output; give -o a file"
    );
    let detail = Detail {
        inlines: args.view.inlines.choice(),
        nameless: Nameless::Grouped,
        ..Detail::default()
    };
    let read = |path: &PathBuf| {
        args.view
            .profile(
                &InputArgs { input: Some(path.clone()), force: args.force },
                detail,
                args.view.root.choice(),
            )
            .map_err(|error| {
                let (text, name) = (format!("{error:#}"), path.display().to_string());
                if text.contains(&name) { error } else { error.context(name) }
            })
    };
    let (mut before, _, first) = read(&args.before)?;
    let (mut after, _, second) = read(&args.after)?;
    diff::merge_nameless_in_rebuilt_binaries([&mut before, &mut after]);
    let chosen = [&first, &second];
    messages::warn_of_each(diff::warnings(chosen));
    if let Some(path) = &args.output {
        let [from, to] =
            [&args.before, &args.after].map(|path| printable(path.as_os_str().as_encoded_bytes()));
        let title = format!("From {from} to {to}");
        write_file(path, false, |out| {
            flame::write_differential(out, [&before, &after], chosen, &title)
        })?;
    }
    let is_by_label = matches!(args.view.root.choice(), LabelChoice::Named(_));
    let mut changes = diff::changes([&before, &after], is_by_label);
    changes.rows.retain(|row| row.change.delta().abs() >= args.percent_limit);
    let mut out = stdout()?;
    if args.json {
        writeln!(out, "{}", diff::json(&changes, chosen))?;
    } else if !draws_to_stdout {
        diff::write_text(
            &mut out,
            &changes,
            chosen,
            std::io::stdout().is_terminal() && messages::allows_colour(),
        )?;
    }
    Ok(out.flush()?)
}
