//! The waits of a recording: makes samples of what the scheduler's hooks send, and of the waits that
//! are still going on when a file ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::BytesMut;
use foldhash::HashMap;
use log::warn;
use recorder_common::lengths::{BUCKETS, bucket_of};
use recorder_common::program::{Program, Verdict};
use recorder_common::waits::{OpenWait, kind};

use super::outside;
use super::pairing::{Key, Pairing, key_of};
use super::plan::wakers_in;
use super::programs::{Lengths, WaitPrograms};
use super::settings::Tracking;
use super::snapshot::{Layout, Snapshot};
use crate::bpf::{InterpreterTable, KernelFilter};
use crate::format::attr::{Attr, SampleType};
use crate::format::events::Events;
use crate::format::ledger::Tally;
use crate::format::record::{Kind, Record};
use crate::format::sample::Sample;
use crate::format::side_band::{Encoder, KernelSymbol};
use crate::format::stack_copy::StackCopies;
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::host::privileges::remedy;
use crate::perf::rings::SampleRing;
use crate::plan::Plan;
use crate::plan::options::Tasks;
use crate::queue::Queue;
use crate::source::{AttachContext, OpenSource};

/// A shorter wait is left whole, for the next part or picture.
const SHORTEST_SPLIT_NS: u64 = 100_000_000;
/// How often the histogram of lengths is written.
const LENGTHS_INTERVAL: Duration = Duration::from_secs(5);

pub struct OpenWaits {
    programs: WaitPrograms,
    waits: Layout,
    wakers: Option<Layout>,
    cpus: CpuList,
    most_threads: usize,
    /// The filter, for the waits that the kernel could not ask it about.
    program: Option<Box<Program>>,
    interpreters: Option<Arc<InterpreterTable>>,
    /// If stacks are taken as waits begin.
    pairing: Option<Pairing>,
    is_running: bool,
    /// A ring's records, on their way.
    relayed: BytesMut,
    /// What was filtered and lost here, and is not yet written.
    news: Tally,
    /// Of the pieces that were taken from outside.
    own_lengths: Lengths,
    written: Written,
    has_warned: bool,
}

/// The totals that the file has.
struct Written {
    lengths: Lengths,
    lengths_at: Instant,
    untracked: u64,
    lost_wakers: u64,
}

impl OpenWaits {
    /// `index` is that of their event.
    pub fn attach(
        index: usize,
        programs: WaitPrograms,
        tracking: &Tracking,
        context: &AttachContext,
    ) -> Result<Self> {
        let AttachContext { plan, events, filters, target, command, .. } = *context;
        let event = &plan.events[index];
        let mut lister = target.lister(command.map(|(pid, _)| pid));
        let is_command = matches!(target.tasks, Tasks::Command);
        let layout = |event: usize| Layout {
            event,
            id: events[event].ids[0],
            attr: plan.events[event].ring_attr(),
        };
        let (lengths, lengths_at) = ([[0; 2]; BUCKETS], Instant::now());
        let mut waits = Self {
            programs,
            waits: layout(index),
            wakers: wakers_in(plan).map(layout),
            cpus: event.cpus.clone(),
            most_threads: tracking.max_threads,
            program: None,
            interpreters: filters[index].as_ref().and_then(|it| it.interpreters.clone()),
            pairing: (!tracking.has_resume_hook).then(Pairing::default),
            is_running: false,
            relayed: BytesMut::new(),
            news: Tally::default(),
            own_lengths: lengths,
            written: Written { lengths, lengths_at, untracked: 0, lost_wakers: 0 },
            has_warned: false,
        };
        // Enrolling goes by the cgroup, so that is set first.
        waits.plan_changed(plan);
        waits.programs.enrol(&lister.whole_processes(), &lister.single_threads(), is_command)?;
        Ok(waits)
    }

    fn start(&mut self) -> Result<()> {
        if self.pairing.is_some() {
            self.programs.send_beginnings(true);
            for (_, snapshot) in self.look(0, 0, |_, _| true)? {
                self.pairing.get_or_insert_default().begin(snapshot);
            }
        }
        self.programs.count_from(Clock::MONOTONIC.now_ns());
        Ok(())
    }

    fn pause(&mut self, queue: &mut Queue) -> Result<()> {
        let now = Clock::MONOTONIC.now_ns();
        self.programs.count_up_to(now);
        self.programs.send_beginnings(false);
        let outcome = self.take_pieces(now, 1, queue);
        self.programs.count_nothing();
        outcome
    }

