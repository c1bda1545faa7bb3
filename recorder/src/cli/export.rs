//! `recorder export`: writes a recording as a flame graph, or in another tool's format.

use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use log::info;

use super::input::{InlineArgs, InputArgs, ReadResult, SelectArgs, SymbolArgs, stdout};
use crate::filter::label;
use crate::format::Header;
use crate::format::labels::{Declared, Selector};
use crate::machine::Machine;
use crate::messages;
use crate::output::{Draft, is_stdout};
use crate::pipeline::Consumer;
use crate::profile::collect::{Breakdown, Collector, Profile};
use crate::profile::frames::{Detail, Inlines, Nameless};
use crate::profile::labels::LabelChoice;
use crate::text::printable;
use crate::views::export::html::{self, HtmlCollector};
use crate::views::export::{
    self, ChosenEvent, FlameGraphOptions, Format, OneEvent, PprofOptions, Timeline, flame,
};
use crate::views::ledger;
use crate::views::unsymbolized::UnsymbolizedSamples;

pub const EXAMPLES: &str = "\
Examples:
  recorder export -o flame.svg
  recorder export -o profile.html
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
    pub picture: PictureArgs,
    #[command(flatten)]
    pub input: InputArgs,
    #[command(flatten)]
    pub view: ViewArgs,
}

#[derive(clap::Args, Default)]
pub struct PictureArgs {
    /// The title of a flame graph [default: the command, host, date and duration]
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,
    /// Merge a flame graph's stacks from their leaves, to see who calls the hottest functions
    #[arg(long)]
    reverse: bool,
}

impl PictureArgs {
    pub fn check(&self, format: Format) -> Result<()> {
        ensure!(
            matches!(format, Format::Svg | Format::Html) || self.title.is_none() && !self.reverse,
            "--title and --reverse are for flame graphs; write an .svg or an .html"
        );
        Ok(())
    }

    fn picture(&self, header: &Header, profile: &Profile) -> FlameGraphOptions {
        let given = self.title.as_ref().map(|title| printable(title.as_bytes()).into());
        FlameGraphOptions {
            title: given.unwrap_or_else(|| export::title(header, profile)),
            is_reversed: self.reverse,
        }
    }
}

#[derive(clap::Args, Clone, Default)]
pub struct RootArgs {
    /// The label whose values are the root frames, or `comm` for none [default: the first]
    #[arg(long, value_name = "LABEL")]
    by: Option<String>,
}

impl RootArgs {
    pub fn choice(&self) -> LabelChoice {
        match self.by.as_deref() {
            None => LabelChoice::First,
            Some("comm") => LabelChoice::None,
            Some(name) => LabelChoice::Named(vec![name.trim_start_matches(label::PREFIX).into()]),
        }
    }

    /// Fails unless the choice fits a format, and labels that are `declared` if those are known.
    pub fn check(&self, format: Format, declared: Option<&[Declared]>) -> Result<()> {
        ensure!(self.by.is_none() || format != Format::Pprof, "pprof gets every label; drop --by");
        if let (LabelChoice::Named(names), Some(declared)) = (self.choice(), declared) {
            Selector::named(&names[0], declared).map_err(|why| anyhow!("--by: {why}"))?;
        }
        Ok(())
    }
}

/// What to take from a recording.
#[derive(clap::Args, Default)]
pub struct ViewArgs {
    /// The event [default: both of --wall, `heap` of --heap, or else the first]
    #[arg(short, long)]
    pub event: Option<String>,
    #[command(flatten)]
    pub root: RootArgs,
    #[command(flatten)]
    pub inlines: InlineArgs,
    #[command(flatten)]
    select: SelectArgs,
    #[command(flatten)]
    pub sources: SymbolArgs,
}

impl ViewArgs {
    /// Reads one event's samples into a consumer. `finish` makes the view from that, and
    /// also returns whether the view has any samples.
    fn read<C: Consumer, V>(
        &self,
        input: &InputArgs,
        one: OneEvent<C>,
        finish: impl FnOnce(C, Machine) -> (V, bool),
    ) -> Result<(V, Header, ChosenEvent)> {
        let ReadResult { consumer, machine, header, summary } =
            self.select.read(input, &self.sources, one, true)?;
        messages::warn_of_each(ledger::warnings(&header, &summary.ledger));
        let (choice, consumer) = consumer.finish(&header)?;
        let (view, has_samples) = finish(consumer, machine);
        let chosen = choice.check(&header, &summary.ledger, has_samples)?;
        Ok((view, header, chosen))
    }

