//! The output of the commands: tables, text and flame graphs made from a profile.

pub mod annotate;
pub mod browser;
pub mod build_ids;
pub mod calls;
pub mod diff;
pub mod evlist;
pub mod export;
pub mod heap;
mod labels;
pub mod ledger;
pub mod report;
pub mod script;
pub mod stacks;
pub mod stats;
pub mod times;
pub mod unsymbolized;
mod waits;

use crate::format::{Pid, Tid};

/// The tasks that `--pid` and `--tid` select. An empty list matches every task.
#[derive(Clone, Debug, Default)]
pub struct TaskChoice {
    pub processes: Vec<Pid>,
    pub threads: Vec<Tid>,
}

impl TaskChoice {
    pub fn is_empty(&self) -> bool {
        self.processes.is_empty() && self.threads.is_empty()
    }

    #[inline]
    pub fn includes(&self, pid: Pid, tid: Tid) -> bool {
        (self.processes.is_empty() || self.processes.contains(&pid))
            && (self.threads.is_empty() || self.threads.contains(&tid))
    }
}
