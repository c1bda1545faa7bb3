//! Threads and processes, through forks, execs, renames, exits and lost records.

use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::MappedInterpreter;
use super::space::{Mapping, Space};
use crate::format::side_band::{Comm, Task};
use crate::format::{Pid, Tid};
use crate::symbols::jit::{Compiler, Era};
use crate::symbols::pieces::Pieces;

/// A thread is still sampled for a moment after its EXIT record, so this many are kept.
pub const EXITED_THREADS_KEPT: usize = 1024;
/// Fewer are kept if their processes had more mappings than this between them.
const EXITED_MAPPINGS_KEPT: usize = 1 << 18;
/// The idle tasks, which no record describes.
const IDLE: Pid = Pid(0);

/// A thread's name. Equal ids mean equal names, but not the reverse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CommId(u32);

impl CommId {
    pub fn number(self) -> u32 {
        self.0
    }
}

#[derive(Clone, Copy)]
pub struct Thread {
    pub pid: Pid,
    /// Until a name is known this is `:TID`, which the first name replaces for earlier samples too.
    comm: Option<CommId>,
    is_named: bool,
    has_exited: bool,
    /// It was found to be gone, and no record has told of it since.
    is_missing: bool,
}

impl Thread {
    pub fn name(&self) -> Option<CommId> {
        self.comm.filter(|_| self.is_named)
    }
}

#[derive(Clone, Default)]
pub struct Process {
    pub space: Space,
    /// The code of its main program, as it was first mapped.
    pub(super) text: Option<Mapping>,
    pub(super) parent: Option<Pid>,
    pub interpreter: Option<MappedInterpreter>,
    pub(super) compiler: Compiler,
    /// Of the addresses that its compiler has used again.
    pub(super) eras: Rc<Pieces<Era>>,
    threads: u32,
    /// When it, or the process that it was forked from, last began an exec.
    pub exec_time: Option<u64>,
    /// How many losses there had been when it was last known for certain.
    losses: u64,
    /// How many mappings it had then.
    pub(super) described_mappings: usize,
    /// When it was last asked about.
    pub(super) asked_at: Option<u64>,
}

impl Process {
    /// Whether anything was ever told of its mappings.
    pub fn was_described(&self) -> bool {
        self.exec_time.is_some() || !self.space.mappings().is_empty()
    }

    /// Its executable mappings, less those that are left from the program before.
    pub fn present_code(&self) -> impl Iterator<Item = &Mapping> {
        let since = self.exec_time.unwrap_or(0);
        self.space
            .mappings()
            .iter()
            .filter(move |mapping| mapping.is_executable() && mapping.time >= since)
    }
}

#[derive(Default)]
pub struct Tasks {
    threads: HashMap<Tid, Thread>,
    pub processes: HashMap<Pid, Process>,
    /// Stands in for the process of a sample that has none.
    pub nobody: Process,
    /// Each with the number of mappings that it keeps from being forgotten.
    exited: VecDeque<(Tid, usize)>,
    exited_mappings: usize,
    comms: HashMap<CommId, Rc<[u8]>>,
    comm_ids: HashMap<Rc<[u8]>, CommId>,
    next_comm: CommId,
    /// How often side-band records were lost.
    pub losses: u64,
}

impl Tasks {
    pub fn new() -> Self {
        let mut tasks = Self::default();
        tasks
            .rename(&Comm { pid: IDLE, tid: IDLE.main_thread(), name: b"swapper", exec: false }, 0);
        tasks
    }

    #[inline]
    pub fn comm(&self, id: CommId) -> &[u8] {
        self.comms.get(&id).map_or(&[], |name| name)
    }

    pub fn has_comm(&self, id: CommId) -> bool {
        self.comms.contains_key(&id)
    }

    pub fn comms(&self) -> impl Iterator<Item = &[u8]> {
        self.comms.values().map(|name| &**name)
    }

