//! `script`: prints each sample as one line, followed by a line for each frame of its stack.

mod fields;
mod frames;
mod json;
mod line;
mod memory;
mod side_band;
mod text;
mod trace;
mod trimmed;

use std::borrow::Cow;
use std::io::Write;

use anyhow::{Context, Result, bail};
use serde_json::json;

pub use fields::FieldEdit;
use fields::Fields;
use frames::FrameTexts;
use line::Line;
use text::LinePrefix;
use trace::Traces;
use trimmed::Trimmer;

use super::TaskChoice;
use super::unsymbolized::UnsymbolizedCounter;
use crate::format::Header;
use crate::format::attr::SampleType;
use crate::format::features::Feature;
use crate::format::labels::Declared;
use crate::format::record::{Kind, Mode, Record};
use crate::format::sample::{Details, Sample};
use crate::format::side_band::SideBand;
use crate::machine::{Machine, ThreadView};
use crate::messages::warn_of_each;
use crate::pipeline::{Consumer, Selection};
use crate::profile::frames::Inlines;
use crate::profile::trim::Trim;
use crate::registers;
use crate::text::printable;

/// The output buffer is flushed once it has this many bytes.
const FLUSH_BYTES: usize = 1 << 16;

pub struct Options {
    pub fields: Vec<FieldEdit>,
    /// The types of record to print besides samples.
    pub records: Vec<Kind>,
    /// The ranges of `--time`.
    pub selection: Option<Selection>,
    /// Only the samples of threads with these names are printed. An empty list matches all.
    pub comms: Vec<String>,
    pub tasks: TaskChoice,
    pub header: bool,
    /// The times of the first and the last sample, for the header.
    pub sampled_times: Option<(u64, u64)>,
    pub json: bool,
    pub nanoseconds: bool,
    pub hide_stacks: bool,
    pub max_stack: usize,
    pub inlines: Inlines,
    pub trim: Trim,
}

/// A sample with everything that is needed to print it.
#[derive(Clone, Copy)]
struct PrintableSample<'a> {
    sample: &'a Sample<'a>,
    details: Option<&'a Details<'a>>,
    thread: &'a ThreadView<'a>,
    labels: &'a [Declared],
    fields: Fields,
    /// The event's name, which is padded to `name_width`.
    name: &'a str,
    name_width: usize,
}

impl PrintableSample<'_> {
    fn cgroup(&self) -> Option<Cow<'_, str>> {
        self.thread.machine.cgroups.path(self.details?.cgroup).map(printable)
    }
}

struct Printer<'a> {
    options: &'a Options,
    /// The line that is being built, after those that have yet to be flushed.
    line: Line,
    frames: FrameTexts,
    /// `None` if stacks are printed whole.
    trimmer: Option<Trimmer>,
    traces: Traces,
    register_names: &'static [&'static str],
    data_source_width: usize,
    /// What to add to a time to get the nanoseconds since 1970.
    wall_shift: u64,
}

pub struct Script<'a, W> {
    out: W,
    printer: Printer<'a>,
    /// The fields and the name of each event.
    events: Vec<(Fields, String)>,
    name_width: usize,
    unsymbolized: UnsymbolizedCounter,
}

impl<'a, W: Write> Script<'a, W> {
    pub fn new(out: W, options: &'a Options) -> Self {
        let printer = Printer {
            options,
            line: Line::default(),
            frames: FrameTexts::default(),
            trimmer: options.trim.is_active().then(|| Trimmer::new(&options.trim)),
            traces: Traces::default(),
            register_names: &[],
            data_source_width: 0,
            wall_shift: 0,
        };
        Self {
            out,
            printer,
            events: Vec::new(),
            name_width: 0,
            unsymbolized: UnsymbolizedCounter::default(),
        }
    }

    pub fn finish(mut self, header: &Header, machine: &Machine) -> Result<()> {
        self.prepare_events(header)?;
        self.out.write_all(&self.printer.line.0)?;
        self.out.flush()?;
        self.unsymbolized.counts.log(&machine.symbols);
        warn_of_each(self.printer.trimmer.iter().flat_map(|it| it.warnings(&machine.symbols)));
        Ok(())
    }

