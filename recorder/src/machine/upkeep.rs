//! Keeps the machine small and accurate during a long recording: forgets what is gone, and lists
//! the processes that should be read from /proc again.
//!
//! Unless its consumer keeps ids, the pipeline sweeps the machine every second (in `serve`, every
//! eight), and sooner after many records. Ids are not reused, so an id that outlives its object
//! finds nothing. Things are forgotten as follows:
//!
//! - An exited thread: once 1,024 more have exited, or fewer if they have very many mappings.
//! - A thread whose EXIT record never came, and a cgroup: once an audit finds it missing. An audit
//!   runs after records were lost, and whenever one of the two tables has doubled.
//! - A mapping: once another covers it, its process has execed twice, or its process is read from
//!   /proc again, which happens whenever its number of mappings has doubled.
//! - A thread name or a DSO: once no remembered task has it. A DSO with embedded names stays, since
//!   the recording does not repeat them.

use foldhash::HashSet;

use super::Machine;
use crate::format::Pid;
use crate::host::cgroups::Hierarchy;
use crate::host::clock::Clock;
use crate::host::procfs;
use crate::symbols::DsoId;

/// By the recording's clock.
const SWEEP_INTERVAL_NS: u64 = 1_000_000_000;
/// How much less often `serve` sweeps. At its low rate, a binary that short-lived processes share
/// is sampled only every few seconds, and would otherwise be read again each time.
const SLOW_SWEEP_FACTOR: u8 = 8;
/// The shortest time between two requests to describe the same process.
const REQUEST_INTERVAL_NS: u64 = 250_000_000;
/// A sweep is also due after this many side-band records, or after one record per process if that
/// is more.
const CHANGES_PER_SWEEP: usize = 1024;
/// A table up to this size is not checked against the running host just because it has grown.
const SMALL_TABLE: usize = 2048;
const MAX_DESCRIPTION_REQUESTS: usize = 4096;

#[derive(Default)]
pub struct Upkeep {
    sweeps_slowly: bool,
    /// The number of changes to the machine since the last sweep.
    changes: usize,
    last_sweep: u64,
    /// The sizes at the last audit.
    audited: TableSizes,
    /// The time of an audit whose findings are applied once the records have reached that time.
    pending_audit: Option<u64>,
    missing_cgroups: Vec<u64>,
    /// See [`Machine::expect`].
    pub expected: Vec<DsoId>,
    /// The processes that should be read from /proc again.
    description_requests: Vec<Pid>,
}

#[derive(Clone, Copy, Default)]
struct TableSizes {
    threads: usize,
    cgroups: usize,
    losses: u64,
}

impl Upkeep {
    pub fn count_change(&mut self) {
        self.changes += 1;
    }
}

fn has_doubled(len: usize, before: usize) -> bool {
    len > SMALL_TABLE.max(2 * before)
}

impl Machine {
    /// Sweeps less often, which trades some memory for CPU time.
    pub fn sweep_less_often(&mut self) {
        self.upkeep.sweeps_slowly = true;
    }

    #[inline]
    pub fn is_due_for_sweep(&self, now: u64) -> bool {
        let factor = if self.upkeep.sweeps_slowly { SLOW_SWEEP_FACTOR } else { 1 };
        let changes = CHANGES_PER_SWEEP * usize::from(factor);
        now.saturating_sub(self.upkeep.last_sweep) >= SWEEP_INTERVAL_NS * u64::from(factor)
            || self.upkeep.changes >= changes.max(self.tasks.processes.len())
    }

    /// Forgets the thread names and DSOs that no task has any more. Their ids then find nothing.
    pub fn sweep(&mut self, now: u64) {
        self.upkeep.last_sweep = now;
        if let Some(clock) = self.live_clock {
            self.audit(clock, now);
            self.symbols.unpin_unused(now, clock.now_ns());
        }
        if std::mem::take(&mut self.upkeep.changes) > 0 {
            self.tasks.forget_unused_comms();
            self.forget_unmapped_binaries();
            // The kernel does not report unmappings, so a space shrinks only when its process is
            // described again.
            let grown = self.tasks.processes.iter().filter(|(_, process)| {
                has_doubled(process.space.mappings().len(), process.described_mappings)
            });
            for pid in grown.map(|(&pid, _)| pid).collect::<Vec<_>>() {
                self.request_description(pid, now);
            }
        }
        self.symbols.close_idle();
    }

    fn forget_unmapped_binaries(&mut self) {
        let mut spaces = HashSet::default();
        let mut mapped = HashSet::from_iter(self.upkeep.expected.iter().copied());
        for process in self.tasks.processes.values() {
            if spaces.insert(process.space.version()) {
                mapped.extend(process.space.mappings().iter().map(|mapping| mapping.dso));
            }
            mapped.extend(process.text.map(|text| text.dso));
        }
        mapped.extend(self.kernel.mappings().map(|mapping| mapping.dso));
        self.symbols.retain(|dso| mapped.contains(&dso));
    }

    fn table_sizes(&self) -> TableSizes {
        let threads = self.tasks.threads().len();
        let cgroups = self.cgroups.iter().len();
        TableSizes { threads, cgroups, losses: self.tasks.losses }
    }

    /// Looks for threads and cgroups that no longer exist. No record reports a cgroup's removal,
    /// and a thread has no EXIT record if that was lost or the thread is not followed. What is gone
    /// may still have samples in flight, so a later call removes it.
    fn audit(&mut self, clock: Clock, now: u64) {
        let present = self.table_sizes();
        let before = self.upkeep.audited;
        if self.upkeep.pending_audit.take_if(|made| now > *made).is_some() {
            self.tasks.exit_missing();
            for id in std::mem::take(&mut self.upkeep.missing_cgroups) {
                self.cgroups.remove(id);
            }
            self.upkeep.audited = TableSizes { losses: before.losses, ..self.table_sizes() };
            self.upkeep.count_change();
        } else if self.upkeep.pending_audit.is_none()
            && (present.losses != before.losses
                || has_doubled(present.threads, before.threads)
                || has_doubled(present.cgroups, before.cgroups))
        {
            self.tasks.look_for_missing(procfs::exists);
            if present.cgroups > SMALL_TABLE
                && let Ok(hierarchy) = Hierarchy::find()
            {
                let existing: HashSet<_> = hierarchy.walk().into_iter().map(|(id, _)| id).collect();
                let ids = self.cgroups.iter().map(|(id, _)| id);
                self.upkeep.missing_cgroups = ids.filter(|id| !existing.contains(id)).collect();
            }
            self.upkeep.audited = present;
            self.upkeep.pending_audit = Some(clock.now_ns());
        }
    }

    /// Requests that a process be read from /proc again, because what is known of it is not enough.
    pub fn request_description(&mut self, pid: Pid, now: u64) {
        if self.is_live()
            && pid.0 > 0
            && self.upkeep.description_requests.len() < MAX_DESCRIPTION_REQUESTS
            && let Some(process) = self.tasks.processes.get_mut(&pid)
            && process
                .description_requested_at
                .is_none_or(|then| now.saturating_sub(then) >= REQUEST_INTERVAL_NS)
        {
            process.description_requested_at = Some(now);
            self.upkeep.description_requests.push(pid);
        }
    }

    /// Returns the processes that should be described again, and clears the list.
    pub fn take_description_requests(&mut self) -> Vec<Pid> {
        std::mem::take(&mut self.upkeep.description_requests)
    }

    /// Whether side-band records were ever lost.
    #[inline]
    pub fn has_had_losses(&self) -> bool {
        self.tasks.losses > 0
    }
}
