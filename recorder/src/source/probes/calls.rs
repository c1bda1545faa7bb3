//! Reads the kernel's reports of calls, for `--calls`. Slow calls and the figures about all calls go
//! into the recording. The reports also go to the gate, which keeps only the samples of wanted calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use log::warn;
use recorder_common::calls::{Report, origin};

use super::coverage::SharedFindings;
use crate::bpf::CallReader;
use crate::bpf::LabelledReport;
use crate::bpf::labels::CallValues;
use crate::bpf::probes::ProbeSwitch;
use crate::format::calls::CallsOfValue;
use crate::format::calls::{Call, CallFigures, CallRules, Ending};
use crate::format::note::Note;
use crate::format::{Pid, Tid};
use crate::host::clock::Clock;
use crate::queue::{CallReports, Job, Queue};
use foldhash::HashMap;
use recorder_common::lengths::BUCKETS;

/// How often the figures are written.
const FIGURES_INTERVAL: Duration = Duration::from_secs(1);

pub struct MonitoredSubject {
    switch: Arc<ProbeSwitch>,
    /// The figures that the kernel does not count: of calls that were found in progress, or are open
    /// at the end.
    counted_here: CallFigures,
    /// The kernel's figures as they were when sampling stopped for good.
    at_stop: Option<CallFigures>,
    /// The figures that the recording has so far.
    written: CallFigures,
}

impl MonitoredSubject {
    pub fn new(switch: Arc<ProbeSwitch>) -> Self {
        let (counted_here, written) = Default::default();
        Self { switch, counted_here, at_stop: None, written }
    }
}

pub struct CallMonitor {
    reader: CallReader,
    findings: Arc<SharedFindings>,
    rules: CallRules,
    subjects: Vec<MonitoredSubject>,
    /// For each slot of the kernel's counts by the values of labels, what the recording has so far.
    written_values: HashMap<usize, [[u64; 2]; BUCKETS]>,
    /// While calls are being counted: since when, by the monotonic clock.
    on_since: Option<u64>,
    /// For how long calls were counted before `on_since`.
    earlier_ns: u64,
    is_stopped: bool,
    written_at: Instant,
    has_warned: bool,
    /// Whether a slow call has ended since this flag was last cleared.
    pub saw_slow: bool,
}

impl CallMonitor {
    pub fn new(
        reader: CallReader,
        findings: Arc<SharedFindings>,
        rules: CallRules,
        subjects: Vec<MonitoredSubject>,
    ) -> Self {
        Self {
            reader,
            findings,
            rules,
            subjects,
            written_values: HashMap::default(),
            on_since: None,
            earlier_ns: 0,
            is_stopped: false,
            written_at: Instant::now(),
            has_warned: false,
            saw_slow: false,
        }
    }

    /// For how long calls have been counted in all.
    fn watched_ns(&self) -> u64 {
        self.earlier_ns + self.on_since.map_or(0, |since| Clock::MONOTONIC.now_ns() - since)
    }

    pub fn set_running(&mut self, is_running: bool) {
        self.earlier_ns = self.watched_ns();
        self.on_since = is_running.then(|| Clock::MONOTONIC.now_ns());
        self.reader.set_counting(is_running);
        self.subjects.iter().for_each(|subject| subject.switch.set(is_running));
    }

    /// Passes on the new reports. `time` must have been read before this is called.
    pub fn drain(&mut self, time: u64, queue: &mut Queue) {
        // A call that ends after the stop has counted as open.
        let reports = if self.is_stopped { Vec::new() } else { self.reader.take_reports() };
        self.pass_on(reports, time, queue);
    }

    /// Called when sampling has stopped for good. Reports the calls that are still open, with their
    /// lengths up to `probed_until` at most.
    pub fn stop(&mut self, probed_until: u64, queue: &mut Queue) {
        let was_running = self.on_since.is_some();
        self.set_running(false);
        let time = Clock::MONOTONIC.now_ns();
        let mut open = self.reader.open_calls(time);
        let mut reports = self.reader.take_reports();
        for (index, subject) in self.subjects.iter_mut().enumerate() {
            subject.at_stop = Some(self.reader.figures(index));
        }
        self.put_values(&mut queue.batch);
        let key = |(report, _): &LabelledReport| (report.tid, report.slot, report.start);
        let ended = reports.iter().filter(|(report, _)| report.closed_at != u64::MAX);
        let ended = foldhash::HashSet::from_iter(ended.map(key));
        open.retain(|call| !ended.contains(&key(call)));
        for (call, _) in &mut open {
            call.length = time.min(probed_until).saturating_sub(call.start);
            call.outcome = Ending::Open as u16;
            call.is_counted |= u16::from(was_running);
        }
        reports.append(&mut open);
        self.pass_on(reports, time, queue);
        self.is_stopped = true;
    }

