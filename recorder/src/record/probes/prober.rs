//! Keeps the probes in step with the target's processes and their binaries.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use foldhash::{HashMap, HashSet};
use log::{debug, warn};
use rustix::io::Errno;
use rustix::process::Resource;

use super::files::{self, MappedFile, Version};
use super::order::Order;
use super::scope::Scope;
use crate::bpf::probes::Members;
use crate::format::side_band::Task;
use crate::format::{Pid, Tid};
use crate::host::{limits, procfs};
use crate::perf::event::EventFd;
use crate::perf::refusal;
use crate::perf::uprobe::Uprobes;
use crate::symbols::sites::{Role, Site};
use crate::text::printable;

const TENDING_INTERVAL: Duration = Duration::from_millis(100);
/// Beyond so many, the binaries that have nothing to probe are forgotten.
const MAX_BARREN: usize = 1 << 14;
/// And beyond so many, those that no process has probes in.
const MAX_IDLE_BINARIES: usize = 64;
/// Taking a probe out takes the kernel many milliseconds, so it waits for a quiet moment unless so
/// many do.
const MAX_RETIRED: usize = 256;
/// How many binaries are kept for the names that they can suggest.
const MAX_EXAMPLES: usize = 16;

pub enum News {
    Mapped(Pid),
    Forked(Task),
    Exited(Task),
}

/// See `Counter::PROBED_LATE`.
#[derive(Default)]
pub struct Gaps {
    pub late: AtomicU64,
    pub unprobed: AtomicU64,
}

/// Its sites, each with the index of its order.
struct Binary {
    file: MappedFile,
    sites: Vec<(Site, usize)>,
}

impl Binary {
    /// The probe on `catch` only serves others.
    fn is_wanted(&self) -> bool {
        self.sites.iter().any(|(site, _)| site.role != Role::Catch)
    }
}

/// The probes of a process, which hold for as long as one of its threads lives.
struct Probed {
    holder: Option<Tid>,
    probes: HashMap<Version, Vec<EventFd>>,
}

pub struct Prober {
    /// `None` if all that is ordered is tracepoints.
    uprobes: Option<Uprobes>,
    orders: Vec<Order>,
    scope: Scope,
    /// For the programs that also run for others than the target, which get its processes.
    members: Vec<Members>,
    /// The processes of which only some threads are recorded.
    partial: HashSet<Pid>,
    binaries: HashMap<Version, Binary>,
    barren: HashSet<Version>,
    examples: Vec<MappedFile>,
    /// Those for the whole machine are under `Pid::NONE`.
    probed: HashMap<Pid, Probed>,
    pub retired: Vec<EventFd>,
    pub gaps: Arc<Gaps>,
}

impl Prober {
    pub fn new(
        uprobes: Option<Uprobes>,
        orders: Vec<Order>,
        scope: Scope,
        members: Vec<Members>,
        partial: HashSet<Pid>,
    ) -> Self {
        Self {
            uprobes,
            orders,
            scope,
            members,
            partial,
            binaries: HashMap::default(),
            barren: HashSet::default(),
            examples: Vec::new(),
            probed: HashMap::default(),
            retired: Vec::new(),
            gaps: Arc::default(),
        }
    }

    /// Probes what is running, and what a command will start with.
    pub fn begin(&mut self, command: Option<(Pid, &Path)>) -> Result<()> {
        for index in 0..self.orders.len() {
            let order = &self.orders[index];
            let Some(file) = order.named_file.as_deref().and_then(MappedFile::at) else { continue };
            self.examine(file);
            let order = &self.orders[index];
            if !order.is_found && order.refusal.is_none() {
                return Err(order.absence(&self.examples));
            }
        }
        let command = command.filter(|it| !self.scope.processes(Some(vec![it.0])).is_empty());
        let own_pid = command.map(|(pid, _)| pid);
        for pid in self.scope.processes(None) {
            self.admit(pid);
            if Some(pid) != own_pid
                && let Some((holder, files)) = files::of_process(pid)
            {
                self.equip(pid, holder, files);
            }
        }
        if let Some((pid, program)) = command {
            let mut files = files::of_program(program);
            files.extend(
                self.orders.iter().filter_map(|it| MappedFile::at(it.named_file.as_ref()?)),
            );
            self.equip(pid, pid.main_thread(), files);
        }
        let is_machine = matches!(self.scope, Scope::Machine);
        let has_any =
            self.probed.values().flat_map(|it| it.probes.values()).any(|it| !it.is_empty());
        for order in &self.orders {
            match &order.refusal {
                Some(refusal) if !is_machine || !has_any => bail!("{refusal}"),
                Some(_) => {}
                None if order.is_found || own_pid.is_some() => {}
                None => warn!("so far, {}", order.absence(&self.examples)),
            }
        }
        Ok(())
    }

