//! Keeps the probes in step with the target's processes and their binaries.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use foldhash::{HashMap, HashSet};
use log::{debug, warn};
use rustix::io::Errno;
use rustix::process::Resource;

use super::files::{self, FileVersion, MappedFile};
use super::inbox::{Changes, Inbox};
use super::request::Request;
use crate::bpf::probes::TaskAllowlist;
use crate::format::{Pid, Tid};
use crate::host::cgroups::Hierarchy;
use crate::host::limits;
use crate::perf::event::EventFd;
use crate::perf::refusal;
use crate::perf::uprobe::Uprobes;
use crate::symbols::sites::{Role, Site};
use crate::text::printable;

const UPKEEP_INTERVAL: Duration = Duration::from_millis(100);
/// How many binaries without sites are remembered. At this limit, all of them are forgotten.
const MAX_WITHOUT_SITES: usize = 1 << 14;
/// Once more binaries than this have sites, the binaries that no process has probes in are
/// forgotten.
const MAX_IDLE_BINARIES: usize = 64;
/// Removing a probe takes the kernel many milliseconds. So unused probes are removed one at a time,
/// each after `REMOVAL_DELAY` without a change in the target, unless more than this many are
/// waiting.
const MAX_UNUSED_PROBES: usize = 256;
const REMOVAL_DELAY: Duration = Duration::from_millis(5);
/// How many binaries are kept to suggest names from, if a function is never found.
const MAX_SUGGESTION_FILES: usize = 16;

/// How often a process was probed late, or not at all. See `Counter::PROBED_LATE`.
#[derive(Default)]
pub struct Gaps {
    pub late: AtomicU64,
    pub unprobed: AtomicU64,
}

/// Where the probes are attached.
pub enum Attachment {
    /// To each process of the target.
    PerProcess,
    /// To each process that is in this cgroup.
    InCgroup(String),
    /// Once to each binary, for every process of the machine.
    SystemWide,
}

impl Attachment {
    /// Returns those of the target's `processes` that get probes.
    fn select(&self, mut processes: Vec<Pid>) -> Vec<Pid> {
        if let Self::InCgroup(name) = self
            && !processes.is_empty()
        {
            let members = Hierarchy::find().into_iter().flat_map(|found| found.processes(name));
            let members = HashSet::from_iter(members);
            processes.retain(|pid| members.contains(pid));
        }
        processes
    }

    fn is_system_wide(&self) -> bool {
        matches!(self, Self::SystemWide)
    }
}

/// A binary that has sites to probe.
struct Binary {
    file: MappedFile,
    /// Each site, with the index of its request.
    sites: Vec<(Site, usize)>,
}

impl Binary {
    /// False if the binary has only the site where exceptions are caught, which is useful only
    /// together with other probes.
    fn has_requested_sites(&self) -> bool {
        self.sites.iter().any(|(site, _)| site.role != Role::Catch)
    }
}

/// The probes of one process.
struct ProcessProbes {
    /// The thread that the probes were opened on. They stop working when it exits. `None` for
    /// system-wide probes.
    owner: Option<Tid>,
    probes: HashMap<FileVersion, Vec<EventFd>>,
}

pub struct Prober {
    /// `None` if only tracepoints are requested.
    uprobes: Option<Uprobes>,
    requests: Vec<Request>,
    attachment: Attachment,
    /// One for each program that also runs for tasks outside the target.
    allowlists: Vec<TaskAllowlist>,
    /// Processes that are not added to the allowlists, since only some of their threads are
    /// recorded.
    partly_recorded: HashSet<Pid>,
    binaries: HashMap<FileVersion, Binary>,
    without_sites: HashSet<FileVersion>,
    /// The first binaries that were searched. See [`MAX_SUGGESTION_FILES`].
    suggestion_files: Vec<MappedFile>,
    /// System-wide probes are under `Pid::NONE`.
    probed: HashMap<Pid, ProcessProbes>,
    /// Probes that are waiting to be closed. See [`MAX_UNUSED_PROBES`].
    pub unused_probes: Vec<EventFd>,
    pub gaps: Arc<Gaps>,
}

