//! The deadlines of a recording, as one future.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::readiness::until;
use crate::plan::options::Options;

const CPU_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How much of what follows a slow call its snapshot has.
const SNAPSHOT_DELAY: Duration = Duration::from_millis(50);

/// Of several that are due, the first in this order fires first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// `--duration` is over.
    End,
    /// `-D` turns sampling on or off.
    Toggle(bool),
    /// See `Session::repeat_switches`.
    RepeatSwitches,
    /// The ledger is brought up to date, and the target is checked.
    Upkeep,
    /// A part or a snapshot is due.
    Rotate,
    CheckCpus,
    FlushHistograms,
    /// The last drain left work to do.
    DrainAgain,
}

pub struct Timers {
    /// Each with its next deadline, and its period if it repeats.
    pending: Vec<(Timer, Instant, Option<Duration>)>,
    /// The later toggles, in order.
    toggles: VecDeque<Instant>,
    /// For `--snapshot-on-slow`: the least time between two snapshots, and when that has passed.
    snapshot_gap: Option<(Duration, Instant)>,
}

impl Timers {
    pub fn new(
        options: &Options,
        upkeep_interval: Duration,
        checks_cpus: bool,
        start: Instant,
    ) -> Self {
        let Options { schedule, sampling, retention, calls, .. } = options;
        let repeating = [
            (Timer::Upkeep, Some(upkeep_interval)),
            (Timer::Rotate, retention.switch.and_then(|switch| switch.interval)),
            (Timer::CheckCpus, checks_cpus.then_some(CPU_CHECK_INTERVAL)),
            (Timer::FlushHistograms, sampling.aggregate),
        ];
        let repeating = repeating
            .into_iter()
            .filter_map(|(timer, period)| Some((timer, start + period?, period)));
        let mut timers = Self {
            pending: repeating.collect(),
            toggles: schedule.toggles.iter().map(|&after| start + after).collect(),
            snapshot_gap: calls.as_ref().and_then(|calls| Some((calls.snapshot_gap?, start))),
        };
        let first_toggle = timers.toggles.pop_front();
        timers.set(Timer::Toggle(true), first_toggle);
        timers.set(Timer::End, schedule.duration.map(|it| first_toggle.unwrap_or(start) + it));
        // A ring that reached its watermark before it was watched will not say so again.
        timers.set(Timer::DrainAgain, Some(start));
        timers
    }

    /// Has a timer fire once at `deadline`, in place of any earlier such order. `None` cancels that.
    pub fn set(&mut self, timer: Timer, deadline: Option<Instant>) {
        self.pending.retain(|&(other, _, period)| other != timer || period.is_some());
        self.pending.extend(deadline.map(|deadline| (timer, deadline, None)));
    }

    /// Schedules a snapshot, unless the last one was too recent or is still to come.
    pub fn trigger_snapshot(&mut self, now: Instant) {
        let is_pending = self.pending.iter().any(|it| it.0 == Timer::Rotate && it.2.is_none());
        if let Some((gap, allowed_from)) = self.snapshot_gap
            && now >= allowed_from
            && !is_pending
        {
            self.snapshot_gap = Some((gap, now + gap));
            self.set(Timer::Rotate, Some(now + SNAPSHOT_DELAY));
        }
    }

    /// Takes the first timer that is due, and schedules what follows it.
    fn take_due(&mut self, now: Instant) -> Option<Timer> {
        let due = (0..self.pending.len()).filter(|&index| self.pending[index].1 <= now);
        let index = due.min_by_key(|&index| self.pending[index].0)?;
        let (timer, _, period) = self.pending.swap_remove(index);
        if let Some(period) = period {
            self.pending.push((timer, now + period, Some(period)));
        } else if let Timer::Toggle(is_on) = timer {
            let next = self.toggles.pop_front();
            self.set(Timer::Toggle(!is_on), next);
        }
        Some(timer)
    }

    pub async fn next(&mut self) -> Timer {
        loop {
            until(self.pending.iter().map(|&(_, deadline, _)| deadline).min()).await;
            if let Some(timer) = self.take_due(Instant::now()) {
                return timer;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::options::CallChoice;

    const SECOND: Duration = Duration::from_secs(1);

    /// The timers that fire in each of the first seconds.
    fn fired(timers: &mut Timers, start: Instant, seconds: u32) -> Vec<Vec<Timer>> {
        let at = |second| std::iter::from_fn(|| timers.take_due(start + second * SECOND)).collect();
        (0..seconds).map(at).collect()
    }

    #[test]
    fn sampling_goes_on_and_off_and_the_duration_counts_from_its_start() {
        use Timer::*;
        let (mut options, start) = (Options::default(), Instant::now());
        options.schedule.toggles = vec![SECOND, 2 * SECOND, 3 * SECOND];
        options.schedule.duration = Some(3 * SECOND);
        let timers = &mut Timers::new(&options, 2 * SECOND, false, start);
        let expected = [
            &[DrainAgain][..],
            &[Toggle(true)],
            &[Toggle(false), Upkeep],
            &[Toggle(true)],
            &[End, Upkeep],
        ];
        assert_eq!(fired(timers, start, 5), expected);
    }

    #[test]
    fn slow_calls_lead_to_at_most_one_snapshot_in_each_gap() {
        let calls =
            CallChoice { subject: "f".into(), threshold: None, snapshot_gap: Some(2 * SECOND) };
        let (options, start) =
            (Options { calls: Some(calls), ..Options::default() }, Instant::now());
        let mut timers = Timers::new(&options, 100 * SECOND, false, start);
        timers.set(Timer::DrainAgain, None);
        let snapshots = [0, 1, 2, 3].map(|second| {
            let now = start + second * SECOND;
            timers.trigger_snapshot(now);
            timers.take_due(now + SNAPSHOT_DELAY).is_some()
        });
        assert_eq!(snapshots, [true, false, true, false]);
    }
}
