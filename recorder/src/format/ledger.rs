//! The account of every sample, built from records. The recorder feeds it the records that it
//! writes and a reader those that it reads, so the two agree.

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
    /// The samples that a filter could not judge: a part of `kept`, and a part of `filtered`.
    pub undecided_kept: ByUndecidedCause,
    pub undecided_dropped: ByUndecidedCause,
    pub lost: u64,
    /// Known only for waits.
    pub lost_period: u64,
    /// See [`Counter::UNTRACKED`].
    pub untracked: u64,
    /// Of all waits, whatever became of them. See [`Counter::of_lengths`].
    pub lengths: Vec<[u64; 2]>,
    /// By a flight recorder, for being older than its queue holds.
    pub overwritten: u64,
    pub overwritten_period: u64,
    /// How often the kernel paused the event for sampling too fast.
    pub throttled: u64,
    pub missed_ticks: u64,
    /// See [`Counter::ENABLED_NS`]. 0 if they are not known.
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
    /// How often those were replaced by another.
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

    /// The samples whose fate is known.
    pub fn accounted(&self) -> u64 {
        sum([self.kept, self.filtered, self.lost, self.overwritten])
    }

    /// The part of the event's count whose fate is known. For waits, that is in nanoseconds.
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

    /// What the event counted and is neither kept, filtered nor lost. `None` unless each
    /// occurrence should have been a sample.
    pub fn unaccounted(&self, event: &Event) -> Option<u64> {
        let is_checkable = event.attr.samples_every_occurrence() && !counts_time(&event.name);
        self.count
            .filter(|_| is_checkable)
            .map(|all| all.saturating_sub(self.accounted_count(&event.attr)))
    }

    /// Adds the figures of an event that has the same filters.
    pub fn absorb(&mut self, mut other: Self) {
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
        self.exchange_marks(&MarkCounts::default(), &marks);
    }

    pub fn add_lengths(&mut self, bucket: usize, figures: [u64; 2]) {
        exchange(entry(&mut self.lengths, bucket), [0; 2], figures);
    }

    fn exchange_marks(&mut self, removed: &MarkCounts, added: &MarkCounts) {
        exchange(&mut self.undecided_kept, removed.undecided, added.undecided);
        exchange(&mut self.cut_stacks, removed.cuts, added.cuts);
    }

    /// The figures that notes hold, but for the count, which can be absent.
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

    /// Writes the records from which a reader gets this tally, less its kept samples and filters.
    pub fn put(mut self, index: usize, event: &Event, time: u64, out: &mut BytesMut) {
        let mut encoder = Encoder { out, attr: &event.attr, trailer: event.trailer(time) };
        encoder.lost(self.lost);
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

/// What became of some of an event's samples after they were read, from a ring or from a file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    filtered: u64,
    filtered_period: u64,
    undecided_dropped: ByUndecidedCause,
    /// The marks that samples came with and that went with them, and those that they were given.
    marks_removed: MarkCounts,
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

impl Changes {
    /// `cause` is why the sample is dropped without having been judged.
    #[inline]
    pub fn drop_sample(&mut self, sample: &Sample, cause: Option<UndecidedCause>) {
        add(&mut self.filtered, sample.count());
        add(&mut self.filtered_period, sample.period);
        self.marks_removed.add(sample.marks, sample.count());
        add_undecided(&mut self.undecided_dropped, cause, sample.count());
    }

    /// For a sample that stays.
    #[inline]
    pub fn mark_sample(&mut self, sample: &Sample, marks: Marks) {
        self.marks_removed.add(sample.marks, sample.count());
        self.marks_added.add(marks, sample.count());
    }

    /// Writes the records that, with the samples that were kept, give a reader these changes.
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
    /// For each event, what LOST records report.
    ring_reports: Vec<u64>,
    /// Whether perf summed up the same failures in LOST_SAMPLES records.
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

fn exchange<const N: usize>(totals: &mut [u64; N], removed: [u64; N], added: [u64; N]) {
    for (index, total) in totals.iter_mut().enumerate() {
        *total = total.saturating_add(added[index]).saturating_sub(removed[index]);
    }
}

/// A file can claim any figures, so sums saturate.
pub fn sum(figures: impl IntoIterator<Item = u64>) -> u64 {
    figures.into_iter().fold(0, u64::saturating_add)
}

/// Whether a sample's header may not tell how it counts: it may be merged, a wait, or at the
/// depth limit.
#[inline]
pub fn needs_parsing(sample: Record, attr: &Attr) -> bool {
    attr.is_aggregated()
        || attr.event_kind().accounts_for_periods()
        || sample.bytes().len() > 8 * attr.frame_limit()
}

/// The entry for an event, which a pipe may declare at any time.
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

    /// Enters a record that is being written. Only readers need the periods, but for those of waits.
    #[inline]
    pub fn enter(&mut self, record: Record, events: &Events) {
        if record.kind() != Kind::SAMPLE {
            self.observe(record, events);
        } else if let Some(event) = events.of_sample(record) {
            let attr = &events[event].attr;
            let parsed = needs_parsing(record, attr).then(|| Sample::parse(record, attr, event));
            match parsed.flatten() {
                Some(sample) => {
                    let period =
                        if attr.event_kind().accounts_for_periods() { sample.period } else { 0 };
                    self.keep(event, sample.count(), period, sample.marks);
                }
                None => self.keep(event, 1, 0, Marks::from_misc(record.misc())),
            }
        }
    }

    /// For samples that this ledger has as kept.
    pub fn apply(&mut self, event: usize, changes: &Changes) {
        let tally = entry(&mut self.tallies, event);
        tally.kept = tally.kept.saturating_sub(changes.filtered);
        tally.kept_period = tally.kept_period.saturating_sub(changes.filtered_period);
        add(&mut tally.filtered, changes.filtered);
        add(&mut tally.filtered_in_userspace, changes.filtered);
        add(&mut tally.filtered_period, changes.filtered_period);
        exchange(
            &mut tally.undecided_dropped,
            ByUndecidedCause::default(),
            changes.undecided_dropped,
        );
        tally.exchange_marks(&changes.marks_removed, &changes.marks_added);
    }

    /// For a sample that was entered.
    pub fn overwrite(&mut self, sample: &Sample) {
        let tally = entry(&mut self.tallies, sample.event);
        tally.kept -= sample.count();
        tally.kept_period = tally.kept_period.saturating_sub(sample.period);
        let mut removed = MarkCounts::default();
        removed.add(sample.marks, sample.count());
        tally.exchange_marks(&removed, &MarkCounts::default());
        add(&mut tally.overwritten, sample.count());
        add(&mut tally.overwritten_period, sample.period);
    }

    /// Writes the records from which a reader gets this ledger, less its kept samples and filters.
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
        self.filter_changes.latest.iter().for_each(|change| change.put(out));
        if let Some(calls) = &self.calls {
            calls.figures.clone().put_since(&mut CallFigures::default(), out);
        }
    }

    pub fn add_filter(&mut self, event: usize, text: &str) {
        entry(&mut self.tallies, event).filters.push(text.into());
    }

    /// For an account that starts now: the latest filter counts as the first.
    pub fn forget_filter_changes(&mut self, events: &Events) {
        let Some(last) = std::mem::take(&mut self.filter_changes).latest.pop_back() else { return };
        for event in 0..events.len() {
            let filters = Some(last.text.clone()).filter(|text| !text.is_empty());
            entry(&mut self.tallies, event).filters = Vec::from_iter(filters);
        }
    }

    /// Whether a record of recorder's own changes the account of a recording that has begun.
    pub fn is_told_by(record: Record) -> bool {
        matches!(record.kind(), Kind::LOST_SAMPLES | Kind::THROTTLE)
            || matches!(Note::parse(record), Some(Note::Add { .. } | Note::FilterChange { .. }))
    }

    /// Takes in any record but a sample.
    pub fn observe(&mut self, record: Record, events: &Events) {
        match record.kind() {
            Kind::EVENT_TYPE => {
                if let Some(note) = Note::parse(record) {
                    self.note(note, events);
                }
            }
            Kind::LOST | Kind::LOST_SAMPLES | Kind::THROTTLE => drop(self.loss(record, events)),
            _ => {}
        }
    }

    fn loss(&mut self, record: Record, events: &Events) -> Option<()> {
        let (event, trailer) = events.trailer(record)?;
        let named_event =
            |word| record.word(word).and_then(|id| events.with_id(id)).unwrap_or(event);
        match record.kind() {
            Kind::THROTTLE => entry(&mut self.tallies, named_event(1)).throttled += 1,
            // In recorder's files these concern only the side-band, whose count is in notes.
            Kind::LOST if self.version.is_some() => {}
            Kind::LOST => {
                add(entry(&mut self.ring_reports, named_event(0)), record.word(1)?);
                self.saw_loss_at(trailer.time);
            }
            _ if record.misc() & misc::LOST_SAMPLES_BPF != 0 => {
                add(&mut entry(&mut self.tallies, event).filtered, record.word(0)?);
            }
            _ => {
                // perf's totals have no time, unlike the hardware's own discards.
                self.has_loss_totals |= trailer.time == 0;
                self.saw_loss_at(trailer.time);
                if events[event].attr.is_dummy() {
                    add(&mut self.side_band_lost, record.word(0)?);
                } else {
                    add(&mut entry(&mut self.tallies, event).lost, record.word(0)?);
                }
            }
        }
        Some(())
    }

    fn saw_loss_at(&mut self, time: u64) {
        if time != 0 {
            let (first, last) = self.loss_times.unwrap_or((time, time));
            self.loss_times = Some((first.min(time), last.max(time)));
        }
    }

    fn note(&mut self, note: Note, events: &Events) {
        match note {
            Note::Begin { version } => self.version = Some(version),
            Note::End => self.finished = true,
            Note::Excerpt => self.is_excerpt = true,
            Note::Described { .. } | Note::Names { .. } | Note::NamesMayBeLate => {}
            Note::Calls { threshold_ns, is_filter, subject } => {
                let calls = self.calls.get_or_insert_default();
                (calls.threshold_ns, calls.is_filter) = (threshold_ns, is_filter);
                calls.subject = String::from_utf8_lossy(subject).into();
            }
            Note::FilterChange { time, text } => {
                self.filter_changes.add(FilterChange::new(time, text));
            }
            Note::SlowCall(call) => self.calls.get_or_insert_default().add(call),
            Note::Add { counter, amount, .. } if counter.is_of_calls() => {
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
                    _ if let Some((bucket, figure)) = counter.place_in_lengths() => {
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

    /// Closes the account once all records are in: LOST records count only where no total does.
    pub fn close(&mut self, events: &Events) {
        let reports = std::mem::take(&mut self.ring_reports);
        for (event, lost) in reports.into_iter().enumerate().filter(|_| !self.has_loss_totals) {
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

    /// Adding up changes and writing them down are two ways to the same ledger.
    #[test]
    fn a_filtered_file_has_the_ledger_of_a_filtered_view() {
        for seed in 0..20 {
            let (mut rng, mut script) = (fastrand::Rng::with_seed(seed), Script::default());
            let (records, events) = (script.sample(1, &[0]).take(), &script.header.events);
            let record = Record::all(&records).last().unwrap();
            let (mut viewed, mut changes) = (Ledger::default(), Changes::default());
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
            Record::all(&written).for_each(|record| reread.enter(record, events));
            assert_eq!(reread.tally(0), viewed.tally(0), "seed {seed}");
            assert_eq!(viewed.tally(0).accounted(), 100);
        }
    }
}
