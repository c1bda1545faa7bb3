//! Runs the pipeline on the records that are drained from the rings.
//!
//! Each batch is first prescanned for new mappings, so that their binaries are pinned early. Its
//! records are then put in order and go through the pipeline. After each round, the processor
//! publishes what the filters have learnt to the kernel's name tables, and asks the session to read
//! from /proc the processes that the pipeline knows too little about.
//!
//! When the pipeline falls behind, further threads unwind the queued samples ahead of their turn.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;

use super::calls::CallFilter;
use super::cgroups::CgroupFinder;
use super::interpreters::InterpreterRegistry;
use super::jit::{JitSetup, Launched};
use super::labels::LabelFinisher;
use super::steps::Steps;
use crate::bpf::NameTables;
use crate::filter::Filter;
use crate::format::attr::SampleType;
use crate::format::interpreted::Volume;
use crate::format::ledger::Ledger;
use crate::format::sample::Sample;
use crate::format::stack_copy::StackCopies;
use crate::format::{Header, LiveStream, Pid};
use crate::host::clock::Clock;
use crate::host::sys;
use crate::machine::Machine;
use crate::messages::warn_of_each;
use crate::pipeline::filter::{Filters, Verdict};
use crate::pipeline::heap::{Follower, HeapStage};
use crate::pipeline::{self, Consumer, Pass, Pipeline, Undecided};
use crate::queue::{FilterUpdate, Job, Jobs, Moment};
use crate::symbols::jit::JitOptions;
use crate::symbols::{Budget, JitSearch};

/// A generous bound on the time from the kernel timestamping a record to writing it to its ring.
pub const STAMPING_MARGIN_NS: u64 = 20_000_000;
/// If a round has waited this long in the queue, one thread cannot keep up.
const LAG_NS: u64 = 30_000_000;
/// How many bytes of queued jobs are unwound ahead at a time.
const AHEAD_BYTES: usize = 4 << 20;
/// How often free heap memory is returned to the system.
const TRIM_INTERVAL_NS: u64 = 1_000_000_000;

/// What a processor needs, in a form that can be sent to its thread.
pub struct ProcessorConfig {
    /// Its attrs give the layout that samples have in the rings, which may differ from the file's.
    pub header: Header,
    pub clock: Clock,
    /// For each event, the clauses that userspace tests.
    pub filters: Vec<Option<Arc<Filter>>>,
    pub undecided: Undecided,
    /// The kernel's name tables, each with the index of the event whose program uses them.
    pub tables: Vec<(usize, NameTables)>,
    /// The executable of a command that has yet to start.
    pub program: Option<PathBuf>,
    /// Asks the session to read a process from /proc.
    pub describe_requests: Sender<Pid>,
    /// See [`crate::plan::Policy`] for this field and the next two.
    pub pinning: Option<Duration>,
    pub sweeps_rarely: bool,
    pub binary_budget: usize,
    /// How many threads may unwind at once.
    pub unwinders: usize,
    /// Set if samples are kept only inside calls.
    pub calls: Option<CallFilter>,
    pub labels: Option<LabelFinisher>,
    pub heap: Option<Follower>,
    pub jit: Option<JitSetup>,
    pub interpreters: Option<InterpreterRegistry>,
    pub pass: Pass,
    /// See [`pipeline::Config::first_volume`].
    pub first_volume: Volume,
}

pub struct Processor<C> {
    stream: LiveStream,
    steps: Steps<C>,
    previous_drain: Moment,
    /// When free memory was last returned to the system, by the monotonic clock.
    last_trim: u64,
    describe_requests: Sender<Pid>,
    pins_binaries: bool,
    interpreters: Option<InterpreterRegistry>,
    /// See [`JitSetup::launched`].
    launched: Option<Launched>,
    unwinders: usize,
    /// Whether the last round waited too long in the queue. See [`LAG_NS`].
    is_behind: bool,
}

