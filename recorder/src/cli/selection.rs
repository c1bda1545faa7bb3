//! The flags that choose what is sampled: events, filters, rates and targets.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::ArgMatches;

use super::values;
use crate::format::attr::SampleType;
use crate::format::event_name::{ALLOC, HEAP, WAITS};
use crate::format::{Pid, Tid};
use crate::host::cpus::CpuList;
use crate::label::Label;
use crate::pipeline::Undecided;
use crate::plan::options::{
    CallChoice, EventChoice, EventsOn, Options, PrivilegeLevel, Rate, Target, Tasks, WaitOptions,
};
use recorder_common::allocations::MAX_INTERVAL;

#[derive(clap::Args)]
#[command(next_help_heading = "Events")]
pub struct EventArgs {
    /// An event, a comma list or a {group}; may be repeated [default: cycles, else cpu-clock,
    /// and in serve cpu-clock:I]
    #[arg(short, long, value_name = "EVENT")]
    event: Vec<String>,
    /// Also record where threads wait, as -e offcpu-time does
    #[arg(long, conflicts_with = "wall")]
    pub off_cpu: bool,
    /// Record running and waiting with their stacks, to be shown as one profile in seconds
    #[arg(long)]
    pub wall: bool,
    /// With --off-cpu or --wall, keep every wait. Otherwise short waits are sampled once they come
    /// fast
    #[arg(long)]
    exact_waits: bool,
    /// Record who allocates memory: the event `alloc`
    #[arg(long, conflicts_with_all = ["heap", "wall", "off_cpu"])]
    allocs: bool,
    /// The same, and what is still in use: the events `alloc` and `heap`
    #[arg(long, conflicts_with_all = ["wall", "off_cpu"])]
    heap: bool,
    /// Take a sample for about every SIZE bytes allocated [default: 512K]
    #[arg(long, value_name = "SIZE", value_parser = alloc_interval)]
    pub alloc_interval: Option<u64>,
    /// End the recording if probes take more than this much of a thread's time [default: 50, and
    /// for a command 100]
    #[arg(long, value_name = "PERCENT", value_parser = values::probe_budget)]
    probe_budget: Option<f64>,
    /// Give each sample a label: NAME=EXPR, which reads a variable or an argument, as in
    /// 'query=shape(debug_query_string)'; or object, syscall, cmdline or go; may be repeated
    #[arg(long = "label", value_name = "NAME=EXPR")]
    pub labels: Vec<Label>,
    /// Keep only the samples that satisfy EXPR. With any -e, it applies to the -e, --off-cpu,
    /// --wall, --allocs or --heap before it
    #[arg(long, value_name = "EXPR")]
    filter: Vec<String>,
    /// What to do with samples that a filter cannot decide. They are counted either way
    /// [default: keep, and in top drop]
    #[arg(long, value_name = "ACTION", ignore_case = true)]
    pub undecided: Option<Undecided>,
    /// Samples per second, or `max` [default: 4000, in serve 19, and less with a long --slower-than]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = values::frequency, conflicts_with = "count")]
    freq: Option<Rate>,
    /// Take a sample every N occurrences
    #[arg(short, long, value_name = "N", value_parser = values::period)]
    count: Option<Rate>,
    /// Sample only user space, with every event
    #[arg(long, conflicts_with = "all_kernel")]
    all_user: bool,
    /// Sample only the kernel, with every event
    #[arg(long)]
    all_kernel: bool,
}

fn alloc_interval(text: &str) -> Result<u64, String> {
    let bytes = super::storage::size(text).ok().filter(|&bytes| bytes <= MAX_INTERVAL);
    bytes.ok_or("give a size from 1 to 1G, such as 64K".into())
}

impl EventArgs {
    pub fn rate(&self) -> Option<Rate> {
        self.freq.or(self.count)
    }

    pub fn level(&self) -> Option<PrivilegeLevel> {
        PrivilegeLevel::chosen(self.all_user, self.all_kernel)
    }

