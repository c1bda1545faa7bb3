//! The probes that are attached, to single processes or to binaries for all processes.
//!
//! A process does not pass its own probes on to its children, which would miss their first calls. So
//! while only the target runs a binary, that binary is probed for all processes: its probes are
//! *shared*. Once another process turns out to run it too, which must not be slowed down, they are
//! replaced by probes for each of the target's processes.

use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use rustix::io::Errno;

use super::binaries::{Binaries, Binary, RequestedSite};
use super::removal::{Probe, Registry, close_all};
use crate::bpf::probes::{ProbePrograms, Reach};
use crate::format::heap::HeapFigure;
use crate::format::{Pid, Tid};
use crate::host::clock::Clock;
use crate::perf::refusal;
use crate::source::files::{FileVersion, ProcessCode};
use crate::symbols::sites::Role;
use log::warn;

/// The probes of one event, or of one subject of `--calls`.
pub struct ProbeSet {
    pub programs: ProbePrograms,
    pub subject: Option<u32>,
    pub is_shared: bool,
    /// What to say when an allocator first gets probes.
    pub allocator_notice: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    Requested,
    /// The probe on `catch`, which is useful only together with others.
    Catch,
    /// The allocator in a library, which is probed only in the processes that have no sampler.
    Fallback,
}

/// The probes of one set and purpose in one binary, which are attached together.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Group {
    version: FileVersion,
    set: usize,
    purpose: Purpose,
}

fn is_in_allocator(site: &RequestedSite) -> bool {
    matches!(site.site.role, Role::Heap(role) if !role.is_in_sampler())
}

impl Group {
    fn of(binary: &Binary, site: &RequestedSite) -> Self {
        let purpose = if site.site.role == Role::Catch {
            Purpose::Catch
        } else if binary.is_library && is_in_allocator(site) {
            Purpose::Fallback
        } else {
            Purpose::Requested
        };
        Self { version: binary.file.version, set: site.set, purpose }
    }

    fn is_catch(self) -> bool {
        self.purpose == Purpose::Catch
    }

    fn is_needed(self, has_sampler: bool) -> bool {
        !(has_sampler && self.purpose == Purpose::Fallback)
    }

    fn all_of(binary: &Binary) -> HashSet<Self> {
        binary.sites.iter().map(|site| Self::of(binary, site)).collect()
    }
}

struct Probes {
    open: Vec<Probe>,
    /// The time from which they have been in place. `u64::MAX` if the kernel refused them.
    since: u64,
    /// When they were really attached, if `since` is earlier for not having been needed yet.
    attached_at: u64,
}

/// The probes of one process, or with `Pid::NONE` those of all processes.
#[derive(Default)]
struct Holder {
    /// The thread that a process's probes were opened on. They stop working when it exits.
    owner: Option<Tid>,
    groups: HashMap<Group, Probes>,
}

impl Holder {
    /// Removes the chosen groups, and returns their probes.
    fn take(&mut self, is_chosen: impl Fn(&Group) -> bool) -> Vec<Probe> {
        self.groups.extract_if(|group, _| is_chosen(group)).flat_map(|(_, it)| it.open).collect()
    }
}

/// What [`Attached::attach`] has done for a process, apart from probing `catch`.
#[derive(Default)]
pub struct Outcome {
    pub has_added: bool,
    /// Whether some probes must wait until the dynamic linker has protected its relocations.
    pub awaits_linker: bool,
}

pub struct Attached {
    pub sets: Vec<ProbeSet>,
    /// Whether the target is every process of the host.
    pub is_system_wide: bool,
    /// The inode numbers of the code that processes outside the target ran at the start.
    foreign_inodes: HashSet<u64>,
    holders: HashMap<Pid, Holder>,
    /// The clock of the recording.
    pub clock: Clock,
    /// Probes that are waiting to be closed.
    pub unused: Vec<Probe>,
    registry: Arc<Registry>,
}

impl Attached {
    /// Probes are shared only if `foreign_inodes` is known.
    pub fn new(
        mut sets: Vec<ProbeSet>,
        is_system_wide: bool,
        foreign_inodes: Option<HashSet<u64>>,
        clock: Clock,
        registry: Arc<Registry>,
    ) -> Self {
        for set in &mut sets {
            set.is_shared &= foreign_inodes.is_some();
            set.programs.switch.set_shared(set.is_shared);
        }
        let foreign_inodes = foreign_inodes.unwrap_or_default();
        Self {
            sets,
            is_system_wide,
            foreign_inodes,
            clock,
            registry,
            holders: HashMap::default(),
            unused: Vec::new(),
        }
    }

