//! The probes during a recording: prepares their programs, starts the prober's thread, and implements
//! [`OpenSource`].

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use bytes::BytesMut;
use foldhash::HashSet;
use log::debug;
use recorder_common::probes::Trap;

use super::attached::{Attached, ProbeSet};
use super::binaries::Binaries;
use super::budget::Watchdog;
use super::calls::{CallMonitor, MonitoredSubject};
use super::coverage::Coverage;
use super::plan::has_uprobes;
use super::prober::{CallTracking, Gaps, Prober};
use super::removal::{Probe, Registry};
use super::request::Request;
use super::scope::Scope;
use super::survey::Surveyor;
use super::{Extent, cost};
use crate::bpf::probes::{Members, ProbePrograms, ProbeSwitch, ThreadCosts};
use crate::bpf::{CallTable, KernelFilter, ProgramSymbols};
use crate::format::events::Events;
use crate::format::note::{Counter, put_increment};
use crate::format::side_band::Encoder;
use crate::host::clock::Clock;
use crate::host::procfs;
use crate::perf::refusal;
use crate::perf::rings::SampleRing;
use crate::perf::uprobe::{Uprobes, attach_to_tracepoint};
use crate::plan::calls::{CallBounds, CallPlan};
use crate::plan::events::ProbePoint;
use crate::queue::Queue;
use crate::source::allocations::{AllocatorSearch, HeapMonitor};
use crate::source::files;
use crate::source::inbox::Inbox;
use crate::source::labels::sites::SiteLabels;
use crate::source::{AttachContext, OpenSource};
use crate::symbols::sites::{Role, SiteRules};
use crate::target::Change;
use crate::text::short_time;

pub struct OpenProbes {
    inbox: Arc<Inbox>,
    /// The prober's thread, until the recording is over, and then what that has returned.
    thread: Option<JoinHandle<Prober>>,
    prober: Option<Prober>,
    gaps: Arc<Gaps>,
    calls: Option<CallMonitor>,
    heap: Option<HeapMonitor>,
    /// For each probe that is an event, the index of that event and the switch of its programs.
    events: Vec<(usize, Arc<ProbeSwitch>)>,
    _tracepoints: Vec<Probe>,
    symbols: ProgramSymbols,
    watchdog: Watchdog,
}

/// What is loaded before the events are opened.
pub struct Loaded {
    pub extent: Extent,
    pub rules: SiteRules,
    pub members: Option<Members>,
    pub costs: ThreadCosts,
    /// The programs that measure traps.
    pub trial: ProbePrograms,
    /// The programs of the probes that are events, each with the index of its event.
    pub samplers: Vec<(usize, ProbePrograms)>,
}

/// What is gathered before the prober starts.
struct Preparation<'a> {
    extent: &'a Extent,
    members: Option<&'a Members>,
    requests: Vec<Request>,
    sets: Vec<ProbeSet>,
    tracepoints: Vec<Probe>,
    registry: &'a Registry,
    costs: &'a ThreadCosts,
    labels: Option<&'a SiteLabels>,
    trap_ns: [u64; Trap::ALL.len()],
}

