//! All the timers of a recording, combined into one future.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::readiness::until;
use crate::plan::options::Options;

const CPU_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How long after a slow call its snapshot is taken, so that it also shows what followed.
const SNAPSHOT_DELAY: Duration = Duration::from_millis(50);

/// When several timers are due, they fire in the order of these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// `--duration` is over.
    End,
    /// `-D` turns sampling on or off.
    Toggle(bool),
    /// See `Session::repeat_switches`.
    RepeatSwitches,
    /// Time to update the ledger, to check whether the target still runs, and to move the events.
    Upkeep,
    /// A part or a snapshot is due.
    Rotate,
    /// Time to check whether the set of CPUs has changed.
    CheckCpus,
    FlushHistograms,
    /// The last drain left work to do.
    DrainAgain,
}

pub struct Timers {
    /// Each timer with its next deadline, and its period if it repeats.
    pending: Vec<(Timer, Instant, Option<Duration>)>,
    /// The times of the `-D` toggles after the pending one, in order.
    toggles: VecDeque<Instant>,
    /// For `--snapshot-on-slow`: the minimum time between two snapshots, and the earliest time for
    /// the next one.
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
        // A ring that reached its watermark before we watched it sends no further wakeup.
        timers.set(Timer::DrainAgain, Some(start));
        timers
    }

    /// Makes `timer` fire once at `deadline`, replacing any earlier one-off deadline for it. `None`
    /// only cancels. A periodic timer of the same kind is not affected.
    pub fn set(&mut self, timer: Timer, deadline: Option<Instant>) {
        self.pending.retain(|&(other, _, period)| other != timer || period.is_some());
        if let Some(deadline) = deadline {
            self.pending.push((timer, deadline, None));
        }
    }

    /// Schedules a snapshot, unless the previous one was too recent or is still pending.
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

    /// Removes the first timer that is due, and schedules its repeat or the next toggle.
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
        let mut options = Options::default();
        let start = Instant::now();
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
        let calls = CallChoice { snapshot_gap: Some(2 * SECOND), ..CallChoice::default() };
        let options = Options { calls: Some(calls), ..Options::default() };
        let start = Instant::now();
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
