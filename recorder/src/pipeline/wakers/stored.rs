//! A copy of a sample that outlives the batch that it came in.

use zerocopy::little_endian::U64;

use crate::format::Header;
use crate::format::note::Marks;
use crate::format::record::Record;
use crate::format::sample::Sample;

#[derive(Clone, Default)]
pub struct StoredSample {
    pub event: usize,
    pub record: Vec<u8>,
    /// The call chain, as unwound with the mappings of the sample's own time.
    pub chain: Vec<U64>,
    pub marks: Marks,
}

impl StoredSample {
    pub fn new(sample: &Sample) -> Self {
        let Sample { event, marks, .. } = *sample;
        Self { event, record: sample.record.bytes().into(), chain: sample.callchain.into(), marks }
    }

    pub fn sample<'a>(&'a self, header: &'a Header) -> Option<Sample<'a>> {
        let attr = &header.events[self.event].attr;
        let mut sample = Sample::parse(Record::first(&self.record)?, attr, self.event)?;
        (sample.callchain, sample.marks) = (&self.chain, self.marks);
        Some(sample)
    }

    pub fn heap_bytes(&self) -> usize {
        self.record.len() + size_of_val(&*self.chain)
    }
}