impl<C: Consumer> Processor<C> {
    pub fn new(config: ProcessorConfig, consumer: C) -> Self {
        let ProcessorConfig {
            header,
            clock,
            filters,
            undecided,
            tables,
            program,
            describe_requests,
            pinning,
            sweeps_rarely,
            binary_budget,
            unwinders,
            calls,
            labels,
            heap,
            jit,
            interpreters,
            pass,
            first_volume,
        } = config;
        let mut machine = Machine::live_with_budget(clock, Budget::new(binary_budget));
        let filters = Filters::for_each_event(filters);
        machine.symbols.delay_unpinning(pinning.unwrap_or_default());
        if sweeps_rarely {
            machine.sweep_less_often();
        }
        if interpreters.is_some() {
            machine.look_for_interpreters();
        }
        if jit.is_some() {
            machine.symbols.jit_options = JitOptions { clock: Some(clock), monotonic_start: None };
        }
        let has_cgroups = header.events.iter().any(|event| event.attr.samples(SampleType::CGROUP));
        let heap =
            heap.map_or(HeapStage::AsListed, |follower| HeapStage::Follow(Box::new(follower)));
        let config =
            pipeline::Config { selection: None, filters, undecided, pass, first_volume, heap };
        let mut steps = Steps {
            calls,
            labels: labels.map(Box::new),
            pipeline: Pipeline::new(machine, config, consumer),
            tables,
            cgroups: if has_cgroups { CgroupFinder::new(clock) } else { None },
            filter_updates: VecDeque::new(),
        };
        if let Some(program) = program {
            steps.read_binaries_of(&program);
        }
        Self {
            stream: LiveStream::new(header),
            steps,
            previous_drain: Moment::default(),
            last_trim: Clock::MONOTONIC.now_ns(),
            describe_requests,
            pins_binaries: pinning.is_some(),
            interpreters,
            launched: jit.and_then(|jit| jit.launched),
            unwinders,
            is_behind: false,
        }
    }

    pub fn header(&self) -> &Header {
        self.stream.header()
    }

    pub fn pipeline(&self) -> &Pipeline<C> {
        &self.steps.pipeline
    }

    pub fn parts(&mut self) -> (&Header, &mut Pipeline<C>) {
        (self.stream.header(), &mut self.steps.pipeline)
    }

    pub fn label_warnings(&self) -> Vec<String> {
        self.steps.labels.iter().flat_map(|labels| labels.warnings()).collect()
    }

    pub fn into_pipeline(self) -> Pipeline<C> {
        warn_of_each(self.label_warnings());
        self.steps.pipeline
    }

    /// The ledger as of the last [`Self::update_ledger`], for a consumer that keeps no ledger
    /// itself.
    pub fn ledger(&self) -> &Ledger {
        self.stream.ledger()
    }

    pub fn update_ledger(&mut self) {
        for (event, changes) in self.steps.pipeline.take_changes() {
            self.stream.ledger_mut().apply(event, &changes);
        }
    }

    /// Gives the consumer the heap as it is now, and has [`Self::ledger`] count that.
    pub fn list_heap(&mut self) -> Result<()> {
        let Pipeline { heap: HeapStage::Follow(follower), machine, consumer, .. } =
            &mut self.steps.pipeline
        else {
            return Ok(());
        };
        follower.list(false, self.stream.header(), machine, consumer)?;
        follower.count_in(self.stream.ledger_mut());
        Ok(())
    }

    pub fn schedule_filter_update(&mut self, update: FilterUpdate) {
        self.steps.filter_updates.push_back(update);
    }

    /// Looks through a batch for new mappings before it is sorted: pins their binaries (see
    /// [`Machine::prescan`]), and notes new interpreters and JIT runtimes.
    pub fn prescan(&mut self, records: &mut [u8]) {
        let machine = &mut self.steps.pipeline.machine;
        if self.pins_binaries {
            machine.prescan(self.stream.header(), records);
        }
        if let Some(interpreters) = &mut self.interpreters {
            interpreters.note_batch(machine, records);
        }
        if let Some(launched) = &self.launched {
            for (pid, runtime) in machine.new_runtimes(records) {
                launched.add(pid, runtime);
            }
        }
    }

    /// Blocks until some jobs are ready to be processed. An empty result means that the queue was
    /// dropped.
    pub fn take_jobs(&mut self, jobs: &Jobs) -> Vec<Job> {
        let unwinds_ahead = self.is_behind && self.unwinders > 1;
        let mut ready = if self.steps.calls.is_some() {
            self.take_delayed_jobs(jobs)
        } else {
            jobs.take(if unwinds_ahead { AHEAD_BYTES } else { 0 })
        };
        if unwinds_ahead {
            self.unwind_ahead(&mut ready);
        }
        ready
    }