    pub fn probe_budget(&self) -> Option<f64> {
        self.probe_budget.map(|percent| percent / 100.0)
    }

    pub fn waiting(&self) -> Result<WaitOptions> {
        let has_flag = self.off_cpu || self.wall;
        ensure!(
            !self.exact_waits || has_flag || self.event.iter().any(|text| text.contains(WAITS)),
            "--exact-waits is about waits; add --off-cpu or --wall"
        );
        Ok(WaitOptions { may_sample: has_flag && !self.exact_waits, ..WaitOptions::default() })
    }

    /// Each event with the filters that follow it on the command line.
    pub fn choices(&self, matches: &ArgMatches) -> Result<Vec<EventChoice>> {
        let choice = |text: &str, is_wall| EventChoice {
            text: Some(text.into()),
            filters: Vec::new(),
            is_wall,
        };
        let of_flag = match (self.wall, self.off_cpu) {
            (true, _) => Some(("wall", choice(&format!("cpu-clock,{WAITS}"), true))),
            (_, true) => Some(("off_cpu", choice(WAITS, false))),
            _ if self.heap => Some(("heap", choice(HEAP, false))),
            _ if self.allocs => Some(("allocs", choice(ALLOC, false))),
            _ => None,
        };
        if self.event.is_empty() {
            let default = (of_flag.is_none() || self.off_cpu).then(EventChoice::default);
            let choices = default.into_iter().chain(of_flag.map(|(_, choice)| choice));
            return Ok(choices
                .map(|it| EventChoice { filters: self.filter.clone(), ..it })
                .collect());
        }
        let positions = |id| matches.indices_of(id).into_iter().flatten();
        let named = self.event.iter().map(|text| choice(text, false));
        let mut choices = Vec::from_iter(positions("event").zip(named));
        if let Some((id, choice)) = of_flag
            && let Some(position) = matches.index_of(id)
        {
            choices.push((position, choice));
        }
        for (filter, position) in self.filter.iter().zip(positions("filter")) {
            let earlier = choices.iter_mut().filter(|(at, _)| *at < position);
            let Some((_, preceding)) = earlier.max_by_key(|(at, _)| *at) else {
                bail!(
                    "--filter applies to the -e before it, and `{filter}` has none; move it after its event"
                );
            };
            preceding.filters.push(filter.clone());
        }
        Ok(choices.into_iter().map(|(_, choice)| choice).collect())
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Events")]
pub struct FilterFileArgs {
    /// Give every event the filters in FILE, one on each line, and read it again on SIGHUP
    #[arg(long, value_name = "FILE", conflicts_with = "filter")]
    filter_file: Option<PathBuf>,
}

impl FilterFileArgs {
    pub fn apply_to(self, options: &mut Options) -> Result<()> {
        let Some(path) = self.filter_file else { return Ok(()) };
        ensure!(
            options.sampling.aggregate.is_none(),
            "--aggregate merges samples of many moments, so their filter cannot change; use --filter"
        );
        options.set_filters(&crate::filter::read_file(&path)?);
        // A later filter may test the CPU or the cgroup, so samples must have both.
        options.sampling.fields |= SampleType::CPU | SampleType::CGROUP;
        options.filter_file = Some(path);
        Ok(())
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Calls")]
pub struct CallArgs {
    /// Keep only what threads do inside calls of a function, or between two USDT probes or
    /// tracepoints; may be repeated
    #[arg(long, value_name = "FUNCTION|START..END")]
    calls: Vec<String>,
    /// Of calls that are inside each other, count the innermost instead of the outermost
    #[arg(long, requires = "calls")]
    innermost: bool,
    /// Only inside the calls that last this long, such as 20ms
    #[arg(long, value_name = "TIME", requires = "calls", value_parser = values::time_with_unit)]
    slower_than: Option<Duration>,
    /// With --overwrite, keep everything, and write a snapshot after such a call, at most this
    /// often
    #[arg(long, value_name = "GAP", num_args = 0..=1, require_equals = true, default_missing_value = "10s", requires_all = ["slower_than", "overwrite"], value_parser = values::duration)]
    snapshot_on_slow: Option<Duration>,
}

impl CallArgs {
    pub fn choice(self) -> Option<CallChoice> {
        (!self.calls.is_empty()).then_some(CallChoice {
            subjects: self.calls,
            is_innermost: self.innermost,
            threshold: self.slower_than,
            snapshot_gap: self.snapshot_on_slow,
        })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Targets")]
pub struct TargetArgs {
    /// Running processes, with the threads and children that they start
    #[arg(short, long, value_parser = values::task_ids)]
    pid: Vec<values::TaskIds>,
    /// With -p, also the children that they have already, and theirs
    #[arg(long, requires = "pid")]
    descendants: bool,
    /// Running threads, and those alone
    #[arg(short, long, value_parser = values::task_ids)]
    tid: Vec<values::TaskIds>,
    /// The running processes of a user
    #[arg(short, long, value_name = "USER", value_parser = values::user, conflicts_with_all = ["pid", "tid"])]
    uid: Option<u32>,
    /// Everything, on all CPUs
    #[arg(short, long, conflicts_with_all = ["pid", "tid", "uid"])]
    all_cpus: bool,
    /// Everything on these CPUs, such as 0-3,8; with -p, -t or -u, those tasks while on them
    #[arg(short = 'C', long, value_name = "LIST")]
    cpu: Option<CpuList>,
    /// Everything in a cgroup and below it: one for all events, or one for each
    #[arg(short = 'G', long, value_name = "PATH", value_delimiter = ',', conflicts_with_all = ["pid", "tid", "uid"])]
    cgroup: Vec<String>,
    /// Do not follow new threads and children
    #[arg(short = 'i', long, conflicts_with_all = ["all_cpus", "cgroup"])]
    no_inherit: bool,
    /// Where clocks and hardware counters sample the target. On CPUs they do not slow its context
    /// switches, but interrupt every CPU
    #[arg(long, value_name = "PLACE", default_value = "auto", ignore_case = true)]
    events_on: Place,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Place {
    Auto,
    Tasks,
    Cpus,
}

impl TargetArgs {
    fn is_given(&self) -> bool {
        !matches!(self.tasks(), Tasks::Command)
    }

    fn tasks(&self) -> Tasks {
        match self.uid {
            Some(user) => Tasks::OfUser(user),
            None if !self.pid.is_empty() || !self.tid.is_empty() => Tasks::Running {
                processes: self.pid.iter().flat_map(|ids| &ids.0).copied().map(Pid).collect(),
                threads: self.tid.iter().flat_map(|ids| &ids.0).copied().map(Tid).collect(),
            },
            None if self.all_cpus || self.cpu.is_some() || !self.cgroup.is_empty() => Tasks::All,
            None => Tasks::Command,
        }
    }

    /// The target that the flags give, or the whole machine if they give none.
    pub fn target_or_machine(&self) -> Result<Target> {
        let target = self.target(true)?;
        Ok(if self.is_given() { target } else { Target { tasks: Tasks::All, ..target } })
    }

    pub fn target(&self, has_command: bool) -> Result<Target> {
        ensure!(
            has_command || self.is_given(),
            "no command or target to record; add `-- COMMAND`, -p PID, or -a for the whole machine"
        );
        let inherit = !self.no_inherit && (self.tid.is_empty() || !self.pid.is_empty());
        Ok(Target {
            tasks: self.tasks(),
            cpus: self.cpu.clone(),
            cgroups: self.cgroup.clone(),
            inherit,
            with_descendants: self.descendants,
            events_on: match self.events_on {
                Place::Auto => None,
                Place::Tasks => Some(EventsOn::Tasks),
                Place::Cpus => Some(EventsOn::Cpus),
            },
        })
    }
}