impl Prober {
    pub fn new(
        uprobes: Option<Uprobes>,
        requests: Vec<Request>,
        attachment: Attachment,
        allowlists: Vec<TaskAllowlist>,
        partly_recorded: HashSet<Pid>,
    ) -> Self {
        Self {
            uprobes,
            requests,
            attachment,
            allowlists,
            partly_recorded,
            binaries: HashMap::default(),
            without_sites: HashSet::default(),
            suggestion_files: Vec::new(),
            probed: HashMap::default(),
            unused_probes: Vec::new(),
            gaps: Arc::default(),
        }
    }

    /// Probes the target's running `processes`, and the binaries that a command will start with.
    pub fn begin(&mut self, processes: Vec<Pid>, command: Option<(Pid, &Path)>) -> Result<()> {
        self.search_named_files()?;
        let processes = self.attachment.select(processes);
        let command = command.filter(|(pid, _)| processes.contains(pid));
        for pid in processes {
            self.allow(pid);
            // Until its exec, the command has the recorder's own binaries.
            if command.is_none_or(|(command, _)| command != pid) {
                self.attach_to_mapped_files(pid);
            }
        }
        if let Some((pid, program)) = command {
            let mut files = files::of_program(program);
            let named = self.requests.iter().filter_map(|request| request.named_file.as_ref());
            files.extend(named.filter_map(|path| MappedFile::at(path)));
            self.attach(pid, pid.main_thread(), files);
        }
        let has_any_probe =
            self.probed.values().flat_map(|it| it.probes.values()).any(|it| !it.is_empty());
        for request in &self.requests {
            match &request.refusal {
                // Among all the machine's binaries, it is normal for some to refuse a probe.
                Some(_) if self.attachment.is_system_wide() && has_any_probe => {}
                Some(refusal) => bail!("{refusal}"),
                None if request.is_found || command.is_some() => {}
                None => warn!("so far, {}", request.not_found(&self.suggestion_files)),
            }
        }
        Ok(())
    }

    /// Fails if a request names a file that lacks its function.
    fn search_named_files(&mut self) -> Result<()> {
        for index in 0..self.requests.len() {
            let path = self.requests[index].named_file.as_deref();
            let Some(file) = path.and_then(MappedFile::at) else { continue };
            self.search(file);
            let request = &self.requests[index];
            if !request.is_found && request.refusal.is_none() {
                return Err(request.not_found(&self.suggestion_files));
            }
        }
        Ok(())
    }

    /// Adds a process to the allowlists.
    fn allow(&mut self, pid: Pid) {
        if self.partly_recorded.contains(&pid) {
            return;
        }
        for allowlist in &mut self.allowlists {
            if !allowlist.add_process(pid) {
                self.gaps.unprobed.fetch_add(1, Ordering::Relaxed);
            }
        }
    }

    /// Finds a binary's sites, unless it has been searched already.
    fn search(&mut self, file: MappedFile) {
        if self.binaries.contains_key(&file.version) || self.without_sites.contains(&file.version) {
            return;
        }
        let mut sites = Vec::new();
        let binary = std::cell::LazyCell::new(|| file.search());
        for (index, request) in self.requests.iter_mut().enumerate() {
            if !request.may_be_in(&file) {
                continue;
            }
            match binary.as_ref().map_or(Ok(Vec::new()), |binary| request.sites_in(binary)) {
                Ok(found) => {
                    request.is_found |= found.iter().any(|site| site.role != Role::Catch);
                    sites.extend(found.into_iter().map(|site| (site, index)));
                }
                Err(why) => {
                    request.refuse(&file, &why);
                    self.gaps.unprobed.fetch_add(1, Ordering::Relaxed);
                }
            }
        }
        drop(binary);
        if self.suggestion_files.len() < MAX_SUGGESTION_FILES {
            self.suggestion_files.extend(file.try_clone());
        }
        if sites.is_empty() {
            if self.without_sites.len() == MAX_WITHOUT_SITES {
                self.without_sites.clear();
            }
            self.without_sites.insert(file.version);
        } else {
            sites.sort_unstable();
            sites.dedup();
            debug!("probes in {}: {sites:x?}", printable(&file.path));
            self.binaries.insert(file.version, Binary { file, sites });
        }
    }