    /// Counts a call that has ended, unless the kernel has, and lists it if it is slow.
    fn count(&mut self, (report, labels): &LabelledReport, out: &mut BytesMut) {
        let Some(ending) = report.ending().filter(|_| report.is_counted != 0) else { return };
        let &Report { pid, tid, start, length, .. } = report;
        let is_slow = self.rules.threshold_ns > 0 && length >= self.rules.threshold_ns;
        // A child that is forked inside a call adds a call of its own only if that alone is slow.
        if report.origin == origin::UNKNOWN || report.origin == origin::PARENT && !is_slow {
            return;
        }
        let (subject, began_earlier) = (report.slot().subject(), report.origin != origin::PROBE);
        let figures = &mut self.subjects[subject as usize].counted_here;
        figures.already_running += u64::from(began_earlier);
        figures.endings[ending as usize] += u64::from(began_earlier || ending == Ending::Open);
        if is_slow {
            let (pid, tid) = (Pid(pid as i32), Tid(tid as i32));
            let call = Call { pid, tid, start, length, ending, subject, began_earlier };
            Note::SlowCall { call, labels }.put(out);
            self.saw_slow = true;
        }
    }

    fn pass_on(&mut self, reports: Vec<LabelledReport>, time: u64, queue: &mut Queue) {
        reports.iter().for_each(|report| self.count(report, &mut queue.batch));
        let mut reports = Vec::from_iter(reports.into_iter().map(|(report, _)| report));
        let mut findings = self.findings.lock();
        reports.append(&mut findings.reports);
        let blind_spots = std::mem::take(&mut findings.blind_spots);
        if self.rules.is_filter {
            queue.send(Job::CallReports(CallReports {
                reports,
                time,
                losses: self.reader.lost_reports() as u32,
                losses_by: Clock::MONOTONIC.now_ns(),
                blind_spots,
                blind_spots_by: findings.blind_spots_by,
            }));
        }
    }

    /// Writes the changes in the counts for each value of each label.
    fn put_values(&mut self, out: &mut BytesMut) {
        for value in self.reader.values().into_iter().flat_map(CallValues::counted) {
            let mut increase = value.lengths;
            let earlier =
                self.written_values.insert(value.slot, value.lengths).unwrap_or([[0; 2]; BUCKETS]);
            for (total, before) in
                increase.as_flattened_mut().iter_mut().zip(earlier.as_flattened())
            {
                *total -= before;
            }
            CallsOfValue::put(value.subject, value.pid, &value.entry, &increase, out);
        }
    }

    /// Writes the changes in the figures, and warns once if the probes cost too much.
    pub fn update_ledger(&mut self, is_thorough: bool, out: &mut BytesMut) {
        if !is_thorough && self.written_at.elapsed() < FIGURES_INTERVAL {
            return;
        }
        if !self.is_stopped {
            self.put_values(out);
        }
        let watched_ns = self.watched_ns();
        for (index, subject) in self.subjects.iter_mut().enumerate() {
            let of_kernel = subject.at_stop.clone().unwrap_or_else(|| self.reader.figures(index));
            let mut figures = CallFigures::total([&of_kernel, &subject.counted_here]);
            figures.watched_ns = watched_ns;
            figures.hits = subject.switch.hits();
            figures.cost_ns = subject.switch.cost_ns();
            // All subjects share one ring of reports.
            figures.lost_reports = if index == 0 { self.reader.lost_reports() } else { 0 };
            figures.put_since(&mut subject.written, index, out);
            subject.written = figures;
        }
        // At the end of a recording, this warning comes from the ledger instead.
        if !is_thorough
            && !self.has_warned
            && let Some(warning) =
                CallFigures::total(self.subjects.iter().map(|it| &it.written)).cost_warning()
        {
            warn!("{warning}");
            self.has_warned = true;
        }
        self.written_at = Instant::now();
    }
}
