//! Reads the kernel's counts of filtered and lost samples, and writes their increments as records.
//!
//! The ledger is built from those records, by the same code that readers use. So the figures that
//! are printed at exit agree with those in the file.

use anyhow::Result;
use bytes::BytesMut;

use super::mover::Mover;
use crate::bpf::{Drops, KernelFilter, TargetTester};
use crate::format::events::Events;
use crate::format::note::{Counter, put_increment};
use crate::format::side_band::Encoder;
use crate::perf::counters::Counters;
use crate::perf::event::Reading;
use crate::perf::rings::{Rings, SampleRing};
use crate::plan::{Delivery, Plan, Reach, Role};

/// One event's figures on one CPU, as last read.
#[derive(Clone, Copy, Default)]
struct CpuFigures {
    /// The hits that a tracepoint's event filter rejected.
    filtered: u64,
    lost: u64,
    /// The timer ticks that a clock event missed. Some kernels count them as lost.
    missed_ticks: u64,
    /// The most of them that can have been missed while the event was not moved to CPUs.
    max_missed_unmoved: u64,
    enabled_ns: u64,
    running_ns: u64,
    /// The same two for the time in which it was moved there, whichever task ran.
    moved_enabled_ns: u64,
    moved_running_ns: u64,
}

#[derive(Clone, Default)]
struct EventTotals {
    /// Indexed by CPU number.
    per_cpu: Vec<CpuFigures>,
    /// The samples that the drain removed so that all CPUs lose the same share.
    thinned_out: u64,
    /// The sums that have been written as records so far.
    written: CpuFigures,
    written_drops: Drops,
}

/// Everything that is needed to read the figures.
pub struct ReadContext<'a> {
    pub plan: &'a Plan,
    pub events: &'a Events,
    pub counters: &'a Counters,
    pub filters: &'a [Option<KernelFilter>],
    pub mover: &'a Mover,
}

impl ReadContext<'_> {
    /// An event's reading on one CPU, and its reading for the time in which it was moved to CPUs.
    fn read(&self, event: usize, cpu: u32) -> Result<[Reading; 2]> {
        Ok([self.counters.read(event, cpu)?, self.counters.read_moved(event, cpu)?])
    }
}

/// The running totals of each event.
pub struct Totals(Vec<EventTotals>);

impl Totals {
    pub fn new(plan: &Plan) -> Self {
        let per_cpu = vec![CpuFigures::default(); plan.online.index_bound() as usize];
        Self(vec![EventTotals { per_cpu, ..EventTotals::default() }; plan.events.len()])
    }

    pub fn note_thinned_sample(&mut self, event: usize) {
        self.0[event].thinned_out += 1;
    }

    /// Estimates how many samples a ring that was just drained has lost without a LOST record yet.
    pub fn unreported_losses(&self, read_context: &ReadContext, ring: &SampleRing) -> Result<u64> {
        if !ring.may_have_unreported_losses {
            return Ok(0);
        }
        let cpu = ring.ring.cpu;
        let mut lost = 0;
        for &event in &ring.writers {
            let missed_ticks = self.0[event].per_cpu[cpu as usize].missed_ticks;
            let [unmoved, moved] = read_context.read(event, cpu)?;
            lost += (unmoved.lost + moved.lost).saturating_sub(missed_ticks);
            lost +=
                read_context.filters[event].as_ref().map_or(0, |filter| filter.lost_on_cpu(cpu));
        }
        Ok(lost.saturating_sub(ring.reported_losses))
    }

    /// Writes records for the samples that were filtered or lost since the last call, if any.
    ///
    /// Reading a counter interrupts its CPU. So unless `thorough`, counters are read only where a
    /// ring was full or an event has a tracepoint filter.
    pub fn write_increments(
        &mut self,
        read_context: &ReadContext,
        rings: &mut Rings,
        time: u64,
        thorough: bool,
        out: &mut BytesMut,
    ) -> Result<()> {
        for ring in &mut rings.samples {
            let has_event_filter = ring
                .writers
                .iter()
                .any(|&event| read_context.plan.events[event].event_filter().is_some());
            if std::mem::take(&mut ring.may_have_new_losses) || has_event_filter || thorough {
                self.read_ring(read_context, ring, thorough)?;
            }
        }
        for (index, totals) in self.0.iter_mut().enumerate() {
            let sum =
                |figure: fn(&CpuFigures) -> u64| totals.per_cpu.iter().map(figure).sum::<u64>();
            let lost = sum(|figures| figures.lost) + totals.thinned_out;
            let newly_lost = lost - std::mem::replace(&mut totals.written.lost, lost);
            if read_context.plan.events[index].role != Role::Samples {
                put_increment(out, index, Counter::SIDE_BAND_LOST, newly_lost);
                continue;
            }
            let event = &read_context.events[index];
            let drops = read_context.filters[index]
                .as_ref()
                .map(KernelFilter::drops)
                .unwrap_or_else(|| {
                    let hits = sum(|figures| figures.filtered);
                    Drops {
                        samples: hits / event.attr.period_or_freq,
                        period: hits,
                        ..Drops::default()
                    }
                });
            let written = std::mem::replace(&mut totals.written_drops, drops);
            let mut encoder = Encoder { out, attr: &event.attr, trailer: event.trailer(time) };
            encoder.lost_samples(newly_lost + drops.lost - written.lost);
            encoder.filtered(drops.samples - written.samples);
            put_increment(out, index, Counter::FILTERED_PERIOD, drops.period - written.period);
            if event.attr.event_kind().accounts_for_periods() {
                put_increment(
                    out,
                    index,
                    Counter::LOST_PERIOD,
                    drops.lost_period - written.lost_period,
                );
            }
            if thorough {
                // The kernel's count for a whole CPU includes the ticks of other tasks.
                let missed = sum(|figures| figures.missed_ticks.min(figures.max_missed_unmoved))
                    + read_context.mover.tester_of(index).map_or(0, TargetTester::missed_ticks);
                let missed_before = std::mem::replace(&mut totals.written.missed_ticks, missed);
                put_increment(
                    out,
                    index,
                    Counter::MISSED_TICKS,
                    missed.saturating_sub(missed_before),
                );
            }
        }
        if thorough {
            for index in 0..self.0.len() {
                self.put_times(read_context, index, out);
            }
        }
        Ok(())
    }