impl Preparation<'_> {
    fn add_set(
        &mut self,
        programs: ProbePrograms,
        subject: Option<u32>,
        has_tracepoint: bool,
    ) -> Result<()> {
        programs.charge_to(self.costs, self.trap_ns)?;
        // A process's probes fire for all of its threads, and a tracepoint for every task.
        if self.extent.has_single_threads || has_tracepoint && !self.extent.is_system_wide {
            programs.switch.confine_to_members();
        }
        let is_shared = self.extent.may_share() && !has_tracepoint;
        self.sets.push(ProbeSet { programs, subject, is_shared, allocator_notice: None });
        Ok(())
    }

    fn add_allocations(
        &mut self,
        mut programs: ProbePrograms,
        point: &ProbePoint,
        follows_frees: bool,
        context: &AttachContext,
    ) -> Result<HeapMonitor> {
        let (frees, operands) = programs.take_allocation_maps()?;
        let search =
            AllocatorSearch::new(operands, follows_frees, context.options, context.sampler);
        let monitor = HeapMonitor::new(frees, search.findings.clone(), context);
        let set = self.sets.len();
        self.requests.push(Request::of_allocations(point, search, set));
        self.add_set(programs, None, false)?;
        let call_ns = self.trap_ns[Trap::Emulated as usize] + self.trap_ns[Trap::Stepped as usize];
        self.sets[set].allocator_notice = Some(format!(
            "the target has no sampler in front of its allocator, so each of its calls is probed, at about \
             {} a call; a sampler costs a few nanoseconds, and `recorder sampler` writes one to \
             preload into a dynamic program",
            short_time(call_ns)
        ));
        Ok(monitor)
    }

    fn add_subject(
        &mut self,
        subject: u32,
        bounds: &CallBounds,
        table: &CallTable,
    ) -> Result<MonitoredSubject> {
        let refused = || refusal::program("--calls");
        let programs = table.programs_of(subject, self.members).with_context(refused)?;
        let points = match bounds {
            CallBounds::Function(point) => vec![(point, Role::Entry)],
            CallBounds::Span([start, end]) => vec![(end, Role::End), (start, Role::Start)],
        };
        let has_tracepoint = points.iter().any(|it| matches!(it.0, ProbePoint::Tracepoint { .. }));
        let switch = Arc::clone(&programs.switch);
        let set = self.sets.len();
        self.add_set(programs, Some(subject), has_tracepoint)?;
        for (point, role) in points {
            if let ProbePoint::Tracepoint { id, name } = point {
                if let (Role::Start, Some(labels)) = (role, self.labels) {
                    labels.publish_tracepoint(name, subject)?;
                }
                let program = self.sets[set].programs.for_tracepoint(role).with_context(refused)?;
                let attached = attach_to_tracepoint(*id, program);
                let attached = attached.with_context(|| format!("cannot hook the {point}"))?;
                self.tracepoints.push(self.registry.add(attached.into()));
            } else {
                self.requests.push(Request::new(point, role, set));
            }
        }
        Ok(MonitoredSubject::new(switch))
    }

    fn add_calls(
        &mut self,
        plan: &CallPlan,
        table: CallTable,
    ) -> Result<(CallMonitor, CallTracking)> {
        let subjects =
            (0..).zip(plan.bounds()).map(|(index, it)| self.add_subject(index, it, &table));
        let subjects = subjects.collect::<Result<_>>()?;
        let (reader, editor, processes) = table.split(plan.rules.threshold_ns)?;
        let coverage = Coverage::new(processes);
        let monitor =
            CallMonitor::new(reader, Arc::clone(&coverage.findings), plan.rules, subjects);
        Ok((monitor, CallTracking { surveyor: Surveyor::new(editor, plan), coverage }))
    }
}

/// See [`cost::measure`]. Without this, probes could stall the target unnoticed.
fn measure_traps(trial: &mut ProbePrograms) -> Result<([u64; Trap::ALL.len()], Vec<OwnedFd>)> {
    Uprobes::find()?;
    let (trap_ns @ [_, emulated, _, stepped], probes) = cost::measure(trial, Role::Hold)?;
    debug!(
        "a probe's trap takes {emulated} ns on an emulated instruction, and {stepped} ns on a stepped one"
    );
    Ok((trap_ns, probes))
}

impl OpenProbes {
    pub(super) fn attach(loaded: Loaded, context: &mut AttachContext) -> Result<Self> {
        let Loaded { extent, rules, members, costs, mut trial, samplers } = loaded;
        let AttachContext { plan, options, processes, command, .. } = *context;
        let mut scope = Scope {
            cgroup: extent.cgroup.clone(),
            single_threads: options.target.lister(None).single_threads(),
            partly_recorded: processes.partly_recorded(),
            members,
            ..Scope::default()
        };
        let running = scope.select(processes.list());
        if let Some(members) = &mut scope.members {
            scope.single_threads.iter().try_for_each(|&tid| members.add_thread(tid))?;
        }
        let (trap_ns, trial_probes) =
            if has_uprobes(plan) { measure_traps(&mut trial)? } else { Default::default() };
        let registry = Arc::new(Registry::new());
        let labels = SiteLabels::new(context.labels.as_ref(), rules.has_cookies);
        let mut preparation = Preparation {
            extent: &extent,
            members: scope.members.as_ref(),
            requests: Vec::new(),
            sets: Vec::new(),
            tracepoints: Vec::new(),
            registry: &registry,
            costs: &costs,
            labels: labels.as_ref(),
            trap_ns,
        };
        let calls = plan.calls.as_ref().zip(context.calls.take());
        let calls = calls.map(|(plan, table)| preparation.add_calls(plan, table)).transpose()?;
        let (calls, tracking) = calls.unzip();
        let mut events = Vec::new();
        let mut heap = None;
        for (event, programs) in samplers {
            let point =
                plan.events[event].spec.probe.as_ref().context("a probe lacks its point")?;
            events.push((event, Arc::clone(&programs.switch)));
            if let &ProbePoint::Allocations { follows_frees } = point {
                heap =
                    Some(preparation.add_allocations(programs, point, follows_frees, context)?);
            } else {
                preparation.requests.push(Request::new(
                    point,
                    Role::Sample,
                    preparation.sets.len(),
                ));
                preparation.add_set(programs, None, false)?;
            }
        }
        let Preparation { requests, sets, tracepoints, .. } = preparation;
        let watchdog = Watchdog::start(costs, options, Arc::clone(&registry))?;

        let foreign_inodes = sets.iter().any(|set| set.is_shared).then(|| {
            let own = HashSet::from_iter(running.iter().copied());
            files::inodes_of_code(procfs::processes().into_iter().filter(|pid| !own.contains(pid)))
        });
        let clock = Clock(plan.events[0].spec.attr.clock_id);
        let unused = trial_probes.into_iter().map(|probe| registry.add(probe)).collect();
        let mut attached =
            Attached::new(sets, extent.is_system_wide, foreign_inodes.flatten(), clock, registry);
        attached.unused = unused;
        let mut prober =
            Prober::new(attached, Binaries::new(requests, rules, labels), scope, tracking);
        prober.begin(&running, command)?;
        let symbols = prober.program_symbols();

        let inbox = Arc::<Inbox>::default();
        let gaps = Arc::clone(&prober.gaps);
        let incoming = Arc::clone(&inbox);
        let follow = move || {
            prober.follow(&incoming);
            prober
        };
        let thread = (std::thread::Builder::new().name("recorder-probe".into()).spawn(follow))
            .context("cannot start a thread; check `ulimit -u`")?;
        Ok(Self {
            inbox,
            thread: Some(thread),
            prober: None,
            gaps,
            calls,
            heap,
            events,
            _tracepoints: tracepoints,
            symbols,
            watchdog,
        })
    }