    /// A piece is claimed after its stack is read, which shows that the thread has not moved.
    fn take_pieces(&mut self, time: u64, least_length: u64, queue: &mut Queue) -> Result<()> {
        let mut seen = self.look(time, least_length, may_keep)?;
        let mut pieces = Vec::new();
        self.programs.claim(|piece| pieces.push(*piece))?;
        for piece in pieces {
            let snapshot = seen.remove(&key_of(&piece));
            if snapshot.as_ref().is_some_and(|it| !self.cpus.contains(it.cpu)) {
                continue;
            }
            let [count, period] = &mut self.own_lengths[bucket_of(piece.length)];
            (*count, *period) = (*count + 1, *period + piece.period);
            let pieces = snapshot.iter().flat_map(|it| &it.copy).flat_map(|copy| &copy.pieces);
            queue.stacks.bytes += pieces.map(|piece| piece.bytes.len()).sum::<usize>();
            match piece.kind {
                kind::OUTSIDE_CALLS => self.filter_out(piece.period),
                _ => self.filter_and_write(snapshot.ok_or(piece.period), queue),
            }
            queue.send_if_large();
        }
        Ok(())
    }

    /// Only the waits that `needs_stack` picks have their stacks read.
    fn look(
        &mut self,
        time: u64,
        least_length: u64,
        needs_stack: fn(Option<&Program>, &Snapshot) -> bool,
    ) -> Result<HashMap<Key, Snapshot>> {
        let (mut seen, mut is_denied) = (HashMap::default(), false);
        let scheduler = self.programs.scheduler.clone();
        self.programs.look(time, least_length, |report: &OpenWait| {
            let mut snapshot = outside::glance(report);
            if needs_stack(self.program.as_deref(), &snapshot) {
                let (attr, interpreters) = (&self.waits.attr, self.interpreters.as_deref());
                is_denied |=
                    !outside::add_stack(&mut snapshot, report, attr, &scheduler, interpreters);
            }
            seen.insert(key_of(&report.wait), snapshot);
        })?;
        if is_denied && !std::mem::replace(&mut self.has_warned, true) {
            warn!(
                "the stacks of some threads that were still waiting are cut short, since their \
                 memory may not be read; {}",
                remedy("CAP_SYS_PTRACE")
            );
        }
        Ok(seen)
    }

    fn filter_out(&mut self, period: u64) {
        self.news.filtered += 1;
        self.news.filtered_in_userspace += 1;
        self.news.filtered_period += period;
    }

    /// Takes a wait, or the nanoseconds of one whose stack is missing.
    fn filter_and_write(&mut self, wait: Result<Snapshot, u64>, queue: &mut Queue) {
        let news = &mut self.news;
        match wait {
            Ok(wait) if may_keep(self.program.as_deref(), &wait) => wait.put(&self.waits, queue),
            Ok(Snapshot { wait, .. }) => self.filter_out(wait.period),
            Err(period) => {
                (news.lost, news.lost_period) = (news.lost + 1, news.lost_period + period);
            }
        }
    }

    fn drain_ring(&mut self, ring: &mut SampleRing, queue: &mut Queue) {
        let (mut records, mut stack_copies) =
            (std::mem::take(&mut self.relayed), StackCopies::default());
        ring.drain(&mut records, &mut stack_copies);
        queue.stacks.bytes += stack_copies.bytes;
        let mut copies = stack_copies.copies.into_iter().peekable();
        let sample_type = self.waits.attr.sample_type | SampleType::RAW;
        let attr = Attr { sample_type, ..self.waits.attr };
        let samples = Record::all(&records).filter(|record| record.kind() == Kind::SAMPLE);
        for sample in samples.filter_map(|record| Sample::parse(record, &attr, 0)) {
            let copy =
                copies.next_if(|(owner, _)| (owner.time, owner.tid) == (sample.time, sample.tid));
            let copy = copy.map(|(_, copy)| copy);
            if let Some(snapshot) = Snapshot::of_sample(&sample, copy, &self.programs.scheduler) {
                self.take(snapshot, queue);
            }
        }
        records.clear();
        self.relayed = records;
    }

