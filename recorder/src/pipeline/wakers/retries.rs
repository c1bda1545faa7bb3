//! Puts a wait that was only interrupted down to the thread that ends it for good.
//!
//! A timer wakes a thread that waits for a lock, as PostgreSQL's does after a second to look for
//! deadlocks, and the thread waits again at once. The timer did not hold it up. So a view gets such a
//! wait only when the thread's next one has shown who did. A file has the wakers as they were.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::stored::StoredSample;
use super::{Share, Waker};
use crate::format::record::{Mode, Record};
use crate::format::sample::Sample;
use crate::format::side_band::SideBand;
use crate::format::{Header, Pid, Tid};
use crate::machine::Machine;

/// The longest time from the end of a wait to the start of its retry.
const MAX_PAUSE_NS: u64 = 5_000_000;
/// The bound on all held waits. At this size they are passed on with the wakers that they have.
const MAX_BYTES: usize = 16 << 20;

/// A wait, and the wakers that it is put down to.
pub struct HeldWait {
    stored: StoredSample,
    /// These differ from the record's if a view has clipped the wait.
    time: u64,
    period: u64,
    pub shares: Vec<Share>,
}

impl HeldWait {
    pub fn sample<'a>(&'a self, header: &'a Header) -> Option<Sample<'a>> {
        let mut sample = self.stored.sample(header)?;
        (sample.time, sample.period) = (self.time, self.period);
        Some(sample)
    }

    fn bytes(&self) -> usize {
        let wakers = self.shares.iter().map(|share| share.waker.bytes());
        size_of::<Self>() + self.stored.heap_bytes() + wakers.sum::<usize>()
    }
}

#[derive(Default)]
pub struct Retries {
    /// Each thread's run of interrupted waits, oldest first.
    by_thread: BTreeMap<(Pid, Tid), Vec<HeldWait>>,
    bytes: usize,
}

fn has_kernel_frame(machine: &mut Machine, sample: &Sample, word: &str) -> bool {
    let thread = machine.view(sample.pid, sample.tid);
    let symbols = &thread.machine.symbols;
    let frames = sample.frames().filter(|&(mode, _)| mode == Mode::Kernel);
    let mut found = frames.filter_map(|(mode, at)| symbols.symbol_at(thread.locate(mode, at)));
    found.any(|it| symbols.raw_name(it).windows(word.len()).any(|part| part == word.as_bytes()))
}

/// Whether a timer has sent a signal, or has ended a wait for a futex. Other timeouts, as of an event
/// loop, are what the thread was waiting for.
fn is_interrupted(header: &Header, machine: &mut Machine, wait: &Sample, waker: &Waker) -> bool {
    waker.sample(header).is_some_and(|waker| {
        waker.is_interrupt()
            && (has_kernel_frame(machine, &waker, "signal")
                || has_kernel_frame(machine, wait, "futex"))
    })
}

impl Retries {
    fn take(&mut self, thread: (Pid, Tid)) -> Vec<HeldWait> {
        let waits = self.by_thread.remove(&thread).unwrap_or_default();
        self.bytes -= waits.iter().map(HeldWait::bytes).sum::<usize>();
        waits
    }

    /// Takes a wait with its wakers. Returns the held waits that are now settled, and the wakers again
    /// unless this wait is held in turn.
    pub fn add(
        &mut self,
        header: &Header,
        machine: &mut Machine,
        wait: &Sample,
        shares: Vec<Share>,
    ) -> (Vec<HeldWait>, Option<Vec<Share>>) {
        let thread = (wait.pid, wait.tid);
        let latest = self.by_thread.get(&thread).and_then(|waits| waits.last());
        let deadline = latest.map_or(0, |latest| latest.time.saturating_add(MAX_PAUSE_NS));
        let is_retry =
            latest.is_some_and(|it| it.stored.chain == wait.callchain) && wait.start() <= deadline;
        if !is_retry && wait.time <= deadline {
            // This one lies between a wait and its retry, if there is to be one.
            return (Vec::new(), Some(shares));
        }
        if let [only] = &shares[..]
            && self.bytes < MAX_BYTES
            && is_interrupted(header, machine, wait, &only.waker)
        {
            let settled = if is_retry { Vec::new() } else { self.take(thread) };
            let Sample { time, period, .. } = *wait;
            let held = HeldWait { stored: StoredSample::new(wait), time, period, shares };
            self.bytes += held.bytes();
            self.by_thread.entry(thread).or_default().push(held);
            return (settled, None);
        }
        let mut settled = self.take(thread);
        let culprit = shares.iter().max_by_key(|share| share.ns).map(|share| &share.waker);
        if let Some(culprit) = culprit.filter(|culprit| is_retry && culprit.is_user_thread) {
            for held in &mut settled {
                held.shares = vec![Share { waker: Rc::clone(culprit), ns: held.period }];
            }
        }
        (settled, Some(shares))
    }

    /// Gives up the waits whose thread's name or frames `record` is about to change.
    pub fn release_before(&mut self, record: Record) -> Vec<HeldWait> {
        if self.by_thread.is_empty() {
            return Vec::new();
        }
        let pid = match SideBand::parse(record) {
            Some(SideBand::Exit(task)) => return self.take((task.pid, task.tid)),
            Some(SideBand::Comm(comm)) if !comm.exec => return self.take((comm.pid, comm.tid)),
            Some(SideBand::Comm(comm)) => comm.pid,
            Some(SideBand::Mmap(map)) if map.is_executable() => map.pid,
            _ => return Vec::new(),
        };
        let threads = self.by_thread.range((pid, Tid(i32::MIN))..=(pid, Tid(i32::MAX)));
        let threads = Vec::from_iter(threads.map(|(&thread, _)| thread));
        threads.into_iter().flat_map(|thread| self.take(thread)).collect()
    }

    pub fn release_all(&mut self) -> Vec<HeldWait> {
        std::mem::take(self).by_thread.into_values().flatten().collect()
    }
}
