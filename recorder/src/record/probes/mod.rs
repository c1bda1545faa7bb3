//! The probes of a recording. A thread of their own puts them into the target's processes, since
//! that takes reading symbols and waiting for the kernel.

mod calls;
mod cost;
mod files;
mod inbox;
mod prober;
mod request;

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::BytesMut;
use recorder_common::calls::Following;

pub use calls::Calls;
use inbox::Inbox;
use prober::{Attachment, Gaps, Prober};
use request::Request;

use crate::bpf::probes::{TaskAllowlist, load_for_sites, load_for_tracepoint};
use crate::bpf::{CallTable, KernelFilter};
use crate::format::Pid;
use crate::format::note::{Counter, put_increment};
use crate::perf::event::EventFd;
use crate::perf::refusal;
use crate::perf::uprobe::{Uprobes, attach_to_tracepoint};
use crate::plan::Plan;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::Target;
use crate::plan::probes::{Bounds, CallPlan, Point};
use crate::symbols::sites::Role;
use crate::target::{Change, Processes};

pub struct Probes {
    inbox: Arc<Inbox>,
    prober: JoinHandle<Prober>,
    gaps: Arc<Gaps>,
    pub calls: Option<Calls>,
    _tracepoints: Vec<EventFd>,
}

/// What is gathered before the prober starts.
#[derive(Default)]
struct Preparation {
    requests: Vec<Request>,
    members: Vec<TaskAllowlist>,
    tracepoints: Vec<EventFd>,
    spent: Vec<EventFd>,
}

impl Preparation {
    /// `is_for_threads` is whether the target has single threads, and `is_for_all` whether it is
    /// the whole machine.
    fn add_calls(
        &mut self,
        plan: &CallPlan,
        mut table: CallTable,
        [is_for_threads, is_for_all]: [bool; 2],
    ) -> Result<Calls> {
        use Role::*;
        let (ebpf, refused) = (&mut table.ebpf, || refusal::program("--calls"));
        let wanted: Vec<(_, &[_])> = match &plan.bounds {
            Bounds::Function(point) => vec![(point, &[Entry, EntryOrLoop, Return, Jump, Catch])],
            Bounds::Stretch([start, end]) => vec![(end, &[End]), (start, &[Start])],
        };
        for (point, roles) in wanted {
            if let Point::Tracepoint { id, .. } = point {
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
        // A program that ends calls does nothing to a thread that is in none.
        let mut programs = self.requests.iter().flat_map(|request| &request.programs);
        let measured = match programs.find(|(role, _)| matches!(role, Return | End)) {
            Some((role, program)) if self.tracepoints.is_empty() => {
                cost::measure(program.as_fd(), *role == Return).ok()
            }
            _ => None,
        };
        let (hit_ns, spent) = measured.unwrap_or_default();
        self.spent = spent;
        if is_for_threads || !self.tracepoints.is_empty() && !is_for_all {
            self.members.push(table.switch.confine(ebpf)?);
        }
        Ok(Calls::new(table.into_reader(plan.choice.threshold_ns())?, &plan.choice, hit_ns))
    }
}

/// Probes a function of the recorder's own, and fails unless that is hit.
pub fn try_out(machine: &dyn Capabilities) -> Result<()> {
    let mut table = CallTable::load(Following::Function, machine)?;
    let program = load_for_sites(&mut table.ebpf, Role::Return)?;
    table.switch.set(true);
    cost::measure(program.as_fd(), true)?;
    ensure!(table.switch.hits() > 0, "the kernel accepts a probe, but it is never hit");
    Ok(())
}

impl Probes {
    /// `None` if the plan has none. They are in place then, and off.
    pub fn open(
        plan: &Plan,
        table: Option<CallTable>,
        filters: &mut [Option<KernelFilter>],
        target: &Target,
        processes: &Processes,
        command: Option<(Pid, &Path)>,
    ) -> Result<Option<Self>> {
        if !plan.has_probes() {
            return Ok(None);
        }
        let attachment = match target.cgroups.first().filter(|name| !name.is_empty()) {
            _ if !processes.is_whole_machine() => Attachment::PerProcess,
            Some(name) => Attachment::InCgroup(name.clone()),
            None => Attachment::SystemWide,
        };
        let (threads, mut made) = (target.lister(None).single_threads(), Preparation::default());
        let reach = [!threads.is_empty(), matches!(attachment, Attachment::SystemWide)];
        let calls =
            plan.calls.as_ref().zip(table).map(|(plan, table)| made.add_calls(plan, table, reach));
        let calls = calls.transpose()?;
        for (event, filter) in plan.events.iter().zip(filters) {
            let sampler = filter.as_mut().and_then(|filter| filter.sampler.as_mut());
            let Some((point, sampler)) = event.spec.probe.as_ref().zip(sampler) else { continue };
            let programs = vec![(Role::Sample, sampler.program.try_clone()?)];
            made.requests.push(Request::new(point, Role::Sample, programs));
            if !threads.is_empty() {
                made.members.push(sampler.switch.confine(&mut sampler.ebpf)?);
            }
        }
        let Preparation { requests, mut members, tracepoints, spent } = made;
        for members in &mut members {
            threads.iter().try_for_each(|&tid| members.add_thread(tid))?;
        }
        let uprobes = (!requests.is_empty()).then(Uprobes::find).transpose()?;
        let mut prober =
            Prober::new(uprobes, requests, attachment, members, processes.partly_recorded());
        prober.unused_probes = spent;
        prober.begin(processes.list(), command)?;
        let (inbox, gaps) = (Arc::<Inbox>::default(), Arc::clone(&prober.gaps));
        let incoming = Arc::clone(&inbox);
        let follow = move || {
            prober.follow(&incoming);
            prober
        };
        let prober = (std::thread::Builder::new().name("recorder-probe".into()).spawn(follow))
            .context("cannot start a thread; check `ulimit -u`")?;
        Ok(Some(Self { inbox, prober, gaps, calls, _tracepoints: tracepoints }))
    }

    pub fn target_changed(&self, changes: &[Change]) {
        self.inbox.add(changes);
    }

    /// Writes what is new of the figures.
    pub fn settle(&mut self, is_thorough: bool, out: &mut BytesMut) {
        if let Some(calls) = &mut self.calls {
            calls.settle(is_thorough, out);
        }
        let Gaps { late, unprobed } = &*self.gaps;
        put_increment(out, 0, Counter::PROBED_LATE, late.swap(0, Ordering::Relaxed));
        put_increment(out, 0, Counter::UNPROBED, unprobed.swap(0, Ordering::Relaxed));
    }

    /// Takes the probes out, and fails if something was never found.
    pub fn close(self) -> Result<()> {
        self.inbox.close();
        self.prober.join().map_err(|_| anyhow!("the probing thread panicked"))?.check_all_found()
    }
}