    fn take_delayed_jobs(&mut self, jobs: &Jobs) -> Vec<Job> {
        loop {
            let mut job = jobs.take(0).pop();
            let is_abandoned = job.is_none();
            // Pin binaries now, since they may be deleted while their records are delayed.
            if let Some(Job::Records(records, _)) = &mut job {
                self.prescan(records);
            }
            let Some(calls) = &mut self.steps.calls else { return Vec::from_iter(job) };
            let ready = calls.submit(job, Clock::MONOTONIC.now_ns());
            if is_abandoned || !ready.is_empty() {
                return ready;
            }
        }
    }

    fn unwind_ahead(&self, jobs: &mut [Job]) {
        let batches = jobs.iter_mut().filter_map(|job| match job {
            Job::Records(records, stacks) => Some((&records[..], stacks)),
            _ => None,
        });
        let is_wanted = |sample: &Sample| self.steps.verdict_of_call(sample) != Verdict::Drop;
        let Pipeline { machine, unwind, .. } = &self.steps.pipeline;
        unwind.unwind_ahead(self.stream.header(), machine, batches, is_wanted, self.unwinders);
    }

    pub fn feed(&mut self, records: &[u8], stacks: StackCopies) -> Result<()> {
        if let Some(interpreters) = &mut self.interpreters {
            interpreters.note_stacks(&stacks);
        }
        self.steps.pipeline.unwind.add_stack_copies(stacks);
        self.steps.pipeline.follow_jit_maps(JitSearch::OpenFiles);
        self.stream.feed(records, &mut self.steps)
    }

    /// Sends the records up to `time` through the pipeline. No earlier record is expected any more.
    pub fn release(&mut self, time: u64) -> Result<()> {
        self.stream.release(time, &mut self.steps)?;
        self.steps.pipeline.unwind.forget_stack_copies(time);
        Ok(())
    }

    /// Like [`Self::release`], for the end of a file: no note is held back either.
    pub fn release_for_good(&mut self, time: u64) -> Result<()> {
        self.release(time)?;
        (0..2).try_for_each(|_| self.steps.pass_on_held_notes(self.stream.header()))
    }

