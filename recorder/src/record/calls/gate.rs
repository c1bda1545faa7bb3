//! Decides whether a sample is in a call that is wanted.
//!
//! The kernel reports a call when it keeps the first sample in it, and again when the call ends. So
//! once all reports up to one threshold after a sample have arrived, a call without an end is still
//! running, and is therefore slow.
//!
//! A sample in no reported call was kept only because the kernel could not be sure. It is dropped,
//! unless it lies in a blind spot.

use foldhash::{HashMap, HashSet};
use recorder_common::calls::{Ending, Report, Slot, origin, outcome};

use super::REPORTING_MARGIN_NS;
use crate::format::calls::CallRules;
use crate::format::note::UndecidedCause;
use crate::format::{Pid, Tid};
use crate::pipeline::filter::Verdict;
use crate::queue::{BlindSpot, CallReports};

/// How long a report is kept after the samples of its time have been processed.
const RETENTION_NS: u64 = 1_000_000_000;
const OPEN_CALL: Verdict = Verdict::Undecided(UndecidedCause::OpenCall);
const UNSEEN_CALL: Verdict = Verdict::Undecided(UndecidedCause::UnseenCall);

/// Whether a sample that was not relayed is the one that found its call to be over. The kernel may
/// stamp such a sample just before its program runs, and so before the call is closed.
fn has_found_over(time: u64, call: &Report) -> bool {
    let last_seen = call.start + call.length;
    call.ending() == Some(Ending::Unseen)
        && call.origin != origin::UNKNOWN
        && time > last_seen.midpoint(call.closed_at)
}

#[derive(Default)]
pub struct Gate {
    rules: CallRules,
    subjects: u32,
    /// The latest report of each call, ordered by their starts.
    calls: HashMap<(Tid, Slot), Vec<Report>>,
    blind_spots: HashMap<Pid, Vec<BlindSpot>>,
    /// The processes that switch between stacks. See [`outcome::RESUMED`].
    with_fibers: HashSet<Pid>,
    /// See [`CallReports::blind_spots_by`].
    blind_spots_by: u64,
    /// All reports up to this time have arrived, unless they were lost.
    known_until: u64,
    losses: u32,
    /// Reports from before this time may have been lost.
    lost_until: u64,
    /// Reports from before this time have been dropped from `calls`.
    forgotten_until: u64,
}

impl Gate {
    pub fn new(rules: CallRules, subjects: u32) -> Self {
        Self { rules, subjects, ..Self::default() }
    }

    pub fn add_reports(&mut self, batch: CallReports) {
        batch.reports.into_iter().for_each(|report| self.add_report(report));
        batch.blind_spots.into_iter().for_each(|spot| self.add_blind_spot(spot));
        self.blind_spots_by = batch.blind_spots_by;
        self.known_until = batch.time.saturating_sub(REPORTING_MARGIN_NS);
        if batch.losses != self.losses {
            (self.losses, self.lost_until) = (batch.losses, batch.losses_by);
        }
    }

    fn add_report(&mut self, report: Report) {
        if report.outcome == outcome::RESUMED {
            self.with_fibers.insert(Pid(report.pid as i32));
            return;
        } else if report.outcome == outcome::UNTRACKED {
            let pid = Pid(report.pid as i32);
            if !self.is_blind(pid, u64::MAX) {
                self.add_blind_spot(BlindSpot { pid, from: report.start, until: u64::MAX });
            }
            return;
        }
        let calls = self.calls.entry((Tid(report.tid as i32), report.slot())).or_default();
        let after = calls.partition_point(|call| call.start <= report.start);
        match calls[..after].last_mut().filter(|call| call.start == report.start) {
            // Userspace reports the calls that it has found, which can be after their end.
            Some(call) if call.outcome != outcome::ONGOING => {}
            Some(call) => *call = report,
            None => calls.insert(after, report),
        }
    }

    fn add_blind_spot(&mut self, spot: BlindSpot) {
        let spots = self.blind_spots.entry(spot.pid).or_default();
        spots.retain(|other| other.from != spot.from || other.until != u64::MAX);
        spots.push(spot);
    }

