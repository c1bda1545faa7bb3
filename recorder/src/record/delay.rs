//! Holds all records back until it is known how long the calls of their samples lasted. They stay
//! in order that way, among themselves and with the records that describe their processes.

use std::collections::VecDeque;

use recorder_common::calls::Report;

use super::queue::Job;
use crate::pipeline::REPORTING_MARGIN_NS;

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
    length_ns: u64,
    held: VecDeque<Held>,
    bytes: usize,
    /// That of the latest ends. No sample comes before the first of those.
    known_until: Option<u64>,
}

impl Delay {
    pub fn new(threshold_ns: u64) -> Self {
        let length_ns = threshold_ns.saturating_add(REPORTING_MARGIN_NS);
        Self { length_ns, held: VecDeque::new(), bytes: 0, known_until: None }
    }

    /// Takes the jobs that have come by `now`, and returns those that are to be done. Without any,
    /// no more are to come.
    pub fn exchange(&mut self, jobs: Vec<Job>, now: u64) -> Vec<Job> {
        let (mut ready, mut is_over) = (Vec::new(), jobs.is_empty());
        for job in jobs {
            is_over |= matches!(job, Job::Finish(_));
            let (job, bytes) = match job {
                Job::CallReports(ends) => {
                    self.known_until = Some(ends.time);
                    let bytes = ends.reports.len() * size_of::<Report>();
                    ready.push(Job::CallReports(ends));
                    (None, bytes)
                }
                Job::Records(ref records, ref stacks) => {
                    let bytes = records.len() + stacks.bytes;
                    (Some(job), bytes)
                }
                other => (Some(other), 0),
            };
            self.bytes += bytes + JOB_BYTES;
            self.held.push_back(Held {
                job,
                bytes: bytes + JOB_BYTES,
                due: now.saturating_add(self.length_ns),
            });
        }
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
    use crate::pipeline::CallReports;

    const SECOND: u64 = 1_000_000_000;

    /// Gives it the ends up to a second and records of some size. Returns the sizes that come out.
    fn round(delay: &mut Delay, second: u64, bytes: usize) -> Vec<usize> {
        let ends = CallReports { reports: Vec::new(), time: second * SECOND, lost_until: None };
        let jobs =
            vec![Job::CallReports(ends), Job::Records(BytesMut::zeroed(bytes), Default::default())];
        let size =
            |job| if let Job::Records(records, _) = job { Some(records.len()) } else { None };
        delay.exchange(jobs, second * SECOND).into_iter().filter_map(size).collect()
    }

    #[test]
    fn records_wait_out_the_threshold_unless_they_are_too_many() {
        let mut delay = Delay::new(2 * SECOND);
        let early = [1, 2, 3, 4, 5].map(|second| round(&mut delay, second, second as usize));
        assert_eq!(early, [vec![], vec![], vec![], vec![1], vec![2]]);
        assert_eq!(round(&mut delay, 5, MAX_HELD_BYTES), [3, 4, 5, MAX_HELD_BYTES]);
        assert!(round(&mut delay, 5, 6).is_empty());
        assert_eq!((delay.exchange(vec![Job::Finish(None)], 0).len(), delay.bytes), (2, 0));
    }
}
