//! `recorder export`: writes a recording as a flame graph, or in another tool's format.

use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use log::info;

use super::input::{InlineArgs, InputArgs, ReadResult, SelectArgs, SymbolArgs, stdout};
use super::trim::TrimArgs;
use crate::filter::label;
use crate::format::Header;
use crate::format::labels::{Declared, Selector};
use crate::machine::Machine;
use crate::messages;
use crate::output::{Draft, is_stdout};
use crate::pipeline::Consumer;
use crate::profile::collect::{Breakdown, Collector, Profile};
use crate::profile::frames::{Detail, Frame, Function, Inlines, Nameless};
use crate::profile::labels::LabelChoice;
use crate::profile::trim::Trim;
use crate::text::printable;
use crate::views::export::html::{self, HtmlCollector, PageOptions, Provenance};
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

    fn picture(
        &self,
        header: &Header,
        profile: &Profile,
        chosen: &ChosenEvent,
    ) -> FlameGraphOptions {
        let given = self.title.as_ref().map(|title| printable(title.as_bytes()).into());
        FlameGraphOptions {
            title: given.unwrap_or_else(|| export::title(header, profile, chosen.extent)),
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
    #[command(flatten)]
    pub trim: TrimArgs,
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
        let select = self.select.under(&self.trim.for_text());
        let ReadResult { consumer, machine, header, summary, excerpt } =
            select.read(input, &self.sources, one, true)?;
        self.trim.for_text().check(&header)?;
        messages::warn_of_each(ledger::warnings(&header, &summary.ledger));
        let (choice, consumer) = consumer.finish(&header)?;
        let (view, has_samples) = finish(consumer, machine);
        let mut chosen = choice.check(&header, &summary.ledger, has_samples)?;
        chosen.set_extent(&header, &summary, excerpt);
        Ok((view, header, chosen))
    }

    /// The flags with which `report` has the samples and frames of a picture, apart from their time.
    fn report_flags(
        &self,
        input: &InputArgs,
        header: &Header,
        profile: &Profile,
        chosen: &ChosenEvent,
    ) -> Vec<String> {
        let trim = &profile.frames.trim;
        let has_others = header.events.iter().filter(|it| !it.attr.is_dummy()).count() > 1;
        let file =
            input.input.as_ref().filter(|it| input.is_file() && *it != Path::new("perf.data"));
        let file = file.map(|path| path.display().to_string());
        let with_values = (file.iter().map(|file| ("-i", file)))
            .chain(has_others.then_some(("--event", &chosen.event.name)))
            .chain(self.select.filter.iter().map(|filter| ("--filter", filter)))
            .chain(trim.hidden.iter().map(|(pattern, _)| ("--hide", pattern)))
            .chain(trim.root.iter().map(|root| ("--root", root)));
        let is_inlined = |it: &Frame| matches!(it.function, Function::Inlined { .. });
        let switches = [
            (profile.frames.all().iter().any(is_inlined), "--inline"),
            (profile.frames.detail.inlines == Inlines::Never, "--no-inline"),
            (profile.frames.has_hidden_runtime(), "--no-native"),
        ];
        let words = with_values.flat_map(|(flag, value)| [flag, value]);
        let words = words.chain(switches.into_iter().filter(|it| it.0).map(|it| it.1));
        words.map(|word| printable(word.replace(['\n', '\t'], " ").as_bytes()).into()).collect()
    }

    fn only<C>(&self, consumer: C) -> OneEvent<'_, C> {
        OneEvent::new(self.event.as_deref(), consumer)
    }

    fn profile(
        &self,
        input: &InputArgs,
        detail: Detail,
        trim: &Trim,
        labels: LabelChoice,
    ) -> Result<(Profile, Header, ChosenEvent)> {
        self.collect(input, detail, trim, labels).inspect(|(profile, ..)| report_gaps(profile))
    }

    /// Reads a profile, and leaves it to the caller to [`report_gaps`]. With `detail.addresses`, it is for pprof.
    pub fn collect(
        &self,
        input: &InputArgs,
        detail: Detail,
        trim: &Trim,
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
        let one = self.only(Collector::new(breakdown).with_labels(labels).with_trim(trim.clone()));
        self.read(
            input,
            if detail.addresses { one.with_both_of_memory() } else { one },
            |collector, machine| {
                let profile = collector.finish(machine);
                let has_samples = profile.buckets().next().is_some();
                (profile, has_samples)
            },
        )
    }
}

/// Reports the binaries that lack symbols, and what is amiss with labels and the trim.
fn report_gaps(profile: &Profile) {
    messages::warn_of_each(profile.warnings());
    UnsymbolizedSamples::of_profile(profile).log(&profile.machine.symbols);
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
    let is_picture = matches!(format, Format::Svg | Format::Html);
    let trim = if is_picture { view.trim.for_pictures() } else { view.trim.for_text() };
    // Folded stacks must equal those made from the output of `script`, so they keep its default.
    let inlines = match view.inlines.choice(&trim) {
        Inlines::InDumps if format != Format::Folded => Inlines::Always,
        choice => choice,
    };
    let in_pictures = Detail { inlines, nameless: Nameless::Grouped, ..Detail::default() };
    match format {
        Format::Folded => {
            let (profile, ..) = view.profile(
                input,
                Detail { nameless: Nameless::Merged, ..in_pictures },
                &trim,
                root,
            )?;
            write_file(path, false, |out| export::write_folded(out, &profile))
        }
        Format::Svg => {
            let (profile, header, chosen) = view.profile(input, in_pictures, &trim, root)?;
            let picture = args.picture.picture(&header, &profile, &chosen);
            write_file(path, false, |out| flame::write_svg(out, &profile, &chosen, &picture))
        }
        Format::Html => {
            let (gathered, header, chosen) = view.read(
                input,
                view.only(HtmlCollector::new(in_pictures, trim, root, LabelChoice::All)),
                |collector, machine| {
                    let gathered = collector.finish(machine);
                    report_gaps(&gathered.0);
                    let has_samples = gathered.0.buckets().next().is_some();
                    (gathered, has_samples)
                },
            )?;
            let profile = &gathered.0;
            let page = PageOptions {
                picture: args.picture.picture(&header, profile, &chosen),
                provenance: Provenance::File {
                    flags: view.report_flags(input, &header, profile, &chosen),
                },
                warnings: [chosen.warnings.clone(), profile.warnings()].concat(),
            };
            write_file(path, false, |out| html::write(out, gathered, &header, &chosen, &page))
        }
        Format::Pprof => {
            // A location has its inlined functions, unless a trim must be able to leave some out.
            let as_frames = if trim.has_names() { inlines } else { Inlines::Never };
            let detail = Detail { addresses: true, inlines: as_frames, ..Detail::default() };
            let (profile, header, chosen) = view.profile(input, detail, &trim, LabelChoice::All)?;
            let (first, length) = chosen.extent;
            let start = header.features.wall_clock(first).unwrap_or(0);
            let span = start..start.saturating_add(length);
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
            let (timeline, header, chosen) = view.read(
                input,
                view.only(Timeline::new(inlines, root, trim)),
                |timeline, machine| {
                    timeline.report_gaps(&machine.symbols);
                    let has_samples = !timeline.is_empty();
                    (timeline, has_samples)
                },
            )?;
            write_file(path, false, |out| timeline.write(out, &header, &chosen))
        }
    }
}
