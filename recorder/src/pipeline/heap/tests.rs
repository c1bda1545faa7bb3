//! Follows random histories as a recording does, reads the result back, and compares it with a model.

use std::collections::BTreeSet;

use anyhow::Result;
use bytes::{BufMut, BytesMut};

use super::index::Indexer;
use super::*;
use crate::format::attr::{Attr, Flags, SampleType as T};
use crate::format::events::Event;
use crate::format::heap::{HeapFigure, HeapNote};
use crate::format::ledger::Ledger;
use crate::format::note::Note;
use crate::format::record::{Kind, Mode, Record, put_record};
use crate::format::sample::Sample;
use crate::format::{Header, LiveStream, Pid, Visitor};
use crate::machine::Machine;
use crate::pipeline::{Config, Consumer, Pipeline, Selection};
use crate::symbols::SymbolSources;
use crate::synthetic::{FIRST_PID, Script};

const HEAP: usize = 1;

/// Keeps what it is given as a file's records. A block is known by its weight, which is unique.
#[derive(Default)]
struct Kept {
    records: BytesMut,
    heap: BTreeSet<u64>,
}

impl Consumer for Kept {
    fn sample(&mut self, _: &Header, _: &mut Machine, sample: &Sample) -> Result<()> {
        assert!(sample.event != HEAP || self.heap.insert(sample.period), "a block came twice");
        sample.put_record(&mut self.records);
        Ok(())
    }

    fn record(&mut self, _: &Header, _: &mut Machine, record: Record) -> Result<()> {
        self.records.extend_from_slice(record.bytes());
        Ok(())
    }
}

struct Block {
    pid: i32,
    address: u64,
    bytes: u64,
    start: u64,
    end: u64,
}

/// Three processes allocate and free at the same few addresses, and now and then start another program.
fn history(seed: u64) -> (Script, Vec<Block>) {
    let (mut random, mut script) = (fastrand::Rng::with_seed(seed), Script::default());
    let sample_type = T::IDENTIFIER | T::IP | T::TID | T::TIME | T::ADDR | T::PERIOD | T::WEIGHT;
    let alloc = Attr { sample_type, flags: Flags::SAMPLE_ID_ALL, ..Attr::of_allocations() };
    script.header.events = Default::default();
    for (attr, id) in [(alloc, 1), (Attr::of_heap(&alloc), 2)] {
        script.header.events.push(Event::unnamed(attr, vec![id])).unwrap();
    }
    let mut blocks = Vec::<Block>::new();
    for time in 2..300 {
        let (pid, address, action) =
            (FIRST_PID + random.i32(0..3), random.u64(1..20), random.u8(..50));
        let is_ended = |it: &&mut Block| it.pid == pid && (action == 0 || it.address == address);
        blocks.iter_mut().filter(is_ended).for_each(|it| it.end = it.end.min(time));
        match action {
            0 => _ = script.at(time).rename(pid, "next", true),
            1..20 => {
                Note::Heap(HeapNote::Freed { time, pid: Pid(pid), address }).put(&mut script.out);
            }
            _ => {
                let (task, bytes) = (pid as u64 * 0x1_0000_0001, 1000 + time);
                put_record(&mut script.out, Kind::SAMPLE, Mode::User as u16, |out| {
                    [1, 0, task, time, address, bytes, 1]
                        .into_iter()
                        .for_each(|it| out.put_u64_le(it));
                });
                blocks.push(Block { pid, address, bytes, start: time, end: u64::MAX });
            }
        }
    }
    (script, blocks)
}

fn feed(header: &Header, records: &[u8], to: &mut impl Visitor) -> Ledger {
    let mut stream = LiveStream::new(header.clone());
    stream.feed(records, to).unwrap();
    stream.release(u64::MAX, to).unwrap();
    stream.ledger().clone()
}

fn pipeline(heap: HeapStage, selection: Option<Selection>) -> Pipeline<Kept> {
    let config = Config { selection, heap, ..Config::default() };
    Pipeline::new(Machine::recorded(SymbolSources::default()), config, Kept::default())
}

/// The file that a recording writes, with its listing and its figures.
fn follow(script: &Script, follower: Follower) -> Kept {
    let mut pipeline = pipeline(HeapStage::Follow(Box::new(follower)), None);
    feed(&script.header, &script.out, &mut pipeline);
    let Pipeline { heap: HeapStage::Follow(mut follower), mut machine, mut consumer, .. } =
        pipeline
    else {
        unreachable!()
    };
    follower.list(true, &script.header, &mut machine, &mut consumer).unwrap();
    follower.put_figures(&mut consumer.records);
    consumer
}

fn replay(header: &Header, file: &[u8], selection: Option<Selection>) -> (BTreeSet<u64>, Ledger) {
    let mut indexer = Indexer::default();
    feed(header, file, &mut indexer);
    let replay = Replay::new(indexer.finish(false), selection.as_ref());
    let mut pipeline = pipeline(HeapStage::Replay(Box::new(replay)), selection);
    let mut ledger = feed(header, file, &mut pipeline);
    pipeline.conclude_quietly(header, &mut ledger).unwrap();
    (pipeline.consumer.heap, ledger)
}

fn in_use(blocks: &[Block], from: u64, to: u64) -> BTreeSet<u64> {
    let is_it = |it: &&Block| (from..=to).contains(&it.start) && it.end > to;
    blocks.iter().filter(is_it).map(|it| it.bytes).collect()
}

#[test]
fn the_listing_and_any_range_of_time_have_the_blocks_in_use() {
    for seed in 0..20 {
        let (script, blocks) = history(seed);
        let file = follow(&script, Follower::new(&script.header).unwrap());
        let (whole, ledger) = replay(&script.header, &file.records, None);
        assert_eq!([&file.heap, &whole], [&in_use(&blocks, 0, 300); 2], "seed {seed}");
        let gone = ledger.heap[HeapFigure::Freed] + ledger.heap[HeapFigure::Released];
        assert_eq!(ledger.tally(HEAP).kept + gone, blocks.len() as u64, "seed {seed}");
        let peak = (0..300).map(|time| in_use(&blocks, 0, time).iter().sum()).max();
        assert_eq!(ledger.heap_history.map(|it| it.peak_bytes), peak, "seed {seed}");
        for (from, to) in [(0, 100), (100, 200), (250, 400)] {
            let selection = Some(Selection::new(vec![from..=to], None));
            let (found, _) = replay(&script.header, &file.records, selection);
            assert_eq!(found, in_use(&blocks, from, to), "seed {seed}, {from} to {to}");
        }
    }
}

#[test]
fn blocks_that_there_is_no_room_for_are_counted_and_are_no_leaks() {
    let (script, blocks) = history(1);
    let file = follow(&script, Follower::new(&script.header).unwrap().with_max_memory(2000));
    let (whole, ledger) = replay(&script.header, &file.records, None);
    let truth = in_use(&blocks, 0, 300);
    assert!(whole == file.heap && whole.is_subset(&truth) && whole.len() < truth.len());
    let gone =
        [HeapFigure::Freed, HeapFigure::Released, HeapFigure::Unfollowed].map(|it| ledger.heap[it]);
    assert_eq!(whole.len() as u64 + gone.iter().sum::<u64>(), blocks.len() as u64);
}