    fn admit(&mut self, pid: Pid) {
        for members in self.members.iter_mut().filter(|_| !self.partial.contains(&pid)) {
            if !members.add_process(pid) {
                self.gaps.unprobed.fetch_add(1, Ordering::Relaxed);
            }
        }
    }

    fn examine(&mut self, file: MappedFile) {
        if self.binaries.contains_key(&file.version) || self.barren.contains(&file.version) {
            return;
        }
        let (mut sites, searched) = (Vec::new(), std::cell::LazyCell::new(|| file.search()));
        for (index, order) in self.orders.iter_mut().enumerate().filter(|it| it.1.may_be_in(&file))
        {
            match searched.as_ref().map_or(Ok(Vec::new()), |binary| order.sites_in(binary)) {
                Ok(found) => {
                    order.is_found |= found.iter().any(|site| site.role != Role::Catch);
                    sites.extend(found.into_iter().map(|site| (site, index)));
                }
                Err(why) => {
                    order.refuse(&file, &why);
                    self.gaps.unprobed.fetch_add(1, Ordering::Relaxed);
                }
            }
        }
        drop(searched);
        if self.examples.len() < MAX_EXAMPLES {
            self.examples.extend(file.try_clone());
        }
        if sites.is_empty() {
            if self.barren.len() == MAX_BARREN {
                self.barren.clear();
            }
            self.barren.insert(file.version);
        } else {
            sites.sort_unstable();
            sites.dedup();
            debug!("probes in {}: {sites:x?}", printable(&file.path));
            self.binaries.insert(file.version, Binary { file, sites });
        }
    }

    /// All of a binary's probes or none. Fails with the index of an order.
    fn attach(&self, binary: &Binary, holder: Option<Tid>) -> Result<Vec<EventFd>, (usize, Errno)> {
        // Every C++ program of the machine would pay for that one.
        let sites = binary.sites.iter().filter(|it| it.0.role != Role::Catch || holder.is_some());
        let attach = |&(site, order): &(Site, usize)| {
            let program = self.orders[order].programs.iter().find(|it| it.0 == site.role);
            let ((_, program), uprobes) = program.zip(self.uprobes).ok_or((order, Errno::INVAL))?;
            let attach = || uprobes.attach(&binary.file.file, site, holder, program.as_fd());
            let attached = attach().or_else(|errno| match errno {
                Errno::MFILE if limits::raise(Resource::Nofile, "open files") => attach(),
                _ => Err(errno),
            });
            attached.map_err(|errno| (order, errno))
        };
        sites.map(attach).collect()
    }

    /// Gives a process the probes that it lacks. Returns whether there were any.
    fn equip(&mut self, pid: Pid, thread: Tid, files: Vec<MappedFile>) -> bool {
        let mut versions = Vec::from_iter(files.iter().map(|file| file.version));
        files.into_iter().for_each(|file| self.examine(file));
        versions.retain(|version| self.binaries.contains_key(version));
        versions.sort_by_key(|version| self.binaries[version].is_wanted());
        if versions.last().is_none_or(|version| !self.binaries[version].is_wanted()) {
            return false;
        }
        let is_machine = matches!(self.scope, Scope::Machine);
        let (pid, holder) = if is_machine { (Pid::NONE, None) } else { (pid, Some(thread)) };
        let mut probed =
            self.probed.remove(&pid).unwrap_or(Probed { holder, probes: HashMap::default() });
        let mut has_added = false;
        for version in versions {
            if probed.probes.contains_key(&version) {
                continue;
            }
            let binary = &self.binaries[&version];
            let probes = self.attach(binary, probed.holder).unwrap_or_else(|(order, errno)| {
                if errno != Errno::SRCH {
                    self.orders[order].refuse(&binary.file, &refusal::probe(errno));
                    self.gaps.unprobed.fetch_add(1, Ordering::Relaxed);
                }
                Vec::new()
            });
            has_added |= binary.is_wanted();
            probed.probes.insert(version, probes);
        }
        self.probed.insert(pid, probed);
        has_added
    }

