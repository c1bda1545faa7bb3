//! What a window had between two moments, to be sent through a pipeline.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;

use super::Mark;
use super::segment::{Segment, arrival_in};
use super::services::Selection;
use crate::format::ledger::Ledger;
use crate::format::note::Note;
use crate::format::record::{Kind, Record};
use crate::format::sample::Sample;
use crate::format::{Header, Visitor};
use crate::pipeline::{Consumer, Pipeline};

#[derive(Clone, Copy, Debug)]
pub enum Start {
    After(Mark),
    /// Samples go by their own times, and drops and losses by when they were counted.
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

pub struct Stretch {
    /// At least one. The last may lie after the end, and have only names to add.
    segments: Vec<Arc<Segment>>,
    start: Start,
    end: Mark,
    /// The samples outside it are passed over, and are not in the ledger.
    selection: Option<Selection>,
}

impl Stretch {
    pub(super) fn new(
        segments: Vec<Arc<Segment>>,
        start: Start,
        end: Mark,
        selection: Option<Selection>,
    ) -> Self {
        Self { segments, start, end, selection }
    }

    pub fn selection(&self) -> Option<&Selection> {
        self.selection.as_ref()
    }

    pub fn header(&self) -> &Header {
        &self.segments[0].header
    }

    /// They start later than was asked for if the window does.
    pub fn times(&self) -> Range<u64> {
        self.start.time().min(self.end.time)..self.end.time
    }

    /// Its machine must be one for excerpts. `may_go_on` is asked before each batch. Returns the
    /// ledger as it was before the pipeline.
    pub fn replay<C: Consumer>(
        &self,
        pipeline: &mut Pipeline<C>,
        mut may_go_on: impl FnMut() -> Result<()>,
    ) -> Result<Ledger> {
        // Most services are idle, and their profiles need only the ledger.
        let has_samples = self.may_have_samples();
        if has_samples {
            for segment in &self.segments {
                may_go_on()?;
                Record::all(&segment.names()?)
                    .for_each(|record| pipeline.machine.observe(&segment.header, record));
            }
        }
        let (mut ledger, events) = (Ledger::default(), &self.header().events);
        Record::all(&self.segments[0].opening).for_each(|record| ledger.observe(record, events));
        let mut has_started = false;
        let mut selected_cgroups = HashMap::default();
        'segments: for segment in &self.segments {
            let header = &segment.header;
            for record in Record::all(&segment.records()?) {
                if let Some(arrival) = arrival_in(record) {
                    if arrival > self.end.arrival {
                        break 'segments;
                    }
                    may_go_on()?;
                    if !has_started && arrival > self.start.arrival() {
                        has_started = true;
                        ledger.forget_filter_changes(events);
                    }
                } else if record.kind() == Kind::SAMPLE {
                    if has_started && has_samples {
                        self.take_sample(
                            header,
                            record,
                            &mut ledger,
                            &mut selected_cgroups,
                            pipeline,
                        )?;
                    }
                } else {
                    // From before the start, only the filter and the machine's state matter.
                    if has_started || matches!(Note::parse(record), Some(Note::FilterChange { .. }))
                    {
                        ledger.observe(record, events);
                    }
                    if has_samples && (has_started || !Ledger::is_told_by(record)) {
                        pipeline.record(header, record)?;
                    }
                }
            }
        }
        if !has_started {
            ledger.forget_filter_changes(events);
        }
        ledger.is_excerpt = true;
        Ok(ledger)
    }

    fn may_have_samples(&self) -> bool {
        let Some(Selection::Service { key, .. }) = &self.selection else { return true };
        self.segments.iter().any(|segment| segment.has_samples_of(key))
    }

    fn take_sample<C: Consumer>(
        &self,
        header: &Header,
        record: Record,
        ledger: &mut Ledger,
        selected_cgroups: &mut HashMap<u64, bool>,
        pipeline: &mut Pipeline<C>,
    ) -> Result<()> {
        let parse = |event: usize| Sample::parse(record, &header.events[event].attr, event);
        let Some(mut sample) = header.events.of_sample(record).and_then(parse) else {
            return Ok(());
        };
        match self.start {
            Start::At(start) if sample.time <= start => return Ok(()),
            Start::At(start) if sample.is_interval() => {
                sample.period = sample.period.min(sample.time - start);
            }
            _ => {}
        }
        if let Some(selection) = &self.selection {
            let id = sample.details().map_or(0, |details| details.cgroup);
            let look_up = || selection.includes(pipeline.machine.cgroups.path(id));
            if !*selected_cgroups.entry(id).or_insert_with(look_up) {
                return Ok(());
            }
        }
        ledger.keep(sample.event, sample.count(), sample.period, sample.marks);
        pipeline.sample(header, &sample)
    }
}
