//! The event that a picture or an export shows, and the caption that says what is in it.

use recorder_common::waits::State;

use crate::format::calls::Call;
use crate::format::event_kind::{EventKind, SampleRole, Unit};
use crate::format::event_name::WALL;
use crate::format::events::Event;
use crate::format::heap::HeapHistory;
use crate::format::ledger::{Ledger, Tally, sum};
use crate::format::sample::Sample;
use crate::format::{Header, Summary};
use crate::pipeline::Selection;
use crate::text::{byte_size, counted, first_few, printable, seconds, short_time};
use crate::views::times::timestamp;
use crate::views::{calls, heap, ledger, waits};

/// The samples that a view got. The ledger has those of the whole recording.
#[derive(Clone, Copy, Default)]
pub struct Drawn {
    samples: u64,
    undecided: u64,
    /// For each [`State`].
    periods: [u64; State::ALL.len()],
}

impl Drawn {
    #[inline]
    pub fn add(&mut self, sample: &Sample) {
        self.samples += sample.count();
        self.undecided += sample.marks.undecided.map_or(0, |_| sample.count());
        let period = &mut self.periods[sample.state() as usize];
        *period = period.saturating_add(sample.period);
    }
}

/// The part of a recording that `--time` or `--call` selects.
pub struct Excerpt {
    pub selection: Selection,
    /// The rank of `--call`.
    pub call: Option<u32>,
    /// The ledger before a view's filter, which sees only the excerpt.
    recorded: Box<Ledger>,
}

impl Excerpt {
    pub fn new(selection: Selection, call: Option<u32>, summary: &Summary) -> Self {
        Self { selection, call, recorded: Box::new(summary.ledger.clone()) }
    }

    pub fn text(&self) -> String {
        let ranges = self.selection.ranges();
        if let Some((rank, tid)) = self.call.zip(self.selection.thread()) {
            let length = short_time(ranges[0].end() - ranges[0].start());
            return format!("in call {rank} ({length}, thread {})", tid.0);
        }
        first_few(ranges.iter().map(|range| match (*range.start(), *range.end()) {
            (0, u64::MAX) => "at any time".into(),
            (0, end) => format!("up to {} s", timestamp(end)),
            (start, u64::MAX) => format!("from {} s on", timestamp(start)),
            (start, end) => format!("from {} to {} s", timestamp(start), timestamp(end)),
        }))
    }

    /// The start and the length of what it has of a recording with this `length`, which has samples from
    /// `first` to `last`. An open end is that of the samples.
    fn extent(&self, (first, last): (u64, u64), length: u64) -> (u64, u64) {
        let start = match *self.selection.ranges()[0].start() {
            0 => first,
            start => start.max(last.saturating_sub(length).min(first)),
        };
        let end = match self.selection.end() {
            u64::MAX => last,
            end => end.min(first.saturating_add(length).max(last)),
        };
        let clipped = self.selection.clip(end, end.saturating_sub(start));
        (start.max(first), clipped.map_or(0, |(_, selected)| selected.min(length)))
    }
}

/// The exported event, with what the ledger says about it.
pub struct ChosenEvent {
    pub event: Event,
    pub tally: Tally,
    indexes: Vec<usize>,
    drawn: Drawn,
    /// With the event's tally in [`Excerpt::recorded`].
    pub excerpt: Option<(Excerpt, Tally)>,
    /// When the time that is shown begins, and how long it is.
    pub extent: (u64, u64),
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
    /// See [`ledger::warnings`].
    pub warnings: Vec<String>,
}

impl ChosenEvent {
    pub(super) fn new(header: &Header, ledger: &Ledger, indexes: Vec<usize>, drawn: Drawn) -> Self {
        let (event, tally) = ledger::merged(header, ledger, &indexes);
        let is_heap = event.attr.event_kind() == EventKind::Heap;
        let heap = header.events.of_kind(EventKind::Heap);
        Self {
            excerpt: None,
            extent: (0, 0),
            has_waits: header.events.waits().is_some_and(|waits| indexes.contains(&waits)),
            gaps: ledger::gaps(&tally, ledger),
            call_restriction: calls::call_restriction(ledger),
            slow_calls: ledger.calls.as_ref().map_or(Vec::new(), |calls| calls.ranked()),
            heap: heap.filter(|_| event.attr.role() == SampleRole::Memory),
            resident: heap::resident(ledger).filter(|_| is_heap),
            heap_history: ledger.heap_history.clone().filter(|_| is_heap),
            warnings: ledger::warnings(header, ledger),
            event,
            tally,
            indexes,
            drawn,
        }
    }

    /// An event about which the ledger says nothing.
    #[cfg(test)]
    pub fn plain() -> Self {
        let header = crate::synthetic::Script::default().header;
        Self::new(&header, &Ledger::default(), vec![0], Drawn::default())
    }