    pub fn threads(&self) -> impl ExactSizeIterator<Item = (Tid, &Thread)> {
        self.threads.iter().map(|(&tid, thread)| (tid, thread))
    }

    #[inline]
    pub fn process(&self, pid: Pid) -> &Process {
        self.processes.get(&pid).unwrap_or(&self.nobody)
    }

    pub fn name_of(&self, pid: Pid, tid: Tid) -> Option<CommId> {
        self.threads.get(&tid).filter(|thread| thread.pid == pid)?.name()
    }

    /// The process, unless its main thread has exited.
    pub fn running(&self, pid: Pid) -> Option<&Process> {
        self.threads.get(&pid.main_thread()).filter(|main| !main.has_exited)?;
        self.processes.get(&pid)
    }

    #[inline]
    pub fn is_stale(&self, pid: Pid, process: &Process) -> bool {
        process.losses != self.losses && pid != IDLE
    }

    /// A sampled thread's process and name, and whether that is its real name.
    #[inline]
    pub fn identify(&mut self, pid: Pid, tid: Tid) -> (Pid, CommId, bool) {
        match self.threads.get(&tid) {
            Some(&Thread { pid, comm: Some(comm), is_named, .. }) if pid != Pid::NONE => {
                (pid, comm, is_named)
            }
            _ => self.introduce(pid, tid),
        }
    }

    #[cold]
    fn introduce(&mut self, pid: Pid, tid: Tid) -> (Pid, CommId, bool) {
        let known = self.thread(pid, tid).comm;
        let comm = known.unwrap_or_else(|| self.add_comm(format!(":{}", tid.0).as_bytes().into()));
        let thread = self.thread(pid, tid);
        thread.comm = Some(comm);
        (thread.pid, comm, thread.is_named)
    }

    fn add_comm(&mut self, name: Rc<[u8]>) -> CommId {
        while self.has_comm(self.next_comm) {
            self.next_comm = CommId(self.next_comm.0.wrapping_add(1));
        }
        let id = self.next_comm;
        self.next_comm = CommId(id.0.wrapping_add(1));
        self.comms.insert(id, name);
        id
    }

    /// The thread, made if it is new.
    fn thread(&mut self, pid: Pid, tid: Tid) -> &mut Thread {
        let thread = self.threads.entry(tid).or_insert(Thread {
            pid: Pid::NONE,
            comm: None,
            is_named: false,
            has_exited: false,
            is_missing: false,
        });
        if thread.pid == Pid::NONE && pid != Pid::NONE {
            thread.pid = pid;
            self.processes.entry(pid).or_default().threads += 1;
        }
        thread
    }

    /// The process of a thread, made if it is new.
    pub fn process_of(&mut self, pid: Pid, tid: Tid) -> (Pid, Option<&mut Process>) {
        let pid = self.thread(pid, tid).pid;
        (pid, self.processes.get_mut(&pid))
    }

    fn forget(&mut self, tid: Tid) {
        let Some(Thread { pid, .. }) = self.threads.remove(&tid) else { return };
        if let Some(process) = self.processes.get_mut(&pid) {
            process.threads -= 1;
            if process.threads == 0 {
                self.processes.remove(&pid);
            }
        }
    }

    pub fn process_mut(&mut self, pid: Pid) -> Option<&mut Process> {
        self.processes.get_mut(&pid)
    }