    /// Ends a round. Every ring was drained after `began`, and the FINISHED_ROUND record was fed.
    pub fn drained(&mut self, began: Moment) -> Result<()> {
        let previous = std::mem::replace(&mut self.previous_drain, began);
        // The time up to which all records have been processed.
        let complete =
            |began: u64, previous: u64| began.saturating_sub(STAMPING_MARGIN_NS).max(previous);
        // FINISHED_ROUND has released only the previous round. The older records of a long round
        // need not wait for the next one.
        self.release(began.recorded.saturating_sub(STAMPING_MARGIN_NS))?;
        self.steps.pass_on_held_notes(self.stream.header())?;
        self.steps.refilter_up_to(complete(began.recorded, previous.recorded));
        let Steps { calls, pipeline, .. } = &mut self.steps;
        pipeline.advance_to(complete(began.recorded, previous.recorded));
        if let Pipeline { heap: HeapStage::Follow(follower), machine, consumer, .. } = pipeline {
            let time = complete(began.recorded, previous.recorded);
            follower.advance_to(time, self.stream.header(), machine, consumer)?;
        }
        if let Some(calls) = calls {
            calls.advance_to(complete(began.recorded, previous.recorded));
        }
        self.steps.publish_tables(complete(began.monotonic, previous.monotonic));
        if let Some(launched) = &self.launched {
            launched.advance_to(complete(began.monotonic, previous.monotonic));
        }
        let Steps { calls, pipeline, .. } = &mut self.steps;
        if let Some(interpreters) = &mut self.interpreters {
            interpreters.end_round(&pipeline.machine);
        }
        for pid in pipeline.machine.take_description_requests() {
            let _ = self.describe_requests.send(pid);
        }
        // A delayed round is released only when a later round's reports arrive, which adds to its
        // wait.
        let delay = calls.as_ref().map_or(0, |it| it.delay_ns().saturating_add(LAG_NS));
        let due = (began.monotonic + LAG_NS).saturating_add(delay);
        self.is_behind = began.monotonic > 0 && Clock::MONOTONIC.now_ns() > due;
        if began.monotonic > self.last_trim + TRIM_INTERVAL_NS {
            self.last_trim = began.monotonic;
            sys::return_free_memory();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;

    use super::*;
    use crate::format::Tid;
    use crate::format::attr::UserStack;
    use crate::format::note::UndecidedCause;
    use crate::format::record::{Kind, Mode, put_record};
    use crate::format::stack_copy::{Piece, SampleKey, StackCopy};
    use crate::pipeline::tests::Marks;
    use crate::synthetic::{FIRST_PID, Script, build};

    const MILLISECOND: u64 = 1_000_000;

    struct Frames(Vec<u64>);

    impl Consumer for Frames {
        fn wants_stacks(&self, _event: usize) -> bool {
            true
        }

        fn sample(&mut self, _: &Header, _: &mut Machine, sample: &Sample) -> Result<()> {
            self.0.extend(sample.frames().map(|(_, address)| address));
            Ok(())
        }
    }

    fn config(header: Header) -> ProcessorConfig {
        ProcessorConfig {
            header,
            labels: None,
            heap: None,
            clock: Clock::REALTIME,
            filters: Vec::new(),
            undecided: Undecided::Keep,
            tables: Vec::new(),
            program: None,
            describe_requests: std::sync::mpsc::channel().0,
            pinning: None,
            sweeps_rarely: false,
            binary_budget: usize::MAX,
            unwinders: 1,
            calls: None,
            jit: None,
            interpreters: None,
            pass: Default::default(),
            first_volume: 0,
        }
    }

    #[test]
    fn a_sample_that_may_have_missed_the_filter_of_its_time_is_undecided() {
        let mut script = Script::default();
        let mut processor = Processor::new(config(script.header.clone()), Marks::default());
        let time = 100 * MILLISECOND;
        let untested = 100 * MILLISECOND..120 * MILLISECOND;
        let update = FilterUpdate { time, untested, version: 2, filters: Vec::new() };
        processor.schedule_filter_update(update);
        // The last sample arrives out of order, after its filter has been replaced.
        for milliseconds in [90, 110, 130, 95] {
            let sample = script.at(milliseconds * MILLISECOND).sample(FIRST_PID, &[1]).take();
            processor.feed(&sample, StackCopies::default()).unwrap();
            processor.release(u64::MAX).unwrap();
        }
        let cause = Some(UndecidedCause::FilterChange);
        assert_eq!(processor.pipeline().consumer.0, [None, cause, None, cause]);
    }

    #[test]
    fn a_sample_that_comes_rounds_after_its_time_keeps_its_stack() {
        let mut script = Script::default();
        let (leaf, caller, stack) = (0x1100, 0x1200, 0x7000);
        let mut header = script.header.clone();
        let mut attr = header.events[0].attr;
        attr.sample_type = (attr.sample_type - SampleType::CGROUP) | SampleType::REGS_USER;
        // The frame, stack and instruction pointers.
        attr.user_regs = 0b111 << 6;
        attr.mark_user_stack(UserStack::Copied);
        header.events = header.events.with_attrs([attr]).unwrap();
        header.features.texts.insert(crate::format::features::Feature::ARCH, "x86_64".into());
        let mut processor = Processor::new(config(header), Frames(Vec::new()));
        let time = 100 * MILLISECOND;
        let at = |recorded| Moment { recorded, monotonic: 0 };
        let mapping = script.map(FIRST_PID, 0x1000, "/gone", build(1)).take();
        processor.feed(&mapping, StackCopies::default()).unwrap();
        (1..4).for_each(|round| processor.drained(at(time + round * MILLISECOND)).unwrap());

        put_record(&mut script.out, Kind::SAMPLE, Mode::User as u16, |out| {
            let task = FIRST_PID as u64 | (FIRST_PID as u64) << 32;
            let words = [1, leaf, task, time, 0, 2, stack, stack, leaf];
            words.into_iter().for_each(|word| out.put_u64_le(word));
        });
        let bytes = [0, caller].map(u64::to_le_bytes).concat().into();
        let copy =
            StackCopy { pieces: vec![Piece { address: stack, bytes }], ..Default::default() };
        let copies =
            vec![(SampleKey { time, pid: Pid(FIRST_PID), tid: Tid(FIRST_PID), event: 0 }, copy)];
        processor.feed(&script.out, StackCopies { copies, bytes: 0 }).unwrap();
        processor.drained(at(time + 4 * MILLISECOND)).unwrap();
        processor.release(u64::MAX).unwrap();
        assert_eq!(processor.pipeline().consumer.0, [leaf, caller - 1]);
    }
}
