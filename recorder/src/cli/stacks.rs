//! `recorder stacks`: prints the stack of each thread of running processes.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::input::stdout;
use super::trim::TrimArgs;
use super::values;
use crate::format::attr::SampleType;
use crate::format::event_name::WAITS;
use crate::format::{Pid, Tid};
use crate::host::clock::Clock;
use crate::host::procfs::{self, ProcessTree};
use crate::messages;
use crate::plan::Purpose;
use crate::plan::options::{
    CallGraph, EventChoice, Options, Rate, Sampling, Target, Tasks, WaitOptions,
};
use crate::record::Live;
use crate::text::printable;
use crate::views::ledger;
use crate::views::stacks::{LABELS, LatestSamples, Listed};

pub const EXAMPLES: &str = "\
It samples for a few hundredths of a second, and threads with the same stack are shown together.

Examples:
  recorder stacks -p 1234
  recorder stacks -p \"$(pgrep -ox postgres)\" --descendants";

/// Long enough for each running thread to get some ticks.
const SAMPLING_TIME: Duration = Duration::from_millis(30);
const HERTZ: u64 = 1000;
/// How often that is tried, with twice the time, while some thread has no sample.
const ATTEMPTS: u32 = 3;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true).multiple(true))]
pub struct Args {
    /// Running processes
    #[arg(short, long, value_parser = values::task_ids, group = "target")]
    pid: Vec<values::TaskIds>,
    /// With -p, also their children, and theirs
    #[arg(long, requires = "pid")]
    descendants: bool,
    /// Running threads, and those alone
    #[arg(short, long, value_parser = values::task_ids, group = "target")]
    tid: Vec<values::TaskIds>,
    /// Show the kernel's frames of every thread [default: only of those that are blocked in I/O]
    #[arg(long)]
    kernel: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    trim: TrimArgs,
}

impl Args {
    fn processes(&self) -> Vec<Pid> {
        let mut processes =
            Vec::from_iter(self.pid.iter().flat_map(|ids| &ids.0).copied().map(Pid));
        if self.descendants {
            processes.extend(ProcessTree::default().descendants(&processes, &[]));
        }
        processes
    }

    fn single_threads(&self) -> Vec<Tid> {
        self.tid.iter().flat_map(|ids| &ids.0).copied().map(Tid).collect()
    }

    fn options(&self) -> Result<Options> {
        let labels = LABELS.iter().map(|name| name.parse().map_err(|why| anyhow!("{why}")));
        Ok(Options {
            purpose: Purpose::View,
            events: vec![EventChoice {
                text: Some(format!("cpu-clock,{WAITS}")),
                filters: Vec::new(),
                is_wall: true,
            }],
            sampling: Sampling {
                rate: Some(Rate::Frequency(HERTZ)),
                fields: SampleType::CALLCHAIN,
                call_graph: Some(CallGraph::Whole),
                build_ids: true,
                names: true,
                interpreters: true,
                ..Sampling::default()
            },
            waiting: WaitOptions { may_sample: true, ..WaitOptions::default() },
            labels: labels.collect::<Result<_>>()?,
            target: Target {
                tasks: Tasks::Running {
                    processes: self.processes(),
                    threads: self.single_threads(),
                },
                ..Target::default()
            },
            ..Options::default()
        })
    }

    fn threads(&self) -> Vec<Listed> {
        let mut tids = Vec::from_iter(
            self.processes().into_iter().flat_map(procfs::threads).chain(self.single_threads()),
        );
        tids.sort_unstable();
        tids.dedup();
        let listed = |tid| {
            let name = printable(&procfs::thread_name(tid)?).into();
            Some(Listed {
                pid: procfs::status(tid)?.process,
                tid,
                name,
                is_stopped: procfs::stat(tid)?.is_stopped,
            })
        };
        tids.into_iter().filter_map(listed).collect()
    }
}

/// Samples for this long. Returns a time just before the end.
fn sample(live: &mut Live<LatestSamples>, length: Duration) -> Result<u64> {
    let began = Instant::now();
    while began.elapsed() < length {
        std::thread::sleep(Duration::from_millis(10));
        live.drain_only()?;
    }
    let end = Clock::MONOTONIC.now_ns();
    live.stop().map(|()| end)
}

pub fn run(args: &Args) -> Result<()> {
    let threads = args.threads();
    let mut live = Live::start(&args.options()?, LatestSamples::new(args.trim.for_pictures()))?;
    let mut end = sample(&mut live, SAMPLING_TIME)?;
    for attempt in 1..ATTEMPTS {
        let seen = &live.view.processor.pipeline().consumer;
        if threads.iter().all(|it| seen.has_seen(it.tid) || !procfs::exists(it.tid)) {
            break;
        }
        live.resume()?;
        end = sample(&mut live, SAMPLING_TIME * 2u32.pow(attempt))?;
    }
    let processor = &live.view.processor;
    let pipeline = processor.pipeline();
    let is_shown = |it: &Listed| pipeline.consumer.has_seen(it.tid) || procfs::exists(it.tid);
    let threads = Vec::from_iter(threads.into_iter().filter(is_shown));
    ensure!(!threads.is_empty(), "the target has ended; give -p one that is running");
    let groups = pipeline.consumer.groups(&pipeline.machine.symbols, threads, end, args.kernel);
    messages::warn_of_each(ledger::warnings(processor.header(), processor.ledger()));
    messages::warn_of_each(pipeline.consumer.warnings(&pipeline.machine.symbols));
    if groups.is_empty() {
        log::info!("no thread is under that --root now");
    }
    let mut out = stdout()?;
    if args.json {
        writeln!(out, "{}", groups.json())?;
    } else {
        groups.write_text(&mut out)?;
    }
    Ok(out.flush()?)
}
