//! The probes of a recording. A thread of their own puts them into the target's processes, since
//! that takes reading symbols and waiting for the kernel.

mod calls;
mod cost;
mod files;
mod order;
mod prober;
mod scope;

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::BytesMut;
use foldhash::HashSet;
use recorder_common::calls::Following;

pub use calls::Calls;
use order::Order;
use prober::{Gaps, News, Prober};
use scope::Scope;

use crate::bpf::probes::{Members, load_for_sites, load_for_tracepoint};
use crate::bpf::{CallTable, KernelFilter};
use crate::format::Pid;
use crate::format::events::Events;
use crate::format::note::{Counter, put_increment};
use crate::format::record::{Mode, Record};
use crate::format::side_band::SideBand;
use crate::perf::event::EventFd;
use crate::perf::refusal;
use crate::perf::uprobe::{Uprobes, attach_to_tracepoint};
use crate::plan::Plan;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::Target;
use crate::plan::probes::{Bounds, CallPlan, Point};
use crate::symbols::sites::Role;

/// How much news may wait for the prober.
const MAX_NEWS: usize = 1 << 13;

pub struct Probes {
    news: SyncSender<News>,
    prober: JoinHandle<Prober>,
    gaps: Arc<Gaps>,
    pub calls: Option<Calls>,
    _tracepoints: Vec<EventFd>,
}

/// What is gathered before the prober starts.
#[derive(Default)]
struct Preparation {
    orders: Vec<Order>,
    members: Vec<Members>,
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
                self.orders.push(Order::new(point, roles[0], programs));
            }
        }
        // A program that ends calls does nothing to a thread that is in none.
        let mut programs = self.orders.iter().flat_map(|order| &order.programs);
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
        command: Option<(Pid, &Path)>,
    ) -> Result<Option<Self>> {
        if !plan.has_probes() {
            return Ok(None);
        }
        let (scope, mut lister) = (Scope::of(target, command.map(|it| it.0)), target.lister(None));
        let (threads, mut made) = (lister.single_threads(), Preparation::default());
        let reach = [!threads.is_empty(), matches!(scope, Scope::Machine)];
        let calls =
            plan.calls.as_ref().zip(table).map(|(plan, table)| made.add_calls(plan, table, reach));
        let calls = calls.transpose()?;
        for (event, filter) in plan.events.iter().zip(filters) {
            let sampler = filter.as_mut().and_then(|filter| filter.sampler.as_mut());
            let Some((point, sampler)) = event.spec.probe.as_ref().zip(sampler) else { continue };
            let programs = vec![(Role::Sample, sampler.program.try_clone()?)];
            made.orders.push(Order::new(point, Role::Sample, programs));
            if !threads.is_empty() {
                made.members.push(sampler.switch.confine(&mut sampler.ebpf)?);
            }
        }
        let Preparation { orders, mut members, tracepoints, spent } = made;
        for members in &mut members {
            threads.iter().try_for_each(|&tid| members.add_thread(tid))?;
        }
        let whole = lister.whole_processes();
        let partial =
            HashSet::from_iter(lister.processes().into_iter().filter(|it| !whole.contains(it)));
        let uprobes = (!orders.is_empty()).then(Uprobes::find).transpose()?;
        let mut prober = Prober::new(uprobes, orders, scope, members, partial);
        prober.retired = spent;
        prober.begin(command)?;
        let ((news, incoming), gaps) = (sync_channel(MAX_NEWS), Arc::clone(&prober.gaps));
        let follow = move || {
            prober.follow(&incoming);
            prober
        };
        let prober = (std::thread::Builder::new().name("recorder-probe".into()).spawn(follow))
            .context("cannot start a thread; check `ulimit -u`")?;
        Ok(Some(Self { news, prober, gaps, calls, _tracepoints: tracepoints }))
    }

    /// Takes in records of the side-band.
    pub fn hear(&self, events: &Events, records: &[u8]) {
        let news = |record| {
            let news = match SideBand::parse(record)? {
                SideBand::Mmap(map) if map.mode == Mode::User && map.is_executable() => {
                    (!crate::machine::is_anonymous(&map)).then_some(News::Mapped(map.pid))?
                }
                SideBand::Fork(task) if task.pid != task.parent_pid => News::Forked(task),
                SideBand::Exit(task) => News::Exited(task),
                _ => return None,
            };
            Some((events.time_of(record), news))
        };
        let mut all = Vec::from_iter(Record::all(records).filter_map(news));
        all.sort_by_key(|&(time, _)| time);
        for (_, news) in all {
            let matters = !matches!(news, News::Exited(_));
            if self.news.try_send(news).is_err() && matters {
                self.gaps.unprobed.fetch_add(1, Ordering::Relaxed);
            }
        }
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
        drop(self.news);
        self.prober.join().map_err(|_| anyhow!("the probing thread panicked"))?.conclude()
    }
}
