//! `recorder flamegraph`: `record`, followed by `export`.

use anyhow::{Result, ensure};
use clap::ArgMatches;

use super::input::{DebuginfodArgs, InputArgs};
use super::trim::TrimArgs;
use super::{export, record};
use crate::format::attr::SampleType;
use crate::format::event_name::WAITS;
use crate::output::{Draft, is_stdout};
use crate::plan::options::CallGraph;
use crate::record::ProcessExit;
use crate::source::GaveUp;
use crate::views::export::Format;

pub const EXAMPLES: &str = "\
An -o that names a picture, such as hot.svg or hot.html, is where the picture goes. Otherwise
that is flamegraph.svg. The recording is kept. Unless -g is given, stacks are unwound by DWARF
and have the functions of Python, Ruby, PHP and Java.

Examples:
  recorder flamegraph -- ./server --once
  recorder flamegraph --heap -- ./server
  recorder flamegraph -g -p 1234 --duration 10 -o hot.svg
  recorder flamegraph -p 1234 --descendants --label 'query=shape(debug_query_string)'
  recorder flamegraph --wall -p 1234 --calls handle_request --slower-than 20ms -o slow.html";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    record: record::Args,
    #[command(flatten, next_help_heading = "The picture")]
    look: export::PictureArgs,
    #[command(flatten)]
    root: export::RootArgs,
    #[command(flatten)]
    servers: DebuginfodArgs,
    #[command(flatten)]
    trim: TrimArgs,
}

pub fn run(
    Args { record, look, root, servers, trim }: Args,
    matches: &ArgMatches,
) -> Result<ProcessExit> {
    let event = record.events.off_cpu.then(|| WAITS.into());
    let mut options = record.into_options(matches)?;
    // Check the debuginfod flags before anything is recorded.
    servers.client()?;
    ensure!(
        !options.rotates() && !is_stdout(&options.output),
        "flamegraph draws one file; for parts, snapshots or a pipe, use `record` and `export`"
    );
    options.sampling.fields |= SampleType::CALLCHAIN;
    options.sampling.call_graph.get_or_insert(CallGraph::Whole);
    options.sampling.interpreters = options.sampling.names;
    if options.is_dry_run {
        return record::explain(&options);
    }
    let picture = match Format::of_name(&options.output) {
        Some(_) => std::mem::replace(&mut options.output, "perf.data".into()),
        None => "flamegraph.svg".into(),
    };
    let format = Format::of_name(&picture).unwrap_or(Format::Svg);
    look.check(format)?;
    root.check(format, Some(&Vec::from_iter(options.labels.iter().map(|it| it.declared.clone()))))?;
    // Refuse a path that cannot be written before the command runs.
    Draft::prepare_plain(&picture)?;
    // Print only the ledger here, since the export prints the warnings.
    let ending = crate::record::record(&options, record::print_ledger);
    if ending.as_ref().is_err_and(|error| !error.is::<GaveUp>()) {
        return ending;
    }
    let input = InputArgs { input: Some(options.output), force: true };
    let mut export =
        export::Args { output: Some(picture), picture: look, input, ..export::Args::default() };
    export.view.event = event;
    export.view.root = root;
    export.view.trim = trim;
    export.view.sources.servers = servers;
    let drawn = export::run(&export);
    if let (Err(_), Err(why)) = (&ending, &drawn) {
        log::warn!("no picture was drawn: {why:#}");
    }
    ending.and_then(|ending| drawn.map(|()| ending))
}
