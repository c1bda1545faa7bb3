//! `recorder serve`: its flags, and the recording options that it always uses.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{ArgAction, ArgMatches};

use super::rings::RingArgs;
use super::selection::{EventArgs, FilterFileArgs, TargetArgs};
use super::{storage, values};
use crate::format::attr::SampleType;
use crate::messages;
use crate::output::window::Size;
use crate::plan::options::{CallGraph, Options, Sampling};
use crate::record::ProcessExit;
use crate::serve::{Access, serve};

pub const EXAMPLES: &str = "\
Without a target or a command, serve samples the whole machine. Stacks are whole, and have the
functions of Python, Ruby, PHP and Java.

Examples:
  recorder serve
  go tool pprof 'http://localhost:6464/debug/pprof/profile?last=5m'
  recorder serve --allow-user alloy
  recorder serve --listen 0.0.0.0:6464 --token-file token --filter-file filter";

/// Collectors expect nanoseconds of CPU time. `:I` excludes idle time, which belongs to no process.
const DEFAULT_EVENT: &str = "cpu-clock:I";

#[derive(clap::Args)]
#[command(mut_arg("mmap_pages", |flag| flag.default_value("1M").hide_default_value(true)))]
pub struct Args {
    /// A command to run and sample. With another target, it only sets how long to serve
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Where to listen. Any address but loopback needs --token-file
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:6464", value_parser = address)]
    listen: SocketAddr,
    /// Answer only requests that have the token in FILE
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Without a token, give profiles to these users too, besides root, recorder's own user and
    /// whoever ran sudo
    #[arg(long, value_name = "USER,...", value_delimiter = ',', value_parser = values::user, conflicts_with = "token_file")]
    allow_user: Vec<u32>,
    /// The same for the members of these groups
    #[arg(long, value_name = "GROUP,...", value_delimiter = ',', value_parser = values::group, conflicts_with = "token_file")]
    allow_group: Vec<u32>,
    /// How far back samples are kept, which is also the most that a request can ask for
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = values::duration)]
    window: Duration,
    /// The most memory that the kept samples take, compressed
    #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = window_size)]
    window_size: usize,
    /// The functions of Node too. A command gets the options that it needs
    #[arg(long)]
    runtimes: bool,
    #[command(flatten)]
    rings: RingArgs,
    /// Print only warnings and errors
    #[arg(short, long, conflicts_with = "verbose")]
    quiet: bool,
    /// Explain the set-up; twice, also stream the reason for each drop
    #[arg(short, long, action = ArgAction::Count)]
    verbose: u8,
    #[command(flatten)]
    events: EventArgs,
    #[command(flatten)]
    filter_file: FilterFileArgs,
    #[command(flatten)]
    target: TargetArgs,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let numeric = text.strip_prefix("localhost:").map(|port| format!("127.0.0.1:{port}"));
    let address = numeric.as_deref().unwrap_or(text).parse();
    address.map_err(|_| {
        "give an IP address and a port, such as 127.0.0.1:6464, 0.0.0.0:6464 or [::1]:6464".into()
    })
}

fn window_size(text: &str) -> Result<usize, String> {
    match storage::size(text) {
        Ok(bytes @ 0x10_0000..=0x100_0000_0000) => Ok(bytes as usize),
        _ => Err("give a size from 1M to 1T".into()),
    }
}

pub fn run(args: Args, matches: &ArgMatches) -> Result<ProcessExit> {
    messages::set_verbosity(args.quiet, args.verbose);
    let access = match &args.token_file {
        Some(path) => Access::by_token(path)?,
        None => Access::by_user(args.listen, args.allow_user, args.allow_group)?,
    };
    let mut events = args.events.choices(matches)?;
    for choice in &mut events {
        choice.text.get_or_insert(DEFAULT_EVENT.into());
    }
    let mut options = Options {
        events,
        undecided: args.events.undecided.unwrap_or_default(),
        sampling: Sampling {
            rate: args.events.rate(),
            level: args.events.level(),
            fields: SampleType::CALLCHAIN | SampleType::CPU | SampleType::CGROUP,
            call_graph: Some(CallGraph::Whole),
            build_ids: true,
            names: true,
            interpreters: true,
            ..Sampling::default()
        },
        waiting: args.events.waiting()?,
        alloc_interval: args.events.alloc_interval,
        probe_budget: args.events.probe_budget(),
        labels: args.events.labels.clone(),
        runtimes: args.runtimes,
        target: if args.command.is_empty() {
            args.target.target_or_machine()
        } else {
            args.target.target(true)
        }?,
        command: args.command,
        rings: args.rings.pages(),
        ..Options::default()
    };
    args.filter_file.apply_to(&mut options)?;
    serve(options, Size { length: args.window, bytes: args.window_size }, args.listen, access)
}
