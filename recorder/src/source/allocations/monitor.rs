//! Writes the notes about the heap that do not come from the pipeline: the frees, as the kernel
//! reports them, and the resident size of the target.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use foldhash::HashMap;

use super::Findings;
use crate::bpf::allocations::FreeRing;
use crate::format::Pid;
use crate::format::heap::{GRACE_NS, HeapFigure, HeapNote};
use crate::format::note::{Note, put_increment};
use crate::host::clock::Clock;
use crate::host::procfs;
use crate::plan::options::{Options, Tasks};
use crate::source::AttachContext;
use crate::target::Change;

/// The pause between two readings of the resident size, and how much longer it is for each process.
const READING_PAUSE: Duration = Duration::from_millis(20);
const PAUSE_FOR_PROCESS: Duration = Duration::from_millis(5);
/// A new resident size is noted if it differs by one part in this many.
const RESIDENT_STEPS: u64 = 128;

/// A process's latest resident size above 0, and when it was read.
#[derive(Clone, Copy, Default)]
struct Reading {
    bytes: u64,
    time: u64,
    has_ended: bool,
}

pub struct HeapMonitor {
    frees: FreeRing,
    findings: Findings,
    /// The target's processes. Of the whole host, only those that have freed a block.
    processes: HashMap<Pid, Reading>,
    is_system_wide: bool,
    /// Whether the recording lasts until its command ends.
    ends_with_command: bool,
    next_reading: Instant,
    noted_resident: u64,
    peak_resident: u64,
}

impl HeapMonitor {
    pub fn new(frees: FreeRing, findings: Findings, context: &AttachContext) -> Self {
        let Options { target, schedule, .. } = context.options;
        let is_system_wide = context.processes.is_whole_machine();
        // Until its exec, a command has the recorder's size.
        let is_command = matches!(target.tasks, Tasks::Command);
        let running =
            if is_system_wide || is_command { Vec::new() } else { context.processes.list() };
        Self {
            frees,
            findings,
            processes: running.into_iter().map(|pid| (pid, Reading::default())).collect(),
            is_system_wide,
            ends_with_command: is_command && schedule.duration.is_none(),
            next_reading: Instant::now(),
            noted_resident: 0,
            peak_resident: 0,
        }
    }

    pub fn target_changed(&mut self, changes: &[Change]) {
        for change in changes.iter().filter(|_| !self.is_system_wide) {
            if let Change::Joined { pid, .. } | Change::MappedCode { pid, .. } = change {
                self.processes.entry(*pid).or_default().has_ended = false;
            }
        }
    }

    pub fn drain(&mut self, out: &mut BytesMut) {
        while let Some(free) = self.frees.next() {
            let pid = Pid(free.pid as i32);
            Note::Heap(HeapNote::Freed { time: free.time, pid, address: free.address }).put(out);
            if self.is_system_wide {
                self.processes.entry(pid).or_default();
            }
        }
        if Instant::now() >= self.next_reading {
            self.read_resident(out);
        }
    }

    fn read_resident(&mut self, out: &mut BytesMut) {
        let time = Clock::MONOTONIC.now_ns();
        for (&pid, reading) in self.processes.iter_mut().filter(|(_, it)| !it.has_ended) {
            match procfs::resident_bytes(pid) {
                Some(bytes @ 1..) => *reading = Reading { bytes, time, has_ended: false },
                _ => reading.has_ended = procfs::has_ended(pid),
            }
        }
        self.processes.retain(|_, it| !it.has_ended || time - it.time <= GRACE_NS);
        self.next_reading =
            Instant::now() + READING_PAUSE + PAUSE_FOR_PROCESS * self.processes.len() as u32;
        let bytes = self.resident(false);
        self.peak_resident = self.peak_resident.max(bytes);
        if bytes.abs_diff(self.noted_resident) > self.noted_resident / RESIDENT_STEPS {
            self.noted_resident = bytes;
            Note::Heap(HeapNote::Resident { time, bytes }).put(out);
        }
    }

    fn resident(&self, with_ended: bool) -> u64 {
        self.processes.values().filter(|it| with_ended || !it.has_ended).map(|it| it.bytes).sum()
    }

    /// Notes the resident size for a listing that is about to be made.
    pub fn prepare_listing(&mut self, out: &mut BytesMut) {
        self.read_resident(out);
        put_increment(out, 0, HeapFigure::Resident.counter(), self.resident(false));
    }

    /// The same for the last listing. It also tells the pipeline whether processes that have just
    /// ended are to be in it.
    pub fn stop(&mut self, out: &mut BytesMut) {
        self.read_resident(out);
        let has_ended = !self.is_system_wide && self.processes.values().all(|it| it.has_ended);
        let has_grace = has_ended || self.ends_with_command;
        // Processes that ended one after another were never resident together.
        let bytes = self.resident(has_grace).min(self.peak_resident);
        put_increment(out, 0, HeapFigure::Resident.counter(), bytes);
        if has_grace {
            let since = Clock::MONOTONIC.now_ns().saturating_sub(GRACE_NS);
            Note::Heap(HeapNote::Listing { since }).put(out);
        }
    }

    pub fn update_ledger(&mut self, out: &mut BytesMut) {
        let mut figures = self.findings.take();
        let [lost_frees, unseen_returns] = self.frees.take_losses();
        figures.add(HeapFigure::LostFrees, lost_frees);
        figures.add(HeapFigure::UnseenReturns, unseen_returns);
        figures.put(out);
    }
}
