//! Puts records in time order, in bounded memory.
//!
//! A recording is a series of runs, each copied from one ring and already in order, so sorting is a
//! merge of the runs. A round mark (a FINISHED_ROUND record) says that every ring was drained. No
//! record after it is older than the newest record before the *previous* mark:
//!
//! ```text
//! cpu0 1 3 | cpu1 2 4 | mark | cpu0 3 6 | cpu1 5 | mark -> releases up to 4
//! ```
//!
//! When too many records are waiting in memory, further runs stay on disk until the merge reaches
//! them. They are read again from the recording, or from a temporary file if the recording is a
//! pipe, compressed or big-endian.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use super::record::Record;

/// Once a temporary file is larger than this, the next round starts a new one.
const SPILL_FILE_BYTES: u64 = 8 << 20;

/// Where the records of a run are.
pub enum Storage {
    Memory { block: Rc<Vec<u8>>, range: Range<usize> },
    Disk { file: Rc<File>, position: u64, len: usize },
}

impl Storage {
    fn load(self) -> io::Result<(Rc<Vec<u8>>, Range<usize>)> {
        match self {
            Self::Memory { block, range } => Ok((block, range)),
            Self::Disk { file, position, len } => {
                let mut block = vec![0; len];
                file.read_exact_at(&mut block, position)?;
                Ok((Rc::new(block), 0..len))
            }
        }
    }
}

struct Run {
    /// The time of the run's first undelivered record.
    time: u64,
    /// The run's serial number, so that records of equal time keep the order of the file.
    arrival: u64,
    storage: Storage,
}

impl Run {
    fn key(&self) -> (u64, u64) {
        (self.time, self.arrival)
    }
}

// Reversed, so that the heap's top is the oldest run.
impl Ord for Run {
    fn cmp(&self, other: &Self) -> Ordering {
        other.key().cmp(&self.key())
    }
}

impl PartialOrd for Run {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Run {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Run {}

#[derive(Default)]
pub struct Sorter {
    runs: BinaryHeap<Run>,
    arrivals: u64,
    newest: u64,
    newest_at_last_mark: u64,
    spill: Option<Spill>,
}

/// An unlinked temporary file, for runs that cannot be read again from the input.
struct Spill {
    file: Rc<File>,
    len: u64,
}

impl Sorter {
    /// Queues records whose times rise from `times.0` to `times.1`.
    pub fn push(&mut self, times: (u64, u64), storage: Storage) {
        self.arrivals += 1;
        self.newest = self.newest.max(times.1);
        self.runs.push(Run { time: times.0, arrival: self.arrivals, storage });
    }

    /// Writes records to the temporary file. Its space is reused once no run refers to it.
    pub fn spill(&mut self, records: &[u8]) -> io::Result<Storage> {
        let spill = match &mut self.spill {
            Some(spill) => spill,
            none => none.insert(Spill { file: Rc::new(tempfile::tempfile()?), len: 0 }),
        };
        if Rc::strong_count(&spill.file) == 1 {
            spill.len = 0;
        }
        let position = spill.len;
        spill.file.write_all_at(records, position)?;
        spill.len += records.len() as u64;
        Ok(Storage::Disk { file: Rc::clone(&spill.file), position, len: records.len() })
    }

    /// Notes a round mark, and returns the time up to which records can be released.
    pub fn end_round(&mut self) -> u64 {
        // The file is closed when its last run is delivered, at most two marks later.
        self.spill.take_if(|spill| spill.len > SPILL_FILE_BYTES);
        std::mem::replace(&mut self.newest_at_last_mark, self.newest)
    }

    /// Delivers, oldest first, every record whose time is at most `limit`.
    pub fn release<E: From<io::Error>>(
        &mut self,
        limit: u64,
        time_of: impl Fn(Record) -> Option<u64>,
        mut deliver: impl FnMut(Record) -> Result<(), E>,
    ) -> Result<(), E> {
        while let Some(mut run) = self.pop_due(limit) {
            let (block, range) = run.storage.load()?;
            // Deliver from this run, without touching the heap, until another run is older.
            let next_oldest = self.runs.peek().map_or((u64::MAX, u64::MAX), Run::key);
            let end = next_oldest.min((limit, u64::MAX));
            let mut rest = &block[range.clone()];
            while let Some(record) = Record::first(rest) {
                run.time = time_of(record).unwrap_or(run.time);
                if (run.time, run.arrival) > end {
                    break;
                }
                deliver(record)?;
                rest = &rest[record.bytes().len()..];
            }
            if Record::first(rest).is_some() {
                let range = range.end - rest.len()..range.end;
                self.runs.push(Run { storage: Storage::Memory { block, range }, ..run });
            }
        }
        Ok(())
    }

    fn pop_due(&mut self, limit: u64) -> Option<Run> {
        self.runs.peek_mut().filter(|run| run.time <= limit).map(PeekMut::pop)
    }
}

#[cfg(test)]
mod tests {
    use bytes::{BufMut, BytesMut};

    use super::*;
    use crate::format::record::{Kind, put_record};

    fn records(times: &[u64], padding: usize) -> Vec<u8> {
        let mut out = BytesMut::new();
        for &time in times {
            put_record(&mut out, Kind::SAMPLE, 0, |out| {
                out.put_u64_le(time);
                out.put_bytes(0, padding);
            });
        }
        out.into()
    }

    fn release(sorter: &mut Sorter, limit: u64, into: &mut Vec<u64>) {
        let deliver = |record: Record| {
            into.extend(record.word(0));
            Ok::<_, io::Error>(())
        };
        sorter.release(limit, |record| record.word(0), deliver).unwrap();
    }

    #[test]
    fn records_of_rings_drained_in_turn_are_all_delivered_in_order() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut sorter = Sorter::default();
            let mut rings = vec![Vec::new(); rng.usize(1..6)];
            let mut now = 1;
            let mut written = Vec::new();
            let mut delivered = Vec::new();
            for _round in 0..20 {
                for drained in 0..rings.len() {
                    // Every ring goes on filling while one is drained.
                    for _ in 0..rng.usize(..8) {
                        now += rng.u64(..3);
                        let ring = rng.usize(..rings.len());
                        rings[ring].push(now);
                    }
                    let times = std::mem::take(&mut rings[drained]);
                    let (Some(&first), Some(&last)) = (times.first(), times.last()) else {
                        continue;
                    };
                    let bytes = records(&times, 0);
                    let storage = if rng.bool() {
                        sorter.spill(&bytes).unwrap()
                    } else {
                        Storage::Memory { range: 0..bytes.len(), block: Rc::new(bytes) }
                    };
                    sorter.push((first, last), storage);
                    written.extend(times);
                }
                let limit = sorter.end_round();
                release(&mut sorter, limit, &mut delivered);
            }
            release(&mut sorter, u64::MAX, &mut delivered);
            written.sort_unstable();
            assert_eq!(delivered, written, "seed {seed}");
        }
    }

    #[test]
    fn temporary_files_do_not_grow_with_the_stream() {
        let mut sorter = Sorter::default();
        let mut delivered = Vec::new();
        for round in 1..=40 {
            let storage = sorter.spill(&records(&[round; 32], 32 << 10)).unwrap();
            let Storage::Disk { file, .. } = &storage else { unreachable!() };
            assert!(file.metadata().unwrap().len() < 2 * SPILL_FILE_BYTES);
            sorter.push((round, round), storage);
            let limit = sorter.end_round();
            release(&mut sorter, limit, &mut delivered);
        }
        assert_eq!(delivered.len(), 39 * 32);
    }
}
