//! Delays all records until the lengths of their samples' calls are known. Delaying all of them
//! keeps the samples in order, both among themselves and with the side-band.

use std::collections::VecDeque;

use super::REPORTING_MARGIN_NS;
use crate::queue::{CallReports, Job};

/// Above this size the oldest jobs are released early, and their samples may be undecided. It is
/// half of the queue's limit, so that the drain can continue.
const MAX_HELD_BYTES: usize = 16 << 20;
/// The size that each job is charged in addition to its data.
const JOB_OVERHEAD_BYTES: usize = 256;
/// How much longer a job is held if its blind spots are not known yet, as while the symbols of a
/// large binary are read.
const MAX_EXTRA_DELAY_NS: u64 = 10_000_000_000;

struct Held {
    /// `None` for an entry that only accounts for the memory of some reports, which the gate keeps
    /// for about as long.
    job: Option<Job>,
    bytes: usize,
    arrival: u64,
}

pub struct Delay {
    pub length_ns: u64,
    held: VecDeque<Held>,
    bytes: usize,
    /// The time of the latest reports. `None` until the first reports, and jobs are then not
    /// delayed, since no sample comes before those.
    known_until: Option<u64>,
    /// See [`CallReports::blind_spots_by`].
    blind_spots_by: u64,
}

impl Delay {
    pub fn new(threshold_ns: u64) -> Self {
        let length_ns = threshold_ns.saturating_add(REPORTING_MARGIN_NS);
        Self { length_ns, held: VecDeque::new(), bytes: 0, known_until: None, blind_spots_by: 0 }
    }

    pub fn hold(&mut self, job: Job, now: u64) {
        let bytes = match &job {
            Job::Records(records, stacks) => records.len() + stacks.bytes,
            _ => 0,
        };
        self.push(Some(job), bytes, now);
    }

    pub fn note_reports(&mut self, reports: &CallReports, now: u64) {
        self.known_until = Some(reports.time);
        self.blind_spots_by = reports.blind_spots_by;
        self.push(None, size_of_val(&reports.reports[..]), now);
    }

    fn push(&mut self, job: Option<Job>, bytes: usize, now: u64) {
        let bytes = bytes + JOB_OVERHEAD_BYTES;
        self.bytes += bytes;
        self.held.push_back(Held { job, bytes, arrival: now });
    }

    /// Returns the jobs whose delay is over, or all jobs if `is_over`.
    pub fn release(&mut self, is_over: bool) -> Vec<Job> {
        let mut ready = Vec::new();
        while let Some(oldest) = self.held.pop_front_if(|oldest| {
            let extra = if self.blind_spots_by >= oldest.arrival { 0 } else { MAX_EXTRA_DELAY_NS };
            let due = oldest.arrival.saturating_add(self.length_ns).saturating_add(extra);
            is_over
                || self.bytes > MAX_HELD_BYTES
                || self.known_until.is_none_or(|time| time >= due)
        }) {
            self.bytes -= oldest.bytes;
            ready.extend(oldest.job);
        }
        ready
    }
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// Adds the reports up to `second`, and a batch of `bytes`. Returns the sizes of the released
    /// batches.
    fn round(delay: &mut Delay, second: u64, bytes: usize) -> Vec<usize> {
        let now = second * SECOND;
        delay.note_reports(
            &CallReports { time: now, blind_spots_by: now, ..Default::default() },
            now,
        );
        delay.hold(Job::Records(BytesMut::zeroed(bytes), Default::default()), now);
        let size =
            |job| if let Job::Records(records, _) = job { Some(records.len()) } else { None };
        delay.release(false).into_iter().filter_map(size).collect()
    }

    #[test]
    fn records_are_delayed_by_the_threshold_unless_they_take_too_much_memory() {
        let mut delay = Delay::new(2 * SECOND);
        let early = [1, 2, 3, 4, 5].map(|second| round(&mut delay, second, second as usize));
        assert_eq!(early, [vec![], vec![], vec![], vec![1], vec![2]]);
        assert_eq!(round(&mut delay, 5, MAX_HELD_BYTES), [3, 4, 5, MAX_HELD_BYTES]);
        assert!(round(&mut delay, 5, 6).is_empty());
        assert_eq!((delay.release(true).len(), delay.bytes), (1, 0));
    }
}
