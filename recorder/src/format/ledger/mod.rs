//! The ledger, which accounts for every sample: kept, filtered, lost or overwritten.
//!
//! It is built only from records. A recording feeds it the records that it writes, and a reader the
//! records that it reads. Both use this code, so the figures at exit and from the file agree.

mod tally;

use super::Pid;
use super::calls::CallsOfValue;
use bytes::BytesMut;

pub use tally::{Tally, TallyChanges};

use super::attr::Attr;
use super::calls::{CallFigures, Calls};
use super::event_kind::EventKind;
use super::events::Events;
use super::filter_changes::{FilterChange, FilterChanges};
use super::heap::{HeapFigures, HeapHistory, HeapNote};
use super::note::{Counter, Marks, Note, put_increment};
use super::record::{Kind, Record, misc};
use super::sample::Sample;

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    tallies: Vec<Tally>,
    /// Lost mmap, comm, fork and switch records.
    pub side_band_lost: u64,
    /// The version of recorder's format. `None` if another tool wrote the file.
    pub version: Option<u16>,
    pub finished: bool,
    /// See [`Note::Excerpt`].
    pub is_excerpt: bool,
    pub cpu_changes: u64,
    pub cgroup_changes: u64,
    pub children_left_out: u64,
    /// See [`Counter::PROBED_LATE`].
    pub probed_late: u64,
    pub unprobed: u64,
    /// See [`Counter::PROBE_PEAK`].
    pub probe_peak: u64,
    pub over_budget: u64,
    /// See [`Counter::GO_PROCESSES`].
    pub go_processes: u64,
    /// See [`Counter::SAMPLED_NS`]. 0 if the file does not say.
    pub sampled_ns: u64,
    pub calls: Option<Box<Calls>>,
    pub heap: HeapFigures,
    /// Set by a reader that has followed the heap.
    pub heap_history: Option<Box<HeapHistory>>,
    pub filter_changes: FilterChanges,
    /// The times of the first and the last report of lost samples.
    pub loss_times: Option<(u64, u64)>,
    /// For each event, the sum of the counts in its LOST records. See [`Self::close`].
    lost_record_counts: Vec<u64>,
    /// Whether perf also wrote totals of the same losses, in LOST_SAMPLES records.
    has_loss_totals: bool,
}

fn add(total: &mut u64, amount: u64) {
    *total = total.saturating_add(amount);
}

/// A saturating sum, since a file can contain any figures.
pub fn sum(figures: impl IntoIterator<Item = u64>) -> u64 {
    figures.into_iter().fold(0, u64::saturating_add)
}

/// Whether a sample must be parsed to be counted, since its header is not enough: it may be a
/// merged sample or a wait, or its stack may be at the depth limit.
#[inline]
pub fn needs_parsing(sample: Record, attr: &Attr) -> bool {
    attr.is_aggregated()
        || attr.event_kind().sums_periods()
        || sample.bytes().len() > 8 * attr.frame_limit()
}

/// The entry for an event. The list grows as needed, since a pipe may declare an event at any time.
#[inline]
pub fn entry<T: Default>(per_event: &mut Vec<T>, event: usize) -> &mut T {
    if per_event.len() <= event {
        per_event.resize_with(event + 1, T::default);
    }
    &mut per_event[event]
}

impl Ledger {
    #[inline]
    pub fn keep(&mut self, event: usize, samples: u64, period: u64, marks: Marks) {
        entry(&mut self.tallies, event).keep(samples, period, marks);
    }

    /// Counts a record that is being written. Periods are summed only for some events, since only
    /// readers need the periods of other samples.
    #[inline]
    pub fn count_written(&mut self, record: Record, events: &Events) {
        if record.kind() != Kind::SAMPLE {
            self.observe(record, events);
        } else if let Some(event) = events.of_sample(record) {
            let attr = &events[event].attr;
            if needs_parsing(record, attr)
                && let Some(sample) = Sample::parse(record, attr, event)
            {
                let period = if attr.event_kind().sums_periods() { sample.period } else { 0 };
                if !sample.is_preview() {
                    self.keep(event, sample.count(), period, sample.marks);
                }
            } else {
                self.keep(event, 1, 0, Marks::from_misc(record.misc()));
            }
        }
    }

    /// Forgets an event's kept samples, which are about to be counted anew.
    pub fn forget_kept(&mut self, event: usize) {
        entry(&mut self.tallies, event).forget_kept();
    }

    /// Applies changes to samples that this ledger has counted as kept.
    pub fn apply(&mut self, event: usize, changes: &TallyChanges) {
        entry(&mut self.tallies, event).apply(changes);
    }

    /// Counts a sample as overwritten instead of kept. It must have been counted as kept before.
    pub fn overwrite(&mut self, sample: &Sample) {
        entry(&mut self.tallies, sample.event).overwrite(sample);
    }

