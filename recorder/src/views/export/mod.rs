//! `export`: one event of a recording, in the formats that other tools read.

mod firefox;
pub mod flame;
mod folded;
pub mod html;
mod markers;
mod pprof;
mod title;
mod tree;

use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::ensure;
use anyhow::{Result, bail};
use flate2::Compression;
use flate2::write::GzEncoder;

pub use firefox::Timeline;
pub use folded::write_folded;
pub use pprof::{Limits, PprofOptions, write_pprof};
pub use title::title;

use super::heap;
use super::{calls, ledger, waits};
use crate::format::Header;
use crate::format::calls::Call;
use crate::format::event_kind::EventKind;
use crate::format::event_kind::{SampleRole, Unit};
use crate::format::event_name::HEAP;
use crate::format::event_name::{WALL, split_core_pmu};
use crate::format::events::Event;
use crate::format::heap::HeapHistory;
use crate::format::ledger::{Ledger, Tally, sum};
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::machine::Machine;
use crate::pipeline::Consumer;
use crate::pipeline::heap::Lifetime;
use crate::text::{counted, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// A line for each stack: .folded, .txt
    Folded,
    /// An interactive flame graph: .svg
    Svg,
    /// A heat map of time above a flame graph, in one page: .html
    Html,
    /// For pprof, Pyroscope and Parca: .pb.gz, .pprof
    Pprof,
    /// For the Firefox Profiler: .json, .json.gz
    Firefox,
}

impl Format {
    pub fn of_name(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        Some(match name.trim_end_matches(".gz").rsplit_once('.')?.1 {
            "folded" | "collapsed" | "txt" => Self::Folded,
            "svg" => Self::Svg,
            "html" | "htm" => Self::Html,
            "pb" | "pprof" | "prof" => Self::Pprof,
            "json" => Self::Firefox,
            _ => return None,
        })
    }
}

/// Calls `write` with a buffered writer for `out`, which gzips the data if `compressed` is set.
pub fn write_to(
    out: impl Write,
    compressed: bool,
    write: impl FnOnce(&mut BufWriter<&mut dyn Write>) -> Result<()>,
) -> Result<()> {
    let buffered = |inner: &mut dyn Write| {
        let mut out = BufWriter::with_capacity(1 << 18, inner);
        write(&mut out).and_then(|()| Ok(out.flush()?))
    };
    let mut out = out;
    if compressed {
        let mut gzip = GzEncoder::new(&mut out, Compression::fast());
        buffered(&mut gzip)?;
        gzip.finish()?;
        Ok(out.flush()?)
    } else {
        buffered(&mut out)
    }
}

/// A consumer that forwards only one event's samples to `inner`: the event called `name`, or by
/// default both events of `--wall`, or else the first event, for which `heap` stands if that is `alloc`.
pub struct OneEvent<'a, V> {
    name: Option<&'a str>,
    /// The selected events. There are several for `--wall`, or if each type of core has its own
    /// copy of the event and `name` does not pick one copy.
    indexes: Vec<usize>,
    passes: Passes,
    inner: V,
}

/// Which samples a [`OneEvent`] forwards besides the chosen event's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Passes {
    NoOthers,
    /// With either of `alloc` and `heap`, the other.
    BothOfMemory,
    All,
}

/// The exported event, with what the ledger says about it.
pub struct ChosenEvent {
    pub event: Event,
    pub tally: Tally,
    pub has_waits: bool,
    /// See [`ledger::gaps`].
    pub gaps: Vec<&'static str>,
    /// See [`calls::call_restriction`].
    pub call_restriction: Option<String>,
    /// Sorted slowest first.
    pub slow_calls: Vec<Call>,
    /// The index of `heap`, if the event is that or `alloc`.
    pub heap: Option<usize>,
    /// See [`heap::resident`], for `heap` only.
    pub resident: Option<String>,
    pub heap_history: Option<Box<HeapHistory>>,
}

#[cfg(test)]
impl ChosenEvent {
    /// An event about which the ledger says nothing.
    pub fn plain() -> Self {
        Self {
            event: crate::synthetic::Script::default().header.events[0].clone(),
            tally: Default::default(),
            has_waits: false,
            gaps: Vec::new(),
            call_restriction: None,
            slow_calls: Vec::new(),
            heap: None,
            resident: None,
            heap_history: None,
        }
    }
}

/// The user's options for a flame graph.
pub struct FlameGraphOptions {
    pub title: String,
    /// Whether stacks are merged starting from the leaf instead of the root.
    pub is_reversed: bool,
}

