//! Follows the heap during a recording: keeps each sample of `alloc` until its block is gone, lets only
//! the frees of those blocks into the file, and writes the listing.

use std::collections::VecDeque;

use anyhow::Result;
use bytes::BytesMut;
use foldhash::HashMap;

use super::blocks::Blocks;
use super::listing::{Block, Listing, pass_on};
use super::teardown::Teardown;
use crate::format::attr::Attr;
use crate::format::event_kind::EventKind;
use crate::format::heap::{GRACE_BYTES, GRACE_NS, HeapFigure, HeapFigures, HeapNote};
use crate::format::ledger::Ledger;
use crate::format::note::Marks;
use crate::format::note::Note;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::side_band::{Comm, SideBand};
use crate::format::{Header, Pid};
use crate::machine::Machine;
use crate::pipeline::Consumer;

/// The most memory that the samples of blocks take. At the default interval, that is some hundreds of
/// GiB of heap.
const MAX_BYTES: usize = 256 << 20;
/// How often processes are checked for having ended without an EXIT record.
const CHECK_INTERVAL_NS: u64 = 1_000_000_000;

struct EndedProcess {
    pid: Pid,
    time: u64,
    /// The value of [`Follower::allocated`] then.
    allocated: u64,
    blocks: HashMap<u64, Block>,
}

pub struct Follower {
    /// The index of `heap`, and its attr in the file.
    event: usize,
    attr: Attr,
    blocks: Blocks<Block>,
    /// Those that ended lately, oldest first. See [`GRACE_NS`].
    ended: VecDeque<EndedProcess>,
    /// See [`HeapNote::Listing`].
    since: u64,
    /// The bytes of all samples so far, and of those in `blocks` and `ended`.
    allocated: u64,
    in_use: u64,
    teardown: Teardown,
    memory: usize,
    max_memory: usize,
    /// The changes that are not in the ledger yet.
    figures: HeapFigures,
    /// The latest time of a record.
    now: u64,
    last_check: u64,
}

fn note(
    note: HeapNote,
    header: &Header,
    machine: &mut Machine,
    to: &mut impl Consumer,
) -> Result<()> {
    let mut out = BytesMut::new();
    Note::Heap(note).put(&mut out);
    pass_on(&out, header, machine, to)
}

impl Follower {
    /// `header` is that of the file. `None` if it has no event `heap`.
    pub fn new(header: &Header) -> Option<Self> {
        let event = header.events.of_kind(EventKind::Heap)?;
        Some(Self {
            event,
            attr: header.events[event].attr,
            blocks: Blocks::default(),
            ended: VecDeque::new(),
            since: u64::MAX,
            allocated: 0,
            in_use: 0,
            teardown: Teardown::default(),
            memory: 0,
            max_memory: MAX_BYTES,
            figures: HeapFigures::default(),
            now: 0,
            last_check: 0,
        })
    }

    #[cfg(test)]
    pub fn with_max_memory(self, max_memory: usize) -> Self {
        Self { max_memory, ..self }
    }

    /// Takes a sample of `alloc` that has been kept.
    pub fn add(
        &mut self,
        header: &Header,
        machine: &mut Machine,
        sample: &Sample,
        to: &mut impl Consumer,
    ) -> Result<()> {
        let &Sample { pid, time, addr: address, period: bytes, .. } = sample;
        self.now = self.now.max(time);
        self.allocated = self.allocated.wrapping_add(bytes);
        let allocated = self.allocated;
        self.forget_ended(|process| allocated.wrapping_sub(process.allocated) > GRACE_BYTES);
        let block = Block::new(sample, &self.attr, &machine.view(pid, sample.tid));
        self.free(pid, address);
        if self.memory + block.memory() > self.max_memory {
            self.figures.add(HeapFigure::Unfollowed, 1);
            self.figures.add(HeapFigure::UnfollowedBytes, bytes);
            // Its real free will not reach the file, where it must not look like a leak.
            return note(HeapNote::Freed { time, pid, address }, header, machine, to);
        }
        self.memory += block.memory();
        self.blocks.insert(pid, address, block);
        self.in_use = self.in_use.wrapping_add(bytes);
        self.teardown.note(self.allocated, self.in_use, time);
        Ok(())
    }

    fn discount(&mut self, block: &Block) {
        self.memory -= block.memory();
        self.in_use = self.in_use.wrapping_sub(block.bytes);
    }

    /// Returns whether there was such a block.
    fn free(&mut self, pid: Pid, address: u64) -> bool {
        let Some(block) = self.blocks.remove(pid, address) else { return false };
        self.discount(&block);
        self.figures.add(HeapFigure::Freed, 1);
        true
    }