    fn only<C>(&self, consumer: C) -> OneEvent<'_, C> {
        OneEvent::new(self.event.as_deref(), consumer)
    }

    /// With `detail.addresses`, it is for pprof.
    pub fn profile(
        &self,
        input: &InputArgs,
        detail: Detail,
        labels: LabelChoice,
    ) -> Result<(Profile, Header, ChosenEvent)> {
        let breakdown = Breakdown {
            comm: true,
            thread: detail.addresses,
            blocks: detail.addresses,
            stack: true,
            detail: Detail { marks_undecided: true, ..detail },
            ..Breakdown::default()
        };
        let one = self.only(Collector::new(breakdown).with_labels(labels));
        self.read(
            input,
            if detail.addresses { one.with_both_of_memory() } else { one },
            |collector, machine| {
                let profile = collector.finish(machine);
                let has_samples = report_gaps(&profile);
                (profile, has_samples)
            },
        )
    }
}

/// Reports the binaries that lack symbols, and what is amiss with labels. Returns whether the profile
/// has any samples.
fn report_gaps(profile: &Profile) -> bool {
    messages::warn_of_each(profile.label_warnings());
    UnsymbolizedSamples::of_profile(profile).log(&profile.machine.symbols);
    profile.buckets().next().is_some()
}

/// Writes a file, which appears at `path` only once it is complete. `-` is standard output.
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
    draft.publish()?;
    info!("wrote {}", path.display());
    Ok(())
}

pub fn run(args: &Args) -> Result<()> {
    let Args { input, view, .. } = args;
    let path = args.output.as_deref().unwrap_or(Path::new("-"));
    let format = (args.format.or_else(|| Format::of_name(path)))
        .context("the format cannot be told from the output's name; pass --format folded, svg, html, pprof or firefox")?;
    args.picture.check(format)?;
    view.root.check(format, None)?;
    let root = view.root.choice();
    // Folded stacks must equal those made from the output of `script`, so they keep its default.
    let inlines = match view.inlines.choice() {
        Inlines::InDumps if format != Format::Folded => Inlines::Always,
        choice => choice,
    };
    let in_pictures = Detail { inlines, nameless: Nameless::Grouped, ..Detail::default() };
    match format {
        Format::Folded => {
            let (profile, ..) =
                view.profile(input, Detail { nameless: Nameless::Merged, ..in_pictures }, root)?;
            write_file(path, false, |out| export::write_folded(out, &profile))
        }
        Format::Svg => {
            let (profile, header, chosen) = view.profile(input, in_pictures, root)?;
            let picture = args.picture.picture(&header, &profile);
            write_file(path, false, |out| flame::write_svg(out, &profile, &chosen, &picture))
        }
        Format::Html => {
            let (gathered, header, chosen) = view.read(
                input,
                view.only(HtmlCollector::new(in_pictures, root)),
                |collector, machine| {
                    let gathered = collector.finish(machine);
                    let has_samples = report_gaps(&gathered.0);
                    (gathered, has_samples)
                },
            )?;
            let picture = args.picture.picture(&header, &gathered.0);
            write_file(path, false, |out| html::write(out, gathered, &header, &chosen, &picture))
        }
        Format::Pprof => {
            let (profile, header, chosen) = view.profile(
                input,
                Detail { addresses: true, ..Detail::default() },
                LabelChoice::All,
            )?;
            let (first, last) = profile.times.unwrap_or_default();
            let start = header.features.wall_clock(first).unwrap_or(0);
            let span = start..start.saturating_add(last.saturating_sub(first));
            let form = PprofOptions {
                inlines: inlines == Inlines::Always,
                span,
                comments: Vec::new(),
                is_for_fleet: false,
                limits: export::Limits::NONE,
            };
            write_file(path, true, |out| export::write_pprof(out, &profile, &chosen, &form))
        }
        Format::Firefox => {
            let (timeline, header, chosen) =
                view.read(input, view.only(Timeline::new(inlines, root)), |timeline, machine| {
                    timeline.unsymbolized().log(&machine.symbols);
                    let has_samples = !timeline.is_empty();
                    (timeline, has_samples)
                })?;
            write_file(path, false, |out| timeline.write(out, &header, &chosen))
        }
    }
}
