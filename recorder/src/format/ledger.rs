//! The account of every sample, built from records. The recorder feeds it the records that it
//! writes and a reader those that it reads, so the two agree.

use bytes::BytesMut;

use super::events::{Event, Events};
use super::note::{Counter, Cut, Note, put_increment};
use super::record::{Kind, Record, misc};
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
    pub lost: u64,
    /// By a flight recorder, for being older than its queue holds.
    pub overwritten: u64,
    pub overwritten_period: u64,
    /// How often the kernel paused the event for sampling too fast.
    pub throttled: u64,
    pub missed_ticks: u64,
    /// The kept samples whose stacks were cut short, for each [`Cut`].
    pub cut_stacks: [u64; Cut::ALL.len()],
    /// The event's own count, which only recorder writes.
    pub count: Option<u64>,
    /// The filters that the kept samples passed.
    pub filters: Vec<String>,
}

impl Tally {
    pub fn filtered_in_kernel(&self) -> u64 {
        self.filtered.saturating_sub(self.filtered_in_userspace)
    }

    /// Occurrences that the event counted and that are neither kept, filtered nor lost. `None`
    /// unless each occurrence should have been a sample.
    pub fn unaccounted(&self, event: &Event) -> Option<u64> {
        let is_checkable = event.attr.samples_every_occurrence() && !counts_time(&event.name);
        let seen = self
            .kept
            .saturating_add(self.filtered)
            .saturating_add(self.lost)
            .saturating_add(self.overwritten);
        self.count.filter(|_| is_checkable).map(|all| all.saturating_sub(seen))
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
    pub fn keep(&mut self, event: usize, samples: u64, period: u64) {
        let tally = entry(&mut self.tallies, event);
        add(&mut tally.kept, samples);
        add(&mut tally.kept_period, period);
    }

    /// Counts samples that were kept in the file as filtered while reading it.
    pub fn refilter(&mut self, event: usize, samples: u64, period: u64) {
        let tally = entry(&mut self.tallies, event);
        (tally.kept, tally.kept_period) =
            (tally.kept.saturating_sub(samples), tally.kept_period.saturating_sub(period));
        add(&mut tally.filtered, samples);
        add(&mut tally.filtered_in_userspace, samples);
        add(&mut tally.filtered_period, period);
    }

    pub fn overwrite(&mut self, event: usize, samples: u64, period: u64) {
        let tally = entry(&mut self.tallies, event);
        add(&mut tally.overwritten, samples);
        add(&mut tally.overwritten_period, period);
    }

    /// Writes the records from which a reader gets this ledger, less its kept samples and filters.
    pub fn put_totals(&self, events: &Events, out: &mut BytesMut) {
        for ((index, event), tally) in events.iter().enumerate().zip(&self.tallies) {
            let trailer = event.trailer(self.loss_times.map_or(0, |(_, last)| last));
            let mut encoder = Encoder { out, attr: &event.attr, trailer };
            encoder.lost(tally.lost);
            encoder.filtered(tally.filtered);
            let counters = [
                (Counter::FILTERED_PERIOD, tally.filtered_period),
                (Counter::FILTERED_IN_USERSPACE, tally.filtered_in_userspace),
                (Counter::MISSED_TICKS, tally.missed_ticks),
                (Counter::THROTTLED, tally.throttled),
                (Counter::OVERWRITTEN, tally.overwritten),
                (Counter::OVERWRITTEN_PERIOD, tally.overwritten_period),
            ];
            for (counter, amount) in counters
                .into_iter()
                .chain(Cut::ALL.map(Cut::counter).into_iter().zip(tally.cut_stacks))
            {
                put_increment(out, index, counter, amount);
            }
            tally.count.into_iter().for_each(|amount| {
                Note::Add { event: index, counter: Counter::COUNT, amount }.put(out);
            });
        }
        put_increment(out, 0, Counter::SIDE_BAND_LOST, self.side_band_lost);
        put_increment(out, 0, Counter::CPU_CHANGES, self.cpu_changes);
    }

    pub fn add_cuts(&mut self, event: usize, cause: Cut, samples: u64) {
        add(&mut entry(&mut self.tallies, event).cut_stacks[cause as usize], samples);
    }

    pub fn add_filter(&mut self, event: usize, text: &str) {
        entry(&mut self.tallies, event).filters.push(text.into());
    }

    /// Takes in any record but a sample.
    pub fn observe(&mut self, record: Record, events: &Events) {
        match record.kind() {
            Kind::EVENT_TYPE => Note::parse(record).into_iter().for_each(|n| self.note(n, events)),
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
            Note::Filter { event, .. } | Note::Add { event, .. } if event >= events.len() => {}
            Note::Filter { event, text } => self.add_filter(event, &String::from_utf8_lossy(text)),
            Note::Add { event, counter, amount } => {
                let tally = entry(&mut self.tallies, event);
                match counter {
                    Counter::FILTERED_PERIOD => add(&mut tally.filtered_period, amount),
                    Counter::FILTERED_IN_USERSPACE => add(&mut tally.filtered_in_userspace, amount),
                    Counter::OVERWRITTEN => add(&mut tally.overwritten, amount),
                    Counter::OVERWRITTEN_PERIOD => add(&mut tally.overwritten_period, amount),
                    Counter::THROTTLED => add(&mut tally.throttled, amount),
                    Counter::CPU_CHANGES => add(&mut self.cpu_changes, amount),
                    Counter::COUNT => add(tally.count.get_or_insert(0), amount),
                    Counter::MISSED_TICKS => add(&mut tally.missed_ticks, amount),
                    Counter::SIDE_BAND_LOST => add(&mut self.side_band_lost, amount),
                    _ => Cut::ALL
                        .into_iter()
                        .filter(|cut| cut.counter() == counter)
                        .for_each(|cut| self.add_cuts(event, cut, amount)),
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
        let sum = |figure: fn(&Tally) -> u64| {
            self.tallies.iter().map(figure).fold(0, u64::saturating_add)
        };
        [sum(|tally| tally.kept), sum(|tally| tally.filtered), sum(|tally| tally.lost)]
    }

    pub fn tally(&self, event: usize) -> Tally {
        self.tallies.get(event).cloned().unwrap_or_default()
    }
}