    /// Who holds a group's probes for a process. `None` if it gets none.
    fn holder_of(&self, pid: Pid, binary: &Binary, group: Group) -> Option<Pid> {
        if group.purpose != Purpose::Requested {
            // Probing it for all processes would slow down most programs of the host.
            return (!self.is_system_wide).then_some(pid);
        }
        let is_for_all = self.is_system_wide || self.sets[group.set].is_shared;
        Some(if is_for_all && !binary.has_aliased_semaphore() { Pid::NONE } else { pid })
    }

    /// The time from which all of a binary's requested probes have been in place for a process.
    pub fn since(&self, pid: Pid, binary: &Binary, has_sampler: bool) -> u64 {
        let since = |group| {
            let holder = self.holders.get(&self.holder_of(pid, binary, group)?)?;
            Some(holder.groups.get(&group)?.since)
        };
        let groups = Group::all_of(binary)
            .into_iter()
            .filter(|it| !it.is_catch() && it.is_needed(has_sampler));
        let latest = groups.map(|group| since(group).unwrap_or(u64::MAX)).max().unwrap_or(0);
        if binary.is_refused { u64::MAX } else { latest }
    }

    /// When a process got its own probes in a binary. `u64::MAX` if it has none.
    pub fn attached_at(&self, pid: Pid, binary: &Binary) -> u64 {
        let groups = self.holders.get(&pid).into_iter().flat_map(|holder| &holder.groups);
        let own =
            groups.filter(|(group, _)| group.version == binary.file.version && !group.is_catch());
        own.map(|(_, probes)| probes.attached_at).min().unwrap_or(u64::MAX)
    }

    /// The binaries in which a set has probes for all processes.
    pub fn shared_binaries(&self, set: usize) -> HashSet<FileVersion> {
        let groups =
            self.holders.get(&Pid::NONE).into_iter().flat_map(|holder| holder.groups.keys());
        groups.filter(|group| group.set == set).map(|group| group.version).collect()
    }

    pub fn has_any(&self) -> bool {
        self.holders.values().flat_map(|it| it.groups.values()).any(|it| !it.open.is_empty())
    }

    /// Whether a process has requested probes that its children do not get.
    pub fn has_own(&self, pid: Pid) -> bool {
        self.holders.get(&pid).is_some_and(|it| it.groups.keys().any(|group| !group.is_catch()))
    }

    pub fn owner_of(&self, pid: Pid) -> Option<Tid> {
        self.holders.get(&pid)?.owner
    }

    pub fn binaries_in_use(&self) -> HashSet<FileVersion> {
        self.holders.values().flat_map(|it| it.groups.keys()).map(|group| group.version).collect()
    }

    /// The shared sets that have sites in a binary whose probes must not be shared.
    pub fn sets_to_unshare(&self, binary: &Binary) -> Vec<usize> {
        if !self.foreign_inodes.contains(&binary.file.version.inode)
            && !binary.has_aliased_semaphore()
        {
            return Vec::new();
        }
        let groups = Group::all_of(binary).into_iter();
        groups
            .filter(|it| it.purpose == Purpose::Requested && self.sets[it.set].is_shared)
            .map(|it| it.set)
            .collect()
    }

    /// Puts a set's probes of single processes in force, which must have been attached by now, and
    /// closes its shared ones.
    pub fn finish_unsharing(&mut self, set: usize) {
        self.sets[set].programs.switch.set_shared(false);
        if let Some(shared) = self.holders.get_mut(&Pid::NONE) {
            close_all(shared.take(|group| group.set == set));
        }
    }

    /// Opens all of a group's probes or none. An error comes with the index of the request that
    /// failed.
    fn open_group(
        &mut self,
        binary: &Binary,
        group: Group,
        owner: Option<(Pid, Tid)>,
    ) -> Result<Vec<Probe>, (usize, anyhow::Error)> {
        let reach = match owner {
            Some((pid, tid)) => Reach::Process(pid, tid),
            None if self.is_system_wide => Reach::AllProcesses,
            None => Reach::Shared,
        };
        let sites = Vec::from_iter(binary.sites.iter().filter(|it| Group::of(binary, it) == group));
        let mut probes = Vec::new();
        for sites in sites.chunk_by(|first, second| first.request == second.request) {
            let plain = Vec::from_iter(sites.iter().map(|it| it.site));
            let opened = self.sets[group.set].programs.attach(&binary.file.file, &plain, reach);
            let opened = opened.map_err(|why| (sites[0].request, why))?;
            probes.extend(opened.into_iter().map(|probe| self.registry.add(probe)));
        }
        if sites.into_iter().any(is_in_allocator)
            && let Some(notice) = self.sets[group.set].allocator_notice.take()
        {
            warn!("{notice}");
        }
        Ok(probes)
    }

