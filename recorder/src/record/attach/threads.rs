//! Opens events on every thread of a target just once, though it may keep starting others.
//!
//! A thread that starts meanwhile has inherited all, some or none of its parent's events. So the
//! threads are listed again and again, until all are known to have them. Witnesses tell which have,
//! but take descriptors for each CPU, so a thread gets them only once it may have started another.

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

const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_micros(100);
/// /proc skips threads while others end, so one list proves little if they keep ending.
const CLEAN_LISTS: u32 = 4;
/// Starting a thread takes far less CPU time than the first, and less waiting than the second.
const CLONING: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(100));

struct Opener<'a> {
    plan: &'a Plan,
    attached: &'a mut Attached,
    lister: TaskLister<'a>,
    /// Whether to leave out the threads that may not be traced, as `-u` must.
    skips_forbidden: bool,
    witnesses: Witnesses,
    /// The threads that events are open on.
    roots: HashSet<Tid>,
    /// Those that may still be in the middle of starting a thread, with their CPU time.
    restless: HashMap<Tid, Option<Duration>>,
    ended: HashSet<Tid>,
    forbidden: HashMap<Tid, anyhow::Error>,
    /// Whether anything was opened or closed since the threads were last listed.
    has_changed: bool,
    is_careful: bool,
    /// Whether witnesses could not be had.
    is_blind: bool,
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
        restless: HashMap::default(),
        ended: HashSet::default(),
        forbidden: HashMap::default(),
        has_changed: false,
        is_careful: false,
        is_blind: false,
    };
    let is_inherited = target.inherit && plan.events.iter().any(|it| it.reach != Reach::WholeCpus);
    if !is_inherited || matches!(target.tasks, Tasks::Command) {
        opener.open_on_all()?;
    } else if !opener.follow()? {
        warn!(
            "the target kept starting threads while it was attached to, and some may be missed; -a \
             with a filter on `pid` misses none"
        );
    }
    opener.conclude()
}

impl Opener<'_> {
    fn open_on_all(&mut self) -> Result<()> {
        for tid in self.lister.threads() {
            self.open(tid)?;
            if self.witnesses.watches_forks() {
                self.listen();
            }
        }
        Ok(())
    }

    /// Returns whether every thread is certain to have the events.
    fn follow(&mut self) -> Result<bool> {
        if self.plan.needs.side_band != SideBandScope::Target {
            self.witnesses.watch_forks(&self.attached.rings);
        }
        let children = self.lister.descendants();
        self.open_on_all()?;
        let (deadline, mut clean_lists, mut is_hurried) = (Instant::now() + PATIENCE, 0, false);
        self.is_careful = true;
        while !self.is_blind && Instant::now() < deadline {
            self.has_changed = false;
            // There is no point in waiting while threads are still being found.
            if !is_hurried {
                self.wait_until_calm();
            }
            let lacking = self.list_lacking();
            if !self.witnesses.are_any()
                && !self.roots.is_empty()
                && !self.witnesses.watches_forks()
            {
                let is_new = |child: &Pid| children.binary_search(child).is_err();
                if !lacking.is_empty() || self.lister.descendants().iter().any(is_new) {
                    self.close(self.roots.clone());
                    is_hurried = true;
                    continue;
                }
            }
            self.open_where_needed(lacking, deadline)?;
            clean_lists = if self.has_changed || is_hurried { 0 } else { clean_lists + 1 };
            is_hurried = self.has_changed;
            if clean_lists == if self.witnesses.are_any() { CLEAN_LISTS } else { 1 } {
                return Ok(true);
            }
        }
        if self.is_blind {
            self.close(self.roots.clone());
        }
        self.is_careful = false;
        self.list_lacking().into_iter().try_for_each(|tid| self.open(tid)).map(|()| false)
    }

    fn lacks_events(&self, tid: Tid) -> bool {
        !(self.roots.contains(&tid)
            || self.witnesses.mark_described(tid)
            || self.ended.contains(&tid)
            || self.forbidden.contains_key(&tid))
    }

    /// The newest first, since they are the likeliest to start another soon.
    fn list_lacking(&mut self) -> Vec<Tid> {
        let threads = self.lister.threads();
        self.listen();
        threads.into_iter().rev().filter(|&tid| self.lacks_events(tid)).collect()
    }

    /// A thread shows what it has inherited only once it runs.
    fn open_where_needed(&mut self, mut threads: Vec<Tid>, deadline: Instant) -> Result<()> {
        while !threads.is_empty() && !self.is_blind && Instant::now() < deadline {
            for tid in std::mem::take(&mut threads) {
                if procfs::cpu_time(tid) == Some(None) {
                    threads.push(tid);
                    continue;
                }
                self.listen();
                if self.lacks_events(tid) {
                    self.open(tid)?;
                }
            }
            std::thread::sleep(if threads.is_empty() { Duration::ZERO } else { PAUSE });
        }
        self.has_changed |= !threads.is_empty();
        Ok(())
    }

    /// A thread whose start had begun before its parent got the events shows only when that is over.
    fn wait_until_calm(&mut self) {
        let (mut restless, began) = (std::mem::take(&mut self.restless), Instant::now());
        while !restless.is_empty() && began.elapsed() < CLONING.1 {
            restless.retain(|&tid, first| {
                procfs::stat(tid).is_some_and(|stat| stat.is_active)
                    && procfs::cpu_time(tid)
                        .flatten()
                        .is_none_or(|now| now < *first.get_or_insert(now) + CLONING.0)
            });
            self.listen();
            std::thread::sleep(PAUSE);
        }
    }

    fn listen(&mut self) {
        let news = self.witnesses.hear(&mut self.attached.rings);
        let is_unwitnessed = |tid: &Tid| self.roots.contains(tid) && !self.witnesses.are_on(*tid);
        let parents = news.parents.into_iter().filter(is_unwitnessed);
        let spoilt = if news.is_incomplete {
            self.roots.clone()
        } else {
            parents.chain(news.spoilt).collect()
        };
        self.close(spoilt);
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
        self.is_blind |= !matches!(outcome, Ok(()) | Err(Errno::SRCH | Errno::ACCESS));
    }

    fn open(&mut self, tid: Tid) -> Result<()> {
        self.has_changed = true;
        if self.is_careful {
            self.add_witnesses(tid, Side::Before);
        }
        let Attached { filters, rings, counters, .. } = &mut *self.attached;
        let Err(failure) = counters.open_on_thread(self.plan, tid, &wiring(rings, filters)) else {
            if self.is_careful {
                self.add_witnesses(tid, Side::After);
            }
            self.roots.insert(tid);
            self.restless.insert(tid, None);
            return Ok(());
        };
        self.witnesses.remove(&HashSet::from_iter([tid]));
        match failure.errno {
            Errno::SRCH => _ = self.ended.insert(tid),
            Errno::ACCESS if self.skips_forbidden => _ = self.forbidden.insert(tid, failure.error),
            Errno::MFILE if limits::raise(Resource::Nofile, "open files") => return self.open(tid),
            Errno::MFILE if self.is_careful => self.is_blind = true,
            _ => return Err(failure.error),
        }
        Ok(())
    }

    fn conclude(mut self) -> Result<()> {
        drop(self.witnesses);
        for side_band in &mut self.attached.rings.side_band {
            side_band.ring.drain_with(|_| {});
        }
        let forbidden = self.forbidden.len();
        if let Some((_, error)) = self.forbidden.drain().next().filter(|_| self.roots.is_empty()) {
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
