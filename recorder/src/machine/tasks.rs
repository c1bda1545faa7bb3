//! Tracks threads and processes through forks, execs, renames, exits and lost records.

use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::space::{Mapping, Space};
use super::{MappedInterpreter, MappedJvm};
use crate::format::side_band::{Comm, Task};
use crate::format::{Pid, Tid};
use crate::symbols::jit::{Compiler, Era};
use crate::symbols::range_map::RangeMap;

/// How many exited threads are remembered. A thread's last samples come after its EXIT record.
pub const EXITED_THREADS_KEPT: usize = 1024;
/// Fewer exited threads are remembered if their processes have more mappings than this in total.
const EXITED_MAPPINGS_KEPT: usize = 1 << 18;
/// The idle tasks, which no record describes.
const IDLE: Pid = Pid(0);

/// The id of a thread name. Equal ids mean equal names, but not the reverse.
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
    /// Until the name is known, this is a placeholder with the text `:TID`. The first real name
    /// overwrites that text, so it also applies to earlier samples.
    comm: Option<CommId>,
    is_named: bool,
    has_exited: bool,
    /// The thread was not found in /proc, and no record has mentioned it since.
    is_missing: bool,
}

impl Thread {
    pub fn name(&self) -> Option<CommId> {
        if self.is_named { self.comm } else { None }
    }
}

#[derive(Clone, Default)]
pub struct Process {
    pub space: Space,
    /// The code of its main program, as it was first mapped.
    pub(super) text: Option<Mapping>,
    pub(super) parent: Option<Pid>,
    pub interpreter: Option<MappedInterpreter>,
    pub jvm: Option<MappedJvm>,
    pub(super) compiler: Compiler,
    /// The current era of each address range that the process's JIT compiler has reused.
    pub(super) eras: Rc<RangeMap<Era>>,
    /// How many remembered threads belong to the process. It is forgotten with the last of them.
    threads: u32,
    /// When this process, or the process that it was forked from, last began an exec.
    pub exec_time: Option<u64>,
    /// The value of [`Tasks::losses`] when the process was last described. If the two differ, the
    /// process is stale.
    losses: u64,
    /// How many mappings the process had when it was last described.
    pub(super) described_mappings: usize,
    /// When a new description from /proc was last requested.
    pub(super) description_requested_at: Option<u64>,
}

impl Process {
    /// Whether any record has reported an exec or a mapping of the process.
    pub fn was_described(&self) -> bool {
        self.exec_time.is_some() || !self.space.mappings().is_empty()
    }

    /// The executable mappings, except those left over from before the last exec.
    pub fn code_since_exec(&self) -> impl Iterator<Item = &Mapping> {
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
    /// An empty process, used for samples whose process is unknown.
    pub unknown_process: Process,
    /// The exited threads, oldest first, each with the number of mappings that it keeps alive.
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
        self.processes.get(&pid).unwrap_or(&self.unknown_process)
    }

    pub fn name_of(&self, pid: Pid, tid: Tid) -> Option<CommId> {
        self.threads.get(&tid).filter(|thread| thread.pid == pid)?.name()
    }

    pub fn process_id_of(&self, tid: Tid) -> Option<Pid> {
        self.threads.get(&tid).map(|thread| thread.pid)
    }

    /// It looks through all threads.
    pub fn has_running_thread(&self, pid: Pid) -> bool {
        self.threads.values().any(|thread| thread.pid == pid && !thread.has_exited)
    }

    pub fn has_thread(&self, tid: Tid) -> bool {
        self.threads.contains_key(&tid)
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

    /// Returns a sampled thread's pid and name, and whether the name is real and not a placeholder.
    #[inline]
    pub fn identify(&mut self, pid: Pid, tid: Tid) -> (Pid, CommId, bool) {
        match self.threads.get(&tid) {
            Some(&Thread { pid, comm: Some(comm), is_named, .. }) if pid != Pid::NONE => {
                (pid, comm, is_named)
            }
            _ => self.identify_new(pid, tid),
        }
    }

    /// The slow path of [`Self::identify`]: creates the thread or its placeholder name as needed.
    #[cold]
    fn identify_new(&mut self, pid: Pid, tid: Tid) -> (Pid, CommId, bool) {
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

    /// Returns the thread, and creates it if it is new.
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

    /// Returns a thread's pid and process, and creates the thread and the process if they are new.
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
        // The tid was reused by another process, whose FORK record was lost.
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
        let old = *thread;
        *thread =
            Thread { comm: Some(id), is_named: true, has_exited: false, is_missing: false, ..old };
        if !old.is_named
            && let Some(placeholder) = old.comm
        {
            self.comms.insert(placeholder, comm.name.into());
        }
        // Samples taken during an exec still have the old program's addresses. So the old mappings
        // stay until the next exec.
        if comm.exec
            && let Some(process) = self.processes.get_mut(&old.pid)
        {
            process.text = None;
            (process.interpreter, process.jvm) = (None, None);
            // A program that starts during the recording cannot have written JIT files before it.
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
        let inherited = if is_new_process && !task.synthesized {
            self.processes.get(&task.parent_pid).cloned()
        } else {
            None
        };
        self.forget(task.tid);
        let thread = self.thread(task.pid, task.tid);
        thread.comm = name;
        thread.is_named = name.is_some();
        if is_new_process && let Some(process) = self.processes.get_mut(&task.pid) {
            *process = Process {
                parent: Some(task.parent_pid),
                threads: process.threads,
                description_requested_at: None,
                eras: Rc::default(),
                ..inherited.unwrap_or_default()
            };
            process.compiler.started = (!task.synthesized && time > 0).then_some(time);
        }
    }

    pub fn exit(&mut self, tid: Tid) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        thread.has_exited = true;
        let mappings = if thread.pid.main_thread() == tid {
            self.processes.get(&thread.pid).map_or(0, |process| process.space.unshared_len())
        } else {
            0
        };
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

    /// Makes every process stale, since a LOST record does not say whose records were lost.
    pub fn mark_all_stale(&mut self) {
        self.losses += 1;
    }

    /// Marks a process as described: the records from `since` on describe it completely. Its older
    /// mappings are dropped, and it is no longer stale.
    pub fn mark_described(&mut self, pid: Pid, since: u64) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.space.remove_older_than(since);
            process.losses = self.losses;
            process.described_mappings = process.space.mappings().len();
        }
    }

    /// Marks the threads that have ended without an EXIT record.
    pub fn look_for_missing(&mut self, exists: impl Fn(Tid) -> bool) {
        for (&tid, thread) in &mut self.threads {
            thread.is_missing = !thread.has_exited && !exists(tid);
        }
    }

    /// Treats the threads that [`Self::look_for_missing`] marked as exited.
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
