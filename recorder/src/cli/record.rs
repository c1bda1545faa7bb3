//! `recorder record`: its flags, which `flamegraph` shares, and the summary that it prints.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgAction, ArgMatches};
use log::{log_enabled, warn};

use super::rings::RingArgs;
use super::selection::{CallArgs, EventArgs, FilterFileArgs, TargetArgs};
use super::storage::StorageArgs;
use super::values::{self, Delay};
use crate::format::attr::SampleType;
use crate::host::clock::Clock;
use crate::output::Written;
use crate::plan::Purpose;
use crate::plan::options::{CallGraph, Options, PrivilegeLevel, Sampling, Schedule, WaitOptions};
use crate::record::{self, ProcessExit};
use crate::text::printable;
use crate::{messages, views};

pub const EXAMPLES: &str = "\
Examples:
  recorder record -g -- ./server
  recorder record -e page-faults -c 1 --filter 'addr >= 0x700000000000' -- python3 -c pass
  recorder record -e offcpu-time --filter 'wait >= 1ms' --wakers -p 1234
  recorder record --wall -p 1234 --calls handle_request --slower-than 20ms
  recorder record -p 1234 --label 'q=str(debug_query_string)' --filter 'label.q ~ \"UPDATE*\"'
  recorder record --heap -- ./server
  recorder record -a --filter 'uid == 1000' --duration 10";

#[derive(clap::Args)]
pub struct Args {
    /// The command to run. With another target, it only sets how long to record
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    pub events: EventArgs,
    #[command(flatten)]
    filter_file: FilterFileArgs,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    calls: CallArgs,
    #[command(flatten)]
    fields: FieldArgs,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    storage: StorageArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "What samples hold")]
struct FieldArgs {
    /// Call stacks, by frame pointers
    #[arg(short = 'g')]
    stacks: bool,
    /// Call stacks, by `fp` or by `dwarf`, which needs no frame pointers. `dwarf,SIZE` unwinds only
    /// SIZE bytes of each stack
    #[arg(long, value_name = "METHOD", value_parser = values::stack_method)]
    call_graph: Option<CallGraph>,
    /// With dwarf, store stack dumps as perf does, of 8192 bytes by default, and unwind them when
    /// reading
    #[arg(long, requires = "call_graph")]
    keep_stacks: bool,
    /// Call stacks with only the frames in user space
    #[arg(long, conflicts_with = "kernel_callchains")]
    user_callchains: bool,
    /// Call stacks with only the kernel's frames
    #[arg(long, conflicts_with = "keep_stacks")]
    kernel_callchains: bool,
    /// Call stacks with the functions of Python, Ruby, PHP, Java and Node. A command gets the options
    /// that Node needs
    #[arg(long, conflicts_with_all = ["no_buildid", "no_buildid_cache", "kernel_callchains"])]
    runtimes: bool,
    /// The data address and where the data came from
    #[arg(short, long)]
    data: bool,
    /// The cost that the hardware reports, such as a load's latency
    #[arg(short = 'W', long)]
    weight: bool,
    /// The period, which samples taken by frequency always have
    #[arg(short = 'P', long)]
    period: bool,
    /// The time, which samples always have
    #[arg(short = 'T', long)]
    timestamp: bool,
    /// The clock for times: monotonic, monotonic_raw, realtime, boottime or tai
    #[arg(short = 'k', long, value_name = "CLOCK", value_parser = values::clock, default_value = "monotonic")]
    clockid: Clock,
    /// The CPU
    #[arg(long)]
    sample_cpu: bool,
    /// The event's id, which samples always have
    #[arg(long)]
    sample_identifier: bool,
    /// The physical data address
    #[arg(long)]
    phys_data: bool,
    /// The size of the data address's page
    #[arg(long)]
    data_page_size: bool,
    /// The size of the instruction's page
    #[arg(long)]
    code_page_size: bool,
    /// The cgroup
    #[arg(long)]
    all_cgroups: bool,
    /// Transactional-memory flags
    #[arg(long)]
    transaction: bool,
    /// User-space registers: all, or those listed
    #[arg(long, value_name = "LIST", num_args = 0..=1, require_equals = true, default_missing_value = "all", value_parser = values::registers)]
    user_regs: Option<u64>,
    /// Registers at the interrupt: all, or those listed
    #[arg(short = 'I', long, value_name = "LIST", num_args = 0..=1, require_equals = true, default_missing_value = "all", value_parser = values::registers)]
    intr_regs: Option<u64>,
    /// For each wait, the thread and the stack that ended it
    #[arg(long)]
    wakers: bool,
    /// Never sample out a wait of at least this many milliseconds, nor merge it for --aggregate
    #[arg(long, value_name = "MS", value_parser = values::milliseconds)]
    off_cpu_thresh: Option<Duration>,
    /// Also record each context switch
    #[arg(long)]
    switch_events: bool,
}

