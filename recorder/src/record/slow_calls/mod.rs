//! `--slower-than`: drops the samples of the calls that turn out to be fast.
//!
//! A call's length is known only once it ends. So the [`Delay`] holds all records back for the
//! length of the threshold, while the kernel's reports of ended calls skip the delay and go to the
//! [`Gate`].

mod delay;
mod gate;

use delay::Delay;
use gate::Gate;

use crate::format::event_kind::SampleRole;
use crate::format::sample::Sample;
use crate::pipeline::filter::Verdict;
use crate::queue::Job;
use recorder_common::calls::Report;

/// A generous bound on the time from the end of a call to its report.
const REPORTING_MARGIN_NS: u64 = 100_000_000;

pub struct SlowCallFilter {
    delay: Delay,
    gate: Gate,
}

impl SlowCallFilter {
    pub fn new(threshold_ns: u64) -> Self {
        Self { delay: Delay::new(threshold_ns), gate: Gate::new(threshold_ns) }
    }

    /// How long records are delayed.
    pub fn delay_ns(&self) -> u64 {
        self.delay.length_ns
    }

    /// Takes a job that has arrived at `now`, and returns the jobs whose delay is over. A `job` of
    /// `None` means that no more will arrive.
    pub fn submit(&mut self, job: Option<Job>, now: u64) -> Vec<Job> {
        let is_over = matches!(job, None | Some(Job::Finish(_)));
        match job {
            Some(Job::CallReports(reports)) => {
                let bytes = reports.reports.len() * size_of::<Report>();
                self.delay.note_reports(reports.time, bytes, now);
                self.gate.add_reports(reports);
            }
            Some(job) => self.delay.hold(job, now),
            None => {}
        }
        self.delay.release(is_over)
    }

    pub fn verdict(&self, sample: &Sample) -> Verdict {
        match sample.attr.role() {
            // Such a sample, like a waker's, is kept if the sample that it caused is kept, whatever
            // its own thread was doing.
            SampleRole::Cause => Verdict::Keep,
            _ => self.gate.evaluate(sample.tid, sample.time),
        }
    }

    /// Notes that all samples before `time` have been processed.
    pub fn advance_to(&mut self, time: u64) {
        self.gate.advance_to(time);
    }
}
