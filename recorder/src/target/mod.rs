//! The set of the processes that are being recorded.
//!
//! The side-band keeps the set current, and /proc repairs it after side-band records were lost.
//! Code that depends on the target's processes follows the set's [`Change`]s instead of tracking
//! them itself, so that a repair reaches all such code.

mod bystanders;
mod family;
#[cfg(test)]
mod tests;

use bytes::BytesMut;
use foldhash::HashSet;

use bystanders::Bystanders;
use family::Family;

use crate::format::events::Events;
use crate::format::record::{Mode, Record};
use crate::format::side_band::{FileIdentity, SideBand};
use crate::format::{Pid, Tid};
use crate::host::procfs;
use crate::machine::is_anonymous;
use crate::plan::options::{Target, Tasks};
use crate::plan::{Plan, SideBandScope};

/// A file that a process has mapped as code, according to the side-band.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CodeFile {
    pub path: Box<[u8]>,
    pub identity: FileIdentity,
}

/// Times are by the recording's clock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// A process is new to the target. Whatever was known under its pid was of another process.
    /// `parent` is `None` if no FORK record was seen.
    Joined {
        pid: Pid,
        parent: Option<Pid>,
        time: u64,
    },
    /// The process has mapped code from a file. Without one, it may have done so without a record
    /// being seen.
    MappedCode {
        pid: Pid,
        file: Option<CodeFile>,
        time: u64,
    },
    ThreadExited {
        pid: Pid,
        tid: Tid,
    },
    /// The process is no longer in the target, since all of its threads have ended.
    Left(Pid),
    /// Side-band records were lost, so some changes will never be known.
    LostRecords,
}

pub struct Processes {
    /// `None` if the target is the whole machine.
    family: Option<Family>,
    side_band: SideBandScope,
    /// Set if the recording needs the records of other processes too.
    bystanders: Option<Bystanders>,
    /// Side-band records that have been drained, and have yet to pass [`Self::filter_side_band`].
    pub incoming: BytesMut,
    /// Processes whose main thread has exited. Their other threads may live on.
    lost_main_thread: HashSet<Pid>,
    changes: Vec<Change>,
}

impl Processes {
    /// Lists the target as it is now. `left_out` are the children of `-p` that are not recorded.
    pub fn new(target: &Target, command: Option<Pid>, left_out: Vec<Pid>, plan: &Plan) -> Self {
        let is_machine = matches!(target.tasks, Tasks::All);
        let family = if is_machine { None } else { Some(Family::list(target, command, left_out)) };
        let bystanders = plan.needs.bystanders.then(Bystanders::default);
        Self { bystanders, ..Self::of(family, plan.side_band) }
    }

    fn of(family: Option<Family>, side_band: SideBandScope) -> Self {
        Self {
            family,
            side_band,
            bystanders: None,
            incoming: BytesMut::new(),
            lost_main_thread: HashSet::default(),
            changes: Vec::new(),
        }
    }

    pub fn is_whole_machine(&self) -> bool {
        self.family.is_none()
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.family.as_ref().is_none_or(|family| family.contains(pid))
    }

    /// The target's processes, sorted by pid.
    pub fn list(&self) -> Vec<Pid> {
        self.family.as_ref().map_or_else(procfs::processes, Family::members)
    }

    /// The processes of which only the threads of `-t` are recorded.
    pub fn partly_recorded(&self) -> HashSet<Pid> {
        self.family.as_ref().map(|family| family.partly_recorded.clone()).unwrap_or_default()
    }

    pub fn note_loss(&mut self) {
        self.changes.push(Change::LostRecords);
    }

    /// Returns the changes since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// Applies the [`Self::incoming`] records to the set, and moves those that the recording needs
    /// to `out`.
    ///
    /// Every record from before the time `complete` has been drained. A later record of an unknown
    /// process is held back, since the FORK that makes it a member may still be in another ring.
    pub fn filter_side_band(&mut self, events: &Events, complete: u64, out: &mut BytesMut) {
        let incoming = self.incoming.split();
        let with_time = |record| (events.time_of(record).unwrap_or(0), record);
        let mut records = Vec::from_iter(Record::all(&incoming).map(with_time));
        records.sort_by_key(|&(time, _)| time);
        for (time, record) in records {
            let is_ours = SideBand::parse(record).is_none_or(|parsed| self.apply(&parsed, time));
            if is_ours || self.side_band == SideBandScope::Target {
                out.extend_from_slice(record.bytes());
            } else if time >= complete {
                self.incoming.extend_from_slice(record.bytes());
            } else {
                self.add_bystander(record, out);
            }
        }
    }

    /// Takes side-band records of every process, and adds to `out` those from outside the target.
    pub fn add_bystanders(&mut self, records: &[u8], out: &mut BytesMut) {
        Record::all(records).for_each(|record| self.add_bystander(record, out));
    }

