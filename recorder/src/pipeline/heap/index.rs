//! The first of the two readings of a file: finds out when each block ends.

use std::collections::VecDeque;

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::blocks::Blocks;
use crate::format::event_kind::EventKind;
use crate::format::heap::{GRACE_NS, HeapNote};
use crate::format::note::Note;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::{Header, Pid, Reader, Visitor};

/// Blocks are numbered in the order of their samples.
#[derive(Default)]
pub struct Index {
    /// When each block was freed or went with its process. `u64::MAX` if neither happened.
    pub(super) ends: Vec<u64>,
    /// The blocks that count as in use at the end, although their processes have ended.
    pub(super) in_grace: HashSet<usize>,
    pub(super) last_allocation: u64,
    /// The process and address of each block that is in use at the end. Any other block of the listing
    /// is from before the file. `None` if the file is a whole recording, and so has no such blocks.
    pub(super) in_use: Option<HashSet<(Pid, u64)>>,
    pub(super) resident: Vec<(u64, u64)>,
}

#[derive(Debug, thiserror::Error)]
#[error("the recording has no heap")]
struct NoHeap;

#[derive(Default)]
pub(super) struct Indexer {
    index: Index,
    blocks: Blocks<usize>,
    /// The processes that have ended lately, each with the time and its blocks.
    ended: VecDeque<(Pid, u64, HashMap<u64, usize>)>,
    since: Option<u64>,
}

impl Index {
    /// `None` if the recording has no event `heap`, which shows by its first sample.
    pub fn read(reader: Reader) -> Result<Option<Self>> {
        let events = &reader.header().events;
        if !events.is_empty() && events.of_kind(EventKind::Heap).is_none() {
            return Ok(None);
        }
        let mut indexer = Indexer::default();
        match reader.read(&mut indexer, |_| {}) {
            Ok((_, summary)) => Ok(Some(indexer.finish(summary.ledger.is_excerpt))),
            Err(error) if error.is::<NoHeap>() => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Indexer {
    pub fn finish(self, is_excerpt: bool) -> Index {
        let since = self.since.unwrap_or(u64::MAX);
        let in_grace = || self.ended.iter().filter(|it| it.1 >= since).map(|it| (it.0, &it.2));
        let in_use = self.blocks.processes().chain(in_grace());
        let in_use =
            in_use.flat_map(|(pid, blocks)| blocks.keys().map(move |&address| (pid, address)));
        Index {
            in_grace: in_grace().flat_map(|(_, blocks)| blocks.values().copied()).collect(),
            in_use: is_excerpt.then(|| in_use.collect()),
            ..self.index
        }
    }
}

impl Visitor for Indexer {
    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        let ends = &mut self.index.ends;
        if ends.is_empty() && header.events.of_kind(EventKind::Heap).is_none() {
            return Err(NoHeap.into());
        } else if sample.attr.event_kind() == EventKind::Alloc {
            if let Some(earlier) = self.blocks.insert(sample.pid, sample.addr, ends.len()) {
                ends[earlier] = sample.time;
            }
            ends.push(u64::MAX);
            self.index.last_allocation = sample.time;
        }
        Ok(())
    }

    fn record(&mut self, _: &Header, record: Record) -> Result<()> {
        let Some(Note::Heap(note)) = Note::parse(record) else { return Ok(()) };
        let Index { ends, resident, .. } = &mut self.index;
        match note {
            HeapNote::Freed { time, pid, address } => {
                self.blocks.remove(pid, address).into_iter().for_each(|block| ends[block] = time);
            }
            HeapNote::Released { time, pid, has_ended } => {
                let blocks = self.blocks.release(pid);
                blocks.values().for_each(|&block| ends[block] = time);
                while self
                    .ended
                    .pop_front_if(|it| it.1 < time.saturating_sub(2 * GRACE_NS))
                    .is_some()
                {}
                self.ended.extend(has_ended.then_some((pid, time, blocks)));
            }
            HeapNote::Resident { time, bytes } => resident.push((time, bytes)),
            HeapNote::Listing { since } => self.since = Some(since),
        }
        Ok(())
    }
}
