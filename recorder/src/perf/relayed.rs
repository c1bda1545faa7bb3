//! Gives the samples that a relay wrote the layout of their own event.

use bytes::BytesMut;

use crate::format::attr::{Attr, SampleType};
use crate::format::record::{HEADER_BYTES, Kind, Record};

/// A 32-bit size, the period, the data address, and padding.
const RAW_BYTES: usize = 24;

/// Moves the fields that the relay knows nothing of from its raw data to their places.
#[derive(Clone, Copy)]
pub struct Repair {
    /// Offsets in a record.
    addr: Option<usize>,
    period: Option<usize>,
    callchain: Option<usize>,
    fixed_end: usize,
}

impl Repair {
    /// `None` if the relay's samples need no repair.
    pub fn new(attr: &Attr) -> Option<Self> {
        use SampleType as T;
        let order =
            [T::IDENTIFIER, T::IP, T::TID, T::TIME, T::ADDR, T::CPU, T::PERIOD, T::CALLCHAIN];
        let start_of = |field| {
            HEADER_BYTES
                + 8 * order
                    .iter()
                    .take_while(|&&other| other != field)
                    .filter(|&&other| attr.samples(other))
                    .count()
        };
        let offset = |field| attr.samples(field).then(|| start_of(field));
        let repair = Self {
            addr: offset(T::ADDR),
            period: offset(T::PERIOD),
            callchain: offset(T::CALLCHAIN),
            fixed_end: start_of(T::CALLCHAIN),
        };
        attr.samples(T::ADDR | T::PERIOD).then_some(repair)
    }

    /// Repairs the samples from `start` on, and closes the gaps that their raw data leaves.
    pub fn apply(&self, records: &mut BytesMut, start: usize) {
        let (mut from, mut to) = (start, start);
        while let Some(record) = Record::first(&records[from..]) {
            let len = record.bytes().len();
            let depth = self
                .callchain
                .and_then(|offset| record.word(offset / 8 - 1))
                .map_or(0, |depth| 1 + depth as usize);
            let raw = Some(self.fixed_end + 8 * depth)
                .filter(|raw| record.kind() == Kind::SAMPLE && raw + RAW_BYTES <= len);
            let (head, gap) = raw.map_or((len, 0), |raw| (raw, RAW_BYTES));
            if let Some(raw) = raw {
                let sample = &mut records[from..from + len];
                for (source, place) in [(raw + 4, self.period), (raw + 12, self.addr)] {
                    if let Some(place) = place {
                        sample.copy_within(source..source + 8, place);
                    }
                }
                sample[6..8].copy_from_slice(&((len - gap) as u16).to_le_bytes());
            }
            records.copy_within(from..from + head, to);
            records.copy_within(from + head + gap..from + len, to + head);
            (from, to) = (from + len, to + len - gap);
        }
        records.truncate(to);
    }
}