    /// Notes what part of a file is shown.
    pub fn set_extent(&mut self, header: &Header, summary: &Summary, excerpt: Option<Excerpt>) {
        let (first, last) = summary.span.unwrap_or_default();
        // A flight recorder has sampled for longer than its snapshot shows.
        let sampled_ns = if self.tally.overwritten > 0 { 0 } else { summary.ledger.sampled_ns };
        let length = if sampled_ns > 0 { sampled_ns } else { last.saturating_sub(first) };
        self.extent =
            excerpt.as_ref().map_or((first, length), |it| it.extent((first, last), length));
        let recorded = |it: &Excerpt| ledger::merged(header, &it.recorded, &self.indexes).1;
        self.excerpt = excerpt.map(|excerpt| {
            let tally = recorded(&excerpt);
            (excerpt, tally)
        });
    }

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

    /// How the drawn time divides among running, being blocked and being preempted.
    fn states(&self) -> String {
        let [running, sleeping, io, preempted] = self.drawn.periods;
        let running = self.is_wall().then(|| format!("{} running, ", seconds(running)));
        let [blocked, preempted] = [sum([sleeping, io]), preempted].map(seconds);
        format!("{}{blocked} blocked, {preempted} preempted", running.unwrap_or_default())
    }

    /// One line with the event's name, its filter and the counts of drawn and missing samples.
    pub fn caption(&self) -> String {
        let mut parts = match &self.excerpt {
            Some((excerpt, recorded)) => self.figures_of_excerpt(excerpt, recorded),
            None => self.figures_of_whole(),
        };
        parts.extend(self.resident.clone());
        parts.extend(
            (!self.gaps.is_empty()).then(|| format!("not counted: {}", self.gaps.join(", "))),
        );
        let is_of_one_call = self.excerpt.as_ref().is_some_and(|(it, _)| it.call.is_some());
        let restriction = self.call_restriction.clone().filter(|_| !is_of_one_call);
        let filter = ledger::filter_text(&self.tally).map(|text| format!("filter {text}"));
        let choices = Vec::from_iter(restriction.into_iter().chain(filter));
        parts.push(if choices.is_empty() { "no filter".into() } else { choices.join("; ") });
        printable(format!("{}: {}", self.event.name, parts.join("; ")).as_bytes()).into()
    }

    fn figures_of_whole(&self) -> Vec<String> {
        let tally = &self.tally;
        let undecided = [
            (sum(tally.undecided_kept), "of the kept undecided"),
            (sum(tally.undecided_dropped), "of the filtered undecided"),
        ];
        let kept = counted(tally.kept, "sample", "samples");
        let mut parts = vec![format!("{kept} kept, {}{}", missing(tally), unless_zero(undecided))];
        if self.has_waits {
            parts.extend([waits::times(tally), format!("of the kept, {}", self.states())]);
        } else if self.event.attr.unit() == Unit::Bytes {
            parts.push(heap::bytes(&self.event, tally));
        }
        parts
    }

    /// A ledger does not say when samples were lost, or filtered while recording.
    fn figures_of_excerpt(&self, excerpt: &Excerpt, recorded: &Tally) -> Vec<String> {
        let Self { tally, drawn, .. } = self;
        // The page also gets the blocks that were freed, and the ledger has just those in use.
        let is_heap = self.event.attr.event_kind() == EventKind::Heap;
        let samples =
            counted(if is_heap { tally.kept } else { drawn.samples }, "sample", "samples");
        let dropped = |tally: &Tally| sum(tally.undecided_dropped);
        let others = unless_zero([
            (
                if is_heap { sum(tally.undecided_kept) } else { drawn.undecided },
                "of them undecided",
            ),
            (tally.filtered.saturating_sub(recorded.filtered), "more filtered"),
            (dropped(tally).saturating_sub(dropped(recorded)), "of those undecided"),
        ]);
        let amount = match self.event.attr.unit() {
            _ if self.has_waits => Some(self.states()),
            Unit::Bytes if is_heap => Some(format!("{} in use", byte_size(tally.kept_period))),
            Unit::Bytes => Some(format!("{} allocated", byte_size(sum(drawn.periods)))),
            _ => None,
        };
        let of_file = format!("in all of the file, {}", missing(recorded));
        [format!("{samples} {}{others}", excerpt.text())]
            .into_iter()
            .chain(amount)
            .chain([of_file])
            .collect()
    }
}

/// The counts of the samples that a recording lacks.
fn missing(tally: &Tally) -> String {
    let rare = [(tally.sampled_out, "short waits sampled out"), (tally.overwritten, "overwritten")];
    format!("{} filtered, {} lost{}", tally.filtered, tally.lost, unless_zero(rare))
}

fn unless_zero<const N: usize>(counts: [(u64, &str); N]) -> String {
    counts.iter().filter(|it| it.0 > 0).map(|(count, what)| format!(", {count} {what}")).collect()
}