    /// Drops old reports, given that all samples before `time` have been processed.
    pub fn advance_to(&mut self, time: u64) {
        if time <= self.forgotten_until + 2 * RETENTION_NS {
            return;
        }
        self.forgotten_until = time - RETENTION_NS;
        let Self { forgotten_until, lost_until, losses, .. } = *self;
        self.calls.retain(|_, calls| {
            // If its end was lost, a call would stay for good.
            let may_have_ended =
                |call: &Report| call.outcome == outcome::ONGOING && call.losses != losses;
            calls.retain(|call| {
                (if may_have_ended(call) { lost_until } else { call.closed_at }) >= forgotten_until
            });
            !calls.is_empty()
        });
        self.blind_spots.retain(|_, spots| {
            spots.retain(|spot| spot.until >= forgotten_until);
            !spots.is_empty()
        });
    }

    fn is_blind(&self, pid: Pid, time: u64) -> bool {
        let mut spots =
            [pid, Pid::NONE].into_iter().flat_map(|pid| self.blind_spots.get(&pid)).flatten();
        spots.any(|spot| (spot.from..=spot.until).contains(&time))
    }

    fn call_at(&self, tid: Tid, slot: Slot, time: u64) -> Option<&Report> {
        let calls = self.calls.get(&(tid, slot))?;
        let latest = calls[..calls.partition_point(|call| call.start <= time)].last();
        latest.filter(|call| time <= call.closed_at)
    }

    fn verdict_of(&self, call: &Report) -> Verdict {
        let threshold = self.rules.threshold_ns;
        if call.outcome == outcome::DISCARDED {
            Verdict::Drop
        } else if call.origin == origin::UNKNOWN {
            UNSEEN_CALL
        } else if call.outcome == outcome::ONGOING {
            let is_slow =
                threshold == 0 || call.start.saturating_add(threshold) <= self.known_until;
            let is_certain = call.losses == self.losses && !self.rules.is_innermost;
            if is_slow && is_certain { Verdict::Keep } else { OPEN_CALL }
        } else if call.length >= threshold {
            Verdict::Keep
        } else if call.origin == origin::PROBE && call.ending() != Some(Ending::Open) {
            Verdict::Drop
        } else {
            OPEN_CALL
        }
    }

    pub fn evaluate(&self, pid: Pid, tid: Tid, time: u64, is_direct: bool) -> Verdict {
        if self.with_fibers.contains(&pid) {
            return UNSEEN_CALL;
        }
        let mut verdict = Verdict::Drop;
        let mut is_in_call = false;
        for slot in
            (0..self.subjects).flat_map(|subject| [Slot::seen(subject), Slot::found(subject)])
        {
            let Some(call) = self.call_at(tid, slot, time) else { continue };
            if is_direct && has_found_over(time, call) {
                continue;
            }
            is_in_call = true;
            match self.verdict_of(call) {
                Verdict::Keep => return Verdict::Keep,
                Verdict::Drop => {}
                undecided => verdict = undecided,
            }
        }
        let may_lack_report = time <= self.lost_until.max(self.forgotten_until)
            || time > self.known_until.saturating_add(REPORTING_MARGIN_NS);
        if verdict != Verdict::Drop {
            verdict
        } else if may_lack_report && (!is_in_call || self.subjects > 1) {
            OPEN_CALL
        } else if time > self.blind_spots_by || self.is_blind(pid, time) {
            UNSEEN_CALL
        } else {
            Verdict::Drop
        }
    }
}

#[cfg(test)]
mod tests {
    use Verdict::{Drop, Keep};

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// A call of thread 1. Times are in seconds.
    fn ended(start: u64, end: u64, outcome: u16) -> Report {
        let (start, closed_at) = (start * SECOND, end * SECOND);
        Report {
            pid: 1,
            tid: 1,
            start,
            length: closed_at - start,
            closed_at,
            outcome,
            ..Report::default()
        }
    }

    fn returned(start: u64, end: u64) -> Report {
        ended(start, end, Ending::Returned as u16)
    }

    fn ongoing(start: u64) -> Report {
        Report { closed_at: u64::MAX, ..ended(start, start, outcome::ONGOING) }
    }

