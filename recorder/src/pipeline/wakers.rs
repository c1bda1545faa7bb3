//! The waker stage: holds the sample of a waker until the wait that it ended comes. The waker is
//! kept only if that wait is, and goes to the consumer just before it.

use foldhash::HashMap;
use zerocopy::little_endian::U64;

use crate::format::attr::SampleType;
use crate::format::event_kind::EventKind;
use crate::format::ledger::{Changes, entry};
use crate::format::note::Marks;
use crate::format::record::{HEADER_BYTES, Record};
use crate::format::sample::Sample;
use crate::format::{Header, Tid};

/// Far more threads than have been woken and are yet to get a CPU.
const MAX_HELD: usize = 1 << 13;

pub struct Held {
    event: usize,
    time: u64,
    record: Vec<u8>,
    /// As it was worked out at its own time.
    chain: Vec<U64>,
    marks: Marks,
}

impl Held {
    pub fn sample<'a>(&'a self, header: &'a Header) -> Option<Sample<'a>> {
        let attr = &header.events[self.event].attr;
        let mut sample = Sample::parse(Record::first(&self.record)?, attr, self.event)?;
        (sample.callchain, sample.marks) = (&self.chain, self.marks);
        Some(sample)
    }

    /// If not, it ended an earlier wait, which the kernel has dropped.
    fn has_ended(&self, wait: &Sample) -> bool {
        self.time >= wait.time.saturating_sub(wait.period)
    }

    /// Gives it the time and the period of its wait.
    fn stamp(&mut self, header: &Header, wait: &Sample) {
        let has_cpu = header.events[self.event].attr.samples(SampleType::CPU);
        for (word, value) in [(3, wait.time), (5 + usize::from(has_cpu), wait.period)] {
            self.record[HEADER_BYTES + 8 * word..][..8].copy_from_slice(&value.to_le_bytes());
        }
    }
}

/// By the thread that was woken.
#[derive(Default)]
pub struct WakerStage(HashMap<Tid, Held>);

/// Enters wakers in the ledger as filtered.
fn count_dropped(
    header: &Header,
    wakers: impl IntoIterator<Item = Held>,
    changes: &mut Vec<Changes>,
) {
    for held in wakers {
        if let Some(waker) = held.sample(header) {
            entry(changes, waker.event).drop_sample(&waker, None);
        }
    }
}

impl WakerStage {
    pub fn hold(&mut self, header: &Header, waker: &Sample, changes: &mut Vec<Changes>) {
        let Sample { event, time, marks, .. } = *waker;
        let (record, chain) = (waker.record.bytes().into(), waker.callchain.into());
        let held = Held { event, time, record, chain, marks };
        count_dropped(header, self.0.insert(Tid(waker.addr as i32), held), changes);
        if self.0.len() > MAX_HELD {
            let mut times = Vec::from_iter(self.0.values().map(|held| held.time));
            let median = *times.select_nth_unstable(MAX_HELD / 2).1;
            let older = self.0.extract_if(|_, held| held.time <= median).map(|(_, held)| held);
            count_dropped(header, older, changes);
        }
    }

    fn remove(&mut self, sample: &Sample) -> Option<Held> {
        if sample.attr.event_kind() == EventKind::Wait { self.0.remove(&sample.tid) } else { None }
    }

    /// For a sample that is kept. The waker gets that sample's time and period.
    pub fn take_waker_of(
        &mut self,
        header: &Header,
        sample: &Sample,
        changes: &mut Vec<Changes>,
    ) -> Option<Held> {
        let mut held = self.remove(sample)?;
        if !held.has_ended(sample) {
            count_dropped(header, [held], changes);
            return None;
        }
        held.stamp(header, sample);
        Some(held)
    }

    /// For a sample that is dropped.
    pub fn drop_waker_of(&mut self, header: &Header, sample: &Sample, changes: &mut Vec<Changes>) {
        count_dropped(header, self.remove(sample), changes);
    }

    /// For a sample outside the selection. Its waker stays in the ledger as it is, too.
    pub fn pass_over(&mut self, sample: &Sample) {
        self.remove(sample);
    }

    pub fn drop_all(&mut self, header: &Header, changes: &mut Vec<Changes>) {
        count_dropped(header, self.0.drain().map(|(_, held)| held), changes);
    }
}
