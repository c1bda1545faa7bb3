//! The ledger, which accounts for every sample: kept, filtered, lost or overwritten.
//!
//! It is built only from records. A recording feeds it the records that it writes, and a reader the
//! records that it reads. Both use this code, so the figures at exit and from the file agree.

use bytes::BytesMut;

use super::attr::Attr;
use super::calls::{CallFigures, Calls};
use super::events::{Event, Events};
use super::filter_changes::{FilterChange, FilterChanges};
use super::note::{
    ByCut, ByUndecidedCause, Counter, Cut, Marks, Note, UndecidedCause, put_increment,
};
use super::record::{Kind, Record, misc};
use super::sample::Sample;
use super::side_band::Encoder;
use super::tracing::counts_time;

/// What became of one event's samples.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub kept: u64,
    pub kept_period: u64,
    pub filtered: u64,
    pub filtered_in_userspace: u64,
    pub filtered_period: u64,
    /// Undecided samples, by cause. They are included in `kept` and in `filtered` respectively.
    pub undecided_kept: ByUndecidedCause,
    pub undecided_dropped: ByUndecidedCause,
    pub lost: u64,
    /// Known only for waits.
    pub lost_period: u64,
    /// See [`Counter::UNTRACKED`].
    pub untracked: u64,
    /// A histogram of all waits, whether kept or not. See [`Counter::of_lengths`].
    pub lengths: Vec<[u64; 2]>,
    /// Samples that a flight recorder dropped to make room for newer ones.
    pub overwritten: u64,
    pub overwritten_period: u64,
    /// How often the kernel paused the event for sampling too fast.
    pub throttled: u64,
    pub missed_ticks: u64,
    /// See [`Counter::ENABLED_NS`]. Both are 0 if they are not known.
    pub enabled_ns: u64,
    pub running_ns: u64,
    /// See [`Counter::BLIND_TO_THROTTLING`].
    pub blind_to_throttling: u64,
    pub blind_to_losses: u64,
    /// The kept samples whose stacks were cut short.
    pub cut_stacks: ByCut,
    /// The event's own count, which only recorder writes.
    pub count: Option<u64>,
    /// The filters that the kept samples passed.
    pub filters: Vec<String>,
    /// How often the filter was changed during the recording.
    pub filter_changes: u64,
}

impl Tally {
    pub fn filtered_in_kernel(&self) -> u64 {
        self.filtered.saturating_sub(self.filtered_in_userspace)
    }

    pub fn undecided(&self) -> ByUndecidedCause {
        std::array::from_fn(|cause| {
            self.undecided_kept[cause].saturating_add(self.undecided_dropped[cause])
        })
    }

    /// The number of samples that were kept, filtered, lost or overwritten.
    pub fn accounted(&self) -> u64 {
        sum([self.kept, self.filtered, self.lost, self.overwritten])
    }

    /// How much of the event's count the ledger accounts for. For waits, this is in nanoseconds.
    pub fn accounted_count(&self, attr: &Attr) -> u64 {
        if attr.event_kind().accounts_for_periods() {
            self.known_period()
        } else {
            self.accounted()
        }
    }

    pub fn known_period(&self) -> u64 {
        sum([self.kept_period, self.filtered_period, self.lost_period, self.overwritten_period])
    }

    /// How much of the event's count the ledger does not account for. `None` unless the count is
    /// known and each occurrence should have been a sample.
    pub fn unaccounted(&self, event: &Event) -> Option<u64> {
        let is_checkable = event.attr.samples_every_occurrence() && !counts_time(&event.name);
        if !is_checkable {
            return None;
        }
        Some(self.count?.saturating_sub(self.accounted_count(&event.attr)))
    }

    /// Adds the figures of an event that has the same filters.
    pub fn merge(&mut self, mut other: Self) {
        for ((_, total), (_, amount)) in self.counters().zip(other.counters()) {
            add(total, *amount);
        }
        for (bucket, figures) in other.lengths.iter().enumerate() {
            self.add_lengths(bucket, *figures);
        }
        add(&mut self.kept, other.kept);
        add(&mut self.kept_period, other.kept_period);
        add(&mut self.filtered, other.filtered);
        add(&mut self.lost, other.lost);
        self.count = self.count.zip(other.count).map(|(own, other)| own.saturating_add(other));
        let marks = MarkCounts { undecided: other.undecided_kept, cuts: other.cut_stacks };
        self.replace_marks(&MarkCounts::default(), &marks);
    }

    pub fn add_lengths(&mut self, bucket: usize, figures: [u64; 2]) {
        add_and_subtract(entry(&mut self.lengths, bucket), [0; 2], figures);
    }

    fn replace_marks(&mut self, removed: &MarkCounts, added: &MarkCounts) {
        add_and_subtract(&mut self.undecided_kept, removed.undecided, added.undecided);
        add_and_subtract(&mut self.cut_stacks, removed.cuts, added.cuts);
    }