/// The indexes of the events that `name` selects. See [`OneEvent`].
pub fn choose_events(header: &Header, name: Option<&str>) -> Result<Vec<usize>> {
    if let Some(both) = header.events.wall()
        && name.is_none_or(|name| name == WALL)
    {
        return Ok(both.into());
    }
    if let Some(heap) = header.events.of_kind(EventKind::Heap)
        && name.is_none()
        && header.events.of_kind(EventKind::Alloc) == Some(0)
    {
        return Ok(vec![heap]);
    }
    let sampled = || header.events.iter().enumerate().filter(|(_, event)| !event.attr.is_dummy());
    let fits = |known: &str, is_exact: bool| {
        let plain =
            if is_exact { Some(known) } else { known.rsplit_once(':').map(|parts| parts.0) };
        name.is_none() || plain == name
    };
    for is_exact in [true, false] {
        for (index, event) in sampled() {
            let of_any_core = split_core_pmu(&event.name).map(|parts| parts.1);
            if fits(of_any_core.as_deref().unwrap_or(&event.name), is_exact) {
                return Ok(header.events.siblings(index).collect());
            } else if fits(&event.name, is_exact) {
                return Ok(vec![index]);
            }
        }
    }
    let names: Vec<_> = sampled().map(|(_, event)| event.name.as_str()).collect();
    ensure!(
        name != Some(HEAP) || header.events.of_kind(EventKind::Alloc).is_none(),
        "the recording has allocations but not their frees; record with --heap, or give --event alloc"
    );
    bail!(
        "the recording has no event `{}`; give --event one of {}",
        name.unwrap_or_default(),
        names.join(", ")
    )
}

impl<'a, V> OneEvent<'a, V> {
    pub fn new(name: Option<&'a str>, inner: V) -> Self {
        Self { name, indexes: Vec::new(), passes: Passes::NoOthers, inner }
    }

    /// For a view that shows every event unless one is named.
    pub fn or_all(name: Option<&'a str>, inner: V) -> Self {
        Self {
            passes: if name.is_none() { Passes::All } else { Passes::NoOthers },
            ..Self::new(name, inner)
        }
    }

    /// For pprof, where one profile has both `alloc` and `heap`.
    pub fn with_both_of_memory(self) -> Self {
        Self { passes: Passes::BothOfMemory, ..self }
    }

    /// The inner consumer. Fails if the recording lacks the event.
    pub fn into_inner(self, header: &Header) -> Result<V> {
        if self.passes == Passes::All { Ok(self.inner) } else { Ok(self.finish(header)?.1) }
    }

    #[inline]
    fn indexes(&mut self, header: &Header) -> Result<&[usize]> {
        if self.indexes.is_empty() {
            self.indexes = choose_events(header, self.name)?;
        }
        Ok(&self.indexes)
    }

    /// Returns the events that were selected, and the inner consumer.
    pub fn finish(mut self, header: &Header) -> Result<(EventChoice, V)> {
        Ok((
            EventChoice { indexes: self.indexes(header)?.into(), is_by_name: self.name.is_some() },
            self.inner,
        ))
    }
}

/// The events that a [`OneEvent`] selected.
pub struct EventChoice {
    indexes: Vec<usize>,
    /// Whether the user named the event.
    is_by_name: bool,
}

impl EventChoice {
    /// Like [`Self::describe`], but fails if there are no samples to show. Also tells the user
    /// which other events have samples.
    pub fn check(self, header: &Header, ledger: &Ledger, has_samples: bool) -> Result<ChosenEvent> {
        let others = ledger::sampled_events(header, ledger).filter(|(other, event, tally)| {
            !self.indexes.contains(other)
                && tally.kept > 0
                && event.attr.role() != SampleRole::Cause
        });
        let others: Vec<_> = others.map(|(_, event, _)| event.name.as_str()).collect();
        let chosen = self.describe(header, ledger);
        let event = &chosen.event;
        match (has_samples, others.is_empty()) {
            (false, true) => bail!("{}", super::report::why_empty(header, ledger)),
            (false, false) if event.attr.event_kind() == EventKind::Heap => {
                bail!("{}", heap::why_empty(ledger))
            }
            (false, false) => bail!(
                "no sample of {} is selected; give --event one of {}",
                event.name,
                others.join(", ")
            ),
            (true, false) if !self.is_by_name => {
                log::info!("showing {}; --event chooses {}", event.name, others.join(" or "));
            }
            _ => {}
        }
        Ok(chosen)
    }

