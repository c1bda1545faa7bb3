//! Keeps the kernel's table of the processes that run an interpreter.
//!
//! A process is entered when it maps an interpreter. The table has few places, and a process's key
//! is not settled while it starts. So one whose samples come without frames is entered again.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashSet;
use log::warn;
use recorder_common::interpreter::{Interpreter, WAYS, first_place};

use crate::bpf::InterpreterTable;
use crate::format::Pid;
use crate::format::stack_copy::StackCopies;
use crate::host::privileges::remedy;
use crate::host::procfs;
use crate::interpreter::runtime_with_id;
use crate::machine::{Machine, MappedInterpreter};

/// How many processes are taken to be still starting.
const MAX_STARTING: usize = 16;
const MAX_WITHOUT_FRAMES: usize = 1024;

pub struct InterpreterRegistry {
    /// One for each event whose program reads interpreted frames.
    tables: Vec<Arc<InterpreterTable>>,
    /// The process that each place of the tables was last written for.
    owners: Vec<Option<Pid>>,
    /// The latest to map an interpreter, without their keys. The kernel maps a program before it has
    /// settled where its stack starts, so these are entered again with each further mapping.
    starting: VecDeque<(Pid, Interpreter)>,
    /// The processes whose samples have come without interpreted frames in this round.
    without_frames: HashSet<Pid>,
    evictions: u32,
    /// Whether some event with stacks has no such program, and that is yet to be said.
    owes_warning: bool,
    has_warned_of_access: bool,
}

impl InterpreterRegistry {
    pub fn new(tables: Vec<Arc<InterpreterTable>>, serves_all_events: bool) -> Self {
        Self {
            tables,
            owners: vec![None; InterpreterTable::PLACES as usize],
            starting: VecDeque::new(),
            without_frames: HashSet::default(),
            evictions: 0,
            owes_warning: !serves_all_events,
            has_warned_of_access: false,
        }
    }

    /// A process has mapped code, which may be an interpreter.
    pub fn note_code(&mut self, pid: Pid, mapped: Option<&MappedInterpreter>) {
        if let Some(mapped) = mapped
            && std::mem::take(&mut self.owes_warning)
        {
            warn!(
                "{}'s frames come only with the whole stacks that eBPF copies; that needs \
                 CAP_BPF and CAP_PERFMON, and no -g, dump size, precise event or tracepoint",
                mapped.build.runtime.name()
            );
        }
        let known = self.starting.iter().find(|it| it.0 == pid).map(|it| it.1);
        let Some(interpreter) = mapped.and_then(table_entry).or(known) else { return };
        if known != Some(interpreter) {
            self.starting.truncate(MAX_STARTING - 1);
            self.starting.push_front((pid, interpreter));
        }
        self.enter(pid, interpreter);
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

    /// Enters those processes again that run an interpreter, and whose samples lacked its frames.
    pub fn end_round(&mut self, machine: &Machine) {
        for pid in std::mem::take(&mut self.without_frames) {
            if let Some(interpreter) =
                machine.process(pid).interpreter.as_ref().and_then(table_entry)
            {
                self.enter(pid, interpreter);
            }
        }
    }

    fn enter(&mut self, pid: Pid, interpreter: Interpreter) {
        let Some(first_table) = self.tables.first() else { return };
        let Some(key) = procfs::stack_start(pid) else { return };
        if key == 0 {
            return self.warn_if_denied(pid, interpreter);
        }
        let is_free = |&place: &u32| {
            self.owners[place as usize].is_none_or(|pid| !procfs::exists(pid.main_thread()))
        };
        let known = first_table.find(key).map(|(place, _)| place);
        let found = known.or_else(|| (first_place(key)..).take(WAYS as usize).find(is_free));
        let place = found.unwrap_or_else(|| {
            self.evictions = self.evictions.wrapping_add(1);
            first_place(key) + self.evictions % WAYS
        });
        self.owners[place as usize] = Some(pid);
        self.tables.iter().for_each(|table| table.put(place, Interpreter { key, ..interpreter }));
    }

    fn warn_if_denied(&mut self, pid: Pid, interpreter: Interpreter) {
        let is_denied = std::fs::read_link(format!("/proc/{}/exe", pid.0))
            .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied);
        if is_denied
            && let Some(runtime) = runtime_with_id(interpreter.runtime)
            && !std::mem::replace(&mut self.has_warned_of_access, true)
        {
            warn!(
                "the {} frames of process {} are out of reach; {}",
                runtime.name(),
                pid.0,
                remedy("CAP_SYS_PTRACE")
            );
        }
    }
}

/// Without its key. `None` for a version that cannot be read.
fn table_entry(MappedInterpreter { build, eval_loop }: &MappedInterpreter) -> Option<Interpreter> {
    let reading = build.reading.as_ref().ok()?;
    let state = eval_loop.start.wrapping_add(reading.state_distance);
    Some(Interpreter { key: 0, runtime: build.runtime.id(), state, layout: reading.layout })
}
