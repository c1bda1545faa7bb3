//! Finds the calls that began before their probes were in place, from the threads' stacks, and adds
//! them to the kernel's table.
//!
//! The probes are attached first, so every call is either seen by them or found here. A call that
//! ends meanwhile shows in `Caller::highest_hit`. If a stack does not show whether its thread is in a
//! call, the table gets an entry that says so, and the thread is looked at again later.

mod position;
mod stack;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashMap;
use recorder_common::calls::{Caller, Ending, Report, Slot, origin, outcome};
use recorder_common::probes::ListedThread;

use position::{MappedCalls, Position};
use stack::{OneShot, StackReader};

use crate::bpf::CallEditor;
use crate::format::{Pid, Tid};
use crate::host::clock::Clock;
use crate::plan::calls::CallPlan;
use crate::source::files::{FileVersion, ProcessCode};
use crate::symbols::sites::CallCode;

/// How often a thread's stack is tried in one survey. Each attempt waits twice as long for the
/// threads that are running.
const ATTEMPTS: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(1);
/// The most threads that are sampled at once.
const MAX_ONE_SHOTS: usize = 64;
/// The first and the longest pause before the threads of unknown position are surveyed again.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// A process whose threads may be in calls.
pub struct Surveyed {
    pid: Pid,
    code: ProcessCode,
    /// By subject.
    calls: HashMap<u32, Vec<MappedCalls>>,
    has_tracepoint_spans: bool,
}

/// A thread's position with respect to each subject.
type Positions = Vec<(u32, Position)>;

pub struct Surveyor {
    table: CallEditor,
    is_innermost: bool,
    /// The subjects that are spans between tracepoints, each with its system call if it is one.
    tracepoint_spans: Vec<(u32, Option<u64>)>,
    /// The processes that have threads of unknown position: when to survey each again, and the pause
    /// before that.
    unknown: HashMap<Pid, (Option<Instant>, Duration)>,
}

/// The number of a system call, by the name of its tracepoints.
fn system_call_number(name: &str) -> Option<u64> {
    let known =
        name.parse::<syscalls::Sysno>().ok().or_else(|| name.strip_prefix("new")?.parse().ok());
    known.map(|call| call.id() as u64)
}

impl Surveyor {
    pub fn new(table: CallEditor, plan: &CallPlan) -> Self {
        let spans = (0..).zip(plan.bounds()).filter(|(_, bounds)| !bounds.has_uprobes());
        let tracepoint_spans = spans
            .map(|(subject, it)| (subject, it.system_call().and_then(system_call_number)))
            .collect();
        Self {
            table,
            is_innermost: plan.rules.is_innermost,
            tracepoint_spans,
            unknown: HashMap::default(),
        }
    }

    /// Must be called before the probes are attached whose earlier calls are to be found.
    pub fn begin_survey(&self) {
        self.table.begin_survey();
    }

    /// `calls_in` gives the code that a binary has of each subject. `None` if there is nothing to look
    /// for.
    pub fn prepare(
        &self,
        pid: Pid,
        code: ProcessCode,
        calls_in: impl Fn(FileVersion) -> Vec<(u32, Arc<CallCode>)>,
        is_first: bool,
    ) -> Option<Surveyed> {
        let mut calls = HashMap::<u32, Vec<_>>::default();
        for mapping in &code.mappings {
            for (subject, code) in calls_in(mapping.version) {
                let (addresses, bias) = (mapping.addresses.clone(), mapping.bias);
                calls.entry(subject).or_default().push(MappedCalls { addresses, bias, code });
            }
        }
        let has_tracepoint_spans = is_first && !self.tracepoint_spans.is_empty();
        (has_tracepoint_spans || !calls.is_empty()).then_some(Surveyed {
            pid,
            code,
            calls,
            has_tracepoint_spans,
        })
    }

    /// The processes that should be surveyed again now.
    pub fn take_due(&mut self) -> Vec<Pid> {
        let now = Instant::now();
        let due = self
            .unknown
            .iter_mut()
            .filter_map(|(&pid, (due, _))| due.take_if(|it| *it <= now).map(|_| pid));
        due.collect()
    }

    pub fn forget(&mut self, pid: Pid) {
        self.unknown.remove(&pid);
    }

    /// Surveys the threads that `is_recorded` picks. Returns reports for the gate.
    pub fn survey(
        &mut self,
        processes: &[Surveyed],
        is_recorded: impl Fn(Pid, Tid) -> bool,
    ) -> Result<Vec<Report>> {
        let start = Clock::MONOTONIC.now_ns();
        let by_pid = HashMap::from_iter(processes.iter().map(|it| (it.pid.0 as u32, it)));
        let mut reader = StackReader::new(processes.iter().map(|it| (it.pid, &it.code)));
        let mut pending = self.table.threads_of(processes.iter().map(|it| it.pid))?;
        pending.retain(|it| {
            by_pid.contains_key(&it.pid) && is_recorded(Pid(it.pid as i32), Tid(it.tid as i32))
        });
        let mut found = Vec::new();
        for thread in pending.iter().filter(|thread| by_pid[&thread.pid].has_tracepoint_spans) {
            let position = |&(subject, number)| (subject, position::in_kernel_span(thread, number));
            found.push((thread.clone(), self.tracepoint_spans.iter().map(position).collect()));
        }
        pending.retain(|thread| !by_pid[&thread.pid].calls.is_empty());
        for attempt in 0..ATTEMPTS {
            if !pending.is_empty() {
                pending = self.attempt(attempt, pending, &by_pid, &mut reader, &mut found)?;
            }
        }
        for thread in pending {
            let unknown =
                by_pid[&thread.pid].calls.keys().map(|&it| (it, Position::Unknown)).collect();
            found.push((thread, unknown));
        }
        let mut reports = Vec::new();
        let mut unknown = foldhash::HashSet::default();
        for (thread, positions) in found {
            for (subject, position) in positions {
                self.enter(&thread, subject, position, start, &mut reports);
                // For the other subjects, a later survey would know no more.
                let calls = by_pid[&thread.pid].calls.get(&subject).into_iter().flatten();
                if position == Position::Unknown
                    && calls.clone().count() > 0
                    && !calls.clone().any(MappedCalls::is_opaque)
                {
                    unknown.insert(thread.pid);
                }
            }
        }
        for &Surveyed { pid, .. } in processes {
            let pause =
                self.unknown.remove(&pid).map_or(FIRST_PAUSE, |(_, it)| LONGEST_PAUSE.min(2 * it));
            if unknown.contains(&(pid.0 as u32)) {
                self.unknown.insert(pid, (Some(Instant::now() + pause), pause));
            }
        }
        Ok(reports)
    }

