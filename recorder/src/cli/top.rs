//! `recorder top`

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ArgMatches;

use super::selection::{EventArgs, TargetArgs};
use super::values;
use crate::format::Header;
use crate::format::attr::SampleType;
use crate::format::ledger::Ledger;
use crate::plan::options::{Options, Sampling, Tasks};
use crate::profile::calls::Calls;
use crate::record::Live;
use crate::symbols::Sources;
use crate::views::browser::{Source, browse};

pub const EXAMPLES: &str = "\
Without a target, top watches the whole machine. Press ? for its keys.

Examples:
  recorder top
  recorder top -p 1234 --filter 'comm ~ \"worker-*\"'";

#[derive(clap::Args)]
pub struct Args {
    /// How often the screen is brought up to date
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = values::duration)]
    delay: Duration,
    /// Call stacks, by frame pointers [default]
    #[arg(short = 'g', overrides_with = "no_stacks")]
    stacks: bool,
    /// No stacks, which costs less and shows no callers
    #[arg(long)]
    no_stacks: bool,
    #[command(flatten)]
    events: EventArgs,
    #[command(flatten)]
    target: TargetArgs,
}

struct Top {
    options: Options,
    live: Live,
    calls: Calls,
    filter: String,
    delay: Duration,
    next_update: Instant,
    has_ended: bool,
}

impl Source for Top {
    fn name(&self) -> String {
        if self.has_ended { "recorder top (the target has ended)" } else { "recorder top" }.into()
    }

    fn header(&self) -> &Header {
        self.live.stream.header()
    }

    fn ledger(&self) -> &Ledger {
        self.live.stream.ledger()
    }

    fn calls(&self) -> &Calls {
        &self.calls
    }

    fn filter(&self) -> &str {
        &self.filter
    }

    /// The filter then applies to every event.
    fn set_filter(&mut self, text: &str) -> Result<()> {
        let mut options = self.options.clone();
        for choice in &mut options.events {
            choice.filters =
                Some(text.to_owned()).into_iter().filter(|text| !text.is_empty()).collect();
        }
        self.live = Live::start(&options)?;
        (self.options, self.calls, self.filter) =
            (options, Calls::new(Sources::default()), text.into());
        Ok(())
    }

    fn update(&mut self) -> Result<bool> {
        if Instant::now() < self.next_update {
            self.live.tend();
            return Ok(false);
        }
        self.next_update = Instant::now() + self.delay;
        self.has_ended = self.live.targets_ended();
        self.live.collect(&mut self.calls).map(|()| true)
    }

    fn start_afresh(&mut self) {
        self.calls.graphs.clear();
    }
}

pub fn run(args: &Args, matches: &ArgMatches) -> Result<()> {
    ensure!(
        std::io::stdin().is_terminal() && std::io::stdout().is_terminal(),
        "top needs a terminal; in a script, use `recorder record --aggregate` and `recorder report`"
    );
    let mut target = args.target.target(true)?;
    if !args.target.is_given() {
        target.tasks = Tasks::All;
    }
    let fields = if args.no_stacks { SampleType::empty() } else { SampleType::CALLCHAIN };
    let sampling = Sampling {
        rate: args.events.rate(),
        fields,
        build_ids: true,
        aggregate: Some(args.delay),
        ..Sampling::default()
    };
    let options =
        Options { events: args.events.choices(matches)?, sampling, target, ..Options::default() };
    let (live, filter) = (Live::start(&options)?, options.events[0].filters.join(", "));
    let (calls, next_update) = (Calls::new(Sources::default()), Instant::now() + args.delay / 4);
    browse(&mut Top {
        options,
        live,
        calls,
        filter,
        delay: args.delay,
        next_update,
        has_ended: false,
    })
}
