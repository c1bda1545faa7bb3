//! Puts records in time order, in bounded memory.
//!
//! A recording is a series of runs, each copied from one ring and already in order. Ordering is a
//! merge of the runs. A round mark says that every ring was drained, so nothing still to come is
//! older than the newest record before the *previous* mark:
//!
//! ```text
//! cpu0 1 3 | cpu1 2 4 | mark | cpu0 3 6 | cpu1 5 | mark -> releases up to 4
//! ```
//!
//! When too much is waiting, a run stays on disk until the merge reaches it.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use super::record::Record;

/// A larger temporary file takes no further rounds.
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
    /// The time of the first record left.
    time: u64,
    /// Records of equal time keep the order of the file.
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

/// A nameless file for runs that have no place on disk, such as those of a pipe.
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
        // A file goes with its last run, two marks later at most.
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
            // The run goes on, without touching the heap, until another one is older.
            let rival = self.runs.peek().map_or((u64::MAX, u64::MAX), Run::key);
            let end = rival.min((limit, u64::MAX));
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
    fn rings_that_are_drained_in_turn_come_out_whole_and_in_order() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut sorter, mut rings) = (Sorter::default(), vec![Vec::new(); rng.usize(1..6)]);
            let (mut now, mut written, mut delivered) = (1, Vec::new(), Vec::new());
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
                    let storage = match rng.bool() {
                        true => sorter.spill(&bytes).unwrap(),
                        false => Storage::Memory { range: 0..bytes.len(), block: Rc::new(bytes) },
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
        let (mut sorter, mut delivered) = (Sorter::default(), Vec::new());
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