    /// Opens all of a binary's probes or none. An error has the index of the request that failed.
    fn open_probes(
        &self,
        binary: &Binary,
        owner: Option<Tid>,
    ) -> Result<Vec<EventFd>, (usize, Errno)> {
        // A system-wide probe on `catch` would slow down every C++ program of the machine.
        let sites = binary.sites.iter().filter(|it| it.0.role != Role::Catch || owner.is_some());
        let open = |&(site, request): &(Site, usize)| {
            let program = self.requests[request].programs.iter().find(|it| it.0 == site.role);
            let ((_, program), uprobes) =
                program.zip(self.uprobes).ok_or((request, Errno::INVAL))?;
            let attach = || uprobes.attach(&binary.file.file, site, owner, program.as_fd());
            let attached = attach().or_else(|errno| match errno {
                Errno::MFILE if limits::raise(Resource::Nofile, "open files") => attach(),
                _ => Err(errno),
            });
            attached.map_err(|errno| (request, errno))
        };
        sites.map(open).collect()
    }

    /// Gives a process the probes that it lacks in `files`. Returns whether it lacked any.
    fn attach(&mut self, pid: Pid, thread: Tid, files: Vec<MappedFile>) -> bool {
        let mut versions = Vec::from_iter(files.iter().map(|file| file.version));
        for file in files {
            self.search(file);
        }
        versions.retain(|version| self.binaries.contains_key(version));
        // The probe on `catch` is attached first, so that no call is followed without it.
        versions.sort_by_key(|version| self.binaries[version].has_requested_sites());
        if versions.last().is_none_or(|version| !self.binaries[version].has_requested_sites()) {
            return false;
        }
        let (pid, owner) =
            if self.attachment.is_system_wide() { (Pid::NONE, None) } else { (pid, Some(thread)) };
        let mut probed =
            self.probed.remove(&pid).unwrap_or(ProcessProbes { owner, probes: HashMap::default() });
        let mut has_added = false;
        for version in versions {
            if probed.probes.contains_key(&version) {
                continue;
            }
            let binary = &self.binaries[&version];
            let probes =
                self.open_probes(binary, probed.owner).unwrap_or_else(|(request, errno)| {
                    if errno != Errno::SRCH {
                        self.requests[request].refuse(&binary.file, &refusal::probe(errno));
                        self.gaps.unprobed.fetch_add(1, Ordering::Relaxed);
                    }
                    Vec::new()
                });
            has_added |= binary.has_requested_sites();
            probed.probes.insert(version, probes);
        }
        self.probed.insert(pid, probed);
        has_added
    }

    /// Attaches the probes that a process lacks in the files that it has mapped now. Returns
    /// whether it lacked any.
    fn attach_to_mapped_files(&mut self, pid: Pid) -> bool {
        let Some((thread, files)) = files::of_process(pid) else { return false };
        // The owner's EXIT record may have been lost.
        let owner = self.probed.get(&pid).and_then(|probed| probed.owner);
        if owner.is_some_and(|owner| owner != thread && files::maps_of(owner).is_none()) {
            self.detach(pid);
        }
        self.attach(pid, thread, files)
    }

    fn detach(&mut self, pid: Pid) {
        let probes = self.probed.remove(&pid).into_iter().flat_map(|it| it.probes.into_values());
        self.unused_probes.extend(probes.flatten());
    }

