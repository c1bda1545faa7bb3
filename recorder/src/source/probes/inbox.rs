//! Passes the target's changes to the prober's thread.
//!
//! Changes are merged by process, so the inbox stays bounded however long the prober is busy, and
//! none is ever dropped.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use crate::format::{Pid, Tid};
use crate::target::Change;

/// The changes since the prober last took them.
#[derive(Default)]
pub struct Changes {
    /// The new processes, each with its parent if that is known.
    pub joined: HashMap<Pid, Option<Pid>>,
    pub mapped_code: HashSet<Pid>,
    pub exited_threads: HashMap<Tid, Pid>,
    pub left: HashSet<Pid>,
    /// Whether the recording is over.
    pub is_closed: bool,
}

impl Changes {
    fn add(&mut self, change: Change) {
        match change {
            Change::Joined { pid, parent } => {
                self.left.remove(&pid);
                self.exited_threads.remove(&pid.main_thread());
                self.joined.insert(pid, parent);
            }
            Change::MappedCode(pid) => _ = self.mapped_code.insert(pid),
            Change::ThreadExited { pid, tid } => _ = self.exited_threads.insert(tid, pid),
            Change::Left(pid) => _ = self.left.insert(pid),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.joined.is_empty()
            && self.mapped_code.is_empty()
            && self.exited_threads.is_empty()
            && self.left.is_empty()
    }
}

#[derive(Default)]
pub struct Inbox {
    changes: Mutex<Changes>,
    has_changes: Condvar,
}

impl Inbox {
    fn changes(&self) -> MutexGuard<'_, Changes> {
        self.changes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, changes: &[Change]) {
        let mut merged = self.changes();
        for &change in changes {
            merged.add(change);
        }
        self.has_changes.notify_one();
    }

    pub fn close(&self) {
        self.changes().is_closed = true;
        self.has_changes.notify_one();
    }

    /// Takes all changes. If there are none and the inbox is open, waits up to `timeout` for one.
    pub fn take(&self, timeout: Duration) -> Changes {
        let must_wait = |changes: &mut Changes| changes.is_empty() && !changes.is_closed;
        let waited = self.has_changes.wait_timeout_while(self.changes(), timeout, must_wait);
        std::mem::take(&mut *waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}
