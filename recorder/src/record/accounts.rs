//! Reads what the kernel dropped and lost, and writes what is new as records.

use anyhow::Result;
use bytes::BytesMut;

use crate::bpf::{Drops, KernelFilter};
use crate::format::events::Events;
use crate::format::note::{Counter, Note, put_increment};
use crate::format::side_band::Encoder;
use crate::perf::counters::Counters;
use crate::perf::rings::{Rings, Watched};
use crate::plan::Delivery;
use crate::plan::{Plan, Role};

/// One event's figures on one CPU, as last read.
#[derive(Clone, Copy, Default)]
struct Share {
    count: u64,
    /// By a tracepoint's event filter.
    filtered: u64,
    lost: u64,
    missed_ticks: u64,
}

#[derive(Clone, Default)]
struct Account {
    /// Indexed by CPU number.
    shares: Vec<Share>,
    written: Share,
    written_drops: Drops,
}

pub struct Books<'a> {
    pub plan: &'a Plan,
    pub events: &'a Events,
    pub counters: &'a Counters,
    pub filters: &'a [Option<KernelFilter>],
}

pub struct Accounts(Vec<Account>);

impl Accounts {
    pub fn new(plan: &Plan) -> Self {
        let shares = vec![Share::default(); plan.online.index_bound() as usize];
        Self(vec![Account { shares, ..Account::default() }; plan.events.len()])
    }

    /// Writes the drops and losses since the last call, and nothing if there were none. Reading a
    /// counter interrupts its CPU, so until `closing` that happens only where a ring was full
    /// or an event filter is at work.
    pub fn settle(
        &mut self,
        books: &Books,
        rings: &mut Rings,
        time: u64,
        closing: bool,
        out: &mut BytesMut,
    ) -> Result<()> {
        for ring in rings.samples.iter_mut().chain(&mut rings.side_band) {
            let has_event_filter =
                ring.writers.iter().any(|&event| books.plan.events[event].event_filter().is_some());
            if std::mem::take(&mut ring.disturbed) || has_event_filter || closing {
                self.read_ring(books, ring, closing)?;
            }
        }
        for (index, account) in self.0.iter_mut().enumerate() {
            let sum = |figure: fn(&Share) -> u64| account.shares.iter().map(figure).sum::<u64>();
            let lost = sum(|share| share.lost);
            let newly_lost = lost - std::mem::replace(&mut account.written.lost, lost);
            if books.plan.events[index].role != Role::Samples {
                put_increment(out, index, Counter::SIDE_BAND_LOST, newly_lost);
                continue;
            }
            let event = &books.events[index];
            let drops =
                books.filters[index].as_ref().map(KernelFilter::drops).unwrap_or_else(|| {
                    let hits = sum(|share| share.filtered);
                    Drops { samples: hits / event.attr.period_or_freq, period: hits, lost: 0 }
                });
            let written = std::mem::replace(&mut account.written_drops, drops);
            let mut encoder = Encoder { out, attr: &event.attr, trailer: event.trailer(time) };
            encoder.lost(newly_lost + drops.lost - written.lost);
            encoder.filtered(drops.samples - written.samples);
            put_increment(out, index, Counter::FILTERED_PERIOD, drops.period - written.period);
            if closing {
                let (count, missed) = (sum(|share| share.count), sum(|share| share.missed_ticks));
                let amount = count - std::mem::replace(&mut account.written.count, count);
                Note::Add { event: index, counter: Counter::COUNT, amount }.put(out);
                let missed_before = std::mem::replace(&mut account.written.missed_ticks, missed);
                put_increment(
                    out,
                    index,
                    Counter::MISSED_TICKS,
                    missed.saturating_sub(missed_before),
                );
            }
        }
        Ok(())
    }

    /// Some kernels add a timer's missed ticks to its lost count. Only what the ring's LOST records
    /// confirm is overflow, unless the ring ended full and could not report.
    fn read_ring(&mut self, books: &Books, ring: &Watched, closing: bool) -> Result<()> {
        let cpu = ring.ring.cpu;
        let writers = ring.writers.iter().map(|&index| (index, &books.plan.events[index]));
        let (timers, others): (Vec<_>, Vec<_>) =
            writers.partition(|(_, event)| event.spec.attr.is_clock());
        let mut unexplained = ring.reported_losses;
        for (index, event) in others.into_iter().chain(timers) {
            let reading = books.counters.read(index, cpu)?;
            let share = &mut self.0[index].shares[cpu as usize];
            let lost = match event.spec.attr.is_clock() {
                // The program counts what it could not relay.
                true if event.delivery != Delivery::Direct => 0,
                false => reading.lost,
                true if closing && ring.may_owe_a_report => {
                    reading.lost.saturating_sub(share.missed_ticks)
                }
                true => reading.lost.min(unexplained),
            };
            share.lost = share.lost.max(lost);
            share.count = share.count.max(reading.count);
            share.filtered = share.filtered.max(reading.filtered);
            if closing || !ring.may_owe_a_report {
                share.missed_ticks = reading.lost.saturating_sub(share.lost);
            }
            unexplained = unexplained.saturating_sub(share.lost);
        }
        Ok(())
    }
}