impl FieldArgs {
    fn call_graph(&self) -> Option<CallGraph> {
        const PERFS_DUMP_BYTES: u32 = 8192;
        match self.call_graph {
            Some(CallGraph::Whole) if self.keep_stacks => Some(CallGraph::Dump(PERFS_DUMP_BYTES)),
            given => (given.or(self.stacks.then_some(CallGraph::FramePointers)))
                .or(self.runtimes.then_some(CallGraph::Whole)),
        }
    }

    fn stack_level(&self) -> Option<PrivilegeLevel> {
        PrivilegeLevel::chosen(self.user_callchains, self.kernel_callchains)
    }

    fn sample_type(&self) -> SampleType {
        // Only x86 splits the weight into parts.
        let weight = if cfg!(target_arch = "x86_64") {
            SampleType::WEIGHT_STRUCT
        } else {
            SampleType::WEIGHT
        };
        let flags = [
            (self.call_graph().is_some() || self.stack_level().is_some(), SampleType::CALLCHAIN),
            (self.data, SampleType::ADDR | SampleType::DATA_SRC),
            (self.weight, weight),
            (self.period, SampleType::PERIOD),
            (self.timestamp, SampleType::TIME),
            (self.sample_cpu, SampleType::CPU),
            (self.sample_identifier, SampleType::IDENTIFIER),
            (self.phys_data, SampleType::PHYS_ADDR),
            (self.data_page_size, SampleType::DATA_PAGE_SIZE),
            (self.code_page_size, SampleType::CODE_PAGE_SIZE),
            (self.all_cgroups, SampleType::CGROUP),
            (self.transaction, SampleType::TRANSACTION),
        ];
        flags.into_iter().filter_map(|(given, fields)| given.then_some(fields)).collect()
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "The recording")]
struct RunArgs {
    /// The file to write, or - for a pipe. One that exists is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    output: PathBuf,
    /// Stop after this long, such as 10, 250ms or 5m, and end the command
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    duration: Option<Duration>,
    /// Start sampling after this many milliseconds, or sample only in ranges such as 10-20,30-40;
    /// -1 waits for --control
    #[arg(short = 'D', long, value_name = "MS", value_parser = values::delay, allow_negative_numbers = true)]
    delay: Option<Delay>,
    #[command(flatten)]
    rings: RingArgs,
    /// Count samples, and write one for each thread and address or stack this often
    #[arg(long, value_name = "INTERVAL", num_args = 0..=1, require_equals = true, default_missing_value = "1s", value_parser = values::duration)]
    aggregate: Option<Duration>,
    /// Compress with zstd, at a level from 1 to 22
    #[arg(short = 'z', long, value_name = "LEVEL", num_args = 0..=1, require_equals = true, default_missing_value = "1", value_parser = clap::value_parser!(i32).range(0..=22))]
    compression_level: Option<i32>,
    /// Write asynchronously, as recorder always does
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true)]
    aio: Option<Option<u32>>,
    /// Record no build ids, and no names
    #[arg(short = 'B', long)]
    no_buildid: bool,
    /// Leave the names of functions out of the file, so that reading it needs the binaries
    #[arg(short = 'N', long)]
    no_buildid_cache: bool,
    /// Record no eBPF program details, which recorder never does
    #[arg(long)]
    no_bpf_event: bool,
    /// Explain the events and their filters, and record nothing
    #[arg(long)]
    dry_run: bool,
    /// Print only warnings and errors
    #[arg(short, long, conflicts_with = "verbose")]
    quiet: bool,
    /// Explain the set-up; twice, also stream the reason for each drop
    #[arg(short, long, action = ArgAction::Count)]
    verbose: u8,
}