    /// Writes a hardware event's `time_enabled` and `time_running`, which differ under
    /// multiplexing.
    fn put_times(
        &mut self,
        ReadContext { plan, events, mover, .. }: &ReadContext,
        index: usize,
        out: &mut BytesMut,
    ) {
        let event = &plan.events[index];
        let is_on_threads = event.reach != Reach::WholeCpus;
        // An event on a thread counts as enabled on every CPU, even on one that `-C` leaves out.
        if !event.spec.attr.is_hardware() || is_on_threads && plan.sample_cpus != plan.online {
            return;
        }
        let sum = |event: usize, figure: fn(&CpuFigures) -> u64| {
            self.0[event].per_cpu.iter().map(figure).sum::<u64>()
        };
        let copies = if event.reach == Reach::ThreadsByCpu { event.cpus.len() as u64 } else { 1 };
        let enabled_ns = sum(index, |figures| figures.enabled_ns) / copies;
        let contributors = events.siblings(index).filter(|&other| other == index || is_on_threads);
        let running_ns =
            contributors.map(|event| sum(event, |figures| figures.running_ns)).sum::<u64>();
        let share = mover.tester_of(index).map_or(0.0, TargetTester::target_share);
        let of_target = |figure| (share * sum(index, figure) as f64) as u64;
        let enabled_ns = enabled_ns + of_target(|figures| figures.moved_enabled_ns);
        let running_ns = running_ns + of_target(|figures| figures.moved_running_ns);
        let written = &mut self.0[index].written;
        let times = [
            (Counter::ENABLED_NS, enabled_ns, &mut written.enabled_ns),
            (Counter::RUNNING_NS, running_ns, &mut written.running_ns),
        ];
        for (counter, now, written) in times {
            put_increment(out, index, counter, now.saturating_sub(*written));
            *written = now.max(*written);
        }
    }

    /// Reads the counters of the events that write to `ring`.
    ///
    /// Some kernels add a clock event's missed ticks to its lost count. So only the part that the
    /// ring's LOST records confirm counts as lost, unless the ring ended up full and could not
    /// write such a record.
    fn read_ring(
        &mut self,
        read_context: &ReadContext,
        ring: &SampleRing,
        thorough: bool,
    ) -> Result<()> {
        let cpu = ring.ring.cpu;
        let writers = ring.writers.iter().map(|&index| (index, &read_context.plan.events[index]));
        let (timers, others): (Vec<_>, Vec<_>) =
            writers.partition(|(_, event)| event.spec.attr.is_clock());
        let mut unexplained = ring.reported_losses;
        for (index, event) in others.into_iter().chain(timers) {
            let [unmoved, moved] = read_context.read(index, cpu)?;
            let reading = Reading { lost: unmoved.lost + moved.lost, ..unmoved };
            let figures = &mut self.0[index].per_cpu[cpu as usize];
            figures.max_missed_unmoved = unmoved.lost;
            figures.moved_enabled_ns = moved.enabled_ns;
            figures.moved_running_ns = moved.running_ns;
            figures.enabled_ns = reading.enabled_ns;
            figures.running_ns = reading.running_ns;
            let is_direct = event.delivery == Delivery::Direct;
            let lost = if ring.relies_on_lost_records {
                let lost_on_cpu =
                    read_context.filters[index].as_ref().map(|it| it.lost_on_cpu(cpu));
                if is_direct {
                    ring.reported_losses.saturating_sub(lost_on_cpu.unwrap_or(0))
                } else {
                    0
                }
            } else if !event.spec.attr.is_clock() {
                reading.lost
            } else if !is_direct {
                // The eBPF program counts the samples that it could not relay.
                0
            } else if thorough && ring.may_have_unreported_losses {
                reading.lost.saturating_sub(figures.missed_ticks)
            } else {
                reading.lost.min(unexplained)
            };
            figures.lost = figures.lost.max(lost);
            figures.filtered = figures.filtered.max(reading.filtered);
            if thorough || !ring.may_have_unreported_losses {
                figures.missed_ticks = reading.lost.saturating_sub(figures.lost);
            }
            unexplained = unexplained.saturating_sub(figures.lost);
        }
        Ok(())
    }
}
