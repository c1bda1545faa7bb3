//! One event's figures in the ledger, and the changes that a pipeline makes to them.

use bytes::BytesMut;

use super::{add, entry, sum};
use crate::format::attr::{Attr, Flags};
use crate::format::events::Event;
use crate::format::note::{
    ByCut, ByUndecidedCause, Counter, Cut, Marks, Note, UndecidedCause, put_increment,
};
use crate::format::sample::Sample;
use crate::format::side_band::Encoder;
use crate::format::tracing::counts_time;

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
    /// See [`Counter::SAMPLED_OUT`].
    pub sampled_out: u64,
    pub sampled_out_period: u64,
    pub added_period: u64,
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

    /// The number of samples that were kept, filtered, sampled out, lost or overwritten.
    pub fn accounted(&self) -> u64 {
        sum([self.kept, self.filtered, self.sampled_out, self.lost, self.overwritten])
    }

    /// How much of the event's count the ledger accounts for. For waits, this is in nanoseconds.
    pub fn accounted_count(&self, attr: &Attr) -> u64 {
        if attr.event_kind().accounts_for_periods() {
            sum([self.known_period(), self.sampled_out_period]).saturating_sub(self.added_period)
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

    /// The share of a clock's count that no sample stands for, if it followed tasks and the count is
    /// long enough to tell.
    pub fn unsampled_share(&self, attr: &Attr) -> Option<f64> {
        const MIN_PERIODS: u64 = 20;
        let has_all_levels = !attr.flags.intersects(Flags::EXCLUDE_USER | Flags::EXCLUDE_KERNEL);
        if !(attr.is_clock() && attr.has(Flags::INHERIT) && has_all_levels && self.throttled == 0) {
            return None;
        }
        let period = match attr.has(Flags::FREQ) {
            true => 1_000_000_000u64.checked_div(attr.period_or_freq)?,
            false => attr.period_or_freq,
        };
        let due = self.count?.checked_div(period).filter(|&due| due >= MIN_PERIODS)?;
        Some(due.saturating_sub(sum([self.accounted(), self.missed_ticks])) as f64 / due as f64)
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

    #[inline]
    pub(super) fn keep(&mut self, samples: u64, period: u64, marks: Marks) {
        add(&mut self.kept, samples);
        add(&mut self.kept_period, period);
        add_undecided(&mut self.undecided_kept, marks.undecided, samples);
        add_cut(&mut self.cut_stacks, marks.cut, samples);
    }

    pub(super) fn forget_kept(&mut self) {
        (self.kept, self.kept_period) = (0, 0);
        (self.undecided_kept, self.cut_stacks) = Default::default();
    }

    pub(super) fn apply(&mut self, changes: &TallyChanges) {
        self.kept = self.kept.saturating_sub(changes.filtered);
        self.kept_period = self.kept_period.saturating_sub(changes.filtered_period);
        add(&mut self.filtered, changes.filtered);
        add(&mut self.filtered_in_userspace, changes.filtered);
        add(&mut self.filtered_period, changes.filtered_period);
        add_and_subtract(
            &mut self.undecided_dropped,
            ByUndecidedCause::default(),
            changes.undecided_dropped,
        );
        self.replace_marks(&changes.marks_removed, &changes.marks_added);
    }

    pub(super) fn overwrite(&mut self, sample: &Sample) {
        self.kept -= sample.count();
        self.kept_period = self.kept_period.saturating_sub(sample.period);
        let mut removed = MarkCounts::default();
        removed.add(sample.marks, sample.count());
        self.replace_marks(&removed, &MarkCounts::default());
        add(&mut self.overwritten, sample.count());
        add(&mut self.overwritten_period, sample.period);
    }

    /// Adds to the figure that a file stores under `counter`. Unknown counters are skipped.
    pub(super) fn add_to(&mut self, counter: Counter, amount: u64) {
        if counter == Counter::COUNT {
            add(self.count.get_or_insert(0), amount);
        } else if let Some((bucket, figure)) = counter.position_in_lengths() {
            add(&mut entry(&mut self.lengths, bucket)[figure], amount);
        } else if let Some(cut) = Cut::of_counter(counter) {
            add(&mut self.cut_stacks[cut as usize], amount);
        } else if let Some((_, total)) = self.counters().find(|found| found.0 == counter) {
            add(total, amount);
        }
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
            (Counter::SAMPLED_OUT, &mut self.sampled_out),
            (Counter::SAMPLED_OUT_PERIOD, &mut self.sampled_out_period),
            (Counter::ADDED_PERIOD, &mut self.added_period),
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
