//! `recorder top`: shows a live recording in the browser, or prints a table at intervals.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ArgMatches;
use log::warn;

use super::input::stdout;
use super::rings::RingArgs;
use super::selection::{EventArgs, TargetArgs};
use super::trim::TrimArgs;
use super::values;
use crate::format::Header;
use crate::format::attr::SampleType;
use crate::format::event_kind::EventKind;
use crate::format::ledger::Ledger;
use crate::pipeline::Undecided;
use crate::plan::Purpose;
use crate::plan::options::{CallGraph, Options, Sampling, WaitOptions};
use crate::profile::calls::{CallCollector, CallGraphs};
use crate::profile::labels::Labels;
use crate::profile::trim::Trim;
use crate::record::Live;
use crate::symbols::Symbols;
use crate::views::browser::{ProfileSource, SourceUpdate, browse, print_regularly};
use crate::views::unsymbolized::UnsymbolizedSamples;

/// How many samples it takes to estimate the share that has no symbols.
const ENOUGH_SAMPLES: u64 = 500;

pub const EXAMPLES: &str = "\
Without a target, top watches the whole machine. Press ? for its keys.

Examples:
  recorder top
  recorder top -p 1234 --filter 'comm ~ \"worker-*\"'";

/// The size of the call graph at which it is discarded and started again: some tens of megabytes.
const MAX_CELLS: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// How often the screen is brought up to date
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = values::duration)]
    delay: Duration,
    /// Call stacks, by frame pointers [default, except with waits or a `stack` term]
    #[arg(short = 'g', overrides_with = "no_stacks")]
    stacks: bool,
    /// Call stacks, by `fp` or by `dwarf[,SIZE]`, which needs no frame pointers
    #[arg(long, value_name = "METHOD", value_parser = values::stack_method, overrides_with = "no_stacks")]
    call_graph: Option<CallGraph>,
    /// No stacks, which costs less and shows no callers
    #[arg(long, conflicts_with_all = ["hide", "root"])]
    no_stacks: bool,
    /// Show the functions of Python, Ruby, PHP, Java and Node
    #[arg(long, conflicts_with = "no_stacks")]
    runtimes: bool,
    #[command(flatten)]
    rings: RingArgs,
    /// Print a table each time, and take no keys
    #[arg(long)]
    stdio: bool,
    /// How many functions such a table has
    #[arg(short = 'E', long, value_name = "N", default_value_t = 20, requires = "stdio")]
    entries: usize,
    #[command(flatten)]
    trim: TrimArgs,
    #[command(flatten)]
    events: EventArgs,
    #[command(flatten)]
    target: TargetArgs,
}

struct Top {
    options: Options,
    trim: Trim,
    live: Live<CallCollector<true>>,
    filter: String,
    delay: Duration,
    next_update: Instant,
    has_ended: bool,
    has_checked_names: bool,
}

impl ProfileSource for Top {
    fn name(&self) -> String {
        if self.has_ended { "recorder top (the target has ended)" } else { "recorder top" }.into()
    }

    fn header(&self) -> &Header {
        self.live.view.processor.header()
    }

    fn ledger(&self) -> &Ledger {
        self.live.view.processor.ledger()
    }

    fn call_graphs(&self) -> &CallGraphs {
        &self.live.view.processor.pipeline().consumer.0
    }

    fn symbols(&self) -> &Symbols {
        &self.live.view.processor.pipeline().machine.symbols
    }

    fn filter(&self) -> &str {
        &self.filter
    }

    /// Restarts the recording with the new filter, which applies to every event.
    fn set_filter(&mut self, text: &str) -> Result<()> {
        let mut options = self.options.clone();
        let filters = if text.is_empty() { Vec::new() } else { vec![text.to_owned()] };
        options.set_filters(&filters);
        self.live = start(&options, &self.trim)?;
        self.options = options;
        self.filter = text.into();
        Ok(())
    }

