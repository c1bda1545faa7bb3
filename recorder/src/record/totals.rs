//! Reads what the kernel dropped and lost, and writes what is new as records.

use anyhow::Result;
use bytes::BytesMut;

use crate::bpf::{Drops, KernelFilter};
use crate::format::events::Events;
use crate::format::note::{Counter, put_increment};
use crate::format::side_band::Encoder;
use crate::perf::counters::Counters;
use crate::perf::rings::{Rings, SampleRing};
use crate::plan::{Delivery, Plan, Reach, Role};

/// One event's figures on one CPU, as last read.
#[derive(Clone, Copy, Default)]
struct Share {
    /// By a tracepoint's event filter.
    filtered: u64,
    lost: u64,
    missed_ticks: u64,
    enabled_ns: u64,
    running_ns: u64,
}

#[derive(Clone, Default)]
struct EventTotals {
    /// Indexed by CPU number.
    shares: Vec<Share>,
    /// The samples that were taken out again to even out a loss.
    given_up: u64,
    written: Share,
    written_drops: Drops,
}

/// Where the figures are read.
pub struct Meters<'a> {
    pub plan: &'a Plan,
    pub events: &'a Events,
    pub counters: &'a Counters,
    pub filters: &'a [Option<KernelFilter>],
}

pub struct Totals(Vec<EventTotals>);

impl Totals {
    pub fn new(plan: &Plan) -> Self {
        let shares = vec![Share::default(); plan.online.index_bound() as usize];
        Self(vec![EventTotals { shares, ..EventTotals::default() }; plan.events.len()])
    }

    pub fn give_up_sample(&mut self, event: usize) {
        self.0[event].given_up += 1;
    }

    /// About what a ring that was just drained has lost since it was last full.
    pub fn unreported_losses(&self, meters: &Meters, ring: &SampleRing) -> Result<u64> {
        let (cpu, mut lost) = (ring.ring.cpu, 0);
        for &event in ring.writers.iter().filter(|_| ring.may_owe_a_report) {
            let missed_ticks = self.0[event].shares[cpu as usize].missed_ticks;
            lost += meters.counters.read(event, cpu)?.lost.saturating_sub(missed_ticks);
            lost += meters.filters[event].as_ref().map_or(0, |filter| filter.unrelayed(cpu));
        }
        Ok(lost.saturating_sub(ring.reported_losses))
    }

