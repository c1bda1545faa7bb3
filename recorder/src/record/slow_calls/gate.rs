//! Tells the samples of slow calls from those of fast ones.
//!
//! The kernel lets a sample through only in a call, and then reports that call's end. So once the
//! reports are in up to a threshold after a sample, a call that is not among them is slow.

use foldhash::HashMap;
use recorder_common::calls::{Ending, Report};

use super::REPORTING_MARGIN_NS;
use crate::format::Tid;
use crate::format::note::UndecidedCause;
use crate::pipeline::filter::Verdict;
use crate::queue::CallReports;

/// A report is kept this long after the samples of its time have been through.
const LATENESS_NS: u64 = 1_000_000_000;

pub struct Gate {
    threshold_ns: u64,
    /// In the order of their starts.
    reports: HashMap<Tid, Vec<Report>>,
    known_until: u64,
    lost_until: u64,
    forgotten_until: u64,
}

impl Gate {
    pub fn new(threshold_ns: u64) -> Self {
        let reports = HashMap::default();
        Self { threshold_ns, reports, known_until: 0, lost_until: 0, forgotten_until: 0 }
    }

    pub fn learn(&mut self, CallReports { reports, time, lost_until }: CallReports) {
        for report in reports {
            self.reports.entry(Tid(report.tid as i32)).or_default().push(report);
        }
        self.known_until = time.saturating_sub(REPORTING_MARGIN_NS);
        self.lost_until = lost_until.unwrap_or(self.lost_until);
    }

    /// The samples before `time` have been through.
    pub fn advance_to(&mut self, time: u64) {
        if time > self.forgotten_until + 2 * LATENESS_NS {
            self.forgotten_until = time - LATENESS_NS;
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

    /// In seconds. Calls are slow from 10 on.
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
        let (mut gate, reports) = (Gate::new(10 * SECOND), calls.iter().map(report).collect());
        gate.learn(CallReports {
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
    fn a_sample_shares_the_fate_of_its_call_from_the_first_moment() {
        let gate = gate_after(&[(1, 10, Ending::Returned), (11, 21, Ending::Thrown)], 40, None);
        assert_eq!(
            verdicts(&gate, [1, 10, 11, 21]),
            [Verdict::Drop, Verdict::Drop, Verdict::Keep, Verdict::Keep]
        );
        // No end has come of the next one.
        assert_eq!(verdicts(&gate, [29, 31]), [Verdict::Keep, UNDECIDED]);
    }

    #[test]
    fn silence_proves_nothing_where_reports_are_lost_or_forgotten() {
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
