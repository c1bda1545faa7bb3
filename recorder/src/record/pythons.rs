//! Tells the kernel which processes run Python.

use std::collections::VecDeque;
use std::sync::Arc;

use log::warn;
use recorder_common::python::{Interpreter, WAYS, first_place};

use crate::bpf::InterpreterTable;
use crate::format::Pid;
use crate::host::procfs;
use crate::machine::Python;

/// Of the processes that are taken to be still starting.
const MAX_STARTING: usize = 16;

pub struct Pythons {
    /// Of each event whose program reads their frames.
    tables: Vec<Arc<InterpreterTable>>,
    /// The process that each place of the tables was last written for.
    owners: Vec<Option<Pid>>,
    /// Without their keys. The kernel maps a program before it has settled where its stack starts.
    starting: VecDeque<(Pid, Interpreter)>,
    evictions: u32,
    /// Whether some event with stacks has no such program, and that is yet to be said.
    owes_note: bool,
    has_warned: bool,
}

impl Pythons {
    pub fn new(tables: Vec<Arc<InterpreterTable>>, serves_all_events: bool) -> Self {
        Self {
            tables,
            owners: vec![None; InterpreterTable::PLACES as usize],
            starting: VecDeque::new(),
            evictions: 0,
            owes_note: !serves_all_events,
            has_warned: false,
        }
    }

    pub fn are_read(&self) -> bool {
        !self.tables.is_empty()
    }

    /// A process has mapped code, which may be an interpreter's.
    pub fn note_code(&mut self, pid: Pid, python: Option<&Python>) {
        if python.is_some() && std::mem::take(&mut self.owes_note) {
            warn!(
                "Python's frames come only with the whole stacks that eBPF copies; run it with \
                 sudo, and without -g, a dump's size, a precise event or a tracepoint"
            );
        }
        let known = self.starting.iter().find(|it| it.0 == pid).map(|it| it.1);
        let Some(interpreter) = python.and_then(interpreter_of).or(known) else { return };
        if known != Some(interpreter) {
            self.starting.truncate(MAX_STARTING - 1);
            self.starting.push_front((pid, interpreter));
        }
        self.enter(pid, interpreter);
    }

    /// For a process whose samples came without frames.
    pub fn enter_again(&mut self, pid: Pid, python: &Python) {
        if let Some(interpreter) = interpreter_of(python) {
            self.enter(pid, interpreter);
        }
    }

    fn enter(&mut self, pid: Pid, interpreter: Interpreter) -> Option<()> {
        let key = procfs::stack_start(pid).filter(|_| self.are_read())?;
        if key == 0 {
            self.warn_if_denied(pid);
            return None;
        }
        let is_free = |&place: &u32| {
            self.owners[place as usize].is_none_or(|pid| !procfs::exists(pid.main_thread()))
        };
        let known = self.tables[0].find(key).map(|(place, _)| place);
        let found = known.or_else(|| (first_place(key)..).take(WAYS as usize).find(is_free));
        self.evictions = self.evictions.wrapping_add(found.is_none().into());
        let place = found.unwrap_or(first_place(key) + self.evictions % WAYS);
        self.owners[place as usize] = Some(pid);
        self.tables.iter().for_each(|table| table.put(place, Interpreter { key, ..interpreter }));
        Some(())
    }

    fn warn_if_denied(&mut self, pid: Pid) {
        let is_denied = std::fs::read_link(format!("/proc/{}/exe", pid.0))
            .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied);
        if is_denied && !std::mem::replace(&mut self.has_warned, true) {
            warn!(
                "the Python frames of process {} are out of reach; run it with sudo, or with \
                 CAP_SYS_PTRACE",
                pid.0
            );
        }
    }
}

fn interpreter_of(Python { build, eval_loop }: &Python) -> Option<Interpreter> {
    let &(distance, layout) = build.reading.as_ref().ok()?;
    Some(Interpreter { key: 0, runtime: eval_loop.start.wrapping_add(distance), layout })
}
