//! The recorded machine at one moment: its threads, their names and their mappings. It follows
//! perf's rules, so that both tools give a sample the same names.

use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::HashMap;

use super::space::{Mapping, Space, Version};
use crate::format::features::Feature;
use crate::format::record::{Mode, Record};
use crate::format::side_band::{BuildId, Comm, FileIdentity, KernelSymbol, Mmap, SideBand, Task};
use crate::format::{Header, Pid, Tid};
use crate::symbols::{Description, DsoId, Origin, Place, Sources, Symbols};

/// A thread is still sampled for a moment after its EXIT record, so this many are kept.
const EXITED_THREADS_KEPT: usize = 1024;
const KERNEL_NAME: &[u8] = b"[kernel.kallsyms]";

/// A thread's name. Equal ids mean equal names, but not the reverse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CommId(u32);

#[derive(Clone, Copy)]
struct Thread {
    pid: Pid,
    /// Until a name is known this is `:TID`, which the first name replaces for earlier samples too.
    comm: Option<CommId>,
    is_named: bool,
    has_exited: bool,
}

#[derive(Default)]
struct Process {
    parent: Option<Pid>,
    space: Space,
    threads: u32,
}

pub struct Machine {
    pub symbols: Symbols,
    threads: HashMap<Tid, Thread>,
    processes: HashMap<Pid, Process>,
    exited: VecDeque<Tid>,
    comms: Vec<Rc<[u8]>>,
    comm_ids: HashMap<Rc<[u8]>, CommId>,
    kernel_text: Option<Mapping>,
    /// Modules and generated code. They come before the text, whose recorded size can be anything.
    kernel_extras: Space,
    nothing: Space,
    /// The header's build ids by path, and how many of its entries that covers.
    build_ids: (HashMap<Vec<u8>, BuildId>, usize),
}

/// A thread, for resolving the addresses of one sample.
#[derive(Clone, Copy)]
pub struct ThreadView<'a> {
    pub comm: CommId,
    pub machine: &'a Machine,
    pub space: &'a Space,
}

impl ThreadView<'_> {
    #[inline]
    pub fn mapping(&self, mode: Mode, address: u64) -> Option<&Mapping> {
        match mode {
            Mode::User => self.space.find(address),
            Mode::Kernel => {
                let text = self
                    .machine
                    .kernel_text
                    .as_ref()
                    .filter(|text| (text.start..text.end).contains(&address));
                self.machine.kernel_extras.find(address).or(text)
            }
            _ => None,
        }
    }

    #[inline]
    pub fn locate(&self, mode: Mode, address: u64) -> Place {
        self.mapping(mode, address)
            .map_or(Place { dso: DsoId::UNKNOWN, offset: address }, |found| found.place(address))
    }

    /// The version of the mappings that addresses of `mode` are looked up in.
    #[inline]
    pub fn version(&self, mode: Mode) -> Version {
        match mode {
            Mode::User => self.space.version(),
            Mode::Kernel => self.machine.kernel_extras.version(),
            _ => self.machine.nothing.version(),
        }
    }
}

impl Machine {
    pub fn new(sources: Sources) -> Self {
        let (threads, processes, exited, comms, comm_ids, kernel_extras, nothing, build_ids) =
            Default::default();
        let symbols = Symbols::new(sources);
        let mut machine = Self {
            symbols,
            threads,
            processes,
            exited,
            comms,
            comm_ids,
            kernel_text: None,
            kernel_extras,
            nothing,
            build_ids,
        };
        machine.rename(&Comm { pid: Pid(0), tid: Tid(0), name: b"swapper", exec: false });
        machine
    }

    /// Every name that a thread has had.
    pub fn comms(&self) -> impl Iterator<Item = &[u8]> {
        self.comms.iter().map(|name| &**name)
    }

    /// `None` once the main thread has exited, after which the pid may go to another process.
    pub fn mappings_of_running(&self, pid: Pid) -> Option<&[Mapping]> {
        self.threads.get(&pid.main_thread()).filter(|main| !main.has_exited)?;
        Some(self.processes.get(&pid)?.space.mappings())
    }

    /// The kernel's text and modules, in order.
    pub fn kernel_mappings(&self) -> Vec<Mapping> {
        let is_module = |mapping: &&Mapping| {
            matches!(self.symbols.dso(mapping.dso).description.origin, Origin::Module { .. })
        };
        let mut all = Space::default();
        self.kernel_text
            .iter()
            .chain(self.kernel_extras.mappings().iter().filter(is_module))
            .for_each(|&mapping| all.insert(mapping));
        all.mappings().into()
    }

