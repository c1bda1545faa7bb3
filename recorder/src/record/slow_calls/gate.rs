//! Decides whether a sample is in a slow call or a fast one.
//!
//! The kernel keeps a sample only if it is in a call, and then reports the end of that call. So
//! once all reports up to one threshold after a sample have arrived, a call without a report is
//! still running, and is therefore slow.

use foldhash::HashMap;
use recorder_common::calls::{Ending, Report};

use super::REPORTING_MARGIN_NS;
use crate::format::Tid;
use crate::format::note::UndecidedCause;
use crate::pipeline::filter::Verdict;
use crate::queue::CallReports;

/// How long a report is kept after the samples of its time have been processed.
const RETENTION_NS: u64 = 1_000_000_000;

pub struct Gate {
    threshold_ns: u64,
    /// Each thread's reports, ordered by the start of the call.
    reports: HashMap<Tid, Vec<Report>>,
    /// All reports up to this time have arrived, unless they were lost.
    known_until: u64,
    /// Reports from before this time may have been lost.
    lost_until: u64,
    /// Reports from before this time have been dropped from `reports`.
    forgotten_until: u64,
}

impl Gate {
    pub fn new(threshold_ns: u64) -> Self {
        let reports = HashMap::default();
        Self { threshold_ns, reports, known_until: 0, lost_until: 0, forgotten_until: 0 }
    }

    pub fn add_reports(&mut self, CallReports { reports, time, lost_until }: CallReports) {
        for report in reports {
            self.reports.entry(Tid(report.tid as i32)).or_default().push(report);
        }
        self.known_until = time.saturating_sub(REPORTING_MARGIN_NS);
        self.lost_until = lost_until.unwrap_or(self.lost_until);
    }

    /// Drops old reports, given that all samples before `time` have been processed.
    pub fn advance_to(&mut self, time: u64) {
        if time > self.forgotten_until + 2 * RETENTION_NS {
            self.forgotten_until = time - RETENTION_NS;
            self.reports.retain(|_, reports| {
                reports.retain(|report| report.closed_at >= self.forgotten_until);
                !reports.is_empty()
            });
        }
    }

    pub fn evaluate(&self, tid: Tid, time: u64) -> Verdict {
        let reports = self.reports.get(&tid).map_or(&[][..], Vec::as_slice);
        let latest = reports[..reports.partition_point(|report| report.start <= time)].last();
        let is_certain = time > self.lost_until.max(self.forgotten_until)
            && time.saturating_add(self.threshold_ns) <= self.known_until;
        match latest.filter(|report| time <= report.closed_at) {
            Some(report) if report.length >= self.threshold_ns => Verdict::Keep,
            Some(report) if report.ending != Ending::Open as u64 => Verdict::Drop,
            None if is_certain => Verdict::Keep,
            _ => Verdict::Undecided(UndecidedCause::OpenCall),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const UNDECIDED: Verdict = Verdict::Undecided(UndecidedCause::OpenCall);

    /// A gate that has received these calls. Times are in seconds, and the threshold is 10 s.
    fn gate_after(calls: &[(u64, u64, Ending)], time: u64, lost_until: Option<u64>) -> Gate {
        let report = |&(start, end, ending): &(u64, u64, Ending)| {
            let (start, closed_at) = (start * SECOND, end * SECOND);
            Report {
                pid: 1,
                tid: 1,
                start,
                length: closed_at - start,
                closed_at,
                ending: ending as u64,
            }
        };
        let mut gate = Gate::new(10 * SECOND);
        let reports = calls.iter().map(report).collect();
        gate.add_reports(CallReports {
            reports,
            time: time * SECOND,
            lost_until: lost_until.map(|it| it * SECOND),
        });
        gate
    }

    fn verdicts<const N: usize>(gate: &Gate, times: [u64; N]) -> [Verdict; N] {
        times.map(|time| gate.evaluate(Tid(1), time * SECOND))
    }

    #[test]
    fn every_sample_gets_the_verdict_of_its_call() {
        let gate = gate_after(&[(1, 10, Ending::Returned), (11, 21, Ending::Thrown)], 40, None);
        assert_eq!(
            verdicts(&gate, [1, 10, 11, 21]),
            [Verdict::Drop, Verdict::Drop, Verdict::Keep, Verdict::Keep]
        );
        // The next call has not been reported yet.
        assert_eq!(verdicts(&gate, [29, 31]), [Verdict::Keep, UNDECIDED]);
    }

    #[test]
    fn a_sample_is_undecided_if_its_report_may_be_lost_or_forgotten() {
        let mut gate =
            gate_after(&[(1, 2, Ending::Returned), (50, 55, Ending::Open)], 99, Some(20));
        assert_eq!(
            verdicts(&gate, [2, 19, 21, 51]),
            [Verdict::Drop, UNDECIDED, Verdict::Keep, UNDECIDED]
        );
        gate.advance_to(60 * SECOND);
        assert!(gate.reports.is_empty());
        assert_eq!(verdicts(&gate, [21, 60]), [UNDECIDED, Verdict::Keep]);
    }
}
