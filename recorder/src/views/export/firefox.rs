//! The Firefox Profiler's processed format. It is a timeline, so every sample is kept in memory.

use std::io::Write;

use anyhow::Result;
use foldhash::HashMap;
use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, CpuDelta, Frame, FrameFlags, FrameHandle, FrameInfo,
    MarkerTiming, ProcessHandle, Profile, ReferenceTimestamp, SamplingInterval, StackHandle,
    ThreadHandle, Timestamp, WeightType,
};

use super::ChosenEvent;
use super::markers::{Loss, SlowCall, Wait};
use crate::format::attr::{Attr, Flags};
use crate::format::calls::Call;
use crate::format::event_kind::SampleRole;
use crate::format::record::{Mode, Record};
use crate::format::sample::Sample;
use crate::format::{Header, Pid, Tid};
use crate::machine::{CommId, Machine};
use crate::pipeline::Consumer;
use crate::profile::frames::{Detail, FrameId, Frames, Function, Inlines};
use crate::profile::intern::SliceInterner;
use crate::profile::labels::{LabelChoice, Labels};
use crate::profile::trim::Trim;
use crate::symbols::Symbols;
use crate::text::printable;
use crate::views::calls::ending_key;
use crate::views::unsymbolized::UnsymbolizedCounter;

struct Thread {
    handle: ThreadHandle,
    process: ProcessHandle,
    comm: Option<CommId>,
    /// The start of the thread's first sample and the time of its last.
    span: (u64, u64),
}

pub struct Timeline {
    frames: Frames,
    labels: Labels,
    profile: Profile,
    /// The categories of user, kernel, inlined, wait (state and waker) and runtime frames, in that
    /// order.
    categories: [CategoryHandle; 5],
    processes: HashMap<Pid, ProcessHandle>,
    threads: HashMap<(Pid, Tid), Thread>,
    frame_handles: HashMap<(ThreadHandle, FrameId), FrameHandle>,
    stacks: SliceInterner<FrameId>,
    stack_handles: HashMap<(ThreadHandle, u32), Option<StackHandle>>,
    scratch: Vec<FrameId>,
    /// The time origin of the timeline, and the thread of the first sample.
    first: Option<(u64, ThreadHandle)>,
    /// For each thread, the wait time in nanoseconds that has not yet added up to a whole sample.
    remainders: HashMap<ThreadHandle, u64>,
    /// The losses, each with its time.
    losses: Vec<(u64, Loss)>,
    unsymbolized: UnsymbolizedCounter,
}

/// The CPU time that one sample is assumed to represent, for an event that is not a clock. The
/// viewer scales each thread's track by it.
fn interval_ns(attr: &Attr) -> u64 {
    let hertz = if attr.has(Flags::FREQ) { attr.period_or_freq } else { 1000 };
    1_000_000_000 / hertz.clamp(1, 1_000_000)
}

/// The wait time that counts as one sample: the sampling interval of the `--wall` clock, or 100 µs
/// without one.
fn wait_interval_ns(header: &Header) -> u64 {
    match header.events.iter().map(|event| &event.attr).find(|attr| attr.is_part_of_wall()) {
        Some(clock) if clock.has(Flags::FREQ) => interval_ns(clock),
        Some(clock) => clock.period_or_freq.max(1),
        None => 100_000,
    }
}

impl Timeline {
    pub fn new(inlines: Inlines, labels: LabelChoice, trim: Trim) -> Self {
        let mut profile = Profile::new(
            "",
            ReferenceTimestamp::from_millis_since_unix_epoch(0.0),
            SamplingInterval::from_millis(1),
        );
        let categories = [
            ("User", CategoryColor::Yellow),
            ("Kernel", CategoryColor::Blue),
            ("Inlined", CategoryColor::Green),
            ("Waiting", CategoryColor::Purple),
            ("Runtime", CategoryColor::Magenta),
        ];
        let categories = categories.map(|(name, colour)| profile.add_category(name, colour));
        Self {
            frames: Frames::new(
                Detail { inlines, marks_undecided: true, ..Detail::default() },
                trim,
            ),
            labels: Labels::new(labels),
            profile,
            categories,
            processes: HashMap::default(),
            threads: HashMap::default(),
            frame_handles: HashMap::default(),
            stacks: SliceInterner::default(),
            stack_handles: HashMap::default(),
            scratch: Vec::new(),
            first: None,
            remainders: HashMap::default(),
            losses: Vec::new(),
            unsymbolized: UnsymbolizedCounter::default(),
        }
    }