    /// Writes the records from which a reader rebuilds this ledger, except for its kept samples and
    /// its filters.
    pub fn put_totals(&self, events: &Events, out: &mut BytesMut) {
        let time = self.loss_times.map_or(0, |(_, last)| last);
        for (index, event) in events.iter().enumerate() {
            self.tally(index).put(index, event, time, out);
        }
        put_increment(out, 0, Counter::SIDE_BAND_LOST, self.side_band_lost);
        put_increment(out, 0, Counter::CPU_CHANGES, self.cpu_changes);
        put_increment(out, 0, Counter::CGROUP_CHANGES, self.cgroup_changes);
        put_increment(out, 0, Counter::CHILDREN_LEFT_OUT, self.children_left_out);
        put_increment(out, 0, Counter::PROBED_LATE, self.probed_late);
        put_increment(out, 0, Counter::UNPROBED, self.unprobed);
        put_increment(out, 0, Counter::PROBE_PEAK, self.probe_peak);
        put_increment(out, 0, Counter::OVER_BUDGET, self.over_budget);
        put_increment(out, 0, Counter::GO_PROCESSES, self.go_processes);
        put_increment(out, 0, Counter::SAMPLED_NS, self.sampled_ns);
        self.heap.put(out);
        for change in &self.filter_changes.latest {
            change.put(out);
        }
        for (index, subject) in self.calls.iter().flat_map(|calls| &calls.subjects).enumerate() {
            subject.figures.clone().put_since(&mut CallFigures::default(), index, out);
            for (entry, lengths) in &subject.values {
                CallsOfValue::put(index, Pid::NONE, entry, lengths, out);
            }
        }
    }

    pub fn add_filter(&mut self, event: usize, text: &str) {
        entry(&mut self.tallies, event).filters.push(text.into());
    }

    /// Makes the latest filter the initial one, for a ledger that is to start at this point.
    pub fn forget_filter_changes(&mut self, events: &Events) {
        let Some(last) = std::mem::take(&mut self.filter_changes).latest.pop_back() else { return };
        for event in 0..events.len() {
            let filters = Some(last.text.clone()).filter(|text| !text.is_empty());
            entry(&mut self.tallies, event).filters = Vec::from_iter(filters);
        }
    }

    /// For a ledger whose samples are not those that the events' counts cover.
    pub fn forget_counts(&mut self) {
        self.tallies.iter_mut().for_each(|tally| tally.count = None);
    }

    /// Whether a record changes the ledger's figures or its filter, in the middle of a recording
    /// that recorder wrote.
    pub fn is_changed_by(record: Record) -> bool {
        matches!(record.kind(), Kind::LOST_SAMPLES | Kind::THROTTLE)
            || matches!(Note::parse(record), Some(Note::Add { .. } | Note::FilterChange { .. }))
    }

    /// Updates the ledger from any record that is not a sample.
    pub fn observe(&mut self, record: Record, events: &Events) {
        match record.kind() {
            Kind::EVENT_TYPE => {
                if let Some(note) = Note::parse(record) {
                    self.observe_note(note, events);
                }
            }
            Kind::LOST | Kind::LOST_SAMPLES | Kind::THROTTLE => {
                self.observe_loss(record, events);
            }
            _ => {}
        }
    }

    fn observe_loss(&mut self, record: Record, events: &Events) -> Option<()> {
        let (event, trailer) = events.trailer(record)?;
        let named_event =
            |word| record.word(word).and_then(|id| events.with_id(id)).unwrap_or(event);
        match record.kind() {
            Kind::THROTTLE => entry(&mut self.tallies, named_event(1)).throttled += 1,
            // recorder writes LOST records only for the side-band, and has their count in notes.
            Kind::LOST if self.version.is_some() => {}
            Kind::LOST => {
                add(entry(&mut self.lost_record_counts, named_event(0)), record.word(1)?);
                self.extend_loss_times(trailer.time);
            }
            _ if record.misc() & misc::LOST_SAMPLES_BPF != 0 => {
                add(&mut entry(&mut self.tallies, event).filtered, record.word(0)?);
            }
            _ => {
                // perf's totals have no time, unlike the records for samples that hardware
                // discarded.
                self.has_loss_totals |= trailer.time == 0;
                self.extend_loss_times(trailer.time);
                if events[event].attr.is_dummy() {
                    add(&mut self.side_band_lost, record.word(0)?);
                } else {
                    add(&mut entry(&mut self.tallies, event).lost, record.word(0)?);
                }
            }
        }
        Some(())
    }

    fn extend_loss_times(&mut self, time: u64) {
        if time != 0 {
            let (first, last) = self.loss_times.unwrap_or((time, time));
            self.loss_times = Some((first.min(time), last.max(time)));
        }
    }

