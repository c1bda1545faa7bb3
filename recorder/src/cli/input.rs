//! The flags and code that the commands which read a recording share: the input file, which samples
//! to use, and where to find symbols.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use log::warn;

use super::time_ranges::{RecordingTimes, TimeChoice};
use super::values;
use crate::format::features::Features;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::{Header, Pid, Reader, Summary, Tid, Visitor};
use crate::host::users::is_trusted;
use crate::machine::Machine;
use crate::messages;
use crate::pipeline::filter::Filters;
use crate::pipeline::heap::{HeapStage, Index, Replay};
use crate::pipeline::{Config, Consumer, Pipeline, Selection, Undecided};
use crate::profile::frames::Inlines;
use crate::profile::trim::Trim;
use crate::symbols::image::{Image, open_regular};
use crate::symbols::{Budget, Debuginfod, SymbolSources};
use crate::views::export::{Excerpt, OneEvent};
use crate::views::{TaskChoice, times};

/// The progress bar appears only once reading has taken this long.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Input")]
pub struct InputArgs {
    /// The recording, or - for standard input [default: perf.data, or a pipe on standard input]
    #[arg(short, long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Read a file that belongs to another user
    #[arg(short, long)]
    pub force: bool,
}

impl InputArgs {
    /// Whether the recording can be read more than once.
    pub fn is_file(&self) -> bool {
        let path = self.input.as_deref().unwrap_or(Path::new("perf.data"));
        path != Path::new("-") && (path.is_file() || path.is_dir())
    }

    /// Reads the whole recording in advance, just for its header and summary. `purpose` is the flag
    /// that needs this, for the error if the input is a pipe.
    pub fn read_summary(&self, purpose: &str) -> Result<(Header, Summary)> {
        struct IgnoreAll;
        impl Visitor for IgnoreAll {
            fn sample(&mut self, _: &Header, _: &Sample) -> Result<()> {
                Ok(())
            }

            fn record(&mut self, _: &Header, _: Record) -> Result<()> {
                Ok(())
            }
        }
        let reader = self.open()?.reader;
        ensure!(
            self.is_file(),
            "{purpose} takes two readings, and a pipe allows one; save it to a file"
        );
        reader.read(&mut IgnoreAll, |_| {})
    }

    pub fn open(&self) -> Result<Input> {
        let stdin = || io::stdin().as_fd().try_clone_to_owned().map(File::from);
        let is_piped = || {
            stdin().and_then(|file| file.metadata()).is_ok_and(|file| file.file_type().is_fifo())
        };
        let path = match &self.input {
            Some(path) => path,
            None if !Path::new("perf.data").exists() && is_piped() => Path::new("-"),
            None => Path::new("perf.data"),
        };
        if path == Path::new("-") {
            ensure!(
                !io::stdin().is_terminal(),
                "standard input is a terminal; pipe a recording in, or name one with -i"
            );
            return Ok(Input {
                reader: Reader::new(stdin()?).context("cannot read standard input")?,
            });
        }
        let shown = path.display();
        let owner = match path.metadata() {
            Ok(file) => file.uid(),
            Err(error) => bail!(
                "cannot open {shown}: {error}; run `recorder record` first, or name a file with -i"
            ),
        };
        ensure!(
            self.force || is_trusted(owner),
            "{shown} belongs to another user; pass -f to read it all the same"
        );
        Ok(Input { reader: Reader::open(path).with_context(|| format!("cannot read {shown}"))? })
    }
}

#[derive(clap::Args, Clone, Default)]
pub struct SelectArgs {
    /// Use only the samples from START to STOP, either of which may be left out: seconds, +OFFSET
    /// from the first sample, times of day or dates; or percentages, such as 10%-20%
    #[arg(long, value_name = "START,STOP")]
    pub time: Option<TimeChoice>,
    /// Use only the samples of the Nth slowest call, as `report` lists them
    #[arg(long, value_name = "N", conflicts_with = "time", value_parser = clap::value_parser!(u32).range(1..))]
    pub call: Option<u32>,
    /// Use only the samples that satisfy EXPR
    #[arg(long, value_name = "EXPR")]
    pub filter: Vec<String>,
}

#[derive(clap::Args)]
pub struct EventArg {
    /// Show only this event, such as `alloc` or `heap` [default: all]
    #[arg(short, long)]
    event: Option<String>,
}

impl EventArg {
    /// Calls `read` with a consumer that passes the event's samples on to `consumer`.
    pub fn read<'a, C>(
        &'a self,
        consumer: C,
        read: impl FnOnce(OneEvent<'a, C>) -> Result<ReadResult<OneEvent<'a, C>>>,
    ) -> Result<ReadResult<C>> {
        let ReadResult { consumer, machine, header, summary, excerpt } =
            read(OneEvent::or_all(self.event.as_deref(), consumer))?;
        Ok(ReadResult {
            consumer: consumer.into_inner(&header)?,
            machine,
            header,
            summary,
            excerpt,
        })
    }
}

