//! Follows chains of wake-ups, so that a wait is put down to the thread that held everyone up.
//!
//! In the queue for a lock, each thread is woken by the one before it, which held the lock only for
//! a moment. For the rest of the time that waker was waiting too. So each thread's recent waits are
//! remembered with their culprits, and a wait takes over the culprits of its waker's waits for the
//! time that they overlap.
//!
//! A chain ends at a thread that was running, or waited for an interrupt or a kernel thread, as for
//! a timer or a disk. It also ends at a thread that was woken from outside the target, as a server
//! is by its client, unless it passed the wake-up on in the same way, as in a queue for a file lock.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;

use super::{MAX_SHARES, Share, Waker};
use crate::format::Tid;

/// The bound on what is remembered of all threads. Beyond it the oldest waits are forgotten, and
/// chains end at their threads.
const MAX_BYTES: usize = 16 << 20;
/// The most segments that one wait takes over from its waker.
const MAX_SEGMENTS: usize = 1 << 16;
/// A culprit with less than this part of a wait gets no share of its own.
const SMALLEST_SHARE_DIVISOR: u64 = 100;
/// How many of a thread's latest segments are searched for an equal waker, which is then shared.
const REUSE_DEPTH: usize = 4;

/// A part of a wait, and the thread that it is put down to.
#[derive(Clone)]
pub struct Segment {
    times: Range<u64>,
    culprit: Rc<Waker>,
    /// Whether the thread that ended the wait is in the target. The culprit may be another.
    was_woken_by_target: bool,
}

/// One remembered wait, for forgetting it again.
struct Remembered {
    tid: Tid,
    segments: usize,
    bytes: usize,
}

#[derive(Default)]
pub struct Chains {
    /// The segments of each thread's recent waits, in the order of time.
    by_thread: HashMap<Tid, VecDeque<Segment>>,
    /// Oldest first.
    waits: VecDeque<Remembered>,
    bytes: usize,
}

impl Chains {
    /// Takes the waker of a wait of `woken`, and divides that wait into segments.
    pub fn add(&mut self, woken: Tid, waker: &Rc<Waker>) -> Vec<Segment> {
        let times = waker.time.saturating_sub(waker.period)..waker.time;
        let was_woken_by_target = waker.is_in_target;
        if !waker.is_user_thread {
            return vec![Segment { times, culprit: Rc::clone(waker), was_woken_by_target }];
        }
        let latest = self.by_thread.get(&woken).into_iter().flatten().rev().take(REUSE_DEPTH);
        let equal = latest.map(|it| &it.culprit).find(|it| it.is_same_thread_and_stack(waker));
        let bytes = if equal.is_some() { 0 } else { waker.bytes() };
        let direct = equal.unwrap_or(waker);

        let mut segments = Vec::new();
        let mut reached = times.start;
        let mut blame_up_to = |end: u64, culprit: &Rc<Waker>| {
            let times = reached..end.min(times.end);
            if !times.is_empty() {
                reached = times.end;
                segments.push(Segment { times, culprit: Rc::clone(culprit), was_woken_by_target });
            }
        };
        for earlier in self.waits_of(waker, times.start) {
            blame_up_to(earlier.times.start, direct);
            blame_up_to(earlier.times.end, &earlier.culprit);
        }
        blame_up_to(times.end, direct);
        self.remember(woken, &segments, bytes);
        segments
    }

    /// The segments of a waker's own waits that end after `start`, and that the chain goes on
    /// through.
    fn waits_of<'a>(&'a self, waker: &'a Waker, start: u64) -> impl Iterator<Item = &'a Segment> {
        let overlapping = self.by_thread.get(&waker.tid).into_iter().flat_map(move |segments| {
            let first = segments.partition_point(|segment| segment.times.end <= start);
            segments.range(first.max(segments.len().saturating_sub(MAX_SEGMENTS))..)
        });
        overlapping.filter(move |segment| {
            segment.was_woken_by_target || segment.culprit.kernel_frames() == waker.kernel_frames()
        })
    }