    /// Tells the user of missing symbols, and of patterns that hid nothing.
    pub fn report_gaps(&self, symbols: &Symbols) {
        self.unsymbolized.counts.log(symbols);
        crate::messages::warn_of_each(self.frames.trim_warnings(symbols));
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Finds or adds the sample's thread. A thread is shown under its latest name, and a process
    /// under the name of its main thread.
    fn thread(
        &mut self,
        machine: &Machine,
        sample: &Sample,
        comm: CommId,
        now: Timestamp,
    ) -> ThreadHandle {
        let Sample { pid, tid, .. } = *sample;
        let is_main = tid == pid.main_thread();
        let name = || printable(machine.comm(comm));
        let thread = self.threads.entry((pid, tid)).or_insert_with(|| {
            let process = *self
                .processes
                .entry(pid)
                .or_insert_with(|| self.profile.add_process(&name(), pid.0 as u32, now));
            Thread {
                handle: self.profile.add_thread(process, tid.0 as u32, now, is_main),
                process,
                comm: None,
                span: (sample.start(), 0),
            }
        });
        thread.span.1 = sample.time;
        if thread.comm != Some(comm) {
            thread.comm = Some(comm);
            self.profile.set_thread_name(thread.handle, &name());
            if is_main {
                self.profile.set_process_name(thread.process, &name());
            }
        }
        thread.handle
    }

    /// The handle of the stack in `scratch`.
    fn stack(&mut self, symbols: &Symbols, thread: ThreadHandle) -> Option<StackHandle> {
        let Self { frames, profile, categories, frame_handles, scratch, .. } = self;
        *self.stack_handles.entry((thread, self.stacks.intern(scratch))).or_insert_with(|| {
            scratch.iter().rev().fold(None, |parent, &id| {
                let handle = *frame_handles.entry((thread, id)).or_insert_with(|| {
                    let frame = frames.get(id);
                    let kind = if frame.is_label() || frame.is_waker {
                        3
                    } else if matches!(frame.function, Function::Inlined { .. }) {
                        2
                    } else if frame.is_jit_or_interpreted(symbols) {
                        4
                    } else {
                        usize::from(frame.mode == Mode::Kernel)
                    };
                    let label = profile.intern_string(&printable(&frames.label(symbols, frame)));
                    profile.intern_frame(
                        thread,
                        FrameInfo {
                            frame: Frame::Label(label),
                            category_pair: categories[kind].into(),
                            flags: FrameFlags::empty(),
                        },
                    )
                });
                Some(profile.intern_stack(thread, parent, handle))
            })
        })
    }

    /// Adds a wait as an interval marker, and splits its weight between a sample at each end.
    fn add_wait(
        &mut self,
        header: &Header,
        wait: &Sample,
        thread: ThreadHandle,
        stack: Option<StackHandle>,
        [from, to]: [Timestamp; 2],
    ) {
        let remainder = self.remainders.entry(thread).or_default();
        let interval = wait_interval_ns(header);
        let total_ns = remainder.saturating_add(wait.period);
        *remainder = total_ns % interval;
        let weight = (total_ns / interval).try_into().unwrap_or(i32::MAX);
        for (time, weight) in [(from, weight / 2), (to, weight - weight / 2)] {
            if weight > 0 {
                self.profile.add_sample(thread, time, stack, CpuDelta::ZERO, weight);
            }
        }
        if wait.is_interval() {
            let marker = Wait { state: wait.state(), category: self.categories[3] };
            let marker = self.profile.add_marker(thread, MarkerTiming::Interval(from, to), marker);
            self.profile.set_marker_stack(thread, marker, stack);
            self.profile.set_thread_show_markers_in_timeline(thread, true);
        }
    }

    /// Adds a marker for each call that overlaps the time range of its thread's samples.
    fn add_slow_calls(&mut self, calls: &[Call], start: u64) {
        for (rank, call) in (1..).zip(calls) {
            let is_shown =
                |thread: &&Thread| call.end() >= thread.span.0 && call.start <= thread.span.1;
            let Some(thread) = self.threads.get(&(call.pid, call.tid)).filter(is_shown) else {
                continue;
            };
            let [from, to] = [call.start, call.end()]
                .map(|time| Timestamp::from_nanos_since_reference(time.saturating_sub(start)));
            let remark = if call.began_earlier { ", and began earlier" } else { "" };
            let ending = self.profile.intern_string(&[ending_key(call.ending), remark].concat());
            let marker = SlowCall { rank, length_ns: call.length, ending };
            self.profile.add_marker(thread.handle, MarkerTiming::Interval(from, to), marker);
            self.profile.set_thread_show_markers_in_timeline(thread.handle, true);
        }
    }

    /// Writes the profile. Losses belong to no thread, so their markers go on the first thread.
    pub fn write(
        mut self,
        out: &mut impl Write,
        header: &Header,
        chosen: &ChosenEvent,
    ) -> Result<()> {
        if let Some((start, thread)) = self.first {
            self.add_slow_calls(&chosen.slow_calls, start);
            for (time, loss) in self.losses {
                let when = Timestamp::from_nanos_since_reference(time.saturating_sub(start));
                self.profile.add_marker(thread, MarkerTiming::Instant(when), loss);
            }
            self.profile.set_thread_show_markers_in_timeline(thread, true);
            let start_ms = header.features.wall_clock(start).unwrap_or(0) as f64 / 1e6;
            self.profile.set_reference_timestamp(ReferenceTimestamp::from_millis_since_unix_epoch(
                start_ms,
            ));
        }
        let interval = if chosen.has_waits {
            wait_interval_ns(header)
        } else if chosen.event.attr.is_clock() {
            chosen.tally.kept_period / chosen.tally.kept.max(1)
        } else {
            interval_ns(&chosen.event.attr)
        };
        self.profile.set_interval(SamplingInterval::from_nanos(interval));
        self.profile.set_product(&chosen.caption());
        self.profile.set_symbolicated(true);
        Ok(serde_json::to_writer(out, &self.profile).map_err(std::io::Error::from)?)
    }
}

impl Consumer for Timeline {
    fn wants_stacks(&self, _event: usize) -> bool {
        true
    }