    /// Each figure that a file stores in notes, with its counter. This leaves out `count`, which
    /// can be absent, and `lengths`.
    fn counters(&mut self) -> impl Iterator<Item = (Counter, &mut u64)> {
        let plain = [
            (Counter::FILTERED_PERIOD, &mut self.filtered_period),
            (Counter::FILTERED_IN_USERSPACE, &mut self.filtered_in_userspace),
            (Counter::LOST_PERIOD, &mut self.lost_period),
            (Counter::UNTRACKED, &mut self.untracked),
            (Counter::MISSED_TICKS, &mut self.missed_ticks),
            (Counter::THROTTLED, &mut self.throttled),
            (Counter::OVERWRITTEN, &mut self.overwritten),
            (Counter::OVERWRITTEN_PERIOD, &mut self.overwritten_period),
            (Counter::ENABLED_NS, &mut self.enabled_ns),
            (Counter::RUNNING_NS, &mut self.running_ns),
            (Counter::BLIND_TO_THROTTLING, &mut self.blind_to_throttling),
            (Counter::BLIND_TO_LOSSES, &mut self.blind_to_losses),
        ];
        let undecided = UndecidedCause::ALL
            .map(UndecidedCause::counter)
            .into_iter()
            .zip(&mut self.undecided_dropped);
        plain.into_iter().chain(undecided)
    }

    /// Writes the records from which a reader rebuilds this tally, except for its kept samples and
    /// its filters.
    pub fn put(mut self, index: usize, event: &Event, time: u64, out: &mut BytesMut) {
        let mut encoder = Encoder { out, attr: &event.attr, trailer: event.trailer(time) };
        encoder.lost_samples(self.lost);
        encoder.filtered(self.filtered);
        for (counter, amount) in self.counters() {
            put_increment(out, index, counter, *amount);
        }
        for (bucket, figures) in self.lengths.iter().enumerate() {
            for (counter, &amount) in Counter::of_lengths(bucket).into_iter().zip(figures) {
                put_increment(out, index, counter, amount);
            }
        }
        if let Some(amount) = self.count {
            Note::Add { event: index, counter: Counter::COUNT, amount }.put(out);
        }
    }
}

/// Changes to an event's tally from samples that were dropped or given new marks after they were
/// read from a ring or a file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TallyChanges {
    filtered: u64,
    filtered_period: u64,
    undecided_dropped: ByUndecidedCause,
    /// The marks that the dropped and the re-marked samples had when they were read.
    marks_removed: MarkCounts,
    /// The new marks of the re-marked samples.
    marks_added: MarkCounts,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct MarkCounts {
    undecided: ByUndecidedCause,
    cuts: ByCut,
}

impl MarkCounts {
    #[inline]
    fn add(&mut self, marks: Marks, samples: u64) {
        add_undecided(&mut self.undecided, marks.undecided, samples);
        add_cut(&mut self.cuts, marks.cut, samples);
    }
}

impl TallyChanges {
    /// Counts a dropped sample. `cause` is given if the sample was undecided.
    #[inline]
    pub fn drop_sample(&mut self, sample: &Sample, cause: Option<UndecidedCause>) {
        add(&mut self.filtered, sample.count());
        add(&mut self.filtered_period, sample.period);
        self.marks_removed.add(sample.marks, sample.count());
        add_undecided(&mut self.undecided_dropped, cause, sample.count());
    }

    /// Counts a kept sample whose marks are replaced by `marks`.
    #[inline]
    pub fn mark_sample(&mut self, sample: &Sample, marks: Marks) {
        self.marks_removed.add(sample.marks, sample.count());
        self.marks_added.add(marks, sample.count());
    }

    /// Writes the records for the dropped samples. New marks need none, as the kept samples have
    /// them.
    pub fn put(&self, index: usize, event: &Event, time: u64, out: &mut BytesMut) {
        let tally = Tally {
            filtered: self.filtered,
            filtered_in_userspace: self.filtered,
            filtered_period: self.filtered_period,
            undecided_dropped: self.undecided_dropped,
            ..Tally::default()
        };
        tally.put(index, event, time, out);
    }
}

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
    pub calls: Option<Box<Calls>>,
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

#[inline]
fn add_undecided(totals: &mut ByUndecidedCause, cause: Option<UndecidedCause>, samples: u64) {
    if let Some(cause) = cause {
        add(&mut totals[cause as usize], samples);
    }
}

#[inline]
fn add_cut(totals: &mut ByCut, cut: Option<Cut>, samples: u64) {
    if let Some(cut) = cut {
        add(&mut totals[cut as usize], samples);
    }
}