    fn remember(&mut self, tid: Tid, segments: &[Segment], waker_bytes: usize) {
        if segments.is_empty() {
            return;
        }
        let bytes = waker_bytes + size_of::<Remembered>() + size_of_val(segments);
        self.by_thread.entry(tid).or_default().extend(segments.iter().cloned());
        self.waits.push_back(Remembered { tid, segments: segments.len(), bytes });
        self.bytes += bytes;
        while let Some(oldest) = self.waits.pop_front_if(|_| self.bytes > MAX_BYTES) {
            self.bytes -= oldest.bytes;
            let Some(segments) = self.by_thread.get_mut(&oldest.tid) else { continue };
            segments.drain(..oldest.segments);
            if segments.is_empty() {
                self.by_thread.remove(&oldest.tid);
            } else if segments.len() < segments.capacity() / 4 {
                segments.shrink_to_fit();
            }
        }
    }
}

/// Adds up the segments of a wait from `start` on. The last share is that of `direct`, the waker
/// that ended the wait. It also gets the time of the culprits that are too small, too many, or not
/// accepted by `can_be_named`.
pub fn shares(
    segments: &[Segment],
    direct: &Rc<Waker>,
    start: u64,
    can_be_named: impl Fn(&Waker) -> bool,
) -> Vec<Share> {
    let mut shares = Vec::<Share>::new();
    let mut indexes = HashMap::default();
    let mut total = 0;
    for Segment { times, culprit, .. } in segments {
        let ns = times.end.saturating_sub(times.start.max(start));
        total += ns;
        if !culprit.is_same_thread_and_stack(direct) {
            let index = *indexes.entry((culprit.tid, &culprit.stored.chain)).or_insert_with(|| {
                shares.push(Share { waker: Rc::clone(culprit), ns: 0 });
                shares.len() - 1
            });
            shares[index].ns += ns;
        }
    }
    shares.retain(|share| share.ns > total / SMALLEST_SHARE_DIVISOR && can_be_named(&share.waker));
    shares.sort_by_key(|share| std::cmp::Reverse(share.ns));
    shares.truncate(MAX_SHARES - 1);
    let rest = total - shares.iter().map(|share| share.ns).sum::<u64>();
    shares.push(Share { waker: Rc::clone(direct), ns: rest.max(1) });
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    const FUTEX: u64 = 1;
    const SOCKET: u64 = 2;
    const INTERRUPT: i32 = 0;

    /// Has `waker` end a wait of `woken`. Returns each culprit's tid and its share.
    fn wake(chains: &mut Chains, woken: i32, waker: Waker) -> Vec<(i32, u64)> {
        let waker = Rc::new(waker);
        let segments = chains.add(Tid(woken), &waker);
        let shares = shares(&segments, &waker, 0, |_| true);
        shares.iter().map(|share| (share.waker.tid.0, share.ns)).collect()
    }

    fn by(tid: i32, times: Range<u64>) -> Waker {
        Waker::of_thread(tid, times, FUTEX, true)
    }

    #[test]
    fn time_in_a_queue_goes_to_the_thread_at_its_head() {
        let chains = &mut Chains::default();
        assert_eq!(wake(chains, 2, by(1, 100..1000)), [(1, 900)]);
        assert_eq!(wake(chains, 3, by(2, 200..1005)), [(1, 800), (2, 5)]);
        // This one began to wait before its waker did.
        assert_eq!(wake(chains, 4, by(3, 150..1010)), [(1, 800), (3, 60)]);
    }

    #[test]
    fn a_thread_that_sleeps_or_waits_for_its_client_keeps_the_blame() {
        let chains = &mut Chains::default();
        wake(chains, 1, by(INTERRUPT, 0..400));
        wake(chains, 1, Waker::of_thread(9, 400..900, SOCKET, false));
        assert_eq!(wake(chains, 2, by(1, 100..1000)), [(1, 900)]);
    }

    #[test]
    fn a_queue_behind_a_thread_outside_the_target_is_followed_to_it() {
        let chains = &mut Chains::default();
        wake(chains, 1, Waker::of_thread(9, 0..900, FUTEX, false));
        assert_eq!(wake(chains, 2, by(1, 100..1000)), [(9, 800), (1, 100)]);
    }

    #[test]
    fn many_short_waits_of_the_waker_add_up_and_memory_stays_bounded() {
        let chains = &mut Chains::default();
        let end = 10_000_000;
        for start in (0..end).step_by(10) {
            chains.add(Tid(2), &Rc::new(by(1, start..start + 7)));
        }
        assert_eq!(wake(chains, 3, by(2, end - 1000..end)), [(1, 700), (2, 300)]);
        assert!(chains.by_thread[&Tid(2)].len() * size_of::<Segment>() <= MAX_BYTES);
    }
}
