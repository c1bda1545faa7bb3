//! `--calls`: drops the samples that the kernel kept, but that turn out not to be wanted. They are in
//! a call that was fast, or in none.
//!
//! A call's length is known only once it ends. So the [`Delay`] holds all records back for the
//! length of the threshold, while the reports about calls skip the delay and go to the [`Gate`].

mod delay;
mod gate;

use delay::Delay;
use gate::Gate;

use crate::format::event_kind::SampleRole;
use crate::format::sample::Sample;
use crate::pipeline::filter::Verdict;
use crate::plan::{Delivery, Plan, PlannedEvent};
use crate::queue::Job;

/// A generous bound on the time from the end of a call to its report.
const REPORTING_MARGIN_NS: u64 = 100_000_000;
/// With `--innermost`, only its end shows whether a call counts, so records are held this much
/// longer.
const INNERMOST_DELAY_NS: u64 = 5_000_000_000;

pub struct CallFilter {
    delay: Delay,
    gate: Gate,
    /// For each event, whether the kernel writes its samples itself, rather than through a relay.
    is_direct: Vec<bool>,
}

impl CallFilter {
    /// `None` unless samples are kept only inside calls.
    pub fn new(plan: &Plan) -> Option<Self> {
        let calls = plan.call_filter()?;
        let extra = if calls.rules.is_innermost { INNERMOST_DELAY_NS } else { 0 };
        let is_direct = |event: &PlannedEvent| {
            event.delivery == Delivery::Direct && !event.spec.attr.event_kind().is_from_ebpf()
        };
        Some(Self {
            delay: Delay::new(calls.rules.threshold_ns.saturating_add(extra)),
            gate: Gate::new(calls.rules, calls.subjects.len() as u32),
            is_direct: plan.events.iter().map(is_direct).collect(),
        })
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
                self.delay.note_reports(&reports, now);
                self.gate.add_reports(reports);
            }
            Some(job) => self.delay.hold(job, now),
            None => {}
        }
        self.delay.release(is_over)
    }

    pub fn verdict(&self, sample: &Sample) -> Verdict {
        // A cause, like a waker, is kept if the sample that it caused is kept, whatever its own
        // thread was doing. And the kernel merges only the samples that are certain to be in a call.
        if sample.attr.role() == SampleRole::Cause || sample.merged > 0 {
            return Verdict::Keep;
        }
        let is_direct = self.is_direct.get(sample.event).is_some_and(|&is_direct| is_direct);
        self.gate.evaluate(sample.pid, sample.tid, sample.time, is_direct)
    }

    /// Notes that all samples before `time` have been processed.
    pub fn advance_to(&mut self, time: u64) {
        self.gate.advance_to(time);
    }
}
