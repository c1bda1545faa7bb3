//! The waits during a recording: makes samples from what the scheduler's hooks send, and from the
//! waits that are still going on when a file ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::BytesMut;
use foldhash::HashMap;
use log::warn;
use recorder_common::lengths::{BUCKETS, bucket_of};
use recorder_common::program::Program;
use recorder_common::waits::{OpenWait, kind};

use super::pairing::{Key, Pairing, key_of};
use super::plan::wakers_in;
use super::programs::{Lengths, WaitPrograms};
use super::settings::Tracking;
use super::wait_sample::{Layout, WaitSample};
use super::{blocked, goroutines};
use crate::bpf::labels::LabelMaps;
use crate::bpf::{InterpreterTable, KernelFilter};
use crate::format::attr::{Attr, SampleType};
use crate::format::events::Events;
use crate::format::ledger::Tally;
use crate::format::note::{Counter, put_increment};
use crate::format::record::{Kind, Record, misc};
use crate::format::sample::Sample;
use crate::format::side_band::Encoder;
use crate::format::stack_copy::StackCopies;
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::host::privileges::remedy;
use crate::perf::rings::SampleRing;
use crate::plan::Plan;
use crate::plan::options::Tasks;
use crate::queue::Queue;
use crate::source::labels::waiting;
use crate::source::stopped_thread::StoppedThread;
use crate::source::{AttachContext, OpenSource};
use crate::target::Change;

/// An unfinished wait that is shorter than this is not split. All of it goes to the next part or
/// view.
const SHORTEST_SPLIT_NS: u64 = 100_000_000;
/// How often the histogram of lengths is written.
const LENGTHS_INTERVAL: Duration = Duration::from_secs(5);

pub struct OpenWaits {
    programs: WaitPrograms,
    waits: Layout,
    wakers: Option<Layout>,
    cpus: CpuList,
    max_threads: usize,
    /// The filter, for the waits that the kernel could not evaluate it on.
    program: Option<Box<Program>>,
    interpreters: Option<Arc<InterpreterTable>>,
    labels: Option<Arc<LabelMaps>>,
    /// Only without a resume hook, where stacks are taken as waits begin.
    pairing: Option<Pairing>,
    is_running: bool,
    /// A reused buffer for the records of one ring.
    relayed: BytesMut,
    /// The waits that were filtered or lost here, and are not yet in the ledger.
    unwritten: Tally,
    /// The histogram of the pieces that userspace claimed from threads that were still waiting.
    claimed_lengths: Lengths,
    written: Written,
    has_warned: bool,
    /// Whether the target is known to have had a Go program.
    has_go: bool,
}

/// The totals that have been written to the ledger so far.
struct Written {
    lengths: Lengths,
    lengths_at: Instant,
    untracked: u64,
    sampled_out: [u64; 3],
    lost_wakers: u64,
}

impl OpenWaits {
    /// `index` is the index of the waits' event in the plan.
    pub fn attach(
        index: usize,
        programs: WaitPrograms,
        tracking: &Tracking,
        context: &AttachContext,
    ) -> Result<Self> {
        let AttachContext { plan, events, filters, options, command, .. } = *context;
        let (event, target) = (&plan.events[index], &options.target);
        let mut lister = target.lister(command.map(|(pid, _)| pid));
        let is_command = matches!(target.tasks, Tasks::Command);
        let layout = |event: usize| Layout {
            event,
            id: events[event].ids[0],
            attr: plan.events[event].ring_attr(),
        };
        let lengths = [[0; 2]; BUCKETS];
        let lengths_at = Instant::now();
        let mut waits = Self {
            programs,
            waits: layout(index),
            wakers: wakers_in(plan).map(layout),
            cpus: event.cpus.clone(),
            max_threads: tracking.max_threads,
            program: None,
            interpreters: filters[index].as_ref().and_then(|it| it.interpreters.clone()),
            labels: context.labels.clone(),
            pairing: (!tracking.has_resume_hook).then(Pairing::default),
            is_running: false,
            relayed: BytesMut::new(),
            unwritten: Tally::default(),
            claimed_lengths: lengths,
            written: Written {
                lengths,
                lengths_at,
                untracked: 0,
                sampled_out: [0; 3],
                lost_wakers: 0,
            },
            has_warned: false,
            has_go: command.is_some_and(|(_, program)| goroutines::is_go_program(program)),
        };
        // Enrolling goes by the cgroup, so that is set first.
        waits.plan_changed(plan);
        waits.programs.add_target(
            &lister.whole_processes(),
            &lister.single_threads(),
            is_command,
        )?;
        Ok(waits)
    }

    fn start(&mut self) -> Result<()> {
        if self.pairing.is_some() {
            self.programs.send_beginnings(true);
            for (_, wait_sample) in self.list_unfinished(0, 0, |_, _| true)? {
                self.pairing.get_or_insert_default().begin(wait_sample);
            }
        }
        self.programs.count_from(Clock::MONOTONIC.now_ns());
        Ok(())
    }