#[derive(clap::Args)]
pub struct TaskArgs {
    /// Show only these processes
    #[arg(long, value_name = "PIDS", value_delimiter = ',')]
    pid: Vec<i32>,
    /// Show only these threads
    #[arg(long, value_name = "TIDS", value_delimiter = ',')]
    tid: Vec<i32>,
}

impl TaskArgs {
    pub fn choice(&self) -> TaskChoice {
        TaskChoice {
            processes: self.pid.iter().copied().map(Pid).collect(),
            threads: self.tid.iter().copied().map(Tid).collect(),
        }
    }
}

/// The result of reading a recording through a pipeline.
pub struct ReadResult<C> {
    pub consumer: C,
    pub machine: Machine,
    pub header: Header,
    pub summary: Summary,
    /// `None` unless `--time` or `--call` was given.
    pub excerpt: Option<Excerpt>,
}

impl SelectArgs {
    /// The same, but only under the trim's root.
    pub fn under(&self, trim: &Trim) -> Self {
        let filter = self.filter.iter().cloned().chain(trim.filter()).collect();
        Self { filter, ..self.clone() }
    }

    /// The samples that `--time` or `--call` select. This may need an extra pass over the input.
    pub fn selection(&self, input: &InputArgs) -> Result<Option<Selection>> {
        match (&self.time, self.call) {
            (Some(time), _) if time.is_absolute() => {
                let recording_times =
                    RecordingTimes { features: &Features::default(), span: (0, 0) };
                Ok(Some(Selection::new(time.ranges(&recording_times)?, None)))
            }
            (Some(time), _) => {
                let (header, summary) = input.read_summary("--time with other than seconds")?;
                let recording_times = RecordingTimes {
                    features: &header.features,
                    span: summary.span.unwrap_or_default(),
                };
                Ok(Some(Selection::new(time.ranges(&recording_times)?, None)))
            }
            (None, Some(rank)) => {
                let calls =
                    input.read_summary("--call")?.1.ledger.calls.unwrap_or_default().ranked();
                let Some(call) = calls.get(rank as usize - 1) else {
                    ensure!(
                        !calls.is_empty(),
                        "the recording lists no slow call; record with --calls and --slower-than"
                    );
                    bail!("there is no call {rank}; give --call a number up to {}", calls.len());
                };
                Ok(Some(Selection::new(vec![call.start..=call.end()], Some(call.tid))))
            }
            (None, None) => Ok(None),
        }
    }

    /// Reads the chosen samples. The ledger counts those that `--filter` leaves out as filtered.
    pub fn read<C: Consumer>(
        &self,
        input: &InputArgs,
        sources: &SymbolArgs,
        consumer: C,
        may_show_progress: bool,
    ) -> Result<ReadResult<C>> {
        self.read_selected(self.selection(input)?, input, sources, consumer, may_show_progress)
    }

    /// Like [`Self::read`], for a caller that already has the result of [`Self::selection`].
    pub fn read_selected<C: Consumer>(
        &self,
        selection: Option<Selection>,
        input: &InputArgs,
        sources: &SymbolArgs,
        consumer: C,
        may_show_progress: bool,
    ) -> Result<ReadResult<C>> {
        let machine = sources.machine()?;
        let filters = Filters::for_every_event(&self.filter)?;
        let index = if input.is_file() { Index::read(input.open()?.reader)? } else { None };
        let replay = index.map(|index| Box::new(Replay::new(index, selection.as_ref())));
        let heap = replay.map_or(HeapStage::AsListed, HeapStage::Replay);
        let config = Config {
            selection: selection.clone(),
            filters,
            heap,
            undecided: Undecided::Drop,
            ..Config::default()
        };
        let mut pipeline = Pipeline::new(machine, config, consumer);
        let (header, mut summary) = input.open()?.read(&mut pipeline, may_show_progress)?;
        let excerpt = selection.map(|it| Excerpt::new(it, self.call, &summary));
        pipeline.conclude(&header, &mut summary.ledger)?;
        if let Some(span) = summary.span
            && pipeline.select.has_missed_all()
        {
            if self.call.is_some() {
                warn!("that call has no sample; record with --wall, or a higher -F");
            } else {
                warn!("--time selects no sample; they are from {}", times::span(&header, span));
            }
        }
        let Pipeline { consumer, machine, .. } = pipeline;
        Ok(ReadResult { consumer, machine, header, summary, excerpt })
    }
}

