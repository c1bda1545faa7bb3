//! Opens events exactly once on every thread of a target, although it may keep starting new
//! threads.
//!
//! A thread that starts meanwhile has inherited all, some or none of its parent's events. So the
//! threads are listed repeatedly, until each is known to have all events. If a thread has only
//! some, the events that it inherited from are closed and opened again.
//!
//! Witness events show what a thread has inherited (see [`super::witness`]). They cost descriptors
//! on each CPU, so a thread gets them only once it may have started another thread.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};
use log::warn;
use rustix::io::Errno;
use rustix::process::Resource;

use super::witness::{Side, Witnesses};
use super::{Attached, wiring};
use crate::format::{Pid, Tid};
use crate::host::privileges::remedy;
use crate::host::{limits, procfs};
use crate::plan::options::{Target, Tasks};
use crate::plan::target::TaskLister;
use crate::plan::{Plan, Reach, SideBandScope};
use crate::text::counted;

const TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_micros(100);
/// How many consecutive listings must find nothing to do. /proc can skip threads while others exit,
/// so a single listing proves little.
const CLEAN_LISTS: u32 = 4;
/// Generous bounds on the CPU time and the wall time that it takes to start a thread.
const CLONE_CPU_TIME: Duration = Duration::from_millis(2);
const CLONE_WALL_TIME: Duration = Duration::from_millis(100);

struct Opener<'a> {
    plan: &'a Plan,
    attached: &'a mut Attached,
    lister: TaskLister<'a>,
    /// Whether to skip the threads that we may not trace, as `-u` must.
    skips_forbidden: bool,
    witnesses: Witnesses,
    /// The threads that events were opened on directly. Other threads inherit from these.
    roots: HashSet<Tid>,
    /// The roots that may still be in the middle of a `clone`, each with its CPU time when it was
    /// first checked.
    maybe_cloning: HashMap<Tid, Option<Duration>>,
    ended: HashSet<Tid>,
    forbidden: HashMap<Tid, anyhow::Error>,
    /// Whether anything was opened or closed since the threads were last listed.
    has_changed: bool,
    /// Whether each new root gets witnesses.
    uses_witnesses: bool,
    /// Whether witnesses could not be opened, as when descriptors run out.
    witnesses_failed: bool,
}

pub fn open_on_each(
    target: &Target,
    command: Option<Pid>,
    plan: &Plan,
    attached: &mut Attached,
) -> Result<()> {
    let mut opener = Opener {
        plan,
        attached,
        lister: target.lister(command),
        skips_forbidden: matches!(target.tasks, Tasks::OfUser(_)),
        witnesses: Witnesses::default(),
        roots: HashSet::default(),
        maybe_cloning: HashMap::default(),
        ended: HashSet::default(),
        forbidden: HashMap::default(),
        has_changed: false,
        uses_witnesses: false,
        witnesses_failed: false,
    };
    let is_inherited = target.inherit && plan.events.iter().any(|it| it.reach != Reach::WholeCpus);
    if !is_inherited || matches!(target.tasks, Tasks::Command) {
        opener.open_on_all()?;
    } else if !opener.open_until_stable()? {
        warn!(
            "the target kept starting threads while it was attached to, and some may be missed; -a \
             with a filter on `pid` misses none"
        );
    }
    opener.finish()
}