    fn retire(&mut self, pid: Pid) {
        let probes = self.probed.remove(&pid).into_iter().flat_map(|it| it.probes.into_values());
        self.retired.extend(probes.flatten());
    }

    /// Returns the processes that have lost their main thread or their probes, and may live on.
    fn take_in(&mut self, news: Vec<News>) -> Vec<Pid> {
        let (mut changed, mut heirs, mut bereft) = (Vec::new(), HashSet::default(), Vec::new());
        for news in news {
            match news {
                News::Mapped(pid) => changed.push(pid),
                News::Forked(Task { pid, parent_pid, .. }) => {
                    self.scope.note_fork(parent_pid, pid);
                    self.retire(pid);
                    changed.push(pid);
                    heirs.extend(
                        (self.probed.contains_key(&parent_pid) || self.uprobes.is_none())
                            .then_some(pid),
                    );
                }
                News::Exited(Task { pid, tid, .. }) => {
                    let holder = self.probed.get(&pid).and_then(|probed| probed.holder);
                    if holder.unwrap_or(pid.main_thread()) == tid {
                        self.retire(pid);
                        bereft.push(pid);
                    }
                }
            }
        }
        changed.sort_unstable();
        changed.dedup();
        let is_machine = matches!(self.scope, Scope::Machine);
        for pid in self.scope.processes(Some(changed)) {
            self.admit(pid);
            let found = files::of_process(pid);
            let is_late = found.is_some_and(|(thread, files)| self.equip(pid, thread, files));
            let is_late = is_late || heirs.contains(&pid) && !is_machine;
            self.gaps.late.fetch_add(is_late.into(), Ordering::Relaxed);
        }
        bereft
    }

    /// A probe belongs to an offset of a file, and would corrupt whatever else is written there.
    fn drop_overwritten(&mut self) {
        let overwritten = self.binaries.extract_if(|_, binary| binary.file.was_overwritten());
        for (version, _) in overwritten {
            self.probed.values_mut().for_each(|probed| drop(probed.probes.remove(&version)));
        }
    }

    fn tend(&mut self, bereft: Vec<Pid>) {
        self.drop_overwritten();
        for pid in self.scope.processes(Some(bereft.clone())) {
            if let Some((thread, files)) = files::of_process(pid) {
                let is_late = self.equip(pid, thread, files);
                self.gaps.late.fetch_add(is_late.into(), Ordering::Relaxed);
            }
        }
        for pid in bereft.into_iter().filter(|&pid| procfs::has_ended(pid)) {
            self.scope.forget(pid);
            self.members.iter_mut().for_each(|members| members.remove_process(pid));
        }
        if self.binaries.len() > MAX_IDLE_BINARIES {
            let in_use = HashSet::from_iter(self.probed.values().flat_map(|it| it.probes.keys()));
            self.binaries.retain(|version, _| in_use.contains(version));
        }
    }

    /// Works until the sender is gone.
    pub fn follow(&mut self, news: &Receiver<News>) {
        let (mut tended, mut bereft, mut due) = (Instant::now(), Vec::new(), Vec::new());
        loop {
            let patience =
                if self.retired.is_empty() { TENDING_INTERVAL } else { Duration::from_millis(5) };
            match news.recv_timeout(patience) {
                Ok(first) => {
                    let all = Vec::from_iter([first].into_iter().chain(news.try_iter()));
                    bereft.extend(self.take_in(all));
                    self.retired.truncate(MAX_RETIRED);
                }
                Err(RecvTimeoutError::Timeout) => drop(self.retired.pop()),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            // A process that is ending as a whole has done so after a full interval.
            if tended.elapsed() >= TENDING_INTERVAL {
                self.tend(std::mem::replace(&mut due, std::mem::take(&mut bereft)));
                tended = Instant::now();
            }
        }
    }

    /// Fails if something was never probed.
    pub fn conclude(&self) -> Result<()> {
        for order in &self.orders {
            match &order.refusal {
                Some(refusal) if !order.is_found => bail!("{refusal}"),
                Some(refusal) => warn!("{refusal}"),
                None if !order.is_found => return Err(order.absence(&self.examples)),
                None => {}
            }
        }
        Ok(())
    }
}
