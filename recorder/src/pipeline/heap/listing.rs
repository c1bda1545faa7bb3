//! Stores a sample of `alloc`, and turns it into one of `heap` for a listing.

use std::hash::BuildHasher;

use anyhow::Result;
use bytes::BytesMut;
use foldhash::fast::FixedState;

use crate::format::attr::{Attr, SampleType};
use crate::format::note::Cut;
use crate::format::record::{HEADER_BYTES, Mode, Record};
use crate::format::sample::{Sample, marker};
use crate::format::side_band::{Comm, Encoder};
use crate::format::{Header, Pid, Tid};
use crate::machine::{Machine, ThreadView};
use crate::pipeline::Consumer;

/// The offsets of the fields that every sample starts with.
const ID: usize = HEADER_BYTES;
const IP: usize = HEADER_BYTES + 8;
const TID: usize = HEADER_BYTES + 20;
const TIME: usize = HEADER_BYTES + 24;

pub struct Block {
    /// Its sample, as the file has it.
    record: Box<[u8]>,
    tid: Tid,
    thread_name: Box<[u8]>,
    time: u64,
    pub bytes: u64,
    /// See [`checksum_of_code`].
    code: u64,
}

fn parse<'a>(record: &'a [u8], attr: &'a Attr, event: usize) -> Option<Sample<'a>> {
    Sample::parse(Record::first(record)?, attr, event)
}

/// Tells whether a sample's addresses still mean the same code, which they do not once another library
/// has taken the place of one that was unloaded.
fn checksum_of_code(record: &[u8], attr: &Attr, thread: &ThreadView) -> u64 {
    let Some(sample) = parse(record, attr, 0) else { return 0 };
    let addresses = sample.frames().chain([(Mode::User, sample.ip)]);
    let places = addresses.map(|(mode, address)| thread.locate(mode, address));
    places.fold(0, |sum, place| FixedState::default().hash_one((sum, place)))
}

impl Block {
    /// `layout` is the attr of `heap` in the file.
    pub fn new(sample: &Sample, layout: &Attr, thread: &ThreadView) -> Self {
        let mut record = BytesMut::new();
        match layout.samples(SampleType::CALLCHAIN) {
            true => sample.put(layout, &mut record),
            false => sample.put_record(&mut record),
        }
        Self {
            code: checksum_of_code(&record, layout, thread),
            record: record[..].into(),
            tid: sample.tid,
            thread_name: thread.machine.comm(thread.comm).into(),
            time: sample.time,
            bytes: sample.period,
        }
    }

    /// Including its share of a hash table.
    pub fn memory(&self) -> usize {
        2 * size_of::<Self>() + self.record.len() + self.thread_name.len()
    }
}

pub fn pass_on(
    records: &[u8],
    header: &Header,
    machine: &mut Machine,
    to: &mut impl Consumer,
) -> Result<()> {
    Record::all(records).try_for_each(|record| to.record(header, machine, record))
}

pub struct Listing<'a> {
    pub header: &'a Header,
    /// The index of `heap`, and its attr in the file.
    pub event: usize,
    pub attr: &'a Attr,
    /// For the end of a file, the time of all records.
    pub time: Option<u64>,
}

impl Listing<'_> {
    /// perf forgets a thread as it ends, so the end of a file describes it again.
    fn describe(
        &self,
        machine: &mut Machine,
        to: &mut impl Consumer,
        put: impl FnOnce(&Machine, &mut Encoder),
    ) -> Result<()> {
        let Some(time) = self.time else { return Ok(()) };
        let (event, mut out) = (&self.header.events[0], BytesMut::new());
        put(
            machine,
            &mut Encoder { out: &mut out, attr: &event.attr, trailer: event.trailer(time) },
        );
        pass_on(&out, self.header, machine, to)
    }

    pub fn add_process(
        &self,
        pid: Pid,
        mut blocks: Vec<&Block>,
        has_ended: bool,
        machine: &mut Machine,
        to: &mut impl Consumer,
    ) -> Result<()> {
        if has_ended {
            self.describe(machine, to, |machine, encoder| machine.put_mappings(pid, encoder))?;
        }
        blocks.sort_by_key(|block| (block.tid, block.time));
        let same_thread =
            |a: &&Block, b: &&Block| (a.tid, &a.thread_name) == (b.tid, &b.thread_name);
        for blocks in blocks.chunk_by(same_thread) {
            let Block { tid, thread_name: ref name, .. } = *blocks[0];
            let tid = if machine.is_reused(pid, tid) { pid.main_thread() } else { tid };
            self.describe(machine, to, |_, encoder| {
                encoder.comm(&Comm { pid, tid, name, exec: false });
            })?;
            blocks.iter().try_for_each(|block| self.add_block(block, pid, tid, machine, to))?;
        }
        Ok(())
    }

    fn add_block(
        &self,
        block: &Block,
        pid: Pid,
        tid: Tid,
        machine: &mut Machine,
        to: &mut impl Consumer,
    ) -> Result<()> {
        let mut record = block.record.to_vec();
        let thread =
            machine.view(pid, if machine.knows_thread(tid) { tid } else { pid.main_thread() });
        let has_same_code = checksum_of_code(&record, self.attr, &thread) == block.code;
        let mut set =
            |offset: usize, bytes: &[u8]| record[offset..][..bytes.len()].copy_from_slice(bytes);
        set(ID, &self.header.events[self.event].trailer(0).id.to_le_bytes());
        set(TID, &tid.0.to_le_bytes());
        set(TIME, &self.time.unwrap_or(block.time).to_le_bytes());
        if !has_same_code {
            set(IP, &[0; 8]);
        }
        let Some(mut sample) = parse(&record, self.attr, self.event) else { return Ok(()) };
        let no_frames = [marker::USER.into(); 2];
        if !has_same_code {
            sample = sample.with_callchain(&no_frames);
            sample.marks.cut = Some(Cut::NoBinary);
        }
        to.sample(self.header, machine, &sample)
    }
}