impl Opener<'_> {
    fn open_on_all(&mut self) -> Result<()> {
        for tid in self.lister.threads() {
            self.open(tid)?;
            if self.witnesses.watches_forks() {
                self.check_witnesses();
            }
        }
        Ok(())
    }

    /// Opens events on the threads, and lists them again until none lacks its events. Returns
    /// whether every thread is certain to have them.
    fn open_until_stable(&mut self) -> Result<bool> {
        if self.plan.side_band != SideBandScope::Target {
            self.witnesses.watch_forks(&self.attached.rings);
        }
        let children = self.lister.descendants();
        self.open_on_all()?;
        let deadline = Instant::now() + TIMEOUT;
        let mut clean_lists = 0;
        let mut skips_waiting = false;
        self.uses_witnesses = true;
        while !self.witnesses_failed && Instant::now() < deadline {
            self.has_changed = false;
            // There is no point in waiting while threads are still being found.
            if !skips_waiting {
                self.wait_for_clones();
            }
            let lacking = self.list_lacking();
            if !self.witnesses.are_any()
                && !self.roots.is_empty()
                && !self.witnesses.watches_forks()
            {
                // Nothing shows which root has started a new task, so reopen all, with witnesses.
                let is_new = |child: &Pid| children.binary_search(child).is_err();
                if !lacking.is_empty() || self.lister.descendants().iter().any(is_new) {
                    self.close(self.roots.clone());
                    skips_waiting = true;
                    continue;
                }
            }
            self.open_where_needed(lacking, deadline)?;
            clean_lists = if self.has_changed || skips_waiting { 0 } else { clean_lists + 1 };
            skips_waiting = self.has_changed;
            if clean_lists == if self.witnesses.are_any() { CLEAN_LISTS } else { 1 } {
                return Ok(true);
            }
        }
        if self.witnesses_failed {
            self.close(self.roots.clone());
        }
        self.uses_witnesses = false;
        self.list_lacking().into_iter().try_for_each(|tid| self.open(tid)).map(|()| false)
    }

    fn lacks_events(&self, tid: Tid) -> bool {
        !(self.roots.contains(&tid)
            || self.witnesses.has_inherited_all(tid)
            || self.ended.contains(&tid)
            || self.forbidden.contains_key(&tid))
    }

    /// Lists the threads without events. The newest come first, since they are the likeliest to
    /// start another thread soon.
    fn list_lacking(&mut self) -> Vec<Tid> {
        let threads = self.lister.threads();
        self.check_witnesses();
        threads.into_iter().rev().filter(|&tid| self.lacks_events(tid)).collect()
    }

    /// Opens events on those of `threads` that have not inherited them. Witnesses report only once
    /// a thread runs, so this waits for the threads that have not run yet.
    fn open_where_needed(&mut self, mut threads: Vec<Tid>, deadline: Instant) -> Result<()> {
        while !threads.is_empty() && !self.witnesses_failed && Instant::now() < deadline {
            for tid in std::mem::take(&mut threads) {
                if procfs::cpu_time(tid) == Some(None) {
                    threads.push(tid);
                    continue;
                }
                self.check_witnesses();
                if self.lacks_events(tid) {
                    self.open(tid)?;
                }
            }
            std::thread::sleep(if threads.is_empty() { Duration::ZERO } else { PAUSE });
        }
        self.has_changed |= !threads.is_empty();
        Ok(())
    }

    /// Waits until no new root can still be in a `clone` that began before it got its events. The
    /// new thread appears in /proc only when that call is over.
    fn wait_for_clones(&mut self) {
        let mut maybe_cloning = std::mem::take(&mut self.maybe_cloning);
        let began = Instant::now();
        while !maybe_cloning.is_empty() && began.elapsed() < CLONE_WALL_TIME {
            maybe_cloning.retain(|&tid, first| {
                procfs::stat(tid).is_some_and(|stat| stat.is_active)
                    && procfs::cpu_time(tid)
                        .flatten()
                        .is_none_or(|now| now < *first.get_or_insert(now) + CLONE_CPU_TIME)
            });
            self.check_witnesses();
            std::thread::sleep(PAUSE);
        }
    }

    /// Reads the witnesses' records, and closes the events of each root that must be opened again:
    /// one whose events were inherited in part or twice, or that started a task without witnesses.
    fn check_witnesses(&mut self) {
        let observed = self.witnesses.read_rings(&mut self.attached.rings);
        let is_unwitnessed = |tid: &Tid| self.roots.contains(tid) && !self.witnesses.are_on(*tid);
        let parents = observed.parents.into_iter().filter(is_unwitnessed);
        let to_reopen = if observed.is_incomplete {
            self.roots.clone()
        } else {
            parents.chain(observed.to_reopen).collect()
        };
        self.close(to_reopen);
    }

    fn close(&mut self, roots: HashSet<Tid>) {
        if !roots.is_empty() {
            self.has_changed = true;
            self.attached.counters.close_on_threads(|tid| roots.contains(&tid));
            self.witnesses.remove(&roots);
            self.roots.retain(|root| !roots.contains(root));
        }
    }

    fn add_witnesses(&mut self, tid: Tid, side: Side) {
        let mut add = || self.witnesses.add(tid, side, &self.attached.rings);
        let outcome = match add() {
            Err(Errno::MFILE) if limits::raise(Resource::Nofile, "open files") => add(),
            outcome => outcome,
        };
        self.witnesses_failed |= !matches!(outcome, Ok(()) | Err(Errno::SRCH | Errno::ACCESS));
    }

    fn open(&mut self, tid: Tid) -> Result<()> {
        self.has_changed = true;
        if self.uses_witnesses {
            self.add_witnesses(tid, Side::Before);
        }
        let Attached { filters, rings, counters, .. } = &mut *self.attached;
        let Err(failure) = counters.open_on_thread(self.plan, tid, &wiring(rings, filters)) else {
            if self.uses_witnesses {
                self.add_witnesses(tid, Side::After);
            }
            self.roots.insert(tid);
            self.maybe_cloning.insert(tid, None);
            return Ok(());
        };
        self.witnesses.remove(&HashSet::from_iter([tid]));
        match failure.errno {
            Errno::SRCH => _ = self.ended.insert(tid),
            Errno::ACCESS if self.skips_forbidden => _ = self.forbidden.insert(tid, failure.error),
            Errno::MFILE if limits::raise(Resource::Nofile, "open files") => return self.open(tid),
            Errno::MFILE if self.uses_witnesses => self.witnesses_failed = true,
            _ => return Err(failure.error),
        }
        Ok(())
    }

    /// Discards the witnesses' records, and reports the threads that events could not be opened on.
    fn finish(mut self) -> Result<()> {
        drop(self.witnesses);
        for side_band in &mut self.attached.rings.side_band {
            side_band.ring.drain_with(|_| {});
        }
        let forbidden = self.forbidden.len();
        if self.roots.is_empty()
            && let Some((_, error)) = self.forbidden.drain().next()
        {
            return Err(error);
        }
        ensure!(
            !self.roots.is_empty(),
            "the target ended before recording began; name a running one"
        );
        if forbidden > 0 {
            warn!(
                "left out {} that may not be traced; {}",
                counted(forbidden as u64, "thread", "threads"),
                remedy("CAP_PERFMON")
            );
        }
        Ok(())
    }
}
