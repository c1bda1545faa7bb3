//! Passes on what the kernel finds of calls: slow ones and figures to the file, and ends to the gate.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use log::warn;
use recorder_common::calls::Report;

use crate::bpf::CallReader;
use crate::format::calls::{Call, CallFigures, Ending};
use crate::format::note::Note;
use crate::format::{Pid, Tid};
use crate::host::clock::Clock;
use crate::plan::options::CallChoice;
use crate::queue::{CallReports, Job, Queue};

/// How often the figures are written.
const FIGURES_INTERVAL: Duration = Duration::from_secs(1);

pub struct Calls {
    reader: CallReader,
    threshold_ns: u64,
    has_gate: bool,
    /// What a probe's hit costs, or 0.
    hit_ns: u64,
    /// By the monotonic clock, if they are being followed.
    on_since: Option<u64>,
    earlier_ns: u64,
    last_figures: Option<CallFigures>,
    lost_reports: u64,
    written: CallFigures,
    written_at: Instant,
    has_warned: bool,
    /// Whether a slow one has ended since this was last cleared.
    pub saw_slow: bool,
}

impl Calls {
    pub fn new(reader: CallReader, choice: &CallChoice, hit_ns: u64) -> Self {
        Self {
            reader,
            threshold_ns: choice.threshold_ns(),
            has_gate: choice.gate_threshold_ns().is_some(),
            hit_ns,
            on_since: None,
            earlier_ns: 0,
            last_figures: None,
            lost_reports: 0,
            written: CallFigures::default(),
            written_at: Instant::now(),
            has_warned: false,
            saw_slow: false,
        }
    }

    fn watched_ns(&self) -> u64 {
        self.earlier_ns + self.on_since.map_or(0, |since| Clock::MONOTONIC.now_ns() - since)
    }

    pub fn set_running(&mut self, is_running: bool) {
        self.earlier_ns = self.watched_ns();
        self.on_since = is_running.then(|| Clock::MONOTONIC.now_ns());
        self.reader.switch.set(is_running);
    }

    /// `time` is from before this call.
    pub fn drain(&mut self, time: u64, queue: &mut Queue) {
        let reports = self.reader.take_reports();
        self.pass_on(reports, time, queue);
    }

    /// Sampling has stopped.
    pub fn stop(&mut self, queue: &mut Queue) {
        self.set_running(false);
        let time = Clock::MONOTONIC.now_ns();
        let (mut open, mut reports) = (self.reader.open_calls(time), self.reader.take_reports());
        let ended = foldhash::HashSet::from_iter(reports.iter().map(|it| (it.tid, it.start)));
        open.retain(|call| !ended.contains(&(call.tid, call.start)));
        let mut figures = self.reader.figures();
        figures.endings[Ending::Open as usize] = open.len() as u64;
        reports.append(&mut open);
        self.pass_on(reports, time, queue);
        // A call that ends from now on counts as open.
        (self.threshold_ns, self.last_figures) = (0, Some(figures));
    }

    fn pass_on(&mut self, reports: Vec<Report>, time: u64, queue: &mut Queue) {
        if self.threshold_ns == 0 {
            return;
        }
        for &Report { pid, tid, start, length, ending, .. } in &reports {
            if length >= self.threshold_ns {
                let (pid, tid, ending) =
                    (Pid(pid as i32), Tid(tid as i32), Ending::ALL[ending as usize]);
                Note::SlowCall(Call { pid, tid, start, length, ending }).put(&mut queue.batch);
                self.saw_slow = true;
            }
        }
        let known_losses = std::mem::replace(&mut self.lost_reports, self.reader.lost_reports());
        let lost_until = (self.lost_reports > known_losses).then(|| Clock::MONOTONIC.now_ns());
        if self.has_gate {
            queue.send(Job::CallReports(CallReports { reports, time, lost_until }));
        }
    }

    /// Writes what is new of the figures.
    pub fn update_ledger(&mut self, is_thorough: bool, out: &mut BytesMut) {
        if !is_thorough && self.written_at.elapsed() < FIGURES_INTERVAL {
            return;
        }
        let mut figures = self.last_figures.clone().unwrap_or_else(|| self.reader.figures());
        (figures.watched_ns, figures.cost_ns) = (self.watched_ns(), figures.hits * self.hit_ns);
        figures.put_since(&mut self.written, out);
        // At the end, the ledger says it.
        if !is_thorough
            && !self.has_warned
            && let Some(warning) = figures.cost_warning()
        {
            warn!("{warning}");
            self.has_warned = true;
        }
        (self.written, self.written_at) = (figures, Instant::now());
    }
}
