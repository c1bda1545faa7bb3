//! Keeps a long recording's machine small and true: forgets what is gone, and names the processes
//! that should be read from /proc again.

use foldhash::HashSet;

use super::Machine;
use crate::format::Pid;
use crate::host::cgroups::Hierarchy;
use crate::host::clock::Clock;
use crate::host::procfs;

/// By the recording's clock.
const SWEEP_INTERVAL_NS: u64 = 1_000_000_000;
/// At a low rate, a binary that short-lived processes share is sampled only every few seconds, and
/// would be read anew each time.
const LEISURELY_FACTOR: u8 = 8;
const ASKING_INTERVAL_NS: u64 = 250_000_000;
/// So many records also call for a sweep, or on a large machine one for each process.
const CHANGES_PER_SWEEP: usize = 1024;
/// Smaller tables are not checked against the running machine.
const SMALL_TABLE: usize = 2048;
const MAX_QUESTIONS: usize = 4096;

#[derive(Default)]
pub struct Upkeep {
    is_leisurely: bool,
    changes: usize,
    last_sweep: u64,
    /// As of the last audit.
    audited: TableSizes,
    /// When an audit was made whose findings wait for the records to get that far.
    pending_audit: Option<u64>,
    missing_cgroups: Vec<u64>,
    questions: Vec<Pid>,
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
    /// Trades some memory for CPU time.
    pub fn sweep_at_leisure(&mut self) {
        self.upkeep.is_leisurely = true;
    }

    #[inline]
    pub fn is_due_for_sweep(&self, now: u64) -> bool {
        let factor = if self.upkeep.is_leisurely { LEISURELY_FACTOR } else { 1 };
        let changes = CHANGES_PER_SWEEP * usize::from(factor);
        now.saturating_sub(self.upkeep.last_sweep) >= SWEEP_INTERVAL_NS * u64::from(factor)
            || self.upkeep.changes >= changes.max(self.tasks.processes.len())
    }

    /// Forgets the names and binaries that no task has any more. Their ids then stand for nothing.
    pub fn sweep(&mut self, now: u64) {
        self.upkeep.last_sweep = now;
        if let Some(clock) = self.live_clock {
            self.audit(clock, now);
            self.symbols.release_pins(now, clock.now_ns());
        }
        if std::mem::take(&mut self.upkeep.changes) > 0 {
            self.tasks.forget_unused_comms();
            self.forget_unmapped_binaries();
            // No record tells of an unmapping, so only a new description makes a space smaller.
            let swollen = self.tasks.processes.iter().filter(|(_, process)| {
                has_doubled(process.space.mappings().len(), process.described_mappings)
            });
            for pid in swollen.map(|(&pid, _)| pid).collect::<Vec<_>>() {
                self.ask_about(pid, now);
            }
        }
        self.symbols.close_idle();
    }

    fn forget_unmapped_binaries(&mut self) {
        let (mut spaces, mut mapped) = (HashSet::default(), HashSet::default());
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
        let (threads, cgroups) = (self.tasks.threads().len(), self.cgroups.iter().len());
        TableSizes { threads, cgroups, losses: self.tasks.losses }
    }

    /// No record tells of a cgroup's end, nor of a thread's if it is lost or the thread is not
    /// followed. What is gone now may still have samples on their way, so it is removed later.
    fn audit(&mut self, clock: Clock, now: u64) {
        let (present, before) = (self.table_sizes(), self.upkeep.audited);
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
            if let Some(hierarchy) =
                (present.cgroups > SMALL_TABLE).then(Hierarchy::find).and_then(Result::ok)
            {
                let existing: HashSet<_> = hierarchy.walk().into_iter().map(|(id, _)| id).collect();
                let ids = self.cgroups.iter().map(|(id, _)| id);
                self.upkeep.missing_cgroups = ids.filter(|id| !existing.contains(id)).collect();
            }
            (self.upkeep.audited, self.upkeep.pending_audit) = (present, Some(clock.now_ns()));
        }
    }

    /// Notes that what is known of a process is not enough.
    pub fn ask_about(&mut self, pid: Pid, now: u64) {
        if self.is_live()
            && pid.0 > 0
            && self.upkeep.questions.len() < MAX_QUESTIONS
            && let Some(process) = self.tasks.processes.get_mut(&pid)
            && process.asked_at.is_none_or(|then| now.saturating_sub(then) >= ASKING_INTERVAL_NS)
        {
            process.asked_at = Some(now);
            self.upkeep.questions.push(pid);
        }
    }

    /// The processes that should be described again.
    pub fn take_questions(&mut self) -> Vec<Pid> {
        std::mem::take(&mut self.upkeep.questions)
    }

    /// Whether side-band records were ever lost.
    #[inline]
    pub fn has_had_losses(&self) -> bool {
        self.tasks.losses > 0
    }
}