    fn observe_note(&mut self, note: Note, events: &Events) {
        match note {
            Note::Begin { version } => self.version = Some(version),
            Note::End => self.finished = true,
            Note::Excerpt => self.is_excerpt = true,
            Note::Described { .. }
            | Note::Names { .. }
            | Note::NamesMayBeLate
            | Note::Label { .. } => {}
            Note::Heap(HeapNote::Listing { .. }) => {
                events.of_kind(EventKind::Heap).into_iter().for_each(|heap| self.forget_kept(heap));
            }
            Note::Heap(_) => {}
            Note::Calls { subject, rules, name } => {
                let calls = self.calls.get_or_insert_default();
                calls.rules = rules;
                if let Some(subject) = calls.subject(subject) {
                    subject.name = String::from_utf8_lossy(name).into();
                }
            }
            Note::FilterChange { time, text } => {
                self.filter_changes.add(FilterChange::new(time, text));
            }
            Note::SlowCall { call, labels } => self.calls.get_or_insert_default().add(call, labels),
            Note::CallsOfValue(calls) => {
                if let Some(subject) =
                    self.calls.as_mut().and_then(|it| it.subjects.get_mut(calls.subject))
                {
                    subject.add_calls_of_value(calls);
                }
            }
            Note::Add { event, counter, amount } if counter.is_for_calls() => {
                if let Some(subject) = self.calls.as_mut().and_then(|it| it.subjects.get_mut(event))
                {
                    subject.figures.add(counter, amount);
                }
            }
            Note::Filter { event, .. } | Note::Add { event, .. } if event >= events.len() => {}
            Note::Filter { event, text } => self.add_filter(event, &String::from_utf8_lossy(text)),
            Note::Add { event, counter, amount } => match counter {
                Counter::CGROUP_CHANGES => add(&mut self.cgroup_changes, amount),
                Counter::CHILDREN_LEFT_OUT => self.children_left_out = amount,
                Counter::PROBED_LATE => add(&mut self.probed_late, amount),
                Counter::UNPROBED => add(&mut self.unprobed, amount),
                Counter::PROBE_PEAK => self.probe_peak = self.probe_peak.max(amount),
                Counter::OVER_BUDGET => add(&mut self.over_budget, amount),
                Counter::GO_PROCESSES => add(&mut self.go_processes, amount),
                Counter::SAMPLED_NS => add(&mut self.sampled_ns, amount),
                Counter::CPU_CHANGES => add(&mut self.cpu_changes, amount),
                Counter::SIDE_BAND_LOST => add(&mut self.side_band_lost, amount),
                _ if self.heap.add_to(counter, amount) => {}
                _ => entry(&mut self.tallies, event).add_to(counter, amount),
            },
        }
    }

    /// Finishes the ledger after the last record. The counts of LOST records are added only if perf
    /// wrote no totals, which would count the same losses twice.
    pub fn close(&mut self, events: &Events) {
        let reports = std::mem::take(&mut self.lost_record_counts);
        if self.has_loss_totals {
            return;
        }
        for (event, lost) in reports.into_iter().enumerate() {
            if events[event].attr.is_dummy() {
                add(&mut self.side_band_lost, lost);
            } else {
                add(&mut entry(&mut self.tallies, event).lost, lost);
            }
        }
    }

    /// The kept, filtered and lost samples of all events.
    pub fn totals(&self) -> [u64; 3] {
        let total = |figure: fn(&Tally) -> u64| sum(self.tallies.iter().map(figure));
        [total(|tally| tally.kept), total(|tally| tally.filtered), total(|tally| tally.lost)]
    }

    pub fn tally(&self, event: usize) -> Tally {
        let tally = self.tallies.get(event).cloned().unwrap_or_default();
        Tally { filter_changes: self.filter_changes.count, ..tally }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::note::{Cut, UndecidedCause};
    use crate::synthetic::Script;

    /// Applying changes to a ledger gives the same result as writing them and reading them back.
    #[test]
    fn a_filtered_file_has_the_ledger_of_a_filtered_view() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut script = Script::default();
            let records = script.sample(1, &[0]).take();
            let events = &script.header.events;
            let record = Record::all(&records).last().unwrap();
            let mut viewed = Ledger::default();
            let mut changes = TallyChanges::default();
            let mut written = BytesMut::new();
            for _ in 0..100 {
                let [old, new] = [(); 2].map(|()| Marks {
                    undecided: UndecidedCause::ALL
                        .get(rng.usize(..=UndecidedCause::ALL.len()))
                        .copied(),
                    cut: Cut::ALL.get(rng.usize(..10)).copied(),
                });
                let mut sample = Sample::parse(record, &events[0].attr, 0).unwrap();
                sample.marks = old;
                viewed.keep(0, 1, 0, old);
                if rng.bool() {
                    changes.drop_sample(&sample, new.undecided);
                    continue;
                }
                changes.mark_sample(&sample, new);
                sample.marks = new;
                sample.put_record(&mut written);
            }
            viewed.apply(0, &changes);
            changes.put(0, &events[0], 1, &mut written);
            let mut reread = Ledger::default();
            Record::all(&written).for_each(|record| reread.count_written(record, events));
            assert_eq!(reread.tally(0), viewed.tally(0), "seed {seed}");
            assert_eq!(viewed.tally(0).accounted(), 100);
        }
    }
}