    fn pause(&mut self, queue: &mut Queue) -> Result<()> {
        let now = Clock::MONOTONIC.now_ns();
        self.programs.count_up_to(now);
        self.programs.send_beginnings(false);
        let outcome = self.write_unfinished(now, 1, 0, queue);
        self.programs.count_nothing();
        outcome
    }

    /// Writes a piece, up to `time`, of each unfinished wait that is at least `least_length` long.
    ///
    /// The stacks are read first, and the pieces are claimed afterwards. A claim matches a stack
    /// only if its thread is still in the same wait, so the stack cannot have changed while it was
    /// read. The pieces get `flags`. See [`WaitSample::flags`].
    fn write_unfinished(
        &mut self,
        time: u64,
        least_length: u64,
        flags: u16,
        queue: &mut Queue,
    ) -> Result<()> {
        let needs_stack = |filter: Option<&Program>, wait_sample: &mut WaitSample| {
            wait_sample.flags = flags;
            wait_sample.passes(filter)
        };
        let mut seen = self.list_unfinished(time, least_length, needs_stack)?;
        let is_preview = flags & misc::PREVIEW != 0;
        let pieces = if is_preview { self.programs.confirm()? } else { self.programs.claim()? };
        for piece in pieces {
            let mut wait_sample = seen.remove(&key_of(&piece));
            let copied = wait_sample.iter().flat_map(|it| &it.copy).flat_map(|copy| &copy.pieces);
            queue.stacks.bytes += copied.map(|piece| piece.bytes.len()).sum::<usize>();
            if wait_sample.as_ref().is_some_and(|it| !self.cpus.contains(it.cpu)) {
                continue;
            }
            if is_preview {
                if let Some(preview) = wait_sample.take_if(|it| it.passes(self.program.as_deref()))
                {
                    preview.put(&self.waits, queue);
                    queue.send_if_large();
                }
                continue;
            }
            let [count, period] = &mut self.claimed_lengths[bucket_of(piece.length)];
            *count += 1;
            *period += piece.period;
            self.filter_and_write(wait_sample.ok_or(piece.period), queue);
            queue.send_if_large();
        }
        Ok(())
    }

    /// Makes a sample for each unfinished wait that is at least `least_length` long at `time`.
    /// Stacks are read only for the waits that `needs_stack` picks.
    fn list_unfinished(
        &mut self,
        time: u64,
        least_length: u64,
        needs_stack: impl Fn(Option<&Program>, &mut WaitSample) -> bool,
    ) -> Result<HashMap<Key, WaitSample>> {
        let mut seen = HashMap::default();
        let mut is_denied = false;
        let scheduler = self.programs.scheduler.clone();
        let has_labels = self.labels.is_some();
        self.programs.list_unfinished(
            time,
            least_length,
            has_labels,
            |report: &OpenWait, labels| {
                let mut wait_sample = blocked::sample_without_stack(report);
                if needs_stack(self.program.as_deref(), &mut wait_sample) {
                    if let Some(maps) = &self.labels {
                        let thread = StoppedThread::new(report.pid, report.tid, &report.user);
                        wait_sample.labels = waiting::complete(&thread, maps, labels);
                    }
                    let attr = &self.waits.attr;
                    let interpreters = self.interpreters.as_deref();
                    is_denied |= !blocked::add_stack(
                        &mut wait_sample,
                        report,
                        attr,
                        &scheduler,
                        interpreters,
                    );
                }
                seen.insert(key_of(&report.wait), wait_sample);
            },
        )?;
        if is_denied && !self.has_warned {
            self.has_warned = true;
            warn!(
                "the stacks of some threads that were still waiting are cut short, since their \
                 memory may not be read; {}",
                remedy("CAP_SYS_PTRACE")
            );
        }
        Ok(seen)
    }

    fn filter_out(&mut self, period: u64) {
        self.unwritten.filtered += 1;
        self.unwritten.filtered_in_userspace += 1;
        self.unwritten.filtered_period += period;
    }

    /// Writes a wait unless the filter drops it. `Err` has the nanoseconds of a wait whose stack is
    /// missing, which counts as lost.
    fn filter_and_write(&mut self, wait: Result<WaitSample, u64>, queue: &mut Queue) {
        match wait {
            Ok(mut wait_sample) => {
                if wait_sample.passes(self.program.as_deref()) {
                    wait_sample.put(&self.waits, queue);
                } else {
                    self.filter_out(wait_sample.wait.period);
                }
            }
            Err(period) => {
                self.unwritten.lost += 1;
                self.unwritten.lost_period += period;
            }
        }
    }