    fn switch_of(&self, event: usize) -> Option<&ProbeSwitch> {
        self.events.iter().find(|(index, _)| *index == event).map(|(_, switch)| &**switch)
    }

    /// Waits until the prober has dealt with every change so far, and has ended.
    fn end_prober(&mut self) {
        self.inbox.close();
        if let Some(thread) = self.thread.take() {
            self.prober = thread.join().ok();
        }
    }
}

impl Drop for OpenProbes {
    fn drop(&mut self) {
        self.end_prober();
    }
}

impl OpenSource for OpenProbes {
    fn describe(&self, encoder: &mut Encoder) {
        self.symbols.put(encoder);
    }

    fn set_sampling(&mut self, is_on: bool) {
        if let Some(calls) = &mut self.calls {
            calls.set_running(is_on);
        }
    }

    fn set_enabled(&mut self, event: usize, is_enabled: bool, _: &mut Queue) -> Result<()> {
        if let Some(switch) = self.switch_of(event) {
            switch.set(is_enabled);
        }
        Ok(())
    }

    fn target_changed(&mut self, changes: &[Change], complete: Option<u64>) {
        self.inbox.add(changes, complete);
        self.heap.iter_mut().for_each(|heap| heap.target_changed(changes));
    }

    fn drain(&mut self, _: &mut [SampleRing], queue: &mut Queue) {
        self.heap.iter_mut().for_each(|heap| heap.drain(&mut queue.batch));
    }

    fn flush_unfinished(&mut self, queue: &mut Queue) -> Result<()> {
        self.heap.iter_mut().for_each(|heap| heap.prepare_listing(&mut queue.batch));
        Ok(())
    }

    fn preview_unfinished(&mut self, _: u64, queue: &mut Queue) -> Result<()> {
        self.flush_unfinished(queue)
    }

    fn begin_round(&mut self, time: u64, queue: &mut Queue) {
        if let Some(calls) = &mut self.calls {
            calls.drain(time, queue);
        }
    }

    fn check(&self) -> Result<()> {
        self.watchdog.check()
    }

    fn take_trigger(&mut self) -> bool {
        self.calls.as_mut().is_some_and(|calls| std::mem::take(&mut calls.saw_slow))
    }

    fn update_ledger(
        &mut self,
        _: &Events,
        _: &[Option<KernelFilter>],
        is_thorough: bool,
        out: &mut BytesMut,
    ) {
        if let Some(calls) = &mut self.calls {
            calls.update_ledger(is_thorough, out);
        }
        self.heap.iter_mut().for_each(|heap| heap.update_ledger(out));
        put_increment(out, 0, Counter::PROBE_PEAK, self.watchdog.take_peak());
        put_increment(out, 0, Counter::OVER_BUDGET, self.watchdog.has_overrun().into());
        let Gaps { late, unprobed } = &*self.gaps;
        put_increment(out, 0, Counter::PROBED_LATE, late.swap(0, Ordering::Relaxed));
        put_increment(out, 0, Counter::UNPROBED, unprobed.swap(0, Ordering::Relaxed));
    }

    fn count(&self, event: usize) -> Option<u64> {
        self.switch_of(event).map(ProbeSwitch::hits)
    }

    fn stop(&mut self, queue: &mut Queue) {
        if let Some(calls) = &mut self.calls {
            calls.stop(self.watchdog.probed_until(), queue);
        }
        self.heap.iter_mut().for_each(|heap| heap.stop(&mut queue.batch));
        self.watchdog.stop();
    }

    fn settle(&mut self, queue: &mut Queue) {
        self.end_prober();
        self.begin_round(Clock::MONOTONIC.now_ns(), queue);
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        self.end_prober();
        self.watchdog.check()?;
        self.prober
            .as_ref()
            .ok_or(anyhow!("the probing thread panicked"))?
            .binaries
            .check_all_found()
    }
}
