//! Maintains the eBPF table of the processes that run an interpreter, with each one's offsets.
//!
//! A process is registered when it maps an interpreter. Its key is the address where its main stack
//! starts, which a fork keeps and an exec does not. The table is small, and the key is not final
//! while the process starts, so an entry can be evicted or wrong. A process whose samples arrive
//! without interpreted frames is therefore registered again.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashSet;
use log::warn;
use recorder_common::interpreter::{Interpreter, WAYS, first_index};

use crate::bpf::InterpreterTable;
use crate::format::Pid;
use crate::format::stack_copy::StackCopies;
use crate::host::privileges::remedy;
use crate::host::procfs;
use crate::interpreter::runtime_with_id;
use crate::machine::{CodeChange, Machine, MappedInterpreter};

/// How many of the most recent processes are assumed to be still starting.
const MAX_STARTING: usize = 16;
const MAX_WITHOUT_FRAMES: usize = 1024;

pub struct InterpreterRegistry {
    /// One for each event whose program reads interpreted frames.
    tables: Vec<Arc<InterpreterTable>>,
    /// For each slot of the tables, the process that it was last written for.
    owners: Vec<Option<Pid>>,
    /// The processes that most recently mapped an interpreter, with their entries but no keys. The
    /// kernel maps a program before it has fixed the start of its stack, so these are registered
    /// again at each further mapping.
    starting: VecDeque<(Pid, Interpreter)>,
    /// The processes whose samples arrived without interpreted frames in this round.
    without_frames: HashSet<Pid>,
    evictions: u32,
    /// Whether some sampling event cannot read interpreted frames, and the user has not been warned
    /// yet.
    needs_warning: bool,
    has_warned_of_access: bool,
}

impl InterpreterRegistry {
    pub fn new(tables: Vec<Arc<InterpreterTable>>, serves_all_events: bool) -> Self {
        Self {
            tables,
            owners: vec![None; InterpreterTable::ENTRIES as usize],
            starting: VecDeque::new(),
            without_frames: HashSet::default(),
            evictions: 0,
            needs_warning: !serves_all_events,
            has_warned_of_access: false,
        }
    }

    /// Takes what a batch says about code, before the machine has applied it.
    pub fn note_batch(&mut self, machine: &mut Machine, records: &[u8]) {
        let mut has_executed = HashSet::default();
        for (pid, change) in Vec::from_iter(machine.code_changes(records)) {
            let CodeChange::Mapped(mapped) = change else {
                self.starting.retain(|it| it.0 != pid);
                has_executed.insert(pid);
                continue;
            };
            let earlier =
                machine.process(pid).interpreter.as_ref().filter(|_| !has_executed.contains(&pid));
            // A second copy of an interpreter is usually not the one that runs.
            self.note_code(pid, mapped.as_ref().map(|mapped| earlier.unwrap_or(mapped)));
        }
    }

    /// Notes that a process has mapped code. `mapped` is set if that code is an interpreter.
    fn note_code(&mut self, pid: Pid, mapped: Option<&MappedInterpreter>) {
        if let Some(mapped) = mapped
            && std::mem::take(&mut self.needs_warning)
        {
            warn!(
                "{}'s frames come only with the whole stacks that eBPF copies; that needs \
                 CAP_BPF and CAP_PERFMON, and no -g, dump size, precise event or tracepoint",
                mapped.build.runtime.name()
            );
        }
        let known = self.starting.iter().find(|it| it.0 == pid).map(|it| it.1);
        let Some(interpreter) = known.or(mapped.and_then(table_entry)) else { return };
        if known.is_none() {
            self.starting.truncate(MAX_STARTING - 1);
            self.starting.push_front((pid, interpreter));
        }
        self.register(pid, interpreter);
    }

    pub fn note_stacks(&mut self, stacks: &StackCopies) {
        // Until some process has mapped an interpreter, no stack can lack its frames.
        if self.starting.is_empty() {
            return;
        }
        for (owner, copy) in &stacks.copies {
            if copy.interpreted.is_none() && self.without_frames.len() < MAX_WITHOUT_FRAMES {
                self.without_frames.insert(owner.pid);
            }
        }
    }

    /// Registers again each process that runs an interpreter but whose samples lacked its frames.
    pub fn end_round(&mut self, machine: &Machine) {
        for pid in std::mem::take(&mut self.without_frames) {
            if let Some(interpreter) =
                machine.process(pid).interpreter.as_ref().and_then(table_entry)
            {
                self.register(pid, interpreter);
            }
        }
    }

    fn register(&mut self, pid: Pid, interpreter: Interpreter) {
        let Some(first_table) = self.tables.first() else { return };
        let Some(key) = procfs::stack_start(pid) else { return };
        if key == 0 {
            return self.warn_if_denied(pid, interpreter);
        }
        let is_free = |&slot: &u32| {
            self.owners[slot as usize].is_none_or(|pid| !procfs::exists(pid.main_thread()))
        };
        let known = first_table.find(key).map(|(slot, _)| slot);
        let found = known.or_else(|| (first_index(key)..).take(WAYS as usize).find(is_free));
        let slot = found.unwrap_or_else(|| {
            self.evictions = self.evictions.wrapping_add(1);
            first_index(key) + self.evictions % WAYS
        });
        self.owners[slot as usize] = Some(pid);
        self.tables.iter().for_each(|table| table.put(slot, Interpreter { key, ..interpreter }));
    }

    fn warn_if_denied(&mut self, pid: Pid, interpreter: Interpreter) {
        let is_denied = std::fs::read_link(format!("/proc/{}/exe", pid.0))
            .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied);
        if is_denied
            && let Some(runtime) = runtime_with_id(interpreter.runtime)
            && !self.has_warned_of_access
        {
            self.has_warned_of_access = true;
            warn!(
                "the {} frames of process {} are out of reach; {}",
                runtime.name(),
                pid.0,
                remedy("CAP_SYS_PTRACE")
            );
        }
    }
}

/// The table entry for an interpreter, without its key. `None` if its version is not supported.
fn table_entry(MappedInterpreter { build, eval_loop }: &MappedInterpreter) -> Option<Interpreter> {
    let reading = build.frame_access.as_ref().ok()?;
    let state = eval_loop.start.wrapping_add(reading.state_distance);
    Some(Interpreter { key: 0, runtime: build.runtime.id(), state, layout: reading.layout })
}
