//! The probes during a recording: loads the programs of `--calls`, starts the prober's thread, and
//! implements [`OpenSource`].

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use bytes::BytesMut;

use super::calls::CallMonitor;
use super::inbox::Inbox;
use super::prober::{Attachment, Gaps, Prober};
use super::request::Request;
use super::{HitSampler, cost};
use crate::bpf::probes::{TaskAllowlist, load_for_sites, load_for_tracepoint};
use crate::bpf::{CallTable, KernelFilter};
use crate::format::events::Events;
use crate::format::note::{Counter, put_increment};
use crate::perf::event::EventFd;
use crate::perf::refusal;
use crate::perf::uprobe::{Uprobes, attach_to_tracepoint};
use crate::plan::calls::{CallBounds, CallPlan};
use crate::plan::events::ProbePoint;
use crate::queue::Queue;
use crate::source::{AttachContext, OpenSource};
use crate::symbols::sites::Role;
use crate::target::Change;

pub struct OpenProbes {
    inbox: Arc<Inbox>,
    prober: JoinHandle<Prober>,
    gaps: Arc<Gaps>,
    calls: Option<CallMonitor>,
    /// Each with the index of its event.
    samplers: Vec<(usize, HitSampler)>,
    _tracepoints: Vec<EventFd>,
}

/// What is gathered before the prober starts.
#[derive(Default)]
struct Preparation {
    /// Whether the target has single threads. A process's probes fire for all of its threads.
    has_single_threads: bool,
    /// Whether the target is the whole machine. A tracepoint fires for every task.
    is_system_wide: bool,
    requests: Vec<Request>,
    /// One for each eBPF object whose programs must ignore the tasks outside the target.
    allowlists: Vec<TaskAllowlist>,
    tracepoints: Vec<EventFd>,
    /// The probes that measured the cost of a hit.
    unused_probes: Vec<EventFd>,
}

impl Preparation {
    fn add_calls(&mut self, plan: &CallPlan, mut table: CallTable) -> Result<CallMonitor> {
        use Role::*;
        let refused = || refusal::program("--calls");
        let ebpf = &mut table.ebpf;
        let wanted: Vec<(_, &[_])> = match &plan.bounds {
            CallBounds::Function(point) => {
                vec![(point, &[Entry, EntryOrLoop, Return, Jump, Catch])]
            }
            CallBounds::Span([start, end]) => vec![(end, &[End]), (start, &[Start])],
        };
        for (point, roles) in wanted {
            if let ProbePoint::Tracepoint { id, .. } = point {
                let program = load_for_tracepoint(ebpf, roles[0]).with_context(refused)?;
                let attached = attach_to_tracepoint(*id, program.as_fd());
                self.tracepoints
                    .push(attached.with_context(|| format!("cannot hook the {point}"))?);
            } else {
                let programs = roles.iter().map(|&role| Ok((role, load_for_sites(ebpf, role)?)));
                let programs = programs.collect::<Result<_>>().with_context(refused)?;
                self.requests.push(Request::new(point, roles[0], programs));
            }
        }
        let hit_ns = self.measure_hit_ns().unwrap_or(0);
        if self.has_single_threads || !self.tracepoints.is_empty() && !self.is_system_wide {
            self.allowlists.push(table.switch.confine(ebpf)?);
        }
        Ok(CallMonitor::new(table.into_reader(plan.choice.threshold_ns())?, &plan.choice, hit_ns))
    }

    /// Measures the cost of a hit. It uses the program that ends calls, since that program does
    /// nothing in a thread that is not in a call.
    fn measure_hit_ns(&mut self) -> Option<u64> {
        if !self.tracepoints.is_empty() {
            return None;
        }
        let mut programs = self.requests.iter().flat_map(|request| &request.programs);
        let (role, program) =
            programs.find(|(role, _)| matches!(role, Role::Return | Role::End))?;
        let (hit_ns, probes) = cost::measure(program.as_fd(), *role == Role::Return).ok()?;
        self.unused_probes = probes;
        Some(hit_ns)
    }