    fn take(&mut self, snapshot: Snapshot, queue: &mut Queue) {
        match (snapshot.wait.kind, &mut self.pairing, &self.wakers) {
            (kind::WAKING, _, Some(wakers)) => snapshot.put(wakers, queue),
            (kind::BEGINNING, Some(pairing), _) => pairing.begin(snapshot),
            (kind::END, Some(pairing), _) => {
                if let Some(whole) = pairing.end(snapshot) {
                    self.filter_and_write(Ok(whole), queue);
                }
            }
            _ => snapshot.put(&self.waits, queue),
        }
    }

    /// Every ring has been drained.
    fn end_round(&mut self, queue: &mut Queue) {
        let outcomes = self.pairing.as_mut().map(|pairing| pairing.end_round(self.most_threads));
        outcomes.into_iter().flatten().for_each(|wait| self.filter_and_write(wait, queue));
    }

    fn lengths(&self) -> Lengths {
        let mut lengths = self.programs.lengths();
        let pairs = lengths.as_flattened_mut().iter_mut().zip(self.own_lengths.as_flattened());
        pairs.for_each(|(total, own)| *total += own);
        lengths
    }
}

impl OpenSource for OpenWaits {
    /// Other events can take samples in the programs' own code.
    fn describe(&self, encoder: &mut Encoder) {
        for (name, code) in self.programs.functions() {
            let (start, len) = (code.start, (code.end - code.start) as u32);
            encoder.kernel_symbol(&KernelSymbol {
                start,
                len,
                removed: false,
                name: name.as_bytes(),
            });
        }
    }

    fn set_enabled(&mut self, event: usize, is_enabled: bool, queue: &mut Queue) -> Result<()> {
        if event != self.waits.event || is_enabled == self.is_running {
            return Ok(());
        }
        self.is_running = is_enabled;
        if is_enabled { self.start() } else { self.pause(queue) }
    }

    fn plan_changed(&mut self, plan: &Plan) {
        let event = &plan.events[self.waits.event];
        self.program = event.filter.as_ref().map(|placement| placement.filter.program());
        self.programs.confine_to_cgroup(event.cgroup.as_ref().and_then(|it| it.id()).unwrap_or(0));
    }

    fn drain(&mut self, rings: &mut [SampleRing], queue: &mut Queue) {
        let event = self.waits.event;
        for ring in rings.iter_mut().filter(|ring| ring.writers[0] == event) {
            self.drain_ring(ring, queue);
        }
        self.end_round(queue);
    }

    /// Writes what has passed of the long waits that are going on.
    fn flush_unfinished(&mut self, queue: &mut Queue) -> Result<()> {
        if !self.is_running {
            return Ok(());
        }
        self.take_pieces(Clock::MONOTONIC.now_ns(), SHORTEST_SPLIT_NS, queue)
    }

    /// The nanoseconds of all waits so far, whatever became of them.
    fn count(&self, event: usize) -> Option<u64> {
        (event == self.waits.event).then(|| self.lengths().iter().map(|[_, period]| period).sum())
    }

    fn update_ledger(
        &mut self,
        events: &Events,
        filters: &[Option<KernelFilter>],
        is_thorough: bool,
        out: &mut BytesMut,
    ) {
        let news_of = |total: u64, written: &mut u64| total - std::mem::replace(written, total);
        let (mut news, time) = (std::mem::take(&mut self.news), Clock::MONOTONIC.now_ns());
        news.untracked = news_of(self.programs.untracked(), &mut self.written.untracked);
        if is_thorough || self.written.lengths_at.elapsed() >= LENGTHS_INTERVAL {
            self.written.lengths_at = Instant::now();
            for (totals, written) in self.lengths().into_iter().zip(&mut self.written.lengths) {
                news.lengths
                    .push([0, 1].map(|figure| news_of(totals[figure], &mut written[figure])));
            }
        }
        news.put(self.waits.event, &events[self.waits.event], time, out);
        if let Some((Layout { event, .. }, filter)) =
            self.wakers.zip(filters[self.waits.event].as_ref())
        {
            let lost = news_of(filter.lost_wakers(), &mut self.written.lost_wakers);
            Tally { lost, ..Tally::default() }.put(event, &events[event], time, out);
        }
    }
}

/// Tests on names are left to the pipeline.
fn may_keep(filter: Option<&Program>, wait: &Snapshot) -> bool {
    filter.is_none_or(|filter| !matches!(filter.evaluate(&wait.values()), Verdict::Drop))
}
