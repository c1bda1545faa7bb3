//! Updates the ledger, and ends a part or the whole recording.

use anyhow::Result;
use log::warn;

use super::Session;
use crate::bpf::TargetTester;
use crate::format::note::{Counter, put_increment};
use crate::host::cpus::CpuList;
use crate::host::{limits, privileges};
use crate::plan::{PlannedEvent, Role};
use crate::queue::{EventCount, EventCounts, Job};
use crate::record::totals::ReadContext;

impl Session {
    /// Adds records for the latest filtered and lost samples to the batch.
    pub fn update_ledger(&mut self) -> Result<()> {
        self.read_totals(false)
    }

    /// Unless `thorough`, the figures that are expensive to read are left for later.
    fn read_totals(&mut self, thorough: bool) -> Result<()> {
        let out = &mut self.queue.batch;
        if let Some(online) = CpuList::online().ok().filter(|online| *online != self.online) {
            self.online = online;
            put_increment(out, 0, Counter::CPU_CHANGES, 1);
        }
        if thorough {
            put_increment(out, 0, Counter::SAMPLED_NS, self.stopwatch.take_ns());
        }
        let plan = &self.plan;
        let events = &self.header.events;
        for source in &mut self.sources {
            source.update_ledger(events, &self.filters, thorough, out);
        }
        let read_context = ReadContext {
            plan,
            events,
            counters: &self.counters,
            filters: &self.filters,
            mover: &self.mover,
        };
        self.totals.write_increments(
            &read_context,
            &mut self.rings,
            self.clock.now_ns(),
            thorough,
            out,
        )
    }

    /// Reads the counter value of each sampling event. A companion event has none.
    fn read_counts(&self) -> Result<EventCounts> {
        let is_counted =
            |event: &PlannedEvent| event.role == Role::Samples && event.companion_of.is_none();
        let events = self.plan.events.iter().enumerate().filter(|(_, event)| is_counted(event));
        let count = |(index, event): (usize, &PlannedEvent)| {
            let counts = event.cpus.iter().map(|cpu| Ok(self.counters.read(index, cpu)?.count));
            let count = match self.sources.iter().find_map(|source| source.count(index)) {
                Some(count) => count,
                None => {
                    counts.sum::<Result<u64>>()?
                        + self.mover.tester_of(index).map_or(0, TargetTester::count)
                }
            };
            Ok(EventCount { event: index, attr: event.spec.attr, bounds: count..=count })
        };
        events.map(count).collect()
    }

    /// Ends a part, or takes a snapshot, with everything up to now in it.
    ///
    /// A part ends at a time, not at a position in the rings. The events' counters cannot be read
    /// at exactly that time, so they are read just before and just after, and the writer picks a
    /// value in between.
    pub fn rotate(&mut self) -> Result<()> {
        let began = self.clock.now_ns();
        if self.policy.previews_unfinished {
            for source in &mut self.sources {
                source.preview_unfinished(began, &mut self.queue)?;
            }
        } else {
            self.flush_unfinished()?;
        }
        let before = self.read_counts()?;
        self.flush_histograms()?;
        self.read_totals(true)?;
        let time = self.clock.now_ns();
        let bounds = before.into_iter().zip(self.read_counts()?);
        let counts = bounds
            .map(|(least, most)| EventCount {
                bounds: *least.bounds.start()..=*most.bounds.end(),
                ..most
            })
            .collect();
        self.drain_rings(false)?;
        self.queue.send(Job::Rotate { began, time, counts });
        Ok(())
    }

    fn stop(&mut self) -> Result<EventCounts> {
        let disabled = self.set_enabled(false, |_| true);
        self.stopwatch.set_running(false);
        self.sources.iter_mut().for_each(|source| source.stop(&mut self.queue));
        let stopped = disabled.and(self.flush_histograms());
        // A source may hold a record back for one round, in case another ring has the rest of its
        // data.
        self.drain_raw_rings();
        self.sources.iter_mut().for_each(|source| source.settle(&mut self.queue));
        stopped.and(self.read_totals(true))?;
        for ring in
            self.rings.samples.iter().filter(|it| {
                it.relies_on_lost_records && it.may_have_unreported_losses && !it.is_raw
            })
        {
            put_increment(&mut self.queue.batch, ring.writers[0], Counter::BLIND_TO_LOSSES, 1);
        }
        self.read_counts()
    }

    /// Stops sampling, and tells the writer to finish the file, even if the
    /// ledger could not be completed.
    pub fn close(mut self) -> Result<()> {
        let counts = self.stop();
        self.print_drop_reasons();
        let has_hardware = self.plan.events.iter().any(|event| event.spec.attr.is_hardware());
        if let (Some(before), Some(now)) = (self.highest_sample_rate, limits::highest_sample_rate())
            && has_hardware
            && now < before
        {
            warn!(
                "samples took so long that the kernel lowered its highest rate to {now} Hz, for all \
                 tools; restore it with: {}sysctl kernel.perf_event_max_sample_rate={before}",
                privileges::sudo()
            );
        }
        self.queue.send(Job::Finish(counts.as_ref().ok().cloned()));
        counts.and(self.sources.drain(..).try_for_each(|source| source.close()))
    }
}
