//! Rewrites the samples that a relay wrote into the layout of the event that they belong to.

use bytes::BytesMut;

use crate::format::attr::{Attr, SampleType};
use crate::format::event_kind::EventKind;
use crate::format::record::{HEADER_BYTES, Kind, Record};
use crate::format::sample::Sample;
use recorder_common::allocations::Allocation;
use zerocopy::FromBytes;

/// The raw data of a relayed sample is between a 32-bit size and as much padding.
const RAW_FRAMING_BYTES: usize = 8;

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
    /// The size of the raw data without any labels, which follow it and become the sample's last field.
    raw_bytes: usize,
    attr: Attr,
}

/// `rest` starts with raw data that has labels before its padding. Leaves that data without them.
fn move_labels_to_end(rest: &mut [u8], raw_bytes: usize) {
    let size = u32::from_le_bytes(rest.as_chunks().0[0]) as usize;
    let after_address = &mut rest[raw_bytes - 4..];
    let labels = (size + 4).saturating_sub(raw_bytes).min(after_address.len());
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
            raw_bytes: RAW_FRAMING_BYTES
                + match attr.event_kind() {
                    EventKind::Alloc => size_of::<Allocation>(),
                    _ => 16,
                },
            attr: *attr,
        };
        attr.samples(T::ADDR | T::PERIOD | T::AUX).then_some(repair)
    }

    /// Gives an allocation's sample the block's size as its weight, and the caller as its ip.
    fn describe_block(&self, sample: &mut [u8], allocation: Allocation) {
        let parsed = Record::first(sample).and_then(|record| Sample::parse(record, &self.attr, 0));
        if let Some(weight) = parsed.and_then(|it| it.weight_offset()) {
            sample[weight..][..8].copy_from_slice(&allocation.size.to_le_bytes());
        }
        sample[HEADER_BYTES + 8..][..8].copy_from_slice(&allocation.caller.to_le_bytes());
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
            let has_raw = record.kind() == Kind::SAMPLE && raw_start + self.raw_bytes <= len;
            let raw = has_raw.then_some(raw_start);
            let (head, gap) = raw.map_or((len, 0), |raw| (raw, self.raw_bytes));
            let mut allocation = None;
            if let Some(raw) = raw {
                let sample = &mut records[from..from + len];
                if self.attr.event_kind() == EventKind::Alloc {
                    allocation =
                        Allocation::read_from_prefix(&sample[raw + 4..]).ok().map(|it| it.0);
                }
                for (source, place) in [(raw + 4, self.period), (raw + 12, self.addr)] {
                    if let Some(place) = place {
                        sample.copy_within(source..source + 8, place);
                    }
                }
                if self.attr.has_labels() {
                    move_labels_to_end(&mut sample[raw..], self.raw_bytes);
                }
                sample[6..8].copy_from_slice(&((len - gap) as u16).to_le_bytes());
            }
            records.copy_within(from..from + head, to);
            records.copy_within(from + head + gap..from + len, to + head);
            if let Some(allocation) = allocation {
                self.describe_block(&mut records[to..to + len - gap], allocation);
            }
            from += len;
            to += len - gap;
        }
        records.truncate(to);
    }
}
