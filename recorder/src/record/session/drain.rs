//! Moves records from the rings to the queue, a round at a time.

use anyhow::Result;

use super::Session;
use crate::format::ledger::entry;
use crate::format::note::{Counter, put_increment};
use crate::format::record::{Kind, put_record};
use crate::format::side_band::Encoder;
use crate::perf::fairness::{self, Haul};
use crate::plan::Processing;
use crate::queue::{Job, Moment};
use crate::record::totals::Meters;

/// What the drain remembers from one round to the next.
#[derive(Default)]
pub struct Rounds {
    /// Whether records were passed on since the last FINISHED_ROUND.
    is_open: bool,
    /// Whether samples were left in their rings since the last round.
    is_behind: bool,
    /// For each lane, by its first event. See `fairness::even_out`.
    thinning_credits: Vec<f64>,
    /// When the side-band was last known to have lost nothing new.
    side_band_checked: u64,
}

impl Session {
    /// Returns whether any records were lost. The LOST record that tells of it has the time at
    /// which the loss began, so that no sample is judged by what it has made untrue.
    pub(super) fn drain_side_band(&mut self) -> Result<bool> {
        let (index, mut has_lost) = (self.side_band_index(), false);
        let checked = std::mem::replace(&mut self.rounds.side_band_checked, self.clock.now_ns());
        let (events, before) = (&self.header.events, self.queue.batch.len());
        for ring in &mut self.rings.side_band {
            let out = &mut self.processes.incoming;
            let Some(gap) = ring.drain(out, events) else { continue };
            // Where nothing tells whether a full ring has lost a record, it is taken to have.
            let total = match self.plan.events_count_losses {
                true => self.counters.read(index, ring.ring.cpu)?.lost,
                false => {
                    ring.reported_losses.max(ring.known_losses + u64::from(ring.may_owe_a_report))
                }
            };
            let lost = total.saturating_sub(ring.known_losses);
            if lost > 0 {
                let event = &events[index];
                Encoder { out, attr: &event.attr, trailer: event.trailer(gap.max(checked)) }
                    .lost_records(lost);
                put_increment(out, index, Counter::SIDE_BAND_LOST, lost);
                self.recovery.note_loss();
                (ring.known_losses, has_lost) = (total, true);
            }
        }
        self.processes.filter_side_band(
            events,
            self.rounds.side_band_checked,
            &mut self.queue.batch,
        );
        let changes = self.processes.take_changes();
        if !changes.is_empty() {
            self.sources.iter_mut().for_each(|source| source.target_changed(&changes));
        }
        if self.queue.batch.len() > before {
            self.rounds.is_open = true;
            self.queue.send_if_large();
        }
        Ok(has_lost)
    }

    fn drain_samples(&mut self) -> Result<()> {
        if std::mem::take(&mut self.rounds.is_behind) {
            return self.drain_samples_evenly();
        }
        for ring in self.rings.samples.iter_mut().filter(|ring| !ring.is_raw) {
            ring.drain(&mut self.queue.batch, &mut self.queue.stacks);
            self.rounds.is_open |= !self.queue.batch.is_empty();
            self.queue.send_if_large();
        }
        Ok(())
    }

    pub(super) fn drain_raw_rings(&mut self) {
        for source in &mut self.sources {
            source.drain(&mut self.rings.samples, &mut self.queue);
        }
        self.rounds.is_open |= !self.queue.batch.is_empty();
    }