    pub fn comm(&self, id: CommId) -> &[u8] {
        &self.comms[id.0 as usize]
    }

    #[inline]
    pub fn view(&mut self, pid: Pid, tid: Tid) -> ThreadView<'_> {
        let (pid, comm) = match self.threads.get(&tid) {
            Some(&Thread { pid, comm: Some(comm), .. }) if pid != Pid::NONE => (pid, comm),
            _ => self.introduce(pid, tid),
        };
        ThreadView {
            comm,
            machine: self,
            space: self.processes.get(&pid).map_or(&self.nothing, |process| &process.space),
        }
    }

    #[cold]
    fn introduce(&mut self, pid: Pid, tid: Tid) -> (Pid, CommId) {
        let placeholder = CommId(self.comms.len() as u32);
        let thread = self.thread(pid, tid);
        let (pid, comm) = (thread.pid, *thread.comm.get_or_insert(placeholder));
        if comm == placeholder {
            self.comms.push(format!(":{}", tid.0).as_bytes().into());
        }
        (pid, comm)
    }

    /// The thread, made if it is new.
    fn thread(&mut self, pid: Pid, tid: Tid) -> &mut Thread {
        let thread = self.threads.entry(tid).or_insert(Thread {
            pid: Pid::NONE,
            comm: None,
            is_named: false,
            has_exited: false,
        });
        if thread.pid == Pid::NONE && pid != Pid::NONE {
            thread.pid = pid;
            self.processes.entry(pid).or_default().threads += 1;
        }
        thread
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

    pub fn observe(&mut self, header: &Header, record: Record) {
        match SideBand::parse(record) {
            Some(SideBand::Mmap(map)) if map.mode == Mode::Kernel => self.map_kernel(header, &map),
            Some(SideBand::Mmap(map)) if map.mode != Mode::GuestKernel => self.map(header, &map),
            Some(SideBand::Comm(comm)) => self.rename(&comm),
            Some(SideBand::Fork(task)) => self.fork(&task),
            Some(SideBand::Exit(task)) => self.exit(task.tid),
            Some(SideBand::KernelSymbol(symbol)) => self.generate(&symbol),
            _ => {}
        }
    }

    fn rename(&mut self, comm: &Comm) {
        let id = self.comm_ids.get(comm.name).copied().unwrap_or_else(|| {
            let (id, name) = (CommId(self.comms.len() as u32), Rc::<[u8]>::from(comm.name));
            self.comms.push(Rc::clone(&name));
            self.comm_ids.insert(name, id);
            id
        });
        let thread = self.thread(comm.pid, comm.tid);
        // A thread that execs takes over the id of the main thread, which exits first.
        let old = std::mem::replace(
            thread,
            Thread { comm: Some(id), is_named: true, has_exited: false, ..*thread },
        );
        if let Some(placeholder) = old.comm.filter(|_| !old.is_named) {
            self.comms[placeholder.0 as usize] = Rc::clone(&self.comms[id.0 as usize]);
        }
    }

    fn fork(&mut self, task: &Task) {
        let parent = self
            .threads
            .get(&task.parent_tid)
            .copied()
            .filter(|parent| parent.pid == task.parent_pid);
        let is_new_process = task.pid != task.parent_pid;
        let parent_space = self.processes.get(&task.parent_pid).map(|parent| parent.space.clone());
        self.forget(task.tid);
        let thread = self.thread(task.pid, task.tid);
        if let Some(parent) = parent.filter(|parent| parent.is_named) {
            (thread.comm, thread.is_named) = (parent.comm, true);
        }
        if let Some(process) = self
            .processes
            .get_mut(&task.pid)
            .filter(|_| is_new_process && task.tid == task.pid.main_thread())
        {
            process.parent = Some(task.parent_pid);
            process.space = parent_space.filter(|_| !task.synthesized).unwrap_or_default();
        }
    }

    fn exit(&mut self, tid: Tid) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        thread.has_exited = true;
        self.exited.push_back(tid);
        if self.exited.len() > EXITED_THREADS_KEPT
            && let Some(oldest) = self.exited.pop_front()
            && self.threads.get(&oldest).is_some_and(|thread| thread.has_exited)
        {
            self.forget(oldest);
        }
    }

    fn build_id(&mut self, header: &Header, map: &Mmap, path: &[u8]) -> Option<BuildId> {
        let (by_path, seen) = &mut self.build_ids;
        let new = header
            .features
            .binaries
            .iter()
            .skip(std::mem::replace(seen, header.features.binaries.len()));
        by_path.extend(new.map(|binary| (binary.path.clone(), binary.build_id)));
        if self.symbols.kernel.release.is_empty() {
            self.symbols.kernel.release =
                header.features.text(Feature::OS_RELEASE).unwrap_or_default().into();
            self.symbols.kernel.build_id =
                self.symbols.kernel.build_id.or(by_path.get(KERNEL_NAME).copied());
        }
        map.identity.build_id().or(by_path.get(path).copied())
    }

    fn map(&mut self, header: &Header, map: &Mmap) {
        const NOT_FILES: [&[u8]; 7] =
            [b"//anon", b"/dev/zero", b"/anon_hugepage", b"[anon", b"[stack", b"[heap]", b"/SYSV"];
        let pid = self.thread(map.pid, map.tid).pid;
        let build_id = self.build_id(header, map, map.path);
        let is_anonymous = NOT_FILES.iter().any(|prefix| map.path.starts_with(prefix));
        let (path, origin, bias) = match map.identity {
            _ if is_anonymous && map.is_executable() => {
                (format!("/tmp/perf-{}.map", pid.0).into(), Origin::Jit(pid), 0)
            }
            _ if is_anonymous => (map.path.into(), Origin::Anonymous, 0),
            _ if map.path == b"[vdso]" => (
                map.path.into(),
                Origin::Vdso { is_64_bit: map.start > u32::MAX.into() },
                map.start,
            ),
            identity => {
                let inode = match identity {
                    FileIdentity::Inode { inode: inode @ 1.., .. } if build_id.is_none() => {
                        Some(inode)
                    }
                    _ => None,
                };
                let origin = if map.path.starts_with(b"[") {
                    Origin::Anonymous
                } else {
                    Origin::File { inode }
                };
                (map.path.into(), origin, map.start.wrapping_sub(map.file_offset))
            }
        };
        let dso = self.symbols.register(Description { path, origin, build_id }, pid);
        // In a container, the parent of a short-lived process still sees its files.
        if let Some(parent) = self.processes.get(&pid).and_then(|process| process.parent) {
            self.symbols.add_user(dso, parent);
        }
        if let Some(process) = self.processes.get_mut(&pid) {
            process.space.insert(Mapping {
                start: map.start,
                end: map.start.saturating_add(map.len),
                dso,
                bias,
            });
        }
    }

    fn map_kernel(&mut self, header: &Header, map: &Mmap) {
        let (start, end) = (map.start, map.start.saturating_add(map.len));
        if let Some(anchor) = map.path.strip_prefix(&KERNEL_NAME[..KERNEL_NAME.len() - 1]) {
            let build_id = self.build_id(header, map, KERNEL_NAME);
            (self.symbols.kernel.build_id, self.symbols.kernel.text_len) = (build_id, map.len);
            self.symbols.kernel.anchor =
                Some((anchor.get(1..).unwrap_or_default().into(), map.file_offset));
            let dso = self.symbols.register(
                Description { path: KERNEL_NAME.into(), origin: Origin::Kernel, build_id },
                Pid::NONE,
            );
            self.kernel_text = Some(Mapping {
                start,
                end: if map.len == 0 { u64::MAX } else { end },
                dso,
                bias: 0,
            });
            self.kernel_extras.touch();
        } else if map.path.starts_with(b"/") || map.path.starts_with(b"[") {
            let build_id = self.build_id(header, map, map.path);
            let dso = self.symbols.register(
                Description { path: map.path.into(), origin: Origin::Module { start }, build_id },
                Pid::NONE,
            );
            self.kernel_extras.insert(Mapping { start, end, dso, bias: 0 });
        }
    }

    fn generate(&mut self, symbol: &KernelSymbol) {
        let (start, len) = (symbol.start, u64::from(symbol.len));
        if symbol.removed {
            return self.kernel_extras.remove(start, start.saturating_add(len));
        }
        let description = Description {
            path: symbol.name.into(),
            origin: Origin::Generated { start, len },
            build_id: None,
        };
        let dso = self.symbols.register(description, Pid::NONE);
        self.kernel_extras.insert(Mapping { start, end: start.saturating_add(len), dso, bias: 0 });
    }
}
