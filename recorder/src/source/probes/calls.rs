//! Reads the kernel's reports of ended calls, for `--calls`. Slow calls and the figures about all
//! calls go into the recording. With `--slower-than`, the reports also go to the gate, which keeps
//! only the samples of slow calls.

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

pub struct CallMonitor {
    reader: CallReader,
    /// A call of at least this length is slow. With 0, reports are ignored.
    threshold_ns: u64,
    has_gate: bool,
    /// What one hit of a probe costs, or 0 if that was not measured.
    hit_ns: u64,
    /// While calls are being followed: since when, by the monotonic clock.
    on_since: Option<u64>,
    /// For how long calls were followed before `on_since`.
    earlier_ns: u64,
    /// The figures as they were when sampling stopped for good.
    final_figures: Option<CallFigures>,
    lost_reports: u64,
    /// The figures that the recording has so far.
    written: CallFigures,
    written_at: Instant,
    has_warned: bool,
    /// Whether a slow call has ended since this flag was last cleared.
    pub saw_slow: bool,
}

impl CallMonitor {
    pub fn new(reader: CallReader, choice: &CallChoice, hit_ns: u64) -> Self {
        Self {
            reader,
            threshold_ns: choice.threshold_ns(),
            has_gate: choice.filter_threshold_ns().is_some(),
            hit_ns,
            on_since: None,
            earlier_ns: 0,
            final_figures: None,
            lost_reports: 0,
            written: CallFigures::default(),
            written_at: Instant::now(),
            has_warned: false,
            saw_slow: false,
        }
    }

    /// For how long calls have been followed in all.
    fn watched_ns(&self) -> u64 {
        self.earlier_ns + self.on_since.map_or(0, |since| Clock::MONOTONIC.now_ns() - since)
    }

    pub fn set_running(&mut self, is_running: bool) {
        self.earlier_ns = self.watched_ns();
        self.on_since = is_running.then(|| Clock::MONOTONIC.now_ns());
        self.reader.switch.set(is_running);
    }

    /// Passes on the new reports. `time` must have been read before this is called.
    pub fn drain(&mut self, time: u64, queue: &mut Queue) {
        let reports = self.reader.take_reports();
        self.pass_on(reports, time, queue);
    }

    /// Called when sampling has stopped for good. Reports the calls that are still open.
    pub fn stop(&mut self, queue: &mut Queue) {
        self.set_running(false);
        let time = Clock::MONOTONIC.now_ns();
        let mut open = self.reader.open_calls(time);
        let mut reports = self.reader.take_reports();
        let ended = foldhash::HashSet::from_iter(reports.iter().map(|it| (it.tid, it.start)));
        open.retain(|call| !ended.contains(&(call.tid, call.start)));
        let mut figures = self.reader.figures();
        figures.endings[Ending::Open as usize] = open.len() as u64;
        reports.append(&mut open);
        self.pass_on(reports, time, queue);
        // A call that ends from now on counts as open.
        self.threshold_ns = 0;
        self.final_figures = Some(figures);
    }

    fn pass_on(&mut self, reports: Vec<Report>, time: u64, queue: &mut Queue) {
        if self.threshold_ns == 0 {
            return;
        }
        for &Report { pid, tid, start, length, ending, .. } in &reports {
            if length >= self.threshold_ns {
                let (pid, tid) = (Pid(pid as i32), Tid(tid as i32));
                let ending = Ending::ALL[ending as usize];
                Note::SlowCall(Call { pid, tid, start, length, ending }).put(&mut queue.batch);
                self.saw_slow = true;
            }
        }
        let known_losses = self.lost_reports;
        self.lost_reports = self.reader.lost_reports();
        let lost_until = (self.lost_reports > known_losses).then(|| Clock::MONOTONIC.now_ns());
        if self.has_gate {
            queue.send(Job::CallReports(CallReports { reports, time, lost_until }));
        }
    }

    /// Writes the changes in the figures, and warns once if the probes cost too much.
    pub fn update_ledger(&mut self, is_thorough: bool, out: &mut BytesMut) {
        if !is_thorough && self.written_at.elapsed() < FIGURES_INTERVAL {
            return;
        }
        let mut figures = self.final_figures.clone().unwrap_or_else(|| self.reader.figures());
        figures.watched_ns = self.watched_ns();
        figures.cost_ns = figures.hits * self.hit_ns;
        figures.put_since(&mut self.written, out);
        // At the end of a recording, this warning comes from the ledger instead.
        if !is_thorough
            && !self.has_warned
            && let Some(warning) = figures.cost_warning()
        {
            warn!("{warning}");
            self.has_warned = true;
        }
        self.written = figures;
        self.written_at = Instant::now();
    }
}
