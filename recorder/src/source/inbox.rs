//! Passes the target's changes to a thread that follows them, such as the prober's.
//!
//! Changes are merged by process, so the inbox stays bounded however long that thread is busy, and
//! no process is ever left out.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use crate::format::{Pid, Tid};
use crate::target::{Change, CodeFile};

/// The bound on the paths of [`Mapped::files`], over all processes.
const MAX_PATH_BYTES: usize = 4 << 20;

/// The code that one process has mapped.
#[derive(Default)]
pub struct Mapped {
    /// Each with the earliest time at which it was mapped.
    pub files: HashMap<CodeFile, u64>,
    /// Whether it may have mapped other files too.
    pub has_others: bool,
}

/// The changes since they were last taken.
#[derive(Default)]
pub struct Changes {
    /// The new processes, each with its parent if that is known, and the time at which it joined.
    pub joined: HashMap<Pid, (Option<Pid>, u64)>,
    pub mapped: HashMap<Pid, Mapped>,
    path_bytes: usize,
    pub exited_threads: HashMap<Tid, Pid>,
    pub left: HashSet<Pid>,
    pub has_lost_records: bool,
    /// Every change before this time is among these or earlier ones, or has been made up for.
    pub complete: Option<u64>,
    /// Whether the recording is over.
    pub is_closed: bool,
}

impl Changes {
    fn add(&mut self, change: &Change) {
        match *change {
            Change::Joined { pid, parent, time } => {
                self.left.remove(&pid);
                self.exited_threads.remove(&pid.main_thread());
                self.joined.insert(pid, (parent, time));
            }
            Change::MappedCode { pid, ref file, time } => {
                let mapped = self.mapped.entry(pid).or_default();
                match file {
                    Some(file) if mapped.files.contains_key(file) => {}
                    Some(file) if self.path_bytes < MAX_PATH_BYTES => {
                        self.path_bytes += size_of::<CodeFile>() + file.path.len();
                        mapped.files.insert(file.clone(), time);
                    }
                    _ => mapped.has_others = true,
                }
            }
            Change::ThreadExited { pid, tid } => _ = self.exited_threads.insert(tid, pid),
            Change::Left(pid) => _ = self.left.insert(pid),
            Change::LostRecords => (self.has_lost_records, self.complete) = (true, None),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.joined.is_empty()
            && self.mapped.is_empty()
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

    /// See [`crate::source::OpenSource::target_changed`].
    pub fn add(&self, changes: &[Change], complete: Option<u64>) {
        let mut merged = self.changes();
        changes.iter().for_each(|change| merged.add(change));
        merged.complete = complete.or(merged.complete);
        if !changes.is_empty() {
            self.has_changes.notify_one();
        }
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
