//! The window's records between two times, and their replay through a pipeline.
//!
//! A service's profile is the same replay, without the samples of other cgroups.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::Mark;
use super::segment::{Segment, batch_arrival};
use super::services::ServiceSelection;
use crate::format::ledger::Ledger;
use crate::format::note::Note;
use crate::format::record::{Kind, Record};
use crate::format::sample::Sample;
use crate::format::{Header, Tid, Visitor};
use crate::pipeline::{Consumer, Pipeline};

/// The counts of filtered and lost samples arrive up to this long after them.
const COUNT_DELAY_NS: u64 = 250_000_000;

/// Where an interval starts.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    /// With the first batch that arrived after the mark.
    After(Mark),
    /// At a time. Samples are chosen by their timestamps, and the counts of filtered and lost
    /// samples by their arrival.
    At(u64),
}

impl Start {
    pub fn time(self) -> u64 {
        match self {
            Self::After(Mark { time, .. }) | Self::At(time) => time,
        }
    }

    pub(super) fn arrival(self) -> u64 {
        match self {
            Self::After(Mark { arrival, .. }) | Self::At(arrival) => arrival,
        }
    }
}

/// The blocks that were in use at a mark.
pub struct Listing(pub(super) Arc<Segment>);

pub struct Interval {
    /// Never empty. The last segment may lie after `end`, and then contributes only late names.
    segments: Vec<Arc<Segment>>,
    start: Start,
    end: Mark,
    /// See [`Self::cut_at`].
    cut: Option<u64>,
    /// Samples outside the selection are skipped, and are not counted in the ledger.
    selection: Option<ServiceSelection>,
    /// See `Contents::ledger`.
    pub whole_ledger: Ledger,
    /// A listing, and the time after which its blocks must have been allocated.
    heap: Option<(Listing, u64)>,
}

/// What a replay remembers from one sample to the next.
#[derive(Default)]
struct Seen {
    /// By cgroup id: whether the selection includes that cgroup.
    selected_cgroups: HashMap<u64, bool>,
    /// The threads whose waits have a preview at the end of the interval.
    previewed: HashSet<Tid>,
}

fn parse_sample<'a>(header: &'a Header, record: Record<'a>) -> Option<Sample<'a>> {
    let event = header.events.of_sample(record).filter(|_| record.kind() == Kind::SAMPLE)?;
    Sample::parse(record, &header.events[event].attr, event)
}

impl Interval {
    pub(super) fn new(
        segments: Vec<Arc<Segment>>,
        start: Start,
        end: Mark,
        selection: Option<ServiceSelection>,
        whole_ledger: Ledger,
    ) -> Self {
        Self { segments, start, end, cut: None, selection, whole_ledger, heap: None }
    }

    /// Adds the samples of `heap`: all of the listing's, or only those from within the interval.
    pub fn add_heap(&mut self, listing: Listing, is_whole: bool) {
        self.heap = Some((listing, if is_whole { 0 } else { self.start.time() }));
    }

    /// Ends the interval at a time before its mark. The records up to the mark are still read, since a wait
    /// that was going on at that time comes only when it ends.
    pub fn cut_at(&mut self, time: u64) {
        self.cut = Some(time);
    }

    pub fn selection(&self) -> Option<&ServiceSelection> {
        self.selection.as_ref()
    }

    pub fn header(&self) -> &Header {
        &self.segments[0].header
    }

    /// The times that the interval covers. It starts later than was asked for if the window does
    /// not reach back that far.
    pub fn times(&self) -> Range<u64> {
        let end = self.cut.unwrap_or(self.end.time);
        self.start.time().min(end)..end
    }