    fn found(origin: u16, report: Report) -> Report {
        Report { origin, slot: Slot::found(0).0 as u16, ..report }
    }

    fn batch(reports: &[Report], second: u64) -> CallReports {
        let time = second * SECOND;
        CallReports {
            reports: reports.into(),
            time,
            blind_spots_by: time,
            ..CallReports::default()
        }
    }

    /// A gate for two subjects, with a threshold of 10 s.
    fn gate_after(batch: CallReports) -> Gate {
        let mut gate =
            Gate::new(CallRules { threshold_ns: 10 * SECOND, ..CallRules::default() }, 2);
        gate.add_reports(batch);
        gate
    }

    fn verdicts<const N: usize>(gate: &Gate, times: [u64; N]) -> [Verdict; N] {
        times.map(|time| gate.evaluate(Pid(1), Tid(1), time * SECOND, true))
    }

    #[test]
    fn every_sample_gets_the_verdict_of_its_call() {
        let reports = [ongoing(1), returned(1, 10), returned(11, 21), ongoing(29)];
        let mut gate = gate_after(batch(&reports, 35));
        assert_eq!(
            verdicts(&gate, [1, 10, 11, 21, 25, 30]),
            [Drop, Drop, Keep, Keep, Drop, OPEN_CALL]
        );
        gate.add_reports(batch(&[], 40));
        assert_eq!(verdicts(&gate, [30]), [Keep]);
    }

    #[test]
    fn the_sample_that_finds_a_call_over_is_not_in_it() {
        let call = Report { closed_at: 30 * SECOND, ..ended(1, 20, Ending::Unseen as u16) };
        assert_eq!(verdicts(&gate_after(batch(&[call], 99)), [20, 21, 29]), [Keep, Keep, Drop]);
    }

    #[test]
    fn a_slow_call_of_either_subject_keeps_a_sample() {
        let other = Report { slot: Slot::seen(1).0 as u16, ..returned(1, 20) };
        let gate = gate_after(batch(&[returned(2, 3), other, returned(22, 23)], 99));
        assert_eq!(verdicts(&gate, [2, 22]), [Keep, Drop]);
    }

    #[test]
    fn a_call_whose_start_was_not_seen_is_never_taken_for_fast() {
        let reports = [
            found(origin::STACK, returned(1, 2)),
            found(origin::STACK, ongoing(1)),
            found(origin::PARENT, returned(3, 20)),
            found(origin::UNKNOWN, ended(21, 40, outcome::DISCARDED)),
            found(origin::UNKNOWN, ongoing(41)),
        ];
        let gate = gate_after(batch(&reports, 99));
        assert_eq!(verdicts(&gate, [1, 3, 21, 41]), [OPEN_CALL, Keep, Drop, UNSEEN_CALL]);
    }

    #[test]
    fn nothing_is_dropped_in_a_blind_spot_or_before_they_are_known() {
        let spot = |until| BlindSpot { pid: Pid(1), from: 5 * SECOND, until };
        let blind_spots = vec![spot(u64::MAX), spot(8 * SECOND)];
        let batch = batch(&[returned(6, 7)], 99);
        let gate = gate_after(CallReports { blind_spots, blind_spots_by: 50 * SECOND, ..batch });
        assert_eq!(
            verdicts(&gate, [4, 5, 6, 9, 51]),
            [Drop, UNSEEN_CALL, UNSEEN_CALL, Drop, UNSEEN_CALL]
        );
    }

    #[test]
    fn a_sample_is_undecided_if_a_report_may_be_lost_or_forgotten() {
        let batch = batch(&[ongoing(30)], 99);
        let mut gate = gate_after(CallReports { losses: 1, losses_by: 20 * SECOND, ..batch });
        assert_eq!(verdicts(&gate, [19, 21, 31]), [OPEN_CALL, Drop, OPEN_CALL]);
        gate.advance_to(60 * SECOND);
        assert!(gate.calls.is_empty());
        assert_eq!(verdicts(&gate, [21, 60]), [OPEN_CALL, Drop]);
        gate.add_report(Report { losses: 1, ..ongoing(30) });
        assert_eq!(verdicts(&gate, [60]), [Keep]);
    }
}
