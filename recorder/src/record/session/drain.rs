//! The drain: moves records from the rings to the queue, one round at a time.
//!
//! A round drains either every ring or no sample ring at all. So a round is no larger than the
//! rings, and can be sorted in memory. Draining is synchronous, and copies into reused buffers.

use anyhow::Result;
use bytes::BytesMut;

use super::Session;
use crate::format::ledger::entry;
use crate::format::note::{Counter, put_increment};
use crate::format::record::{Kind, put_record};
use crate::format::side_band::Encoder;
use crate::perf::fairness::{self, DrainedRing};
use crate::plan::Processing;
use crate::queue::{Job, Moment};
use crate::record::totals::ReadContext;

/// What the drain remembers from one round to the next.
#[derive(Default)]
pub struct Rounds {
    /// Whether any records were queued since the last FINISHED_ROUND.
    is_open: bool,
    /// Whether samples were left in their rings since the last round, because the queue was full.
    is_behind: bool,
    /// The `credit` of `fairness::even_out` for each lane, indexed by the lane's first event.
    thinning_credits: Vec<f64>,
    /// When the side-band rings were last checked for losses. Any new loss began after this time.
    side_band_checked: u64,
}

impl Session {
    /// Drains the side-band rings, and returns whether they have lost any records.
    ///
    /// The LOST record for such a loss gets the time at which the loss began, so that no later
    /// sample is filtered by mappings or thread names that may be out of date.
    pub(super) fn drain_side_band(&mut self) -> Result<bool> {
        let index = self.side_band_index();
        let mut has_lost = false;
        let checked = std::mem::replace(&mut self.rounds.side_band_checked, self.clock.now_ns());
        let events = &self.header.events;
        let before = self.queue.batch.len();
        // These rings come first, so that the target's own rings show who has joined it by then.
        let mut of_everyone = BytesMut::new();
        for ring in &mut self.rings.bystanders {
            if ring.drain(&mut of_everyone, events).is_some() {
                ring.known_losses = ring.reported_losses;
                self.recovery.note_loss(false);
            }
        }
        for ring in &mut self.rings.side_band {
            let out = &mut self.processes.incoming;
            let Some(gap) = ring.drain(out, events) else { continue };
            let total = if self.plan.events_count_losses {
                self.counters.read(index, ring.ring.cpu)?.lost
            } else {
                // If nothing shows whether a full ring has lost a record, assume that it has.
                ring.reported_losses
                    .max(ring.known_losses + u64::from(ring.may_have_unreported_losses))
            };
            let lost = total.saturating_sub(ring.known_losses);
            if lost > 0 {
                let event = &events[index];
                Encoder { out, attr: &event.attr, trailer: event.trailer(gap.max(checked)) }
                    .lost_side_band(lost);
                put_increment(out, index, Counter::SIDE_BAND_LOST, lost);
                self.recovery.note_loss(true);
                ring.known_losses = total;
                has_lost = true;
            }
        }
        if has_lost {
            self.processes.note_loss();
        }
        self.processes.filter_side_band(
            events,
            self.rounds.side_band_checked,
            &mut self.queue.batch,
        );
        self.processes.add_bystanders(&of_everyone, &mut self.queue.batch);
        self.recovery.request(self.processes.take_muted_bystanders(self.clock.now_ns()));
        let changes = self.processes.take_changes();
        self.mover.target_changed(&changes);
        let complete = (!self.recovery.is_target_stale()).then_some(self.rounds.side_band_checked);
        self.sources.iter_mut().for_each(|source| source.target_changed(&changes, complete));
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

    /// Lets each source drain its raw rings, whose records it must first turn into samples.
    pub(super) fn drain_raw_rings(&mut self) {
        for source in &mut self.sources {
            source.drain(&mut self.rings.samples, &mut self.queue);
        }
        self.rounds.is_open |= !self.queue.batch.is_empty();
    }

    /// Drains the sample rings after the queue was congested, and thins out the samples so that all
    /// CPUs lose the same share. See [`fairness`].
    fn drain_samples_evenly(&mut self) -> Result<()> {
        let plan = &self.plan;
        let events = &self.header.events;
        let out = &mut self.queue.batch;
        let read_context = ReadContext {
            plan,
            events,
            counters: &self.counters,
            filters: &self.filters,
            mover: &self.mover,
        };
        let lanes = self.rings.samples.chunk_by_mut(|a, b| a.writers == b.writers);
        for lane in lanes.filter(|lane| !lane[0].is_raw) {
            let mut hauls = Vec::new();
            let first_event = lane[0].writers[0];
            for ring in lane {
                let start = out.len();
                let reported = ring.reported_losses;
                ring.drain(out, &mut self.queue.stacks);
                let lost = if ring.relies_on_lost_records {
                    ring.reported_losses - reported
                } else {
                    self.totals.unreported_losses(&read_context, ring)?
                };
                hauls.push(DrainedRing { bytes: start..out.len(), lost });
            }
            let note_thinned = |event| self.totals.note_thinned_sample(event);
            let credit = entry(&mut self.rounds.thinning_credits, first_event);
            fairness::even_out(out, &hauls, credit, events, note_thinned);
        }
        self.rounds.is_open = true;
        Ok(())
    }

    /// Reads some of the processes that need it from /proc again. They are marked as described only
    /// if the side-band lost nothing meanwhile.
    fn describe_pending_processes(&mut self) -> Result<()> {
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
    /// then starve. Returns whether it wrote a FINISHED_ROUND record.
    pub(super) fn drain_rings(&mut self, has_flushed_histograms: bool) -> Result<bool> {
        self.drain_side_band()?;
        self.drain_samples()?;
        self.drain_raw_rings();
        let may_finish_round = has_flushed_histograms || !self.policy.rounds_wait_for_histograms;
        if may_finish_round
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

    fn run_round(&mut self, flushes_histograms: bool) -> Result<()> {
        self.describe_pending_processes()?;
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

    /// Like [`Self::drain`], for when only sample rings have woken us. If the policy allows it,
    /// their records stay in the batch until more have gathered.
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

    /// Drains what the queue has room for. Returns whether another drain should follow shortly.
    pub fn drain(&mut self) -> Result<bool> {
        if !self.queue.is_congested() {
            return self.run_round(false).map(|()| self.recovery.is_busy());
        }
        self.rounds.is_behind = true;
        if !self.queue.is_severely_congested() {
            self.drain_side_band()?;
            self.queue.send_if_any();
        }
        Ok(true)
    }

    /// Empties the kernel's histograms and every ring, however full the queue is.
    pub fn flush_histograms(&mut self) -> Result<()> {
        self.run_round(true)
    }
}
