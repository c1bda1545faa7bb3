//! Rewrites the samples that a relay wrote into the layout of the event that they belong to.

use bytes::BytesMut;

use crate::format::attr::{Attr, SampleType};
use crate::format::record::{HEADER_BYTES, Kind, Record};

/// The size of a relayed sample's raw data: a 32-bit size, the period, the data address, and
/// padding.
const RAW_BYTES: usize = 24;

/// Moves the period and the data address, which the relay does not know, from a sample's raw data
/// to their proper fields.
#[derive(Clone, Copy)]
pub struct Repair {
    /// The offsets of these fields in a record.
    addr: Option<usize>,
    period: Option<usize>,
    callchain: Option<usize>,
    /// Where the fields before the call chain end.
    fixed_end: usize,
    /// Whether labels follow the data address. They become the sample's last field.
    has_labels: bool,
}

/// `rest` starts with raw data that has labels before its padding. Leaves that data without them.
fn move_labels_to_end(rest: &mut [u8]) {
    let size = u32::from_le_bytes(rest.as_chunks().0[0]) as usize;
    let after_address = &mut rest[RAW_BYTES - 4..];
    let labels = (size + 4).saturating_sub(RAW_BYTES).min(after_address.len());
    after_address.rotate_left(labels);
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
            has_labels: attr.has_labels(),
        };
        attr.samples(T::ADDR | T::PERIOD | T::AUX).then_some(repair)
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
            let raw_start = self.fixed_end + 8 * depth;
            let has_raw = record.kind() == Kind::SAMPLE && raw_start + RAW_BYTES <= len;
            let raw = has_raw.then_some(raw_start);
            let (head, gap) = raw.map_or((len, 0), |raw| (raw, RAW_BYTES));
            if let Some(raw) = raw {
                let sample = &mut records[from..from + len];
                for (source, place) in [(raw + 4, self.period), (raw + 12, self.addr)] {
                    if let Some(place) = place {
                        sample.copy_within(source..source + 8, place);
                    }
                }
                if self.has_labels {
                    move_labels_to_end(&mut sample[raw..]);
                }
                sample[6..8].copy_from_slice(&((len - gap) as u16).to_le_bytes());
            }
            records.copy_within(from..from + head, to);
            records.copy_within(from + head + gap..from + len, to + head);
            from += len;
            to += len - gap;
        }
        records.truncate(to);
    }
}