    /// Takes a record that the machine has applied, and passes it on if the file needs it.
    pub fn record(
        &mut self,
        header: &Header,
        machine: &mut Machine,
        record: Record,
        to: &mut impl Consumer,
    ) -> Result<()> {
        self.now = self.now.max(header.events.time_of(record).unwrap_or(0));
        match Note::parse(record) {
            Some(Note::Heap(HeapNote::Freed { pid, address, .. })) if !self.free(pid, address) => {
                return Ok(());
            }
            Some(Note::Heap(HeapNote::Listing { since })) => {
                self.since = since;
                return Ok(());
            }
            _ => to.record(header, machine, record)?,
        }
        match SideBand::parse(record) {
            Some(SideBand::Comm(Comm { pid, exec: true, .. })) => {
                self.release(pid, false, header, machine, to)
            }
            // The pid's earlier process has ended unseen.
            Some(SideBand::Fork(task)) if task.pid != task.parent_pid && !task.synthesized => {
                self.release(task.pid, false, header, machine, to)
            }
            Some(SideBand::Exit(task))
                if self.blocks.has_process(task.pid) && machine.has_ended(task.pid) =>
            {
                self.release(task.pid, true, header, machine, to)
            }
            _ => Ok(()),
        }
    }

    fn release(
        &mut self,
        pid: Pid,
        has_ended: bool,
        header: &Header,
        machine: &mut Machine,
        to: &mut impl Consumer,
    ) -> Result<()> {
        let blocks = self.blocks.release(pid);
        let process = EndedProcess { pid, time: self.now, allocated: self.allocated, blocks };
        if process.blocks.is_empty() {
            return Ok(());
        } else if has_ended {
            self.ended.push_back(process);
        } else {
            self.count_as_released(process);
        }
        note(HeapNote::Released { time: self.now, pid, has_ended }, header, machine, to)
    }

    fn count_as_released(&mut self, process: EndedProcess) {
        for block in process.blocks.into_values() {
            self.discount(&block);
            self.figures.add(HeapFigure::Released, 1);
            self.figures.add(HeapFigure::ReleasedBytes, block.bytes);
        }
    }

    fn forget_ended(&mut self, is_too_early: impl Fn(&EndedProcess) -> bool) {
        while let Some(process) = self.ended.pop_front_if(|process| is_too_early(process)) {
            self.count_as_released(process);
        }
    }

    /// Called when all records before `time` have come.
    pub fn advance_to(
        &mut self,
        time: u64,
        header: &Header,
        machine: &mut Machine,
        to: &mut impl Consumer,
    ) -> Result<()> {
        self.now = self.now.max(time);
        let since = time.saturating_sub(GRACE_NS).min(self.since);
        self.forget_ended(|process| process.time < since);
        if self.now - self.last_check < CHECK_INTERVAL_NS {
            return Ok(());
        }
        self.last_check = self.now;
        let pids = self.blocks.processes().map(|(pid, _)| pid);
        for pid in Vec::from_iter(pids.filter(|&pid| machine.has_ended(pid))) {
            self.release(pid, true, header, machine, to)?;
        }
        Ok(())
    }

    /// Writes the changes in the ledger's figures.
    pub fn put_figures(&mut self, out: &mut BytesMut) {
        std::mem::take(&mut self.figures).put(out);
    }

    /// For a view, whose ledger sees no record that the pipeline makes.
    pub fn count_in(&self, ledger: &mut Ledger) {
        ledger.forget_kept(self.event);
        for block in self.blocks.processes().flat_map(|(_, blocks)| blocks.values()) {
            ledger.keep(self.event, 1, block.bytes, Marks::default());
        }
        ledger.heap.take_over(&self.figures);
    }

    /// Gives `to` a listing. For the end of a file, its samples come after all other records, and what
    /// has ended is described again for them. Otherwise they have the times of their allocations.
    pub fn list(
        &mut self,
        ends_file: bool,
        header: &Header,
        machine: &mut Machine,
        to: &mut impl Consumer,
    ) -> Result<()> {
        let since = self.since;
        self.forget_ended(|process| process.time < since);
        if since != u64::MAX {
            let mut figures = BytesMut::new();
            self.teardown.figures(self.in_use).put(&mut figures);
            pass_on(&figures, header, machine, to)?;
        }
        let since = self.ended.front().map_or(u64::MAX, |process| process.time);
        note(HeapNote::Listing { since }, header, machine, to)?;
        let running = self.blocks.processes().map(|(pid, blocks)| (pid, blocks, false));
        let ended = self.ended.iter().map(|process| (process.pid, &process.blocks, true));
        let mut processes = Vec::from_iter(running.chain(ended));
        processes.sort_by_key(|&(pid, ..)| pid);
        let time = ends_file.then_some(self.now + 1);
        let listing = Listing { header, event: self.event, attr: &self.attr, time };
        for (pid, blocks, has_ended) in processes {
            listing.add_process(pid, blocks.values().collect(), has_ended, machine, to)?;
        }
        Ok(())
    }
}
