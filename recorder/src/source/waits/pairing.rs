//! Without a hook where a thread resumes, a wait's stack comes as it begins and its times as it
//! ends, each by the ring of its own CPU. This puts the two together.

use foldhash::HashMap;
use recorder_common::waits::Wait;

use super::snapshot::Snapshot;

/// So many beginnings are kept without a look for those that have no end.
const LEAST_LIMIT: usize = 1024;

/// A task, and when its wait began.
pub type Key = (u64, u64);

pub fn key_of(wait: &Wait) -> Key {
    (wait.task, wait.since)
}

#[derive(Default)]
pub struct Pairing {
    /// Each with the round that it came in.
    beginnings: HashMap<Key, (Snapshot, u64)>,
    ends: Vec<(Snapshot, u64)>,
    round: u64,
    /// How many beginnings were left after the last look.
    survivors: usize,
}

impl Pairing {
    pub fn begin(&mut self, snapshot: Snapshot) {
        self.beginnings.insert(key_of(&snapshot.wait), (snapshot, self.round));
    }

    /// Returns the whole wait, unless its beginning is yet to come.
    pub fn end(&mut self, end: Snapshot) -> Option<Snapshot> {
        let whole = self.complete(&end);
        self.ends.extend(whole.is_none().then_some((end, self.round)));
        whole
    }

    fn complete(&mut self, end: &Snapshot) -> Option<Snapshot> {
        let (mut whole, _) = self.beginnings.remove(&key_of(&end.wait))?;
        whole.set_times(&end.wait);
        Some(Snapshot { cpu: end.cpu, ..whole })
    }

    /// Every ring has been drained. Returns the waits that are whole now, and as errors the
    /// nanoseconds of those that never will be. No more than `most_threads` are waiting.
    pub fn end_round(&mut self, most_threads: usize) -> Vec<Result<Snapshot, u64>> {
        let mut outcomes = Vec::new();
        for (end, round) in std::mem::take(&mut self.ends) {
            match self.complete(&end) {
                // Its beginning's ring may have been drained just before that.
                None if round == self.round => self.ends.push((end, round)),
                whole => outcomes.push(whole.ok_or(end.wait.period)),
            }
        }
        if self.beginnings.len() > LEAST_LIMIT.max(2 * self.survivors) {
            self.prune(most_threads);
        }
        self.round += 1;
        outcomes
    }

    /// A task has one wait at a time, so its earlier ones have lost their ends.
    fn prune(&mut self, most_threads: usize) {
        let mut latest = HashMap::<u64, u64>::default();
        for (&(task, since), _) in self.beginnings.iter().filter(|(_, it)| it.1 < self.round) {
            latest.entry(task).and_modify(|known| *known = since.max(*known)).or_insert(since);
        }
        let mut times = Vec::from_iter(latest.values().copied());
        let excess = times.len().saturating_sub(2 * most_threads);
        let oldest = if excess > 0 { *times.select_nth_unstable(excess).1 } else { 0 };
        self.beginnings.retain(|(task, since), _| {
            *since >= oldest && latest.get(task).is_none_or(|latest| since >= latest)
        });
        self.survivors = self.beginnings.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn half(task: u64, since: u64, period: u64) -> Snapshot {
        let wait = Wait { task, since, period, ip: 100 * since, ..Wait::default() };
        Snapshot { wait, ..Snapshot::default() }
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
            assert!(pairing.beginnings.len() <= LEAST_LIMIT);
        }
        assert!(pairing.end(half(1, 1, 5)).is_some());
    }
}