    fn update(&mut self) -> Result<SourceUpdate> {
        if Instant::now() < self.next_update {
            return self.live.drain().map(|()| SourceUpdate::None);
        }
        self.next_update = Instant::now() + self.delay;
        self.has_ended = self.live.targets_ended();
        let is_too_large = self.call_graphs().size() > MAX_CELLS
            || self.call_graphs().labels.as_ref().is_some_and(Labels::is_full);
        if is_too_large {
            warn!(
                "started afresh, since the functions, calls and labels so far take too much memory"
            );
            *self.calls_mut() = CallGraphs::new(self.trim.clone());
        }
        if let Some(heap) = self.header().events.of_kind(EventKind::Heap) {
            self.calls_mut().graphs.get_mut(heap).map(std::mem::take);
        }
        self.live.collect()?;
        if !self.has_checked_names {
            let unsymbolized = UnsymbolizedSamples::of_calls(self.call_graphs(), self.symbols());
            self.has_checked_names = unsymbolized.samples() >= ENOUGH_SAMPLES;
            if self.has_checked_names {
                unsymbolized.log(self.symbols());
                crate::messages::warn_of_each(self.live.view.processor.label_warnings());
            }
        }
        Ok(if is_too_large { SourceUpdate::StartedOver } else { SourceUpdate::Samples })
    }

    fn has_ended(&self) -> bool {
        self.has_ended
    }

    fn clear_samples(&mut self) {
        self.calls_mut().clear_graphs();
    }
}

impl Top {
    fn calls_mut(&mut self) -> &mut CallGraphs {
        &mut self.live.view.processor.parts().1.consumer.0
    }
}

fn start(options: &Options, trim: &Trim) -> Result<Live<CallCollector<true>>> {
    let mut options = options.clone();
    options.events.iter_mut().for_each(|event| event.filters.extend(trim.filter()));
    Live::start(&options, CallCollector(CallGraphs::new(trim.clone())))
}

pub fn run(args: &Args, matches: &ArgMatches) -> Result<()> {
    ensure!(
        args.stdio || std::io::stdin().is_terminal() && std::io::stdout().is_terminal(),
        "top needs a terminal; in a script, use --stdio, or `recorder record --aggregate` and `recorder report`"
    );
    let target = args.target.target_or_machine()?;
    let fields = if args.no_stacks { SampleType::empty() } else { SampleType::CALLCHAIN };
    let sampling = Sampling {
        rate: args.events.rate(),
        level: args.events.level(),
        fields,
        call_graph: (args.call_graph.or(args.stacks.then_some(CallGraph::FramePointers)))
            .or(args.runtimes.then_some(CallGraph::Whole)),
        build_ids: true,
        names: true,
        interpreters: args.runtimes,
        aggregate: Some(args.delay),
        ..Sampling::default()
    };
    let events = args.events.choices(matches)?;
    let undecided = args.events.undecided.unwrap_or(Undecided::Drop);
    let waiting = WaitOptions { no_stacks: args.no_stacks, ..args.events.waiting()? };
    let mut options = Options {
        alloc_interval: args.events.alloc_interval,
        events,
        purpose: Purpose::View,
        undecided,
        sampling,
        waiting,
        probe_budget: args.events.probe_budget(),
        labels: args.events.labels.clone(),
        target,
        runtimes: args.runtimes,
        rings: args.rings.pages(),
        ..Options::default()
    };
    options.read_interpreters_for_allocations();
    if options.records_allocations() {
        options.sampling.aggregate = None;
    }
    let trim = args.trim.for_text();
    let live = start(&options, &trim)?;
    let filter = options.events[0].filters.join(", ");
    let next_update = Instant::now() + args.delay / 4;
    let mut top = Top {
        options,
        trim,
        live,
        filter,
        delay: args.delay,
        next_update,
        has_ended: false,
        has_checked_names: false,
    };
    if args.stdio {
        print_regularly(&mut stdout()?, &mut top, args.entries)
    } else {
        browse(&mut top)
    }
}
