//! Tracks where the table of calls is complete: in which processes, and at which times, a thread that
//! has no call in it is certain to be in none.
//!
//! The kernel keeps all samples of a process that has mapped code, or of a thread that has begun,
//! since the time up to which the prober has dealt with the target's changes. The gate then drops
//! them, except those in a blind spot.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use recorder_common::calls::Report;

use crate::bpf::ProbedProcesses;
use crate::format::Pid;
use crate::host::clock::Clock;
use crate::queue::BlindSpot;

/// A generous bound on the time from a change of mappings to the side-band's record of it.
const RECORDING_MARGIN_NS: u64 = 20_000_000;

/// What the prober has found out, and the gate has yet to be told.
#[derive(Default)]
pub struct Findings {
    /// The calls that were found in progress.
    pub reports: Vec<Report>,
    pub blind_spots: Vec<BlindSpot>,
    pub blind_spots_by: u64,
}

#[derive(Default)]
pub struct SharedFindings(Mutex<Findings>);

impl SharedFindings {
    pub fn lock(&self) -> MutexGuard<'_, Findings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Coverage {
    kernel: ProbedProcesses,
    pub findings: Arc<SharedFindings>,
    /// Every change of the target before this time has been dealt with.
    complete: u64,
    /// The blind spots that have not ended, by process, each with its start.
    open: HashMap<Pid, u64>,
}

impl Coverage {
    pub fn new(kernel: ProbedProcesses) -> Self {
        Self { kernel, findings: Arc::default(), complete: 0, open: HashMap::default() }
    }

    /// Begins a blind spot at the earliest time of the changes that are being dealt with.
    /// `Pid::NONE` stands for all processes that the kernel is unsure of.
    pub fn begin_blind_spot(&mut self, pid: Pid) {
        if self.open.contains_key(&pid) {
            return;
        }
        self.open.insert(pid, self.complete);
        if pid != Pid::NONE {
            self.kernel.distrust_until(pid, u64::MAX);
        }
        self.findings.lock().blind_spots.push(BlindSpot {
            pid,
            from: self.complete,
            until: u64::MAX,
        });
    }

    pub fn end_blind_spot(&mut self, pid: Pid) {
        let Some(from) = self.open.remove(&pid) else { return };
        let until = Clock::MONOTONIC.now_ns();
        let shares_entry = |other: &Pid| (other.0 - pid.0) % ProbedProcesses::ENTRIES == 0;
        if pid != Pid::NONE && !self.open.keys().any(shares_entry) {
            self.kernel.distrust_until(pid, until);
        }
        self.findings.lock().blind_spots.push(BlindSpot { pid, from, until });
    }

    /// Notes that every change before `time` has been dealt with.
    pub fn advance_to(&mut self, time: u64) {
        self.complete = self.complete.max(time);
        self.findings.lock().blind_spots_by = self.complete;
        self.kernel.trust_through(self.complete.saturating_sub(RECORDING_MARGIN_NS));
    }
}