    fn drain_ring(&mut self, ring: &mut SampleRing, queue: &mut Queue) {
        let mut records = std::mem::take(&mut self.relayed);
        let mut stack_copies = StackCopies::default();
        ring.drain(&mut records, &mut stack_copies);
        queue.stacks.bytes += stack_copies.bytes;
        let mut copies = stack_copies.copies.into_iter().peekable();
        let sample_type = (self.waits.attr.sample_type - SampleType::AUX) | SampleType::RAW;
        let attr = Attr { sample_type, ..self.waits.attr };
        let samples = Record::all(&records).filter(|record| record.kind() == Kind::SAMPLE);
        for sample in samples.filter_map(|record| Sample::parse(record, &attr, 0)) {
            let copy =
                copies.next_if(|(owner, _)| (owner.time, owner.tid) == (sample.time, sample.tid));
            let copy = copy.map(|(_, copy)| copy);
            if let Some(wait_sample) =
                WaitSample::of_sample(&sample, copy, &self.programs.scheduler)
            {
                self.take(wait_sample, queue);
            }
        }
        records.clear();
        self.relayed = records;
    }

    /// Writes a relayed sample, or pairs it first if it is only the beginning or the end of a wait.
    fn take(&mut self, wait_sample: WaitSample, queue: &mut Queue) {
        match (wait_sample.wait.kind, &mut self.pairing, &self.wakers) {
            (kind::WAKING | kind::WAKING_FROM_OUTSIDE, _, Some(wakers)) => {
                wait_sample.put(wakers, queue);
            }
            (kind::BEGINNING, Some(pairing), _) => pairing.begin(wait_sample),
            (kind::END, Some(pairing), _) => {
                if let Some(whole) = pairing.end(wait_sample) {
                    self.filter_and_write(Ok(whole), queue);
                }
            }
            _ => wait_sample.put(&self.waits, queue),
        }
    }

    /// Called when every ring has been drained.
    fn end_round(&mut self, queue: &mut Queue) {
        let Some(pairing) = &mut self.pairing else { return };
        for wait in pairing.end_round(self.max_threads) {
            self.filter_and_write(wait, queue);
        }
    }

    fn lengths(&self) -> Lengths {
        let mut lengths = self.programs.lengths();
        let pairs = lengths.as_flattened_mut().iter_mut().zip(self.claimed_lengths.as_flattened());
        for (total, own) in pairs {
            *total += own;
        }
        lengths
    }
}

impl OpenSource for OpenWaits {
    fn describe(&self, encoder: &mut Encoder) {
        self.programs.symbols().put(encoder);
    }

    fn set_enabled(&mut self, event: usize, is_enabled: bool, queue: &mut Queue) -> Result<()> {
        if event != self.waits.event || is_enabled == self.is_running {
            return Ok(());
        }
        self.is_running = is_enabled;
        if is_enabled { self.start() } else { self.pause(queue) }
    }

    fn target_changed(&mut self, changes: &[Change], _: Option<u64>) {
        self.has_go = self.has_go || goroutines::has_started(changes);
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

    /// Writes a piece of each long wait that is still going on.
    fn flush_unfinished(&mut self, queue: &mut Queue) -> Result<()> {
        if !self.is_running {
            return Ok(());
        }
        let now = Clock::MONOTONIC.now_ns();
        self.write_unfinished(now, SHORTEST_SPLIT_NS, misc::UNFINISHED, queue)
    }

    fn preview_unfinished(&mut self, time: u64, queue: &mut Queue) -> Result<()> {
        if !self.is_running {
            return Ok(());
        }
        self.write_unfinished(time, 1, misc::UNFINISHED | misc::PREVIEW, queue)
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
        let increase_of = |total: u64, written: &mut u64| {
            let increase = total - *written;
            *written = total;
            increase
        };
        let mut unwritten = std::mem::take(&mut self.unwritten);
        let time = Clock::MONOTONIC.now_ns();
        unwritten.untracked = increase_of(self.programs.untracked(), &mut self.written.untracked);
        let (totals, written) = (self.programs.sampled_out(), &mut self.written.sampled_out);
        [unwritten.sampled_out, unwritten.sampled_out_period, unwritten.added_period] =
            [0, 1, 2].map(|figure| increase_of(totals[figure], &mut written[figure]));
        // It is repeated, so that every part and every profile of `serve` has it.
        put_increment(out, 0, Counter::GO_PROCESSES, (is_thorough && self.has_go).into());
        if is_thorough || self.written.lengths_at.elapsed() >= LENGTHS_INTERVAL {
            self.written.lengths_at = Instant::now();
            for (totals, written) in self.lengths().into_iter().zip(&mut self.written.lengths) {
                unwritten
                    .lengths
                    .push([0, 1].map(|figure| increase_of(totals[figure], &mut written[figure])));
            }
        }
        unwritten.put(self.waits.event, &events[self.waits.event], time, out);
        if let Some((Layout { event, .. }, filter)) =
            self.wakers.zip(filters[self.waits.event].as_ref())
        {
            let lost = increase_of(filter.lost_wakers(), &mut self.written.lost_wakers);
            Tally { lost, ..Tally::default() }.put(event, &events[event], time, out);
        }
    }
}