#[derive(clap::Args, Default)]
pub struct SymbolArgs {
    /// Look for binaries and debug files under this folder instead of /
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
    /// A copy of the recorded machine's /proc/kallsyms
    #[arg(long, value_name = "FILE")]
    kallsyms: Option<PathBuf>,
    /// The recorded kernel's image, with its symbols
    #[arg(short = 'k', long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    #[command(flatten)]
    pub servers: DebuginfodArgs,
}

#[derive(clap::Args, Clone, Default)]
pub struct DebuginfodArgs {
    /// Fetch missing binaries, debug files and sources from these servers [default:
    /// $DEBUGINFOD_URLS]
    #[arg(long, value_name = "URLS", num_args = 0..=1, require_equals = true)]
    pub debuginfod: Option<Option<String>>,
    /// Wait for those servers no longer than this, in total [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = values::duration, requires = "debuginfod")]
    debuginfod_timeout: Option<Duration>,
}

impl DebuginfodArgs {
    pub fn client(&self) -> Result<Option<Debuginfod>> {
        let limit = self.debuginfod_timeout.unwrap_or(Duration::from_secs(30));
        self.debuginfod.as_ref().map(|urls| Debuginfod::new(urls.as_deref(), limit)).transpose()
    }
}

impl SymbolArgs {
    /// Checks the flags, and returns a machine that looks for symbols where they say.
    pub fn machine(&self) -> Result<Machine> {
        if let Some(dir) = &self.symfs {
            ensure!(
                dir.is_dir(),
                "--symfs: {} is not a folder; give the one that stands for /",
                dir.display()
            );
        }
        if let Some(file) = &self.kallsyms {
            open_regular(file).with_context(|| {
                format!("--kallsyms: cannot open {}; give a copy of /proc/kallsyms", file.display())
            })?;
        }
        if let Some(file) = &self.vmlinux {
            let image = open_regular(file).ok().and_then(|file| Image::new(&file));
            ensure!(
                image.is_some_and(|image| image.elf().is_some()),
                "--vmlinux: {} is not a readable ELF file; give the uncompressed kernel, not vmlinuz",
                file.display()
            );
        }
        Ok(Machine::recorded(SymbolSources {
            budget: Budget::default(),
            vmlinux: self.vmlinux.clone(),
            symfs: self.symfs.clone(),
            kallsyms: self.kallsyms.clone(),
            debuginfod: self.servers.client()?,
            is_recording_only: false,
        }))
    }
}

#[derive(clap::Args, Default)]
pub struct InlineArgs {
    /// Show inlined functions in stacks [default: in pictures, with --root, and where stack dumps
    /// are unwound]
    #[arg(long, overrides_with = "no_inline")]
    inline: bool,
    /// Show no inlined functions
    #[arg(long)]
    no_inline: bool,
}

impl InlineArgs {
    /// A trim's root may be inlined, and is then found only among inlined frames.
    pub fn choice(&self, trim: &Trim) -> Inlines {
        match (self.inline, self.no_inline) {
            (true, _) => Inlines::Always,
            (_, true) => Inlines::Never,
            _ if trim.root.is_some() => Inlines::Always,
            _ => Inlines::InDumps,
        }
    }
}

pub struct Input {
    pub reader: Reader,
}

impl Input {
    /// Reads the whole recording, and warns about what could not be read. `may_show_progress`
    /// allows a progress bar.
    pub fn read(self, to: &mut impl Visitor, may_show_progress: bool) -> Result<(Header, Summary)> {
        let total = self.reader.total_bytes();
        let shows_progress = may_show_progress && io::stderr().is_terminal();
        let start = Instant::now();
        let mut done = 0;
        let mut bar = None;
        let outcome = self.reader.read(to, |bytes| {
            done += bytes;
            if shows_progress
                && let Some(total) = total
                && start.elapsed() > PROGRESS_DELAY
            {
                bar.get_or_insert_with(|| progress_bar(total)).set_position(done);
            }
        });
        if let Some(bar) = bar {
            bar.finish_and_clear();
        }
        let (header, summary) = outcome?;
        if let Some(damage) = &summary.damage
            && summary.sample_records == 0
        {
            bail!("no sample could be read: {damage}; record again");
        }
        ensure!(
            !header.events.is_empty(),
            "the recording ends before it names any event; record again"
        );
        messages::warn_of_each(summary.warnings());
        Ok((header, summary))
    }
}

fn progress_bar(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("reading {wide_bar} {bytes}/{total_bytes}");
    ProgressBar::new(total).with_style(style.expect("the template is valid"))
}

/// Standard output, with a large buffer and no line buffering.
pub fn stdout() -> io::Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(1 << 16, io::stdout().as_fd().try_clone_to_owned()?.into()))
}