    /// Tries to get a consistent stack of each thread. One that is off its CPU is read from outside,
    /// and counts if it has not run meanwhile. One that runs is sampled. Returns the threads that
    /// are left.
    fn attempt(
        &mut self,
        attempt: u32,
        threads: Vec<ListedThread>,
        processes: &HashMap<u32, &Surveyed>,
        reader: &mut StackReader,
        found: &mut Vec<(ListedThread, Positions)>,
    ) -> Result<Vec<ListedThread>> {
        let is_innermost = self.is_innermost;
        let positions = |thread: &ListedThread, stack: stack::Stack| -> Positions {
            let calls = processes[&thread.pid].calls.iter();
            calls
                .map(|(&subject, calls)| (subject, position::of(&stack, calls, is_innermost)))
                .collect()
        };
        let may_run = threads.iter().filter(|thread| thread.is_on_cpu != 0 || attempt > 0);
        let one_shots = may_run.take(MAX_ONE_SHOTS).filter_map(|it| Some((it, OneShot::arm(it)?)));
        let one_shots = Vec::from_iter(one_shots);
        let deadline = Instant::now() + FIRST_WAIT * (1 << attempt);
        let stopped = threads.iter().filter(|thread| thread.is_on_cpu == 0);
        let mut read =
            HashMap::from_iter(stopped.map(|it| (it.task, positions(it, reader.read(it)))));
        let mut sampled = HashMap::default();
        for (thread, one_shot) in one_shots {
            let deadline = if thread.is_on_cpu != 0 { deadline } else { Instant::now() };
            if let Some(stack) = reader.read_sampled(thread, one_shot, deadline) {
                sampled.insert(thread.task, positions(thread, stack));
            }
        }
        let later = self.table.threads_of(threads.iter().map(|thread| Pid(thread.pid as i32)))?;
        let mut later = HashMap::from_iter(later.into_iter().map(|it| ((it.task, it.tid), it)));
        let mut left = Vec::new();
        for thread in threads {
            let Some(now) = later.remove(&(thread.task, thread.tid)) else { continue };
            let has_run = now.is_on_cpu != 0 || now.switches != thread.switches;
            match sampled.remove(&thread.task).or(read.remove(&thread.task).filter(|_| !has_run)) {
                Some(positions) => found.push((thread, positions)),
                None => left.push(now),
            }
        }
        Ok(left)
    }

    /// Brings a thread's entry for a found call in line with its position.
    fn enter(
        &self,
        thread: &ListedThread,
        subject: u32,
        position: Position,
        start: u64,
        reports: &mut Vec<Report>,
    ) {
        let &ListedThread { task, pid, tid, .. } = thread;
        let slot = Slot::found(subject);
        let remove = |caller: &Caller, outcome: u16| {
            let closed_at = Clock::MONOTONIC.now_ns();
            let report = Report { closed_at, outcome, ..Report::ongoing(caller, slot, 0) };
            self.table.remove_found(task, subject).then_some(report)
        };
        let existing = self.table.get(task, slot).filter(|caller| caller.start != 0);
        if existing.is_some_and(|it| it.origin != origin::UNKNOWN || position == Position::Unknown)
        {
            return;
        }
        // A call of a function that the probes have seen says nothing about one around it.
        let (origin, stack_pointer, return_address, seen_from) = match position {
            Position::Inside { stack_pointer, return_address } => {
                (origin::STACK, stack_pointer, return_address, stack_pointer)
            }
            Position::Outside | Position::Unknown => (origin::UNKNOWN, 0, 0, u64::MAX),
        };
        let has_seen = || self.table.has_seen(task, subject, seen_from);
        // It may have been in a call since that entry was made, so its samples stay undecided.
        reports.extend(existing.and_then(|it| remove(&it, Ending::Unseen as u16)));
        if position == Position::Outside || has_seen() {
            return;
        }
        let start = existing.map_or(start, |_| Clock::MONOTONIC.now_ns());
        let caller = Caller {
            pid,
            tid,
            start,
            last_seen: start,
            stack_pointer,
            return_address,
            origin,
            ..Caller::default()
        };
        match self.table.add_found(task, subject, caller) {
            Some(report) => reports.push(report),
            None => reports.push(Report {
                pid,
                start,
                outcome: outcome::UNTRACKED,
                ..Report::default()
            }),
        }
        // From here on the probes end the call themselves.
        if has_seen() {
            reports.extend(remove(
                &Caller { origin: origin::UNKNOWN, ..caller },
                Ending::Unseen as u16,
            ));
        }
    }
}