fn add_and_subtract<const N: usize>(totals: &mut [u64; N], removed: [u64; N], added: [u64; N]) {
    for (index, total) in totals.iter_mut().enumerate() {
        *total = total.saturating_add(added[index]).saturating_sub(removed[index]);
    }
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
        || attr.event_kind().accounts_for_periods()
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
        let tally = entry(&mut self.tallies, event);
        add(&mut tally.kept, samples);
        add(&mut tally.kept_period, period);
        add_undecided(&mut tally.undecided_kept, marks.undecided, samples);
        add_cut(&mut tally.cut_stacks, marks.cut, samples);
    }

    /// Counts a record that is being written. Periods are summed only for waits, since only readers
    /// need the periods of other samples.
    #[inline]
    pub fn count_written(&mut self, record: Record, events: &Events) {
        if record.kind() != Kind::SAMPLE {
            self.observe(record, events);
        } else if let Some(event) = events.of_sample(record) {
            let attr = &events[event].attr;
            if needs_parsing(record, attr)
                && let Some(sample) = Sample::parse(record, attr, event)
            {
                let period =
                    if attr.event_kind().accounts_for_periods() { sample.period } else { 0 };
                self.keep(event, sample.count(), period, sample.marks);
            } else {
                self.keep(event, 1, 0, Marks::from_misc(record.misc()));
            }
        }
    }

    /// Applies changes to samples that this ledger has counted as kept.
    pub fn apply(&mut self, event: usize, changes: &TallyChanges) {
        let tally = entry(&mut self.tallies, event);
        tally.kept = tally.kept.saturating_sub(changes.filtered);
        tally.kept_period = tally.kept_period.saturating_sub(changes.filtered_period);
        add(&mut tally.filtered, changes.filtered);
        add(&mut tally.filtered_in_userspace, changes.filtered);
        add(&mut tally.filtered_period, changes.filtered_period);
        add_and_subtract(
            &mut tally.undecided_dropped,
            ByUndecidedCause::default(),
            changes.undecided_dropped,
        );
        tally.replace_marks(&changes.marks_removed, &changes.marks_added);
    }

    /// Counts a sample as overwritten instead of kept. It must have been counted as kept before.
    pub fn overwrite(&mut self, sample: &Sample) {
        let tally = entry(&mut self.tallies, sample.event);
        tally.kept -= sample.count();
        tally.kept_period = tally.kept_period.saturating_sub(sample.period);
        let mut removed = MarkCounts::default();
        removed.add(sample.marks, sample.count());
        tally.replace_marks(&removed, &MarkCounts::default());
        add(&mut tally.overwritten, sample.count());
        add(&mut tally.overwritten_period, sample.period);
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
        for change in &self.filter_changes.latest {
            change.put(out);
        }
        if let Some(calls) = &self.calls {
            calls.figures.clone().put_since(&mut CallFigures::default(), out);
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
            Note::Described { .. } | Note::Names { .. } | Note::NamesMayBeLate => {}
            Note::Calls { threshold_ns, is_filter, subject } => {
                let calls = self.calls.get_or_insert_default();
                calls.threshold_ns = threshold_ns;
                calls.is_filter = is_filter;
                calls.subject = String::from_utf8_lossy(subject).into();
            }
            Note::FilterChange { time, text } => {
                self.filter_changes.add(FilterChange::new(time, text));
            }
            Note::SlowCall(call) => self.calls.get_or_insert_default().add(call),
            Note::Add { counter, amount, .. } if counter.is_for_calls() => {
                if let Some(calls) = &mut self.calls {
                    calls.figures.add(counter, amount);
                }
            }
            Note::Filter { event, .. } | Note::Add { event, .. } if event >= events.len() => {}
            Note::Filter { event, text } => self.add_filter(event, &String::from_utf8_lossy(text)),
            Note::Add { event, counter, amount } => {
                let tally = entry(&mut self.tallies, event);
                match counter {
                    Counter::CGROUP_CHANGES => add(&mut self.cgroup_changes, amount),
                    Counter::CHILDREN_LEFT_OUT => self.children_left_out = amount,
                    Counter::PROBED_LATE => add(&mut self.probed_late, amount),
                    Counter::UNPROBED => add(&mut self.unprobed, amount),
                    Counter::CPU_CHANGES => add(&mut self.cpu_changes, amount),
                    Counter::SIDE_BAND_LOST => add(&mut self.side_band_lost, amount),
                    Counter::COUNT => add(tally.count.get_or_insert(0), amount),
                    _ if let Some((bucket, figure)) = counter.position_in_lengths() => {
                        add(&mut entry(&mut tally.lengths, bucket)[figure], amount);
                    }
                    _ => {
                        add_cut(&mut tally.cut_stacks, Cut::of_counter(counter), amount);
                        if let Some((_, total)) = tally.counters().find(|found| found.0 == counter)
                        {
                            add(total, amount);
                        }
                    }
                }
            }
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
