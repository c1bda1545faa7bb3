//! Reads what the kernel keeps of the labels of calls: the counts for each value, and the labels of a
//! call that is still going on.

use std::mem::offset_of;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{HashMap, MapData};
use recorder_common::labels::{List, ValueCounts, Workspace, value_slots};
use recorder_common::lengths::BUCKETS;
use zerocopy::{FromBytes, IntoBytes};

use crate::bpf::{map_array, take_map};
use crate::format::Pid;
use crate::format::labels::{Entry, Value};
use crate::perf::shared::SharedMemory;
use crate::plan::LabelPlan;

/// The calls so far of one subject that had one value of one label.
pub struct CountedValue {
    /// Tells it from all others.
    pub slot: usize,
    pub subject: usize,
    pub pid: Pid,
    /// It may be raw.
    pub entry: Vec<u8>,
    pub lengths: [[u64; 2]; BUCKETS],
}

pub struct CallValues {
    counts: SharedMemory,
    labels: usize,
    subjects: u32,
    of_threads: Mutex<HashMap<MapData, u64, [u8; size_of::<Workspace>()]>>,
}

impl CallValues {
    pub(super) fn new(ebpf: &mut Ebpf, plan: &LabelPlan) -> Result<Self> {
        let labels = plan.labels.len();
        let bytes = labels * value_slots::PER_LABEL as usize * size_of::<ValueCounts>();
        Ok(Self {
            counts: map_array(ebpf, "CALL_VALUES", bytes)?,
            labels,
            subjects: plan.subjects as u32,
            of_threads: Mutex::new(take_map(ebpf, "CALL_LABELS")?.try_into()?),
        })
    }

    fn read(&self, label: usize, index: u32) -> Option<CountedValue> {
        let slot = label * value_slots::PER_LABEL as usize + index as usize;
        let start = slot * size_of::<ValueCounts>();
        let word = |offset| self.counts.word(start + offset).load(Ordering::Acquire);
        let mut entry = Vec::new();
        let subject = if index < value_slots::HASHED {
            (word(offset_of!(ValueCounts, hash)) != 0).then_some(())?;
            let words: [u64; 127] = self.counts.load_words(start + offset_of!(ValueCounts, entry));
            Entry::all(words.as_bytes()).next()?.put(&mut entry);
            word(offset_of!(ValueCounts, subject)) as usize
        } else {
            let (value, first) = match index {
                ..value_slots::UNKNOWN => (Value::Other, value_slots::OTHER),
                _ => (Value::Unknown, value_slots::UNKNOWN),
            };
            value.put(label as u8, 0, &mut entry);
            (index - first < self.subjects).then_some((index - first) as usize)?
        };
        let pid = Pid(word(offset_of!(ValueCounts, pid)) as i32);
        let lengths = self.counts.load_words(start + offset_of!(ValueCounts, lengths));
        Some(CountedValue { slot, subject, pid, entry, lengths })
    }

    pub fn counted(&self) -> impl Iterator<Item = CountedValue> {
        (0..self.labels).flat_map(move |label| {
            (0..value_slots::USED).filter_map(move |index| self.read(label, index))
        })
    }

    /// The list of the call with this key in the table of calls. Empty if it is not known.
    pub fn of_open_call(&self, key: u64) -> Vec<u8> {
        let of_threads = self.of_threads.lock().unwrap_or_else(PoisonError::into_inner);
        let list = of_threads.get(&key, 0).ok().and_then(|bytes| {
            let is_current = bytes[offset_of!(Workspace, is_current)] != 0;
            List::read_from_bytes(&bytes[offset_of!(Workspace, list)..]).ok().filter(|_| is_current)
        });
        list.map_or(Vec::new(), |list| list.entries().into())
    }
}