    fn add_bystander(&mut self, record: Record, out: &mut BytesMut) {
        let pid = match SideBand::parse(record) {
            Some(SideBand::Fork(task) | SideBand::Exit(task)) => task.pid,
            Some(SideBand::Mmap(map)) => map.pid,
            Some(SideBand::Comm(comm)) => comm.pid,
            _ => return,
        };
        // With `-t`, the target's own side-band lacks the other threads of its processes.
        let is_covered = self
            .family
            .as_ref()
            .is_none_or(|family| family.contains(pid) && !family.partly_recorded.contains(&pid));
        if !is_covered && self.bystanders.as_mut().is_some_and(|it| it.admits(pid)) {
            out.extend_from_slice(record.bytes());
        }
    }

    /// The processes outside the target that must be read from /proc, since records of theirs were
    /// left out.
    pub fn take_muted_bystanders(&mut self, now: u64) -> Vec<Pid> {
        self.bystanders.as_mut().map(|it| it.take_muted(now)).unwrap_or_default()
    }

    /// Updates the set from one record. Returns false if its process is outside the target.
    fn apply(&mut self, record: &SideBand, time: u64) -> bool {
        let pid = match record {
            SideBand::Fork(task) if task.pid != task.parent_pid => {
                return self.apply_fork(task.pid, task.parent_pid, time);
            }
            SideBand::Exit(task) if self.contains(task.pid) => {
                self.apply_exit(task.pid, task.tid);
                return true;
            }
            SideBand::Exit(_) => return false,
            SideBand::Fork(task) => task.pid,
            SideBand::Mmap(map) => map.pid,
            SideBand::Comm(comm) => comm.pid,
            SideBand::KernelSymbol(_) | SideBand::Cgroup { .. } => return true,
        };
        if self.side_band == SideBandScope::Target {
            // Only the target's tasks have the side-band event. So if this process is unknown, its
            // FORK record was lost or has not been read yet.
            self.add_without_fork(pid, time);
        }
        if !self.contains(pid) {
            return false;
        }
        match record {
            SideBand::Mmap(map)
                if map.mode == Mode::User && map.is_executable() && !is_anonymous(map) =>
            {
                let file = Some(CodeFile { path: map.path.into(), identity: map.identity });
                self.changes.push(Change::MappedCode { pid, file, time });
            }
            // The thread that execs becomes the main thread.
            SideBand::Comm(comm) if comm.exec => _ = self.lost_main_thread.remove(&pid),
            _ => {}
        }
        true
    }

    fn apply_fork(&mut self, pid: Pid, parent: Pid, time: u64) -> bool {
        if self.side_band == SideBandScope::Target {
            self.add_without_fork(parent, time);
        }
        if let Some(family) = &mut self.family {
            if family.was_known_at(pid, time) {
                return true;
            }
            if !family.inherits || !family.contains(parent) {
                // The new process is outside the target. A member that had its pid has ended.
                if family.remove(pid) {
                    self.lost_main_thread.remove(&pid);
                    self.changes.push(Change::Left(pid));
                }
                return false;
            }
            family.add_forked(pid, time);
        }
        self.lost_main_thread.remove(&pid);
        self.changes.push(Change::Joined { pid, parent: Some(parent), time });
        true
    }

    fn apply_exit(&mut self, pid: Pid, tid: Tid) {
        self.changes.push(Change::ThreadExited { pid, tid });
        if tid == pid.main_thread() {
            self.lost_main_thread.insert(pid);
        }
    }

    /// Adds a process that is known to descend from the target and existed at `time`, unless it is
    /// a member already.
    fn add_without_fork(&mut self, pid: Pid, time: u64) {
        if let Some(family) = &mut self.family
            && family.inherits
            && !family.contains(pid)
        {
            family.add_found(pid, time);
            self.changes.push(Change::Joined { pid, parent: None, time });
        }
    }

    /// Looks in /proc for children whose FORK records were lost, or came before the side-band was
    /// on. Returns all the processes whose side-band the recording needs.
    ///
    /// Orphans cannot be found this way. An orphan joins once one of its records or samples is
    /// seen.
    pub fn rescan(&mut self, now: u64) -> Vec<Pid> {
        for pid in self.family.as_mut().map(Family::find_unknown_children).unwrap_or_default() {
            self.add_without_fork(pid, now);
        }
        if self.bystanders.is_some() { procfs::processes() } else { self.list() }
    }

    /// Notes that a process was read from /proc, because [`Self::rescan`] returned it or the
    /// pipeline met it in a sample.
    pub fn note_described(&mut self, pid: Pid, now: u64) {
        if self.contains(pid) {
            self.changes.push(Change::MappedCode { pid, file: None, time: now });
        } else if self.bystanders.is_none() {
            self.add_without_fork(pid, now);
        }
    }

    /// Removes the processes that have ended. The side-band must be drained between two calls.
    pub fn remove_ended(&mut self, has_ended: impl Fn(Pid) -> bool) {
        let mut ended = Vec::from_iter(self.lost_main_thread.extract_if(|&pid| has_ended(pid)));
        if let Some(family) = &mut self.family {
            family.remove_ended(&mut ended, has_ended);
        }
        self.changes.extend(ended.into_iter().map(Change::Left));
    }

    /// Whether every member has ended. Always false if the target is the whole machine.
    pub fn have_all_ended(&self) -> bool {
        self.family.as_ref().is_some_and(|family| family.iter().all(procfs::has_ended))
    }
}
