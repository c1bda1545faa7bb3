//! The waker stage: holds a waker's sample until the sample of the wait that it ended arrives.
//!
//! The kernel sends a waker's stack before the filter has seen the wait. The waker is kept only if
//! the wait is, and goes to the consumer just before the wait.

use foldhash::HashMap;
use zerocopy::little_endian::U64;

use crate::format::attr::SampleType;
use crate::format::ledger::{TallyChanges, entry};
use crate::format::note::Marks;
use crate::format::record::{HEADER_BYTES, Record};
use crate::format::sample::Sample;
use crate::format::{Header, Tid};

/// The most wakers to hold. This is far more than the threads that can have been woken and still be
/// waiting for a CPU.
const MAX_HELD: usize = 1 << 13;

/// A copy of a waker's sample.
pub struct HeldWaker {
    event: usize,
    time: u64,
    record: Vec<u8>,
    /// The call chain, as unwound with the mappings of the waker's own time.
    chain: Vec<U64>,
    marks: Marks,
}

impl HeldWaker {
    pub fn sample<'a>(&'a self, header: &'a Header) -> Option<Sample<'a>> {
        let attr = &header.events[self.event].attr;
        let mut sample = Sample::parse(Record::first(&self.record)?, attr, self.event)?;
        (sample.callchain, sample.marks) = (&self.chain, self.marks);
        Some(sample)
    }

    /// Whether this waker ended `wait`. If not, it ended an earlier wait, which the kernel has
    /// dropped.
    fn is_waker_of(&self, wait: &Sample) -> bool {
        self.time >= wait.time.saturating_sub(wait.period)
    }

    /// Overwrites the TIME and PERIOD fields of the waker's record with those of its wait.
    fn set_time_and_period(&mut self, header: &Header, wait: &Sample) {
        let has_cpu = header.events[self.event].attr.samples(SampleType::CPU);
        for (word, value) in [(3, wait.time), (5 + usize::from(has_cpu), wait.period)] {
            self.record[HEADER_BYTES + 8 * word..][..8].copy_from_slice(&value.to_le_bytes());
        }
    }
}

/// The held wakers, by the thread that each has woken.
#[derive(Default)]
pub struct WakerStage(HashMap<Tid, HeldWaker>);

/// Enters wakers in the ledger as filtered.
fn count_dropped(
    header: &Header,
    wakers: impl IntoIterator<Item = HeldWaker>,
    changes: &mut Vec<TallyChanges>,
) {
    for held in wakers {
        if let Some(waker) = held.sample(header) {
            entry(changes, waker.event).drop_sample(&waker, None);
        }
    }
}

impl WakerStage {
    /// Holds a waker in place of any earlier waker of the same thread. If too many are held, the
    /// older half is dropped.
    pub fn hold(&mut self, header: &Header, waker: &Sample, changes: &mut Vec<TallyChanges>) {
        let Sample { event, time, marks, .. } = *waker;
        let record = waker.record.bytes().into();
        let chain = waker.callchain.into();
        let held = HeldWaker { event, time, record, chain, marks };
        count_dropped(header, self.0.insert(Tid(waker.addr as i32), held), changes);
        if self.0.len() > MAX_HELD {
            let mut times = Vec::from_iter(self.0.values().map(|held| held.time));
            let median = *times.select_nth_unstable(MAX_HELD / 2).1;
            let older = self.0.extract_if(|_, held| held.time <= median).map(|(_, held)| held);
            count_dropped(header, older, changes);
        }
    }

    fn remove(&mut self, sample: &Sample) -> Option<HeldWaker> {
        if sample.is_interval() { self.0.remove(&sample.tid) } else { None }
    }

    /// Returns the waker of a kept sample, if that is a wait and has one. The waker gets the wait's
    /// time and period.
    pub fn take_waker_of(
        &mut self,
        header: &Header,
        sample: &Sample,
        changes: &mut Vec<TallyChanges>,
    ) -> Option<HeldWaker> {
        let mut held = self.remove(sample)?;
        if !held.is_waker_of(sample) {
            count_dropped(header, [held], changes);
            return None;
        }
        held.set_time_and_period(header, sample);
        Some(held)
    }

    /// Drops the waker of a dropped sample, and counts it as filtered.
    pub fn drop_waker_of(
        &mut self,
        header: &Header,
        sample: &Sample,
        changes: &mut Vec<TallyChanges>,
    ) {
        count_dropped(header, self.remove(sample), changes);
    }

    /// Forgets the waker of a sample outside the selection. The ledger changes for neither.
    pub fn forget_waker_of(&mut self, sample: &Sample) {
        self.remove(sample);
    }

    pub fn drop_all(&mut self, header: &Header, changes: &mut Vec<TallyChanges>) {
        count_dropped(header, self.0.drain().map(|(_, held)| held), changes);
    }
}
