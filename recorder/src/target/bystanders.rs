//! Rations the side-band of the processes outside the target.
//!
//! Their records are needed only to name the samples that they cause, such as wakers. A process that
//! maps code in a loop would otherwise fill the file, and keep the pipeline from the target's
//! samples. So such a process is muted for the rest of a second, and then read from /proc again.

use foldhash::HashMap;

use crate::format::Pid;

const PERIOD_NS: u64 = 1_000_000_000;
/// The most records to keep of one process in a period. Starting a large program takes hundreds.
const MAX_RECORDS: u32 = 1000;

#[derive(Default)]
pub struct Bystanders {
    /// How many records each process has had in this period.
    records: HashMap<Pid, u32>,
    period_start: u64,
}

impl Bystanders {
    /// Counts a record, and returns whether to keep it.
    pub fn admits(&mut self, pid: Pid) -> bool {
        let records = self.records.entry(pid).or_default();
        *records = records.saturating_add(1);
        *records <= MAX_RECORDS
    }

    /// If the period is over, starts the next and returns the processes that were muted.
    pub fn take_muted(&mut self, now: u64) -> Vec<Pid> {
        if now.saturating_sub(self.period_start) < PERIOD_NS {
            return Vec::new();
        }
        self.period_start = now;
        let records = std::mem::take(&mut self.records).into_iter();
        records.filter(|&(_, records)| records > MAX_RECORDS).map(|(pid, _)| pid).collect()
    }
}