    /// Writes the drops and losses since the last call, and nothing if there were none. Reading a
    /// counter interrupts its CPU, so unless `thorough` that happens only where a ring was full
    /// or an event filter is at work.
    pub fn settle(
        &mut self,
        meters: &Meters,
        rings: &mut Rings,
        time: u64,
        thorough: bool,
        out: &mut BytesMut,
    ) -> Result<()> {
        for ring in &mut rings.samples {
            let has_event_filter = ring
                .writers
                .iter()
                .any(|&event| meters.plan.events[event].event_filter().is_some());
            if std::mem::take(&mut ring.disturbed) || has_event_filter || thorough {
                self.read_ring(meters, ring, thorough)?;
            }
        }
        for (index, totals) in self.0.iter_mut().enumerate() {
            let sum = |figure: fn(&Share) -> u64| totals.shares.iter().map(figure).sum::<u64>();
            let lost = sum(|share| share.lost) + totals.given_up;
            let newly_lost = lost - std::mem::replace(&mut totals.written.lost, lost);
            if meters.plan.events[index].role != Role::Samples {
                put_increment(out, index, Counter::SIDE_BAND_LOST, newly_lost);
                continue;
            }
            let event = &meters.events[index];
            let drops =
                meters.filters[index].as_ref().map(KernelFilter::drops).unwrap_or_else(|| {
                    let hits = sum(|share| share.filtered);
                    Drops {
                        samples: hits / event.attr.period_or_freq,
                        period: hits,
                        ..Drops::default()
                    }
                });
            let written = std::mem::replace(&mut totals.written_drops, drops);
            let mut encoder = Encoder { out, attr: &event.attr, trailer: event.trailer(time) };
            encoder.lost(newly_lost + drops.lost - written.lost);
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
                let missed = sum(|share| share.missed_ticks);
                let missed_before = std::mem::replace(&mut totals.written.missed_ticks, missed);
                put_increment(
                    out,
                    index,
                    Counter::MISSED_TICKS,
                    missed.saturating_sub(missed_before),
                );
            }
        }
        for index in (0..self.0.len()).filter(|_| thorough) {
            self.put_times(meters, index, out);
        }
        Ok(())
    }

    /// Writes for how long a hardware event wanted a counter, and for how long it had one.
    fn put_times(
        &mut self,
        Meters { plan, events, .. }: &Meters,
        index: usize,
        out: &mut BytesMut,
    ) {
        let event = &plan.events[index];
        let is_on_threads = event.reach != Reach::WholeCpus;
        // A thread's event counts as enabled on any CPU, even on one that -C leaves out.
        if !event.spec.attr.is_of_hardware() || is_on_threads && plan.sample_cpus != plan.online {
            return;
        }
        let sum = |event: usize, figure: fn(&Share) -> u64| {
            self.0[event].shares.iter().map(figure).sum::<u64>()
        };
        let copies = if event.reach == Reach::ThreadsByCpu { event.cpus.len() as u64 } else { 1 };
        let enabled_ns = sum(index, |share| share.enabled_ns) / copies;
        let sharers = events.siblings(index).filter(|&other| other == index || is_on_threads);
        let running_ns = sharers.map(|event| sum(event, |share| share.running_ns)).sum::<u64>();
        let written = &mut self.0[index].written;
        let times = [
            (Counter::ENABLED_NS, enabled_ns, &mut written.enabled_ns),
            (Counter::RUNNING_NS, running_ns, &mut written.running_ns),
        ];
        for (counter, now, written) in times {
            put_increment(out, index, counter, now.saturating_sub(std::mem::replace(written, now)));
        }
    }

    /// Some kernels add a timer's missed ticks to its lost count. Only what the ring's LOST records
    /// confirm is overflow, unless the ring ended full and could not report.
    fn read_ring(&mut self, meters: &Meters, ring: &SampleRing, thorough: bool) -> Result<()> {
        let cpu = ring.ring.cpu;
        let writers = ring.writers.iter().map(|&index| (index, &meters.plan.events[index]));
        let (timers, others): (Vec<_>, Vec<_>) =
            writers.partition(|(_, event)| event.spec.attr.is_clock());
        let mut unexplained = ring.reported_losses;
        for (index, event) in others.into_iter().chain(timers) {
            let reading = meters.counters.read(index, cpu)?;
            let share = &mut self.0[index].shares[cpu as usize];
            (share.enabled_ns, share.running_ns) = (reading.enabled_ns, reading.running_ns);
            let lost = match event.spec.attr.is_clock() {
                _ if ring.counts_alone => {
                    let unrelayed = meters.filters[index].as_ref().map(|it| it.unrelayed(cpu));
                    let is_direct = event.delivery == Delivery::Direct;
                    if is_direct {
                        ring.reported_losses.saturating_sub(unrelayed.unwrap_or(0))
                    } else {
                        0
                    }
                }
                // The program counts what it could not relay.
                true if event.delivery != Delivery::Direct => 0,
                false => reading.lost,
                true if thorough && ring.may_owe_a_report => {
                    reading.lost.saturating_sub(share.missed_ticks)
                }
                true => reading.lost.min(unexplained),
            };
            share.lost = share.lost.max(lost);
            share.filtered = share.filtered.max(reading.filtered);
            if thorough || !ring.may_owe_a_report {
                share.missed_ticks = reading.lost.saturating_sub(share.lost);
            }
            unexplained = unexplained.saturating_sub(share.lost);
        }
        Ok(())
    }
}