impl Args {
    /// Turns the flags into a recording's options, and sets the log's verbosity.
    pub fn into_options(self, matches: &ArgMatches) -> Result<Options> {
        messages::set_verbosity(self.run.quiet, self.run.verbose);
        let Self { command, events, filter_file, target, calls, fields, run, storage } = self;
        let delay = run.delay.unwrap_or_default();
        ensure!(
            !delay.waits_for_control || storage.control.is_some(),
            "-D -1 waits for `enable` from --control; add --control fifo:CTL"
        );
        ensure!(
            !fields.keep_stacks || fields.call_graph != Some(CallGraph::FramePointers),
            "--keep-stacks keeps the dumps of --call-graph dwarf, and fp makes none; drop one of them"
        );
        ensure!(
            !fields.keep_stacks || run.aggregate.is_none(),
            "--aggregate merges samples, so they cannot keep their stack dumps; drop --keep-stacks"
        );
        let of_wall = if events.wall { SampleType::CALLCHAIN } else { SampleType::empty() };
        let mut options = Options {
            purpose: Purpose::File,
            events: events.choices(matches)?,
            filter_file: None,
            undecided: events.undecided.unwrap_or_default(),
            sampling: Sampling {
                rate: events.rate(),
                level: events.level(),
                stack_level: fields.stack_level(),
                fields: fields.sample_type() | of_wall,
                user_regs: fields.user_regs.unwrap_or(0),
                intr_regs: fields.intr_regs.unwrap_or(0),
                clock: fields.clockid,
                switch_events: fields.switch_events,
                build_ids: !run.no_buildid,
                names: !run.no_buildid && !run.no_buildid_cache,
                call_graph: fields.call_graph(),
                interpreters: fields.runtimes,
                keep_stacks: fields.keep_stacks,
                aggregate: run.aggregate,
            },
            waiting: WaitOptions {
                has_wakers: fields.wakers,
                threshold: fields.off_cpu_thresh,
                ..events.waiting()?
            },
            alloc_interval: events.alloc_interval,
            probe_budget: events.probe_budget(),
            calls: calls.choice(),
            labels: events.labels.clone(),
            runtimes: fields.runtimes,
            target: target.target(!command.is_empty() || run.dry_run)?,
            command,
            rings: run.rings.pages(),
            schedule: Schedule {
                toggles: delay.toggles,
                waits_for_control: delay.waits_for_control,
                duration: run.duration,
            },
            output: run.output,
            is_dry_run: run.dry_run,
            retention: storage.retention()?,
            control: storage.control,
            compression: run.compression_level.filter(|&level| level > 0),
        };
        filter_file.apply_to(&mut options)?;
        options.read_interpreters_for_allocations();
        Ok(options)
    }
}

pub fn run(args: Args, matches: &ArgMatches) -> Result<ProcessExit> {
    let options = args.into_options(matches)?;
    if options.is_dry_run { explain(&options) } else { record::record(&options, announce) }
}

/// `--dry-run`: prints the plan, and warns if this machine would refuse it.
pub fn explain(options: &Options) -> Result<ProcessExit> {
    let (plan, outcome) = record::Planned::new(options)?.dry_run();
    let mut out = std::io::stdout();
    plan.explain(options)
        .iter()
        .try_for_each(|line| writeln!(out, "{}", printable(line.as_bytes())))?;
    if let Err(error) = outcome {
        warn!("here, this recording would be refused: {error:#}");
    }
    Ok(ProcessExit::Exited(0))
}

/// Prints the ledger of a file that was just written, and warns about what the file lacks.
pub fn announce(written: &Written) {
    print_ledger(written);
    messages::warn_of_each(views::ledger::warnings(&written.header, &written.ledger));
}

pub fn print_ledger(written: &Written) {
    written.announce();
    if log_enabled!(log::Level::Info) {
        messages::say(
            &views::ledger::table(&written.header, &written.ledger)
                .into_iter()
                .chain(views::ledger::uncut_stack_remarks(&written.header, &written.ledger))
                .chain(views::ledger::wait_histograms(&written.header, &written.ledger))
                .chain(views::calls::summary(&written.ledger))
                .map(|line| format!("  {line}\n"))
                .collect::<String>(),
        );
    }
}