    fn drain_samples_evenly(&mut self) -> Result<()> {
        let (plan, events, out) = (&self.plan, &self.header.events, &mut self.queue.batch);
        let meters = Meters { plan, events, counters: &self.counters, filters: &self.filters };
        let lanes = self.rings.samples.chunk_by_mut(|a, b| a.writers == b.writers);
        for lane in lanes.filter(|lane| !lane[0].is_raw) {
            let (mut hauls, first_event) = (Vec::new(), lane[0].writers[0]);
            for ring in lane {
                let (start, reported) = (out.len(), ring.reported_losses);
                ring.drain(out, &mut self.queue.stacks);
                let lost = match ring.counts_alone {
                    true => ring.reported_losses - reported,
                    false => self.totals.unreported_losses(&meters, ring)?,
                };
                hauls.push(Haul { bytes: start..out.len(), lost });
            }
            let give_up = |event| self.totals.give_up_sample(event);
            let credit = entry(&mut self.rounds.thinning_credits, first_event);
            fairness::even_out(out, &hauls, credit, events, give_up);
        }
        self.rounds.is_open = true;
        Ok(())
    }

    /// Reads processes from /proc again, if any are due.
    fn recover(&mut self) -> Result<()> {
        let event = &self.header.events[self.side_band_index()];
        let notes = self.recovery.describe_some(
            &mut self.processes,
            event,
            self.clock,
            &mut self.queue.batch,
        );
        if !notes.is_empty() && !self.drain_side_band()? {
            notes.into_iter().for_each(|note| note.put(&mut self.queue.batch));
        }
        Ok(())
    }

    /// Empties every ring. A round is never left half done, since the rings that come last would
    /// then starve. Returns whether it ended with a mark.
    pub(super) fn drain_rings(&mut self, has_flushed_histograms: bool) -> Result<bool> {
        self.drain_side_band()?;
        self.drain_samples()?;
        self.drain_raw_rings();
        let may_mark = has_flushed_histograms || !self.policy.rounds_wait_for_histograms;
        if may_mark
            && (std::mem::take(&mut self.rounds.is_open)
                || self.policy.processing != Processing::None
                || has_flushed_histograms)
        {
            put_record(&mut self.queue.batch, Kind::FINISHED_ROUND, 0, |_| {});
            self.queue.end_round();
            return Ok(true);
        }
        self.queue.end_round();
        Ok(false)
    }

    fn make_round(&mut self, flushes_histograms: bool) -> Result<()> {
        self.recover()?;
        let began = Moment::now(self.clock);
        for source in &mut self.sources {
            source.begin_round(began.monotonic, &mut self.queue);
        }
        for (event, filter) in self.header.events.iter().zip(&self.filters) {
            if flushes_histograms && let Some(filter) = filter {
                filter.flush_histograms(event, &mut self.queue.batch);
            }
        }
        if self.drain_rings(flushes_histograms)?
            && (self.policy.processing != Processing::None || flushes_histograms)
        {
            self.queue.send(Job::Drained(began));
        }
        Ok(())
    }

    /// As `drain`, when only sample rings have called. Their records may wait for those to come.
    pub fn gather(&mut self) -> Result<bool> {
        if !self.policy.may_gather
            || self.rounds.is_behind
            || self.queue.has_gathered_enough()
            || self.queue.is_congested()
        {
            return self.drain();
        }
        self.drain_side_band()?;
        for ring in self.rings.samples.iter_mut().filter(|ring| !ring.is_raw) {
            ring.drain(&mut self.queue.batch, &mut self.queue.stacks);
        }
        self.drain_raw_rings();
        put_record(&mut self.queue.batch, Kind::FINISHED_ROUND, 0, |_| {});
        Ok(false)
    }

    /// Moves on what the queue has room for. Returns whether there is more to do at once.
    pub fn drain(&mut self) -> Result<bool> {
        if !self.queue.is_congested() {
            return self.make_round(false).map(|()| self.recovery.is_busy());
        }
        self.rounds.is_behind = true;
        if !self.queue.is_jammed() {
            self.drain_side_band()?;
            self.queue.send_if_any();
        }
        Ok(true)
    }

    /// Empties the kernel's histograms and every ring, whatever the queue holds.
    pub fn flush_histograms(&mut self) -> Result<()> {
        self.make_round(true)
    }
}