    pub fn describe(&self, header: &Header, ledger: &Ledger) -> ChosenEvent {
        let (event, tally) = ledger::merged(header, ledger, &self.indexes);
        let has_waits = header.events.waits().is_some_and(|waits| self.indexes.contains(&waits));
        let slow_calls = ledger.calls.as_ref().map_or(Vec::new(), |calls| calls.ranked());
        let is_heap = event.attr.event_kind() == EventKind::Heap;
        let heap = header
            .events
            .of_kind(EventKind::Heap)
            .filter(|_| event.attr.role() == SampleRole::Memory);
        ChosenEvent {
            gaps: ledger::gaps(&tally, ledger),
            heap,
            resident: heap::resident(ledger).filter(|_| is_heap),
            heap_history: ledger.heap_history.clone().filter(|_| is_heap),
            event,
            tally,
            has_waits,
            call_restriction: calls::call_restriction(ledger),
            slow_calls,
        }
    }
}

impl<V: Consumer> Consumer for OneEvent<'_, V> {
    fn wants_stacks(&self, event: usize) -> bool {
        self.inner.wants_stacks(event)
    }

    #[inline]
    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        let is_of_memory = |event: usize| header.events[event].attr.role() == SampleRole::Memory;
        if self.passes == Passes::All
            || self.indexes(header)?.contains(&sample.event)
            || self.passes == Passes::BothOfMemory
                && is_of_memory(sample.event)
                && is_of_memory(self.indexes[0])
        {
            self.inner.sample(header, machine, sample)
        } else {
            Ok(())
        }
    }

    fn draws_wakers(&self) -> bool {
        self.inner.draws_wakers()
    }

    fn takes_late_waits(&self) -> bool {
        self.inner.takes_late_waits()
    }

    fn draws_freed_blocks(&self) -> bool {
        self.inner.draws_freed_blocks()
    }

    fn block_lasts(&mut self, lifetime: Lifetime) {
        self.inner.block_lasts(lifetime);
    }

    fn woken_by(&mut self, machine: &mut Machine, waker: &Sample) {
        self.inner.woken_by(machine, waker);
    }

    fn record(&mut self, header: &Header, machine: &mut Machine, record: Record) -> Result<()> {
        self.inner.record(header, machine, record)
    }

    fn mappings_changed(&mut self) {
        self.inner.mappings_changed();
    }
}

impl ChosenEvent {
    pub fn is_wall(&self) -> bool {
        self.has_waits && self.event.name == WALL
    }

    /// The unit of the event's period.
    pub fn unit(&self) -> &'static str {
        match self.event.attr.unit() {
            Unit::Nanoseconds => "ns",
            Unit::Bytes => "bytes",
            Unit::Occurrences => "events",
        }
    }

    /// One line with the event's name, its filter and the counts of kept and missing samples.
    pub fn caption(&self) -> String {
        let Tally { kept, filtered, lost, overwritten, .. } = self.tally;
        let others = [
            (self.tally.sampled_out, "short waits sampled out"),
            (overwritten, "overwritten"),
            (sum(self.tally.undecided_kept), "of the kept undecided"),
            (sum(self.tally.undecided_dropped), "of the filtered undecided"),
        ];
        let others = others.iter().filter(|(count, _)| *count > 0);
        let others: String = others.map(|(count, what)| format!(", {count} {what}")).collect();
        let filter = ledger::filter_text(&self.tally).map(|text| format!("filter {text}"));
        let choices = Vec::from_iter(self.call_restriction.clone().into_iter().chain(filter));
        let filter = if choices.is_empty() { "no filter".into() } else { choices.join("; ") };
        let times = if self.has_waits {
            format!("; {}", waits::times(&self.tally))
        } else if self.event.attr.unit() == Unit::Bytes {
            let parts =
                [heap::bytes(&self.event, &self.tally)].into_iter().chain(self.resident.clone());
            parts.map(|part| format!("; {part}")).collect()
        } else {
            String::new()
        };
        let gaps = match &self.gaps[..] {
            [] => String::new(),
            gaps => format!("; not counted: {}", gaps.join(", ")),
        };
        let text = format!(
            "{}: {} kept, {filtered} filtered, {lost} lost{others}{times}{gaps}; {filter}",
            self.event.name,
            counted(kept, "sample", "samples")
        );
        printable(text.as_bytes()).into()
    }
}