    fn add_event(&mut self, point: &ProbePoint, sampler: &mut HitSampler) -> Result<()> {
        let programs = vec![(Role::Sample, sampler.program.try_clone()?)];
        self.requests.push(Request::new(point, Role::Sample, programs));
        if self.has_single_threads {
            self.allowlists.push(sampler.switch.confine(&mut sampler.ebpf)?);
        }
        Ok(())
    }
}

impl OpenProbes {
    pub(super) fn attach(
        mut samplers: Vec<(usize, HitSampler)>,
        context: &mut AttachContext,
    ) -> Result<Self> {
        let AttachContext { plan, target, processes, command, .. } = *context;
        let attachment = if !processes.is_whole_machine() {
            Attachment::PerProcess
        } else if let Some(name) = target.cgroups.first().filter(|name| !name.is_empty()) {
            Attachment::InCgroup(name.clone())
        } else {
            Attachment::SystemWide
        };
        let threads = target.lister(None).single_threads();
        let mut preparation = Preparation {
            has_single_threads: !threads.is_empty(),
            is_system_wide: matches!(attachment, Attachment::SystemWide),
            ..Preparation::default()
        };
        let calls = plan.calls.as_ref().zip(context.calls.take());
        let calls = calls.map(|(plan, table)| preparation.add_calls(plan, table)).transpose()?;
        for (event, sampler) in &mut samplers {
            if let Some(point) = &plan.events[*event].spec.probe {
                preparation.add_event(point, sampler)?;
            }
        }
        let Preparation { requests, mut allowlists, tracepoints, unused_probes, .. } = preparation;
        for allowlist in &mut allowlists {
            threads.iter().try_for_each(|&tid| allowlist.add_thread(tid))?;
        }
        let uprobes = (!requests.is_empty()).then(Uprobes::find).transpose()?;
        let mut prober =
            Prober::new(uprobes, requests, attachment, allowlists, processes.partly_recorded());
        prober.unused_probes = unused_probes;
        prober.begin(processes.list(), command)?;

        let inbox = Arc::<Inbox>::default();
        let gaps = Arc::clone(&prober.gaps);
        let incoming = Arc::clone(&inbox);
        let follow = move || {
            prober.follow(&incoming);
            prober
        };
        let prober = (std::thread::Builder::new().name("recorder-probe".into()).spawn(follow))
            .context("cannot start a thread; check `ulimit -u`")?;
        Ok(Self { inbox, prober, gaps, calls, samplers, _tracepoints: tracepoints })
    }

    fn sampler_of(&self, event: usize) -> Option<&HitSampler> {
        self.samplers.iter().find(|(index, _)| *index == event).map(|(_, sampler)| sampler)
    }
}

impl OpenSource for OpenProbes {
    fn set_sampling(&mut self, is_on: bool) {
        if let Some(calls) = &mut self.calls {
            calls.set_running(is_on);
        }
    }

    fn set_enabled(&mut self, event: usize, is_enabled: bool, _: &mut Queue) -> Result<()> {
        if let Some(sampler) = self.sampler_of(event) {
            sampler.switch.set(is_enabled);
        }
        Ok(())
    }

    fn target_changed(&mut self, changes: &[Change]) {
        self.inbox.add(changes);
    }

    fn begin_round(&mut self, time: u64, queue: &mut Queue) {
        if let Some(calls) = &mut self.calls {
            calls.drain(time, queue);
        }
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
        let Gaps { late, unprobed } = &*self.gaps;
        put_increment(out, 0, Counter::PROBED_LATE, late.swap(0, Ordering::Relaxed));
        put_increment(out, 0, Counter::UNPROBED, unprobed.swap(0, Ordering::Relaxed));
    }

    fn count(&self, event: usize) -> Option<u64> {
        self.sampler_of(event).map(|sampler| sampler.switch.hits())
    }

    fn stop(&mut self, queue: &mut Queue) {
        if let Some(calls) = &mut self.calls {
            calls.stop(queue);
        }
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.inbox.close();
        self.prober.join().map_err(|_| anyhow!("the probing thread panicked"))?.check_all_found()
    }
}
