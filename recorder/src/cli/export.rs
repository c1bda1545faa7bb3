//! `recorder export`

use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use log::info;

use super::input::{InlineArgs, InputArgs, Reading, SelectArgs, SymbolArgs, stdout};
use crate::format::Header;
use crate::machine::Machine;
use crate::messages;
use crate::output::{Draft, is_stdout};
use crate::pipeline::Consumer;
use crate::profile::collect::{Breakdown, Collector, Profile};
use crate::profile::frames::{Detail, Inlines, Nameless};
use crate::views::export::{self, Chosen, Format, OneEvent, Timeline, flame};
use crate::views::ledger;
use crate::views::shortfall::Shortfall;

pub const EXAMPLES: &str = "\
Examples:
  recorder export -o flame.svg
  recorder export -o cpu.pb.gz --filter 'comm ~ \"worker-*\"'
  recorder export --format folded | grep malloc";

#[derive(clap::Args, Default)]
pub struct Args {
    /// The format [default: by the output's name]
    #[arg(long)]
    pub format: Option<Format>,
    /// The file to write, gzipped if its name ends in .gz [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub input: InputArgs,
    #[command(flatten)]
    pub view: ViewArgs,
}

/// What to take from a recording.
#[derive(clap::Args, Default)]
pub struct ViewArgs {
    /// The event [default: both of --wall, or else the first]
    #[arg(short, long)]
    pub event: Option<String>,
    #[command(flatten)]
    pub inlines: InlineArgs,
    #[command(flatten)]
    select: SelectArgs,
    #[command(flatten)]
    pub sources: SymbolArgs,
}

impl ViewArgs {
    /// `finish` makes the view from the consumer, and says whether it has any samples.
    fn read<C: Consumer, V>(
        &self,
        input: &InputArgs,
        consumer: C,
        finish: impl FnOnce(C, Machine) -> (V, bool),
    ) -> Result<(V, Header, Chosen)> {
        let one = OneEvent::new(self.event.as_deref(), consumer);
        let Reading { consumer, machine, header, summary } =
            self.select.read(input, &self.sources, one, true)?;
        messages::warn_of_each(ledger::warnings(&header, &summary.ledger));
        let (choice, consumer) = consumer.finish(&header)?;
        let (view, has_samples) = finish(consumer, machine);
        let chosen = choice.check(&header, &summary.ledger, has_samples)?;
        Ok((view, header, chosen))
    }

    pub fn profile(&self, input: &InputArgs, detail: Detail) -> Result<(Profile, Header, Chosen)> {
        let breakdown = Breakdown {
            comm: true,
            thread: detail.addresses,
            stack: true,
            detail,
            ..Breakdown::default()
        };
        self.read(input, Collector::new(breakdown), |collector, machine| {
            let profile = collector.finish(machine);
            Shortfall::of_profile(&profile).note(&profile.machine.symbols);
            let has_samples = profile.buckets().next().is_some();
            (profile, has_samples)
        })
    }
}

/// Writes a file that takes its name only once it is whole.
pub fn write_file(
    path: &Path,
    compressed: bool,
    write: impl FnOnce(&mut BufWriter<&mut dyn Write>) -> Result<()>,
) -> Result<()> {
    let compressed = compressed || path.extension().is_some_and(|extension| extension == "gz");
    if is_stdout(path) {
        ensure!(
            !compressed || !std::io::stdout().is_terminal(),
            "the output is binary and standard output is a terminal; pass -o FILE"
        );
        return export::write_to(stdout()?, compressed, write);
    }
    let (draft, file) = Draft::prepare_plain(path)?;
    export::write_to(file, compressed, write)
        .with_context(|| format!("cannot write {}", path.display()))?;
    draft.publish().map(|()| info!("wrote {}", path.display()))
}

pub fn run(args: &Args) -> Result<()> {
    let Args { input, view, .. } = args;
    let path = args.output.as_deref().unwrap_or(Path::new("-"));
    let format = (args.format.or_else(|| Format::of_name(path)))
        .context("the format cannot be told from the output's name; pass --format folded, svg, pprof or firefox")?;
    // Folded stacks are to equal those made from `script`.
    let inlines = match view.inlines.choice() {
        Inlines::InDumps if format != Format::Folded => Inlines::Always,
        choice => choice,
    };
    match format {
        Format::Folded | Format::Svg => {
            let nameless = if format == Format::Svg { Nameless::Grouped } else { Nameless::Merged };
            let (profile, _, chosen) =
                view.profile(input, Detail { inlines, nameless, ..Detail::default() })?;
            write_file(path, false, |out| {
                if format == Format::Svg {
                    flame::write_svg(out, &profile, &chosen)
                } else {
                    export::write_folded(out, &profile)
                }
            })
        }
        Format::Pprof => {
            let (profile, header, chosen) =
                view.profile(input, Detail { addresses: true, ..Detail::default() })?;
            let (first, last) = profile.times.unwrap_or_default();
            let start = header.features.wall_clock(first).unwrap_or(0);
            let span = start..start.saturating_add(last.saturating_sub(first));
            write_file(path, true, |out| {
                export::write_pprof(out, &profile, &chosen, inlines == Inlines::Always, span)
            })
        }
        Format::Firefox => {
            let (timeline, header, chosen) =
                view.read(input, Timeline::new(inlines), |timeline, machine| {
                    timeline.shortfall().note(&machine.symbols);
                    let has_samples = !timeline.is_empty();
                    (timeline, has_samples)
                })?;
            write_file(path, false, |out| timeline.write(out, &header, &chosen))
        }
    }
}
