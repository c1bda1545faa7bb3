//! Holds all records back until it is known how long the calls of their samples lasted. They stay
//! in order that way, among themselves and with the records that describe their processes.

use std::collections::VecDeque;

use super::REPORTING_MARGIN_NS;
use crate::queue::Job;

/// Beyond this the oldest go on, and their samples may be undecided. It is half of what the queue
/// holds, so that the drain goes on.
const MAX_HELD_BYTES: usize = 16 << 20;
const JOB_BYTES: usize = 256;

struct Held {
    /// `None` only stands for the memory of reports, which the gate holds for as long.
    job: Option<Job>,
    bytes: usize,
    due: u64,
}

pub struct Delay {
    pub length_ns: u64,
    held: VecDeque<Held>,
    bytes: usize,
    /// The time of the latest reports. No sample comes before the first reports.
    known_until: Option<u64>,
}

impl Delay {
    pub fn new(threshold_ns: u64) -> Self {
        let length_ns = threshold_ns.saturating_add(REPORTING_MARGIN_NS);
        Self { length_ns, held: VecDeque::new(), bytes: 0, known_until: None }
    }

    pub fn hold(&mut self, job: Job, now: u64) {
        let bytes = match &job {
            Job::Records(records, stacks) => records.len() + stacks.bytes,
            _ => 0,
        };
        self.push(Some(job), bytes, now);
    }

    /// The calls that ended before `time` are now known, by reports that take `bytes`.
    pub fn note_reports(&mut self, time: u64, bytes: usize, now: u64) {
        self.known_until = Some(time);
        self.push(None, bytes, now);
    }

    fn push(&mut self, job: Option<Job>, bytes: usize, now: u64) {
        let bytes = bytes + JOB_BYTES;
        self.bytes += bytes;
        self.held.push_back(Held { job, bytes, due: now.saturating_add(self.length_ns) });
    }

    /// Returns the jobs whose turn has come, or with `is_over` all of them.
    pub fn release(&mut self, is_over: bool) -> Vec<Job> {
        let mut ready = Vec::new();
        while let Some(oldest) = self.held.pop_front_if(|oldest| {
            is_over
                || self.bytes > MAX_HELD_BYTES
                || self.known_until.is_none_or(|time| time >= oldest.due)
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

    /// Gives it the reports up to a second, and records of some size. Returns the sizes that come out.
    fn round(delay: &mut Delay, second: u64, bytes: usize) -> Vec<usize> {
        let now = second * SECOND;
        delay.note_reports(now, 0, now);
        delay.hold(Job::Records(BytesMut::zeroed(bytes), Default::default()), now);
        let size =
            |job| if let Job::Records(records, _) = job { Some(records.len()) } else { None };
        delay.release(false).into_iter().filter_map(size).collect()
    }

    #[test]
    fn records_wait_out_the_threshold_unless_they_are_too_many() {
        let mut delay = Delay::new(2 * SECOND);
        let early = [1, 2, 3, 4, 5].map(|second| round(&mut delay, second, second as usize));
        assert_eq!(early, [vec![], vec![], vec![], vec![1], vec![2]]);
        assert_eq!(round(&mut delay, 5, MAX_HELD_BYTES), [3, 4, 5, MAX_HELD_BYTES]);
        assert!(round(&mut delay, 5, 6).is_empty());
        assert_eq!((delay.release(true).len(), delay.bytes), (1, 0));
    }
}
