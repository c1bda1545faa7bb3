//! The events that write samples on the eBPF program's behalf.
//!
//! The kernel walks a sample's stack before it asks the filter. So the sampling event asks for no
//! stack, and the program passes the samples that it keeps to a `bpf-output` event that does.

use anyhow::{Context, Result};
use bytes::BytesMut;

use super::ebpf::KernelFilter;
use super::rings::Rings;
use super::sys::{EventFd, Subject};
use crate::format::attr::{Attr, Flags, SampleType, pmu, software};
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
    fn new(attr: &Attr) -> Option<Self> {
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
                    place
                        .into_iter()
                        .for_each(|place| sample.copy_within(source..source + 8, place));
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

/// Opens a relay on each of an event's rings. `wanted` is the layout that samples are to have.
pub fn open(
    event: usize,
    wanted: &Attr,
    rings: &mut Rings,
    filter: &mut KernelFilter,
) -> Result<Vec<EventFd>> {
    let repair = Repair::new(wanted);
    let attr = Attr {
        period_or_freq: 1,
        sample_type: wanted.sample_type
            | if repair.is_some() { SampleType::RAW } else { SampleType::empty() },
        flags: wanted.flags
            & (Flags::SAMPLE_ID_ALL | Flags::USE_CLOCKID | Flags::EXCLUDE_CALLCHAIN_USER),
        clock_id: wanted.clock_id,
        user_regs: wanted.user_regs,
        user_stack_bytes: wanted.user_stack_bytes,
        intr_regs: wanted.intr_regs,
        ..Attr::new(pmu::SOFTWARE, software::BPF_OUTPUT)
    };
    let mut relays = Vec::new();
    for watched in rings.samples.iter_mut().filter(|watched| watched.writers == [event]) {
        let opened = EventFd::open(&attr, Subject::Everyone, watched.ring.cpu, None);
        let relay = opened.and_then(|relay| relay.write_to(&watched.ring.owner).map(|()| relay));
        let relay = relay.context("cannot open a bpf-output event; run it with sudo")?;
        filter.set_relay(watched.ring.cpu, &relay)?;
        watched.repair = repair;
        relays.push(relay);
    }
    Ok(relays)
}
