//! Holds the sample of a waker until the wait that it ended comes, whose fate it shares.

use foldhash::HashMap;
use zerocopy::little_endian::U64;

use crate::format::attr::SampleType;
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
    pub fn has_ended(&self, wait: &Sample) -> bool {
        self.time >= wait.time.saturating_sub(wait.period)
    }

    /// Gives it the time and the period of its wait.
    pub fn stamp(&mut self, header: &Header, wait: &Sample) {
        let has_cpu = header.events[self.event].attr.samples(SampleType::CPU);
        for (word, value) in [(3, wait.time), (5 + usize::from(has_cpu), wait.period)] {
            self.record[HEADER_BYTES + 8 * word..][..8].copy_from_slice(&value.to_le_bytes());
        }
    }
}

/// By the thread that was woken.
#[derive(Default)]
pub struct Wakers(HashMap<Tid, Held>);

impl Wakers {
    /// Returns those that have to make way for it.
    pub fn hold(&mut self, waker: &Sample) -> Vec<Held> {
        let Sample { event, time, marks, .. } = *waker;
        let (record, chain) = (waker.record.bytes().into(), waker.callchain.into());
        let held = Held { event, time, record, chain, marks };
        let mut displaced = Vec::from_iter(self.0.insert(Tid(waker.addr as i32), held));
        if self.0.len() > MAX_HELD {
            let mut times = Vec::from_iter(self.0.values().map(|held| held.time));
            let median = *times.select_nth_unstable(MAX_HELD / 2).1;
            displaced.extend(self.0.extract_if(|_, held| held.time <= median).map(|found| found.1));
        }
        displaced
    }

    pub fn take(&mut self, woken: Tid) -> Option<Held> {
        self.0.remove(&woken)
    }

    pub fn take_all(&mut self) -> Vec<Held> {
        self.0.drain().map(|(_, held)| held).collect()
    }
}