    /// Sends the records through `pipeline`, whose machine must come from `Machine::of_excerpts`.
    /// `check_limits` is called before each batch, and ends the replay by failing. Returns the
    /// ledger of the interval, without the effect of the pipeline's own filters.
    pub fn replay<C: Consumer>(
        &self,
        pipeline: &mut Pipeline<C>,
        mut check_limits: impl FnMut() -> Result<()>,
    ) -> Result<Ledger> {
        // Most services are idle, and their profiles need only the ledger.
        let has_samples = self.may_have_samples();
        if has_samples {
            for segment in &self.segments {
                check_limits()?;
                Record::all(&segment.names()?)
                    .for_each(|record| pipeline.machine.observe(&segment.header, record));
            }
        }
        let mut ledger = Ledger::default();
        let events = &self.header().events;
        Record::all(&self.segments[0].opening).for_each(|record| ledger.observe(record, events));
        let mut has_started = false;
        let mut has_ended = false;
        let counts_end = self.cut.map(|cut| cut + COUNT_DELAY_NS).filter(|&it| it < self.end.time);
        let mut seen = Seen::default();
        'segments: for segment in &self.segments {
            let header = &segment.header;
            for record in Record::all(&segment.records()?) {
                if let Some(arrival) = batch_arrival(record) {
                    if arrival > self.end.arrival {
                        break 'segments;
                    }
                    check_limits()?;
                    has_ended = counts_end.is_some_and(|end| arrival > end);
                    if !has_started && arrival > self.start.arrival() {
                        has_started = true;
                        ledger.forget_filter_changes(events);
                    }
                } else if record.kind() == Kind::SAMPLE {
                    if has_started && has_samples {
                        self.replay_sample(header, record, &mut ledger, &mut seen, pipeline)?;
                    }
                } else if has_ended {
                    if has_samples && !Ledger::is_changed_by(record) {
                        pipeline.record(header, record)?;
                    }
                } else {
                    // Before the start, only filter changes and the machine's state matter.
                    if has_started || matches!(Note::parse(record), Some(Note::FilterChange { .. }))
                    {
                        ledger.observe(record, events);
                    }
                    if has_samples && (has_started || !Ledger::is_changed_by(record)) {
                        pipeline.record(header, record)?;
                    }
                }
            }
        }
        self.replay_heap(&mut ledger, &mut seen, pipeline, check_limits)?;
        if !has_started {
            ledger.forget_filter_changes(events);
        }
        // Counts arrive only at marks, and are of the whole target.
        if self.selection.is_some() || matches!(self.start, Start::At(_)) {
            ledger.forget_counts();
        }
        ledger.is_excerpt = true;
        Ok(ledger)
    }

    fn replay_heap<C: Consumer>(
        &self,
        ledger: &mut Ledger,
        seen: &mut Seen,
        pipeline: &mut Pipeline<C>,
        mut check_limits: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let Some((Listing(listing), after)) = &self.heap else { return Ok(()) };
        // A free that was lost at any time can have left a block in the listing.
        ledger.heap = self.whole_ledger.heap.clone();
        let header = &listing.header;
        Record::all(&listing.names()?).for_each(|record| pipeline.machine.observe(header, record));
        for record in Record::all(&listing.records()?) {
            check_limits()?;
            match parse_sample(header, record) {
                Some(sample)
                    if sample.time <= *after || self.cut.is_some_and(|cut| sample.time > cut) => {}
                Some(sample) => self.send(header, &sample, ledger, seen, pipeline)?,
                None => pipeline.record(header, record)?,
            }
        }
        Ok(())
    }

    fn may_have_samples(&self) -> bool {
        let Some(ServiceSelection::Service { key, .. }) = &self.selection else { return true };
        self.segments.iter().any(|segment| segment.has_samples_of(key))
    }

    /// Sends a sample to the pipeline, unless it is before the start or outside the selection.
    fn replay_sample<C: Consumer>(
        &self,
        header: &Header,
        record: Record,
        ledger: &mut Ledger,
        seen: &mut Seen,
        pipeline: &mut Pipeline<C>,
    ) -> Result<()> {
        let Some(mut sample) = parse_sample(header, record) else { return Ok(()) };
        if matches!(self.start, Start::At(start) if sample.time <= start) {
            return Ok(());
        }
        if sample.is_interval() {
            if sample.is_preview() && sample.time != self.end.time {
                return Ok(());
            }
            // Only the time since the start counts, and none that a preview has covered.
            let is_previewed = seen.previewed.contains(&sample.tid) && sample.time > self.end.time;
            let from = if is_previewed { self.end.time } else { self.start.time() };
            sample.period = sample.period.min(sample.time.saturating_sub(from));
            if sample.period == 0 {
                return Ok(());
            }
            seen.previewed.extend(sample.is_preview().then_some(sample.tid));
        }
        if let Some(cut) = self.cut.filter(|&cut| sample.time > cut) {
            if sample.start() >= cut {
                return Ok(());
            }
            (sample.period, sample.time) = (cut - sample.start(), cut);
        }
        self.send(header, &sample, ledger, seen, pipeline)
    }

    fn send<C: Consumer>(
        &self,
        header: &Header,
        sample: &Sample,
        ledger: &mut Ledger,
        seen: &mut Seen,
        pipeline: &mut Pipeline<C>,
    ) -> Result<()> {
        if let Some(selection) = &self.selection {
            let id = sample.details().map_or(0, |details| details.cgroup);
            let look_up = || selection.includes(pipeline.machine.cgroups.path(id));
            if !*seen.selected_cgroups.entry(id).or_insert_with(look_up) {
                return Ok(());
            }
        }
        ledger.keep(sample.event, sample.count(), sample.period, sample.marks);
        pipeline.sample(header, sample)
    }
}