    pub fn rename(&mut self, comm: &Comm, time: u64) {
        // The id has gone to another process, by a fork whose record was lost.
        if self.losses > 0 && self.threads.get(&comm.tid).is_some_and(|old| old.pid != comm.pid) {
            self.forget(comm.tid);
        }
        let id = self.comm_ids.get(comm.name).copied().unwrap_or_else(|| {
            let name = Rc::<[u8]>::from(comm.name);
            let id = self.add_comm(Rc::clone(&name));
            self.comm_ids.insert(name, id);
            id
        });
        let thread = self.thread(comm.pid, comm.tid);
        // A thread that execs takes over the id of the main thread, which exits first.
        let named = Thread {
            comm: Some(id),
            is_named: true,
            has_exited: false,
            is_missing: false,
            ..*thread
        };
        let old = std::mem::replace(thread, named);
        if let Some(placeholder) = old.comm.filter(|_| !old.is_named) {
            self.comms.insert(placeholder, comm.name.into());
        }
        // Until an exec is over, its samples still have the old program's addresses. So those
        // mappings stay until the next one.
        if let Some(process) = self.processes.get_mut(&old.pid).filter(|_| comm.exec) {
            (process.text, process.interpreter) = (None, None);
            // Nothing from before the recording describes a program that starts during it.
            let started = process.compiler.started.or(Some(0));
            process.compiler = Compiler { started, ..Compiler::default() };
            process.eras = Rc::default();
            if let Some(previous_exec) = process.exec_time.replace(time) {
                process.space.remove_older_than(previous_exec);
            }
        }
    }

    pub fn fork(&mut self, task: &Task, time: u64) {
        let parent =
            self.threads.get(&task.parent_tid).filter(|parent| parent.pid == task.parent_pid);
        let name = parent.and_then(Thread::name);
        let is_new_process = task.pid != task.parent_pid && task.tid == task.pid.main_thread();
        let inherited = self
            .processes
            .get(&task.parent_pid)
            .filter(|_| is_new_process && !task.synthesized)
            .cloned();
        self.forget(task.tid);
        let thread = self.thread(task.pid, task.tid);
        (thread.comm, thread.is_named) = (name, name.is_some());
        if let Some(process) = self.processes.get_mut(&task.pid).filter(|_| is_new_process) {
            *process = Process {
                parent: Some(task.parent_pid),
                threads: process.threads,
                asked_at: None,
                eras: Rc::default(),
                ..inherited.unwrap_or_default()
            };
            process.compiler.started = (!task.synthesized && time > 0).then_some(time);
        }
    }

    pub fn exit(&mut self, tid: Tid) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        thread.has_exited = true;
        let process = self.processes.get(&thread.pid).filter(|_| thread.pid.main_thread() == tid);
        let mappings = process.map_or(0, |process| process.space.unshared_len());
        while (self.exited.len() >= EXITED_THREADS_KEPT
            || self.exited_mappings > EXITED_MAPPINGS_KEPT)
            && let Some((oldest, mappings)) = self.exited.pop_front()
        {
            self.exited_mappings -= mappings;
            if oldest != tid && self.threads.get(&oldest).is_some_and(|thread| thread.has_exited) {
                self.forget(oldest);
            }
        }
        self.exited.push_back((tid, mappings));
        self.exited_mappings += mappings;
    }

    /// Nothing says whose records were lost.
    pub fn mark_all_stale(&mut self) {
        self.losses += 1;
    }

    /// The records from `since` on have described the process whole.
    pub fn trust(&mut self, pid: Pid, since: u64) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.space.remove_older_than(since);
            (process.losses, process.described_mappings) =
                (self.losses, process.space.mappings().len());
        }
    }

    /// Marks the threads that have ended without a record of it.
    pub fn look_for_missing(&mut self, exists: impl Fn(Tid) -> bool) {
        for (&tid, thread) in &mut self.threads {
            thread.is_missing = !thread.has_exited && !exists(tid);
        }
    }

    pub fn exit_missing(&mut self) {
        let missing = self.threads().filter(|(_, thread)| thread.is_missing && !thread.has_exited);
        for tid in missing.map(|(tid, _)| tid).collect::<Vec<_>>() {
            self.exit(tid);
        }
    }

    pub fn forget_unused_comms(&mut self) {
        let used: HashSet<_> = self.threads.values().filter_map(|thread| thread.comm).collect();
        self.comms.retain(|id, _| used.contains(id));
        self.comm_ids.retain(|_, id| used.contains(id));
    }
}
