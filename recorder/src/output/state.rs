//! What a file must be told first if it starts in the middle of a recording: the filters, the
//! kernel, and the names and mappings of the tasks that are still running.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use bytes::BytesMut;

use crate::format::events::Events;
use crate::format::note::Note;
use crate::format::record::{Kind, Mode, Record, put_record};
use crate::format::side_band::{Comm, Encoder, Mmap, SideBand, Task};
use crate::format::{Pid, Tid};

/// A thread is still sampled for a moment after its EXIT record, so this many are kept.
const EXITED_THREADS_KEPT: usize = 64;
/// No record tells of a cgroup's end, so the oldest are forgotten beyond this many.
const MAX_CGROUPS: usize = 1 << 16;

#[derive(Clone)]
struct Mapping {
    fields: Mmap<'static>,
    path: Rc<[u8]>,
}

#[derive(Clone)]
struct Thread {
    name: Option<Rc<[u8]>>,
    has_exited: bool,
}

#[derive(Default)]
struct Process {
    /// In the order they were made, without those that a later one covers.
    mappings: Rc<Vec<Mapping>>,
    threads: BTreeMap<Tid, Thread>,
}

/// It must see records in time order.
#[derive(Default)]
pub struct State {
    /// The records that hold for the whole recording.
    lasting: Vec<u8>,
    /// KSYMBOL records, by address.
    generated_code: BTreeMap<u64, Vec<u8>>,
    cgroups: BTreeMap<u64, Vec<u8>>,
    processes: BTreeMap<Pid, Process>,
    exited: VecDeque<(Pid, Tid)>,
}

impl State {
    pub fn observe(&mut self, record: Record) {
        match SideBand::parse(record) {
            Some(SideBand::Mmap(map)) if map.mode == Mode::Kernel => {
                self.lasting.extend(record.bytes());
            }
            Some(SideBand::Mmap(map)) => self.map(&map),
            Some(SideBand::Comm(comm)) => self.rename(&comm),
            Some(SideBand::Fork(task)) => self.fork(&task),
            Some(SideBand::Exit(task)) => self.exit(&task),
            Some(SideBand::KernelSymbol(symbol)) if symbol.removed => {
                drop(self.generated_code.remove(&symbol.start));
            }
            Some(SideBand::KernelSymbol(symbol)) => {
                drop(self.generated_code.insert(symbol.start, record.bytes().into()));
            }
            Some(SideBand::Cgroup { id, path }) => {
                self.cgroups.insert(id, path.into());
                if self.cgroups.len() > MAX_CGROUPS {
                    self.cgroups.pop_first();
                }
            }
            None if matches!(
                Note::parse(record),
                Some(Note::Begin { .. } | Note::Filter { .. })
            ) =>
            {
                self.lasting.extend(record.bytes());
            }
            None => {}
        }
    }

    fn map(&mut self, map: &Mmap) {
        let mappings = Rc::make_mut(&mut self.processes.entry(map.pid).or_default().mappings);
        let end = |map: &Mmap| map.start.saturating_add(map.len);
        mappings.retain(|old| old.fields.start < map.start || end(&old.fields) > end(map));
        mappings.push(Mapping { fields: Mmap { path: &[], ..*map }, path: map.path.into() });
    }

    fn rename(&mut self, comm: &Comm) {
        let process = self.processes.entry(comm.pid).or_default();
        if comm.exec {
            *process = Process::default();
        }
        process
            .threads
            .insert(comm.tid, Thread { name: Some(comm.name.into()), has_exited: false });
    }

    fn fork(&mut self, task: &Task) {
        let parent = self.processes.get(&task.parent_pid);
        let name = parent.and_then(|parent| parent.threads.get(&task.parent_tid)?.name.clone());
        if task.pid != task.parent_pid {
            let mappings =
                parent.filter(|_| !task.synthesized).map(|parent| Rc::clone(&parent.mappings));
            self.processes.insert(
                task.pid,
                Process { mappings: mappings.unwrap_or_default(), threads: BTreeMap::new() },
            );
        }
        self.processes
            .entry(task.pid)
            .or_default()
            .threads
            .insert(task.tid, Thread { name, has_exited: false });
    }

    fn exit(&mut self, task: &Task) {
        if let Some(thread) =
            self.processes.get_mut(&task.pid).and_then(|process| process.threads.get_mut(&task.tid))
        {
            thread.has_exited = true;
        }
        self.exited.push_back((task.pid, task.tid));
        if self.exited.len() > EXITED_THREADS_KEPT
            && let Some((pid, tid)) = self.exited.pop_front()
            && let Some(process) = self.processes.get_mut(&pid)
        {
            if process.threads.get(&tid).is_some_and(|thread| thread.has_exited) {
                process.threads.remove(&tid);
            }
            if process.threads.is_empty() {
                self.processes.remove(&pid);
            }
        }
    }

    /// The records that bring a reader to this state.
    pub fn preamble(&self, events: &Events) -> BytesMut {
        let mut out = BytesMut::from(&self.lasting[..]);
        self.generated_code.values().for_each(|record| out.extend_from_slice(record));
        let mut encoder =
            Encoder { out: &mut out, attr: &events[0].attr, trailer: Default::default() };
        self.cgroups.iter().for_each(|(&id, path)| encoder.cgroup(id, path));
        for (&pid, process) in &self.processes {
            for (&tid, thread) in &process.threads {
                thread
                    .name
                    .iter()
                    .for_each(|name| encoder.comm(&Comm { pid, tid, name, exec: false }));
            }
            // A mapping that was inherited still has the parent's ids.
            for Mapping { fields, path } in process.mappings.iter() {
                encoder.mmap(&Mmap { pid, tid: Tid(pid.0), path, ..*fields });
            }
        }
        put_record(&mut out, Kind::FINISHED_INIT, 0, |_| {});
        out
    }
}
