//! Matches the beginnings of waits with their ends, on a kernel without a resume hook.
//!
//! There, a wait's stack is sent as it begins and its times as it ends. Each goes through the ring
//! of the CPU that it happened on, so either can be read first.

use foldhash::HashMap;
use recorder_common::waits::Wait;

use super::wait_sample::WaitSample;

/// Up to this many beginnings are kept without searching for those whose ends were lost.
const MIN_LEN_TO_PRUNE: usize = 1024;

/// Identifies a wait: the address of its task, and the time at which it began.
pub type Key = (u64, u64);

pub fn key_of(wait: &Wait) -> Key {
    (wait.task, wait.since)
}

#[derive(Default)]
pub struct Pairing {
    /// The beginnings and the ends that are still unmatched, each with the round that it came in.
    beginnings: HashMap<Key, (WaitSample, u64)>,
    ends: Vec<(WaitSample, u64)>,
    round: u64,
    /// How many beginnings were left after the last [`Self::prune`].
    len_after_prune: usize,
}

impl Pairing {
    pub fn begin(&mut self, wait_sample: WaitSample) {
        self.beginnings.insert(key_of(&wait_sample.wait), (wait_sample, self.round));
    }

    /// Returns the whole wait, unless its beginning is yet to come.
    pub fn end(&mut self, end: WaitSample) -> Option<WaitSample> {
        let whole = self.complete(&end);
        if whole.is_none() {
            self.ends.push((end, self.round));
        }
        whole
    }

    fn complete(&mut self, end: &WaitSample) -> Option<WaitSample> {
        let (mut whole, _) = self.beginnings.remove(&key_of(&end.wait))?;
        whole.set_times(&end.wait);
        Some(WaitSample { cpu: end.cpu, ..whole })
    }

    /// Called when every ring has been drained. Returns the waits that are now whole, and as `Err`
    /// the nanoseconds of each wait whose beginning was lost. At most `max_threads` threads can be
    /// waiting at once.
    pub fn end_round(&mut self, max_threads: usize) -> Vec<Result<WaitSample, u64>> {
        let mut outcomes = Vec::new();
        for (end, round) in std::mem::take(&mut self.ends) {
            match self.complete(&end) {
                // The beginning may have been written just after its ring was drained, so the end
                // waits one more round.
                None if round == self.round => self.ends.push((end, round)),
                whole => outcomes.push(whole.ok_or(end.wait.period)),
            }
        }
        if self.beginnings.len() > MIN_LEN_TO_PRUNE.max(2 * self.len_after_prune) {
            self.prune(max_threads);
        }
        self.round += 1;
        outcomes
    }

    /// Drops the beginnings whose ends were lost. A task has one wait at a time, so only its latest
    /// beginning can still get an end. Beyond twice `max_threads` tasks, the oldest beginnings are
    /// dropped too.
    fn prune(&mut self, max_threads: usize) {
        let mut latest = HashMap::<u64, u64>::default();
        for (&(task, since), _) in self.beginnings.iter().filter(|(_, it)| it.1 < self.round) {
            latest.entry(task).and_modify(|known| *known = since.max(*known)).or_insert(since);
        }
        let mut times = Vec::from_iter(latest.values().copied());
        let excess = times.len().saturating_sub(2 * max_threads);
        let oldest = if excess > 0 { *times.select_nth_unstable(excess).1 } else { 0 };
        self.beginnings.retain(|(task, since), _| {
            *since >= oldest && latest.get(task).is_none_or(|latest| since >= latest)
        });
        self.len_after_prune = self.beginnings.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn half(task: u64, since: u64, period: u64) -> WaitSample {
        let wait = Wait { task, since, period, ip: 100 * since, ..Wait::default() };
        WaitSample { wait, ..WaitSample::default() }
    }

    fn end_round(pairing: &mut Pairing) -> Vec<Result<[u64; 2], u64>> {
        let outcomes = pairing.end_round(10_000).into_iter();
        outcomes.map(|it| it.map(|whole| [whole.wait.ip, whole.wait.period])).collect()
    }

    #[test]
    fn an_end_waits_one_more_round_for_its_beginning() {
        let pairing = &mut Pairing::default();
        pairing.begin(half(1, 1, 0));
        let wholes = [1, 2, 3, 4].map(|since| pairing.end(half(1, since, 10 + since)).is_some());
        assert_eq!(wholes, [true, false, false, false]);
        pairing.begin(half(1, 2, 0));
        assert_eq!(end_round(pairing), [Ok([200, 12])]);
        pairing.begin(half(1, 3, 0));
        assert_eq!(end_round(pairing), [Ok([300, 13]), Err(14)]);
    }

    #[test]
    fn beginnings_without_an_end_go_but_a_long_wait_stays() {
        let pairing = &mut Pairing::default();
        pairing.begin(half(1, 1, 0));
        for since in 2..100_000 {
            pairing.begin(half(2, since, 0));
            end_round(pairing);
            assert!(pairing.beginnings.len() <= MIN_LEN_TO_PRUNE);
        }
        assert!(pairing.end(half(1, 1, 5)).is_some());
    }
}
