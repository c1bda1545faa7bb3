//! The waker stage: holds the samples of wakers until the sample of their wait arrives.
//!
//! The kernel sends a waker's stack before the filter has seen the wait. The waker is kept only if
//! the wait is, and goes to the consumer just before the wait.
//!
//! A wait can be shared among several wakers, each with a part of its time. While recording,
//! [`chains`] works out those shares. A file has them as the periods of its wakers.

mod chains;
mod retries;
mod stored;
mod waker;

use std::rc::Rc;

use foldhash::HashMap;

use chains::{Chains, Segment};
pub use retries::{HeldWait, Retries};
pub use waker::Waker;

use crate::format::ledger::{TallyChanges, entry, sum};
use crate::format::sample::Sample;
use crate::format::{Header, Tid};
use crate::machine::Machine;

/// The most threads to hold wakers for. This is far more than can have been woken and still be
/// waiting for a CPU.
const MAX_HELD: usize = 1 << 13;
/// The most wakers that share one wait.
const MAX_SHARES: usize = 8;

/// A waker, and how many nanoseconds of a wait are put down to it.
pub struct Share {
    pub waker: Rc<Waker>,
    pub ns: u64,
}

/// What is held for one thread that has been woken.
struct Held {
    /// The samples that were received for its wait. All have the same time.
    wakers: Vec<Rc<Waker>>,
    /// While recording: who is to blame for each part of the wait. Otherwise empty.
    segments: Vec<Segment>,
}

#[derive(Default)]
pub struct WakerStage {
    held: HashMap<Tid, Held>,
    chains: Chains,
}

/// Enters wakers in the ledger as filtered.
fn count_dropped(
    header: &Header,
    dropped: impl IntoIterator<Item = Held>,
    changes: &mut Vec<TallyChanges>,
) {
    for waker in dropped.into_iter().flat_map(|held| held.wakers) {
        if let Some(sample) = waker.sample(header) {
            entry(changes, sample.event).drop_sample(&sample, None);
        }
    }
}

/// Scales shares so that they add up to `total`, and leaves out those that become 0.
fn scale(shares: &mut Vec<Share>, total: u64) {
    let whole = u128::from(sum(shares.iter().map(|share| share.ns)).max(1));
    let mut rest = total;
    for share in &mut *shares {
        share.ns = rest.min((u128::from(share.ns) * u128::from(total) / whole) as u64);
        rest -= share.ns;
    }
    if let Some(last) = shares.last_mut() {
        last.ns += rest;
    }
    shares.retain(|share| share.ns > 0);
}

impl WakerStage {
    /// Holds a waker in place of those of the woken thread's earlier waits. If too many are held,
    /// the older half is dropped. `is_live` means that the sample is as the kernel sent it.
    pub fn hold(
        &mut self,
        header: &Header,
        sample: &Sample,
        is_live: bool,
        changes: &mut Vec<TallyChanges>,
    ) {
        let woken = Tid(sample.addr as i32);
        let waker = Rc::new(Waker::new(sample));
        if let Some(held) = self.held.get_mut(&woken)
            && !is_live
            && held.time() == waker.time
            && held.wakers.len() < MAX_SHARES
        {
            return held.wakers.push(waker);
        }
        let segments = if is_live { self.chains.add(woken, &waker) } else { Vec::new() };
        let held = Held { wakers: vec![waker], segments };
        count_dropped(header, self.held.insert(woken, held), changes);
        if self.held.len() > MAX_HELD {
            let mut times = Vec::from_iter(self.held.values().map(Held::time));
            let median = *times.select_nth_unstable(MAX_HELD / 2).1;
            let older = self.held.extract_if(|_, held| held.time() <= median);
            count_dropped(header, older.map(|(_, held)| held), changes);
        }
    }

    fn remove(&mut self, sample: &Sample) -> Option<Held> {
        if sample.is_interval() && !sample.is_unfinished() {
            self.held.remove(&sample.tid)
        } else {
            None
        }
    }

    /// Returns the wakers of a kept sample, if that is a wait. Their shares add up to its period.
    pub fn take_wakers_of(
        &mut self,
        header: &Header,
        machine: &Machine,
        wait: &Sample,
        changes: &mut Vec<TallyChanges>,
    ) -> Vec<Share> {
        let Some(held) = self.remove(wait) else { return Vec::new() };
        if held.time() < wait.start() {
            // They ended an earlier wait, which the kernel has dropped.
            count_dropped(header, [held], changes);
            return Vec::new();
        }
        let mut shares = if held.segments.is_empty() {
            held.wakers.into_iter().map(|waker| Share { ns: waker.period, waker }).collect()
        } else {
            let can_be_named = |waker: &Waker| waker.has_same_program(machine);
            chains::shares(&held.segments, &held.wakers[0], wait.start(), can_be_named)
        };
        scale(&mut shares, wait.period);
        shares
    }

    /// Drops the wakers of a dropped sample, and counts them as filtered.
    pub fn drop_wakers_of(
        &mut self,
        header: &Header,
        sample: &Sample,
        changes: &mut Vec<TallyChanges>,
    ) {
        count_dropped(header, self.remove(sample), changes);
    }

    /// Forgets the wakers of a sample outside the selection. The ledger changes for none of them.
    pub fn forget_wakers_of(&mut self, sample: &Sample) {
        self.remove(sample);
    }

    pub fn drop_all(&mut self, header: &Header, changes: &mut Vec<TallyChanges>) {
        count_dropped(header, self.held.drain().map(|(_, held)| held), changes);
    }
}

impl Held {
    fn time(&self) -> u64 {
        self.wakers[0].time
    }
}