    /// Prepares to print the header's events, unless their number is unchanged. Fails if the user
    /// asked for a field that no event's samples have.
    #[inline]
    fn prepare_events(&mut self, header: &Header) -> Result<()> {
        if self.events.len() == header.events.len() {
            return Ok(());
        }
        let options = self.printer.options;
        options.trim.check(header)?;
        if options.header && self.events.is_empty() {
            super::report::write_header(&mut self.printer.line.0, header, options.sampled_times)?;
        }
        let (fields, missing): (Vec<_>, Vec<_>) =
            header.events.iter().map(|it| fields::for_event(&it.attr, &options.fields)).unzip();
        let missing_by_event = Vec::from_iter(
            header.events.iter().zip(&missing).filter(|(event, _)| !event.attr.is_dummy()),
        );
        for wanted in missing_by_event.iter().flat_map(|(_, missing)| *missing) {
            let mut lists = missing_by_event.iter().map(|(_, missing)| missing);
            if lists.all(|list| list.iter().any(|other| other.field == wanted.field)) {
                bail!("the samples have no `{}`; record with {}", wanted.field, wanted.record_flag);
            }
        }
        let names = header.events.iter().map(|event| printable(event.name.as_bytes()).into());
        self.events = fields.into_iter().zip(names).collect();
        if self.events.iter().any(|(fields, _)| fields.contains(Fields::TOD)) {
            let (start, wall_start) = header.features.clock_reference().context(
                "the recording does not tie its clock to the time of day, so it has no `tod`; record \
                 it with `perf record -k monotonic`",
            )?;
            self.printer.wall_shift = wall_start.wrapping_sub(start);
        }
        self.printer.traces = Traces::new(header);
        self.name_width = self.events.iter().map(|(_, name)| name.len()).max().unwrap_or(0);
        self.printer.register_names =
            registers::names(header.features.text(Feature::ARCH).unwrap_or(std::env::consts::ARCH));
        Ok(())
    }

    #[inline]
    fn flush_if_full(&mut self) -> Result<()> {
        if self.printer.line.0.len() >= FLUSH_BYTES {
            self.out.write_all(&self.printer.line.0)?;
            self.printer.line.0.clear();
        }
        Ok(())
    }

    /// Returns `None` for a record that is not printed.
    fn print_record(
        &mut self,
        header: &Header,
        machine: &mut Machine,
        record: Record,
    ) -> Option<()> {
        let text = side_band::describe(record)?;
        let options = self.printer.options;
        let trailer = if record.kind().is_kernel() { header.events.trailer(record) } else { None };
        if let Some((_, trailer)) = trailer
            && let Some(ranges) = &options.selection
            && !ranges.contains(trailer.time)
        {
            return None;
        }
        if options.json {
            self.printer
                .line
                .text(
                    &json!({ "time": trailer.map(|(_, it)| it.time), "record": text }).to_string(),
                )
                .text("\n");
            return Some(());
        }
        if let Some((event, trailer)) = trailer {
            // Side-band records belong to a dummy event. Print them with the first event's fields.
            let event = if header.events[event].attr.is_dummy() { 0 } else { event };
            let has_stack =
                header.events[event].attr.samples(SampleType::CALLCHAIN) && !options.hide_stacks;
            let (pid, tid) = match SideBand::parse(record) {
                Some(SideBand::Comm(comm)) => (comm.pid, comm.tid),
                Some(SideBand::Fork(task) | SideBand::Exit(task)) => (task.pid, task.tid),
                Some(SideBand::Mmap(map)) => (map.pid, map.tid),
                _ => (trailer.pid, trailer.tid),
            };
            let thread = machine.view(pid, tid);
            let prefix = LinePrefix {
                comm: thread.machine.comm(thread.comm),
                trailer,
                mode: Mode::from_misc(record.misc()),
            };
            self.printer.write_prefix(&prefix, self.events[event].0, has_stack);
        }
        self.printer.line.text(&text).text("\n");
        Some(())
    }
}

impl<W: Write> Consumer for Script<'_, W> {
    fn wants_stacks(&self, _event: usize) -> bool {
        !self.printer.options.hide_stacks
    }

    #[inline]
    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        self.prepare_events(header)?;
        let (fields, name) = &self.events[sample.event];
        let details =
            fields.intersects(Fields::DETAILS).then(|| sample.details().unwrap_or_default());
        let thread = machine.view(sample.pid, sample.tid);
        let Options { comms, tasks, .. } = self.printer.options;
        let is_named = |name: &String| *name == printable(thread.machine.comm(thread.comm));
        if !(tasks.includes(sample.pid, sample.tid)
            && (comms.is_empty() || comms.iter().any(is_named)))
        {
            return Ok(());
        }
        if fields.contains(Fields::SYM) {
            self.unsymbolized.count(&thread, sample);
        }
        let printed = PrintableSample {
            sample,
            details: details.as_ref(),
            thread: &thread,
            labels: &header.labels,
            fields: *fields,
            name,
            name_width: self.name_width,
        };
        if self.printer.options.json {
            let value = self.printer.sample_json(&printed);
            self.printer.line.text(&value.to_string()).text("\n");
        } else {
            self.printer.sample_text(&printed);
        }
        self.flush_if_full()
    }

    fn record(&mut self, header: &Header, machine: &mut Machine, record: Record) -> Result<()> {
        if self.printer.options.records.contains(&record.kind()) {
            self.prepare_events(header)?;
            self.print_record(header, machine, record);
        }
        self.flush_if_full()
    }
}
