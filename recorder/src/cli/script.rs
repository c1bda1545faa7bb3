//! `recorder script`: prints each sample of a recording.

use std::io::IsTerminal;

use anyhow::Result;
use log::warn;

use super::input::EventArg;
use super::input::{InlineArgs, InputArgs, ReadResult, SelectArgs, SymbolArgs, TaskArgs, stdout};
use super::trim::TrimArgs;
use super::values;
use crate::format::record::Kind;
use crate::messages;
use crate::views::script::{FieldEdit, Options, Script};
use crate::views::{ledger, report};

pub const EXAMPLES: &str = "\
Examples:
  recorder script -F comm,tid,time,ip,sym
  recorder script -F +addr,+uregs
  recorder script --json";

#[derive(clap::Args)]
pub struct Args {
    /// The fields to print, or changes to the default ones such as +addr,-period
    #[arg(short = 'F', long, value_name = "LIST", allow_hyphen_values = true)]
    fields: Vec<FieldEdit>,
    /// Print a line of JSON for each sample
    #[arg(long, conflicts_with_all = ["header", "ns"])]
    json: bool,
    /// First describe the machine, the command and the events
    #[arg(long)]
    header: bool,
    /// Print times to the nanosecond
    #[arg(long)]
    ns: bool,
    /// Print no stacks
    #[arg(short = 'G', long, conflicts_with = "hide")]
    hide_call_graph: bool,
    /// Print at most this many entries of each stack
    #[arg(long, value_name = "N")]
    max_stack: Option<usize>,
    /// Show only these thread names
    #[arg(short, long, value_name = "NAMES", value_parser = values::names)]
    comms: Vec<values::NameList>,
    #[command(flatten)]
    tasks: TaskArgs,
    #[command(flatten)]
    inlines: InlineArgs,
    #[command(flatten)]
    trim: TrimArgs,
    #[command(flatten)]
    show: ShowArgs,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    event: EventArg,
    #[command(flatten)]
    select: SelectArgs,
    #[command(flatten)]
    sources: SymbolArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Other records")]
struct ShowArgs {
    /// Forks, renames and exits
    #[arg(long)]
    show_task_events: bool,
    /// Mappings
    #[arg(long)]
    show_mmap_events: bool,
    /// Context switches
    #[arg(long)]
    show_switch_events: bool,
    /// Lost records, and lost and filtered samples
    #[arg(long)]
    show_lost_events: bool,
    /// The ends of rounds (FINISHED_ROUND)
    #[arg(long)]
    show_round_events: bool,
    /// New cgroups
    #[arg(long)]
    show_cgroup_events: bool,
    /// New namespaces
    #[arg(long)]
    show_namespace_events: bool,
    /// eBPF programs that come and go
    #[arg(long)]
    show_bpf_events: bool,
}

impl ShowArgs {
    fn kinds(&self) -> Vec<Kind> {
        let choices: [(bool, &[Kind]); 8] = [
            (self.show_task_events, &[Kind::COMM, Kind::FORK, Kind::EXIT]),
            (self.show_mmap_events, &[Kind::MMAP, Kind::MMAP2]),
            (self.show_switch_events, &[Kind::SWITCH, Kind::SWITCH_CPU_WIDE]),
            (self.show_lost_events, &[Kind::LOST, Kind::LOST_SAMPLES]),
            (self.show_round_events, &[Kind::FINISHED_ROUND]),
            (self.show_cgroup_events, &[Kind::CGROUP]),
            (self.show_namespace_events, &[Kind::NAMESPACES]),
            (self.show_bpf_events, &[Kind::KSYMBOL, Kind::BPF_EVENT]),
        ];
        choices.into_iter().filter(|choice| choice.0).flat_map(|choice| choice.1).copied().collect()
    }
}

pub fn run(args: &Args) -> Result<()> {
    for (index, edit) in args.fields.iter().enumerate() {
        anyhow::ensure!(
            !args.fields[index + 1..].iter().any(|later| edit.is_undone_by(later)),
            "a later -F replaces the fields of an earlier one; join them, or start it with + or -"
        );
    }
    let options = Options {
        fields: args.fields.clone(),
        records: args.show.kinds(),
        selection: args.select.selection(&args.input)?,
        comms: args.comms.iter().flat_map(|list| list.0.clone()).collect(),
        tasks: args.tasks.choice(),
        header: args.header,
        sampled_times: if args.header && args.input.is_file() {
            args.input.read_summary("--header")?.1.span
        } else {
            None
        },
        json: args.json,
        nanoseconds: args.ns,
        hide_stacks: args.hide_call_graph,
        max_stack: args.max_stack.unwrap_or(usize::MAX),
        inlines: args.inlines.choice(&args.trim.for_text()),
        trim: args.trim.for_text(),
    };
    let script = Script::new(stdout()?, &options);
    let may_show_progress = !std::io::stdout().is_terminal();
    let ReadResult { consumer, machine, header, summary, .. } = args.event.read(script, |it| {
        args.select.under(&options.trim).read_selected(
            options.selection.clone(),
            &args.input,
            &args.sources,
            it,
            may_show_progress,
        )
    })?;
    consumer.finish(&header, &machine)?;
    if summary.sample_records == 0 {
        warn!("{}", report::why_empty(&header, &summary.ledger));
    }
    messages::warn_of_each(ledger::warnings(&header, &summary.ledger));
    Ok(())
}
