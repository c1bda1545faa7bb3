//! The command line, with a file for each command. A command turns its flags into types, calls the
//! rest of the crate, and prints.
//!
//! The doc comments on clap's fields and variants are the help text that users see.

mod annotate;
mod archive;
mod browse;
mod buildid_list;
mod diff;
mod doctor;
mod evlist;
mod export;
mod filter;
mod flamegraph;
mod input;
mod list;
mod perf_compat;
mod record;
mod repair;
mod repeats;
mod report;
mod rings;
mod sampler;
mod script;
mod selection;
mod serve;
mod stacks;
mod storage;
mod time_ranges;
mod top;
mod trim;
mod values;

use std::io;
use std::process::ExitCode;

use anyhow::Context;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use rustix::process::Signal;

use perf_compat::UsageError;

use crate::host::{privileges, sys};
use crate::messages;
use crate::record::ProcessExit;

const EXAMPLES: &str = "\
Examples:
  recorder flamegraph -- ./server
  recorder record -g -p 1234 --filter 'comm ~ \"worker-*\"' --duration 10
  recorder report";

/// A sampling profiler that filters in the kernel, accounts for every sample and writes perf.data
#[derive(clap::Parser)]
#[command(name = "recorder", version, args_override_self = true, max_term_width = 100, after_help = EXAMPLES)]
pub(crate) enum Command {
    /// Record samples of a command, of running tasks or of the whole machine
    #[command(after_help = record::EXAMPLES)]
    Record(Box<record::Args>),
    /// Show where a recording's samples fell
    #[command(after_help = report::EXAMPLES)]
    Report(Box<report::Args>),
    /// Print each sample of a recording
    #[command(after_help = script::EXAMPLES)]
    Script(Box<script::Args>),
    /// Show a function's instructions, with the samples that each took
    #[command(after_help = annotate::EXAMPLES)]
    Annotate(Box<annotate::Args>),
    /// Watch the hottest functions live
    #[command(after_help = top::EXAMPLES)]
    Top(Box<top::Args>),
    /// Print the stack of each thread of a running process, without stopping it
    #[command(after_help = stacks::EXAMPLES)]
    Stacks(Box<stacks::Args>),
    /// Record, and draw a flame graph
    #[command(after_help = flamegraph::EXAMPLES)]
    Flamegraph(Box<flamegraph::Args>),
    /// Sample all the time, and serve profiles to pprof, Pyroscope and Parca
    #[command(after_help = serve::EXAMPLES)]
    Serve(Box<serve::Args>),
    /// Write a recording as a flame graph, or for pprof or the Firefox Profiler
    #[command(after_help = export::EXAMPLES)]
    Export(Box<export::Args>),
    /// Show what grew and what shrank between recordings, or fail on a regression
    #[command(after_help = diff::EXAMPLES)]
    Diff(Box<diff::Args>),
    /// List this machine's events, and the filter terms
    #[command(after_help = list::EXAMPLES)]
    List(list::Args),
    /// List the events of a recording
    Evlist(evlist::Args),
    /// List the build ids of a recording's binaries, or print that of one binary
    BuildidList(buildid_list::Args),
    /// Copy the samples of a recording that satisfy a filter
    #[command(after_help = filter::EXAMPLES)]
    Filter(Box<filter::Args>),
    /// Copy a recording, and add the lines and code of what was sampled
    #[command(after_help = archive::EXAMPLES)]
    Archive(Box<archive::Args>),
    /// Copy what is readable of a damaged recording to a file that perf accepts
    #[command(after_help = repair::EXAMPLES)]
    Repair(Box<repair::Args>),
    /// Write the library that samples allocations, for a service to preload
    #[command(after_help = sampler::EXAMPLES)]
    Sampler(sampler::Args),
    /// Check what works for this user on this machine, and how to get the rest
    Doctor,
}

impl Command {
    fn opens_events(&self) -> bool {
        use Command::{Doctor, Flamegraph, List, Record, Serve, Stacks, Top};
        matches!(self, Record(_) | Flamegraph(_) | Serve(_) | Top(_) | Stacks(_) | List(_) | Doctor)
    }
}

pub(crate) fn dispatch(matches: &ArgMatches) -> anyhow::Result<ProcessExit> {
    let flags = matches.subcommand().map_or(matches, |(_, flags)| flags);
    let command = Command::from_arg_matches(matches)?;
    if !command.opens_events() {
        // A recording lists files to open, and must not be able to make recorder open a file that
        // the user has no permission for.
        privileges::drop_all_granted().context("cannot give up capabilities")?;
    }
    match command {
        Command::Record(args) => return record::run(*args, flags),
        Command::Report(args) => report::run(&args, flags)?,
        Command::Script(args) => script::run(&args)?,
        Command::Annotate(args) => annotate::run(&args)?,
        Command::Filter(args) => filter::run(&args)?,
        Command::Archive(args) => archive::run(&args)?,
        Command::Repair(args) => repair::run(&args)?,
        Command::Flamegraph(args) => return flamegraph::run(*args, flags),
        Command::Serve(args) => return serve::run(*args, flags),
        Command::Top(args) => top::run(&args, flags)?,
        Command::Export(args) => export::run(&args)?,
        Command::Diff(args) => return diff::run(&args),
        Command::Stacks(args) => stacks::run(&args)?,
        Command::List(args) => list::run(&args)?,
        Command::Evlist(args) => evlist::run(&args)?,
        Command::BuildidList(args) => buildid_list::run(&args)?,
        Command::Sampler(args) => sampler::run(&args)?,
        Command::Doctor => doctor::run()?,
    }
    Ok(ProcessExit::Exited(0))
}

/// The definition of the command line, which the man pages and completions are made from.
pub fn command() -> clap::Command {
    Command::command()
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    messages::init();
    privileges::withhold_from_children();
    let matches = match perf_compat::parse(std::env::args_os().collect()) {
        Ok(matches) => matches,
        Err(UsageError::Other(error)) => error.exit(),
        Err(UsageError::PerfOnly(advice)) => {
            messages::say(&format!("recorder: {advice}\n"));
            return ExitCode::from(2);
        }
    };
    match dispatch(&matches) {
        Ok(ProcessExit::Exited(code)) => code.into(),
        Ok(ProcessExit::Killed(number)) => {
            // Die of the same signal: a shell stops its script only if the command does that.
            if let Some(signal) = Signal::from_named_raw(number) {
                sys::restore_default_action(signal);
                let _ = rustix::process::kill_process(rustix::process::getpid(), signal);
            }
            (128 + number as u8).into()
        }
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            messages::say(&format!("recorder: {error:#}\n"));
            ExitCode::FAILURE
        }
    }
}

/// Whether the error is just that the reader of standard output, such as `head`, has closed it.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.chain().count() == 1
        && error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