    /// Attaches and detaches probes as the target's changes require. Adds to `lost_probes` the
    /// processes whose probes were on a thread that has exited.
    fn apply(&mut self, changes: Changes, lost_probes: &mut HashSet<Pid>) {
        // A child starts without its parent's probes, so it has run unprobed even if it has ended.
        let ran_unprobed =
            HashSet::from_iter(changes.joined.iter().filter_map(|(&pid, parent)| {
                let is_parent_probed =
                    parent.is_some_and(|parent| self.probed.contains_key(&parent));
                (is_parent_probed || self.uprobes.is_none()).then_some(pid)
            }));
        for pid in changes.joined.keys() {
            // Probes under this pid are closed at once, so that no process ever has two probes on
            // one site.
            self.probed.remove(pid);
            self.partly_recorded.remove(pid);
        }
        for (tid, pid) in changes.exited_threads {
            if self.probed.get(&pid).is_some_and(|probed| probed.owner == Some(tid)) {
                self.detach(pid);
                lost_probes.insert(pid);
            }
        }
        let mut changed = Vec::from_iter(changes.joined.into_keys().chain(changes.mapped_code));
        changed.sort_unstable();
        changed.dedup();
        for pid in self.attachment.select(changed) {
            let mut is_late = ran_unprobed.contains(&pid) && !self.attachment.is_system_wide();
            if !changes.left.contains(&pid) {
                self.allow(pid);
                is_late |= self.attach_to_mapped_files(pid);
            }
            self.gaps.late.fetch_add(is_late.into(), Ordering::Relaxed);
        }
        for pid in changes.left {
            self.detach(pid);
            lost_probes.remove(&pid);
            for allowlist in &mut self.allowlists {
                allowlist.remove_process(pid);
            }
        }
    }

    /// Closes the probes in files that were overwritten. A probe belongs to an offset in a file,
    /// and would corrupt the new code at that offset.
    fn drop_overwritten(&mut self) {
        let overwritten = self.binaries.extract_if(|_, binary| binary.file.was_overwritten());
        for (version, _) in overwritten {
            for probed in self.probed.values_mut() {
                probed.probes.remove(&version);
            }
        }
    }

    /// Does the periodic work. The processes in `lost_probes` are probed again through another of
    /// their threads, if they still have one.
    fn do_upkeep(&mut self, lost_probes: HashSet<Pid>) {
        self.drop_overwritten();
        for pid in self.attachment.select(lost_probes.into_iter().collect()) {
            let is_late = self.attach_to_mapped_files(pid);
            self.gaps.late.fetch_add(is_late.into(), Ordering::Relaxed);
        }
        if self.binaries.len() > MAX_IDLE_BINARIES {
            let in_use = HashSet::from_iter(self.probed.values().flat_map(|it| it.probes.keys()));
            self.binaries.retain(|version, _| in_use.contains(version));
        }
    }

    /// Follows the target until the inbox is closed.
    pub fn follow(&mut self, inbox: &Inbox) {
        let mut last_upkeep = Instant::now();
        // A process that lost its probes with a thread is probed again only after a full interval.
        // If the whole process was exiting, it is gone by then.
        let mut lost_probes = HashSet::default();
        let mut due = HashSet::default();
        loop {
            let timeout =
                if self.unused_probes.is_empty() { UPKEEP_INTERVAL } else { REMOVAL_DELAY };
            let changes = inbox.take(timeout);
            let is_closed = changes.is_closed;
            if !changes.is_empty() {
                due.retain(|pid| !changes.left.contains(pid));
                self.apply(changes, &mut lost_probes);
                self.unused_probes.truncate(MAX_UNUSED_PROBES);
            } else if !is_closed {
                self.unused_probes.pop();
            }
            if is_closed {
                return;
            }
            if last_upkeep.elapsed() >= UPKEEP_INTERVAL {
                self.do_upkeep(due);
                due = std::mem::take(&mut lost_probes);
                last_upkeep = Instant::now();
            }
        }
    }

    /// Fails if a request was never found in any binary. Warns if it was found, but a binary
    /// refused its probes.
    pub fn check_all_found(&self) -> Result<()> {
        for request in &self.requests {
            match &request.refusal {
                Some(refusal) if !request.is_found => bail!("{refusal}"),
                Some(refusal) => warn!("{refusal}"),
                None if !request.is_found => return Err(request.not_found(&self.suggestion_files)),
                None => {}
            }
        }
        Ok(())
    }
}