    #[inline]
    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        let view = machine.view(sample.pid, sample.tid);
        self.unsymbolized.count(&view, sample);
        self.scratch.clear();
        self.frames.push_stack(&view, sample, &mut self.scratch);
        let labels = self.labels.set_of(header, sample)?;
        self.scratch.extend(self.labels.root_frame(labels).map(|it| self.frames.root_frame(&it)));
        // Waits are ordered by their end, so even the last may have begun before every other
        // sample. With waits, the timeline therefore starts when the recording did.
        let earliest = || match header.features.clock_reference() {
            Some((start, _)) if header.events.waits().is_some() => start,
            _ => sample.time,
        };
        let comm = view.comm;
        let start = self.first.map_or_else(earliest, |first| first.0);
        let [began, now] = [sample.start(), sample.time]
            .map(|time| Timestamp::from_nanos_since_reference(time.saturating_sub(start)));
        let thread = self.thread(machine, sample, comm, began);
        self.first.get_or_insert((start, thread));
        let stack = self.stack(&machine.symbols, thread);
        if sample.attr.role() == SampleRole::OffCpu {
            self.add_wait(header, sample, thread, stack, [began, now]);
            return Ok(());
        }
        if sample.attr.role() == SampleRole::Memory {
            self.profile.set_thread_samples_weight_type(thread, WeightType::Bytes);
            // A weight has only 31 bits. No real block takes more than this many samples.
            let mut rest = sample.period.min(1 << 40);
            while let bytes @ 1.. = rest.min(i32::MAX as u64) {
                self.profile.add_sample(thread, now, stack, CpuDelta::ZERO, bytes as i32);
                rest -= bytes;
            }
            return Ok(());
        }
        let cpu = CpuDelta::from_nanos(if sample.attr.is_clock() {
            sample.period
        } else {
            interval_ns(sample.attr).saturating_mul(sample.count())
        });
        self.profile.add_sample(
            thread,
            now,
            stack,
            cpu,
            sample.count().try_into().unwrap_or(i32::MAX),
        );
        Ok(())
    }

    fn draws_wakers(&self) -> bool {
        true
    }

    fn woken_by(&mut self, machine: &mut Machine, waker: &Sample) {
        self.frames.note_waker(&machine.view(waker.pid, waker.tid), waker);
    }

    fn record(&mut self, header: &Header, _: &mut Machine, record: Record) -> Result<()> {
        self.losses.extend(Loss::from_record(header, record));
        Ok(())
    }
}