    /// Gives a process the probes that it lacks in the binaries `versions`. Without a live thread, it
    /// gets only those that are for all processes. `is_in_time` means that nothing needed them
    /// before now.
    pub fn attach(
        &mut self,
        pid: Pid,
        code: &ProcessCode,
        versions: &[FileVersion],
        binaries: &mut Binaries,
        is_in_time: bool,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        let found = Vec::from_iter(versions.iter().filter_map(|&version| binaries.get(version)));
        if self.registry.is_closed() || !found.iter().any(|binary| binary.is_requested()) {
            return outcome;
        }
        let mut groups = Vec::from_iter(
            found
                .iter()
                .flat_map(|&binary| Group::all_of(binary).into_iter().map(move |it| (binary, it))),
        );
        // A binary that was refused may be a sampler.
        let has_sampler = found.iter().any(|binary| binary.has_sampler() || binary.is_refused);
        groups.retain(|(_, group)| group.is_needed(has_sampler));
        let superseded =
            self.holders.get_mut(&pid).map(|it| it.take(|group| !group.is_needed(has_sampler)));
        if let Some(probes) = superseded.filter(|probes| !probes.is_empty()) {
            close_all(probes);
            binaries.note_about_heap(HeapFigure::Interruptions);
        }
        // The probe on `catch` is attached first, so that no call is followed without it.
        groups.sort_by_key(|(_, group)| !group.is_catch());
        let mut failures = Vec::new();
        for (binary, group) in groups {
            let Some(holder) = self.holder_of(pid, binary, group) else { continue };
            let existing = self.holders.get(&holder);
            let owner = existing.and_then(|it| it.owner).or(code.thread).filter(|_| holder == pid);
            if existing.is_some_and(|it| it.groups.contains_key(&group))
                || holder == pid && owner.is_none()
            {
                continue;
            }
            if !group.is_catch() && !are_semaphores_in_reach(binary, code) {
                outcome.awaits_linker = true;
                continue;
            }
            let probes = match self.open_group(binary, group, owner.map(|tid| (pid, tid))) {
                Ok(open) => {
                    // While they replace shared probes, there is no gap between the two.
                    let shared = self.holders.get(&Pid::NONE).and_then(|it| it.groups.get(&group));
                    outcome.has_added |= !group.is_catch() && shared.is_none();
                    let attached_at = self.clock.now_ns();
                    let since =
                        if is_in_time { 0 } else { shared.map_or(attached_at, |it| it.since) };
                    Probes { open, since, attached_at }
                }
                Err((_, why)) if why.downcast_ref() == Some(&Errno::SRCH) => continue,
                Err((request, why)) => {
                    let why = why.downcast().map_or_else(|other| other, refusal::probe);
                    failures.push((request, group.version, why));
                    Probes { open: Vec::new(), since: u64::MAX, attached_at: u64::MAX }
                }
            };
            let holder = self.holders.entry(holder).or_default();
            holder.owner = owner;
            holder.groups.insert(group, probes);
        }
        for (request, version, why) in failures {
            binaries.refuse(request, version, &why);
        }
        outcome
    }

    /// Lets a process's probes be closed later.
    pub fn detach(&mut self, pid: Pid) {
        self.unused
            .extend(self.holders.remove(&pid).into_iter().flat_map(|mut it| it.take(|_| true)));
    }

    /// Closes a process's probes at once, in one binary or in all.
    pub fn close_in_process(&mut self, pid: Pid, only: Option<FileVersion>) {
        if let Some(holder) = self.holders.get_mut(&pid) {
            close_all(holder.take(|group| only.is_none_or(|version| version == group.version)));
        }
        if only.is_none() {
            self.holders.remove(&pid);
        }
    }

    /// Closes the probes of the chosen groups at once, and all unused ones.
    fn close_groups(&mut self, is_chosen: impl Fn(&Group) -> bool) {
        let chosen = self.holders.values_mut().flat_map(|holder| holder.take(&is_chosen));
        close_all(chosen.chain(self.unused.drain(..)));
    }

    pub fn close_in_binary(&mut self, version: FileVersion) {
        self.close_groups(|group| group.version == version);
    }

    pub fn close_unused(&mut self) {
        close_all(self.unused.drain(..));
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.close_groups(|_| true);
    }
}

/// Whether the kernel would increment each of a binary's semaphores in the right mapping.
fn are_semaphores_in_reach(binary: &Binary, code: &ProcessCode) -> bool {
    let mapping = code.mappings.iter().find(|mapping| mapping.version == binary.file.version);
    binary.sites.iter().all(|&RequestedSite { site, aliased_semaphore, .. }| {
        aliased_semaphore.is_none_or(|distance| {
            mapping.is_some_and(|mapping| {
                let address = mapping.bias.wrapping_add(site.offset).wrapping_add(distance);
                code.first_writable_address(&mapping.path, site.semaphore) == Some(address)
            })
        })
    })
}
