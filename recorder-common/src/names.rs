//! The tables from which the kernel learns the facts about a name: of a thread, or of the code at
//! an address. Userspace writes them, the eBPF program reads them, and both see an array of words.
//!
//! A list is written first and then published by a single word, and is never changed while it is
//! published. Whatever is missing or stale is unknown, which leaves the sample to userspace.

use crate::field::Facts;
use crate::program::exceeds;

/// A run of equally sized entries in the array.
#[derive(Clone, Copy)]
pub struct Region {
    start: u32,
    entry_words: u32,
    pub entries: u32,
}

impl Region {
    const fn then(self, entry_words: u32, entries: u32) -> Self {
        Self { start: self.start + self.entry_words * self.entries, entry_words, entries }
    }

    /// The index of one word of an entry.
    #[inline(always)]
    pub const fn word(self, entry: u32, word: u32) -> u32 {
        self.start + entry * self.entry_words + word
    }
}

const GLOBALS: Region = Region { start: 0, entry_words: 8, entries: 1 };
/// The time before which every side-band record has been taken into account.
pub const VALID_THROUGH: u32 = GLOBALS.word(0, 0);
/// The [`List`] of the kernel's mappings.
pub const KERNEL_MAPPINGS: u32 = GLOBALS.word(0, 1);
/// By pid, modulo the size: when it last mapped code, and the [`List`] of its mappings.
pub const PROCESSES: Region = GLOBALS.then(2, 1 << 13);
/// A hash table: 16 bytes of name, and a class.
pub const COMMS: Region = PROCESSES.then(3, 1 << 12);
/// Sorted lists: a start address, what to subtract to get an offset, and an entry of [`DSOS`].
pub const MAPPINGS: Region = COMMS.then(3, 1 << 14);
/// The [`List`] of each binary's ranges.
pub const DSOS: Region = MAPPINGS.then(1, 1 << 12);
/// Sorted lists: a start offset above [`CLASS_BITS`] bits of class.
pub const RANGES: Region = DSOS.then(1, 1 << 16);
/// The [`Facts`] of each class. Class 0 is unknown.
pub const CLASSES: Region = RANGES.then(4, 1 << 11);
pub const WORDS: u32 = CLASSES.then(0, 0).start;

pub const CLASS_BITS: u32 = 16;
pub const COMM_PROBES: u32 = 4;
/// The longest list of one process, as a power of two.
pub const MAPPING_LEVELS: u32 = 11;
const RANGE_LEVELS: u32 = 16;

/// Some entries of a region, and the pid that they are for. The empty list is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct List(pub u64);

impl List {
    pub const UNKNOWN: Self = Self(0);

    pub fn new(owner: u32, start: u32, len: u32) -> Self {
        Self(u64::from(owner) << 40 | u64::from(start) << 20 | u64::from(len))
    }

    #[inline(always)]
    pub fn owner(self) -> u32 {
        (self.0 >> 40) as u32
    }

    #[inline(always)]
    pub fn start(self) -> u32 {
        (self.0 >> 20) as u32 & 0xf_ffff
    }

    #[inline(always)]
    pub fn entries(self) -> u32 {
        self.0 as u32 & 0xf_ffff
    }
}

#[inline(always)]
pub fn process_word(pid: u32, word: u32) -> u32 {
    PROCESSES.word(pid % PROCESSES.entries, word)
}

/// The entry of [`COMMS`] that a name tries at its nth probe.
#[inline(always)]
pub fn comm_entry(name: [u64; 2], probe: u32) -> u32 {
    const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
    let hash = (name[0].wrapping_mul(MIX).rotate_left(29) ^ name[1]).wrapping_mul(MIX);
    ((hash >> 48) as u32 + probe) % COMMS.entries
}

/// Lookups. `None` means unknown.
pub trait Tables {
    fn word(&self, index: u32) -> Option<u64>;

    /// The mappings of a process, unless they changed, or the running thread began, too recently.
    #[inline(always)]
    fn mappings_of(&self, pid: u32, thread_start: u64) -> Option<List> {
        let valid_through = self.word(VALID_THROUGH)?;
        let is_current =
            self.word(process_word(pid, 0))? < valid_through && thread_start < valid_through;
        Some(List(self.word(process_word(pid, 1))?))
            .filter(|list| is_current && list.owner() == pid)
    }

    #[inline(always)]
    fn class_of_comm(&self, name: [u64; 2]) -> Option<u32> {
        for probe in 0..COMM_PROBES {
            let entry = comm_entry(name, probe);
            if self.word(COMMS.word(entry, 0))? == name[0]
                && self.word(COMMS.word(entry, 1))? == name[1]
            {
                return Some(self.word(COMMS.word(entry, 2))? as u32);
            }
        }
        None
    }

    #[inline(always)]
    fn class_of_address(&self, mappings: List, address: u64) -> Option<u32> {
        let mapping = self.search(MAPPINGS, mappings, address, MAPPING_LEVELS)?;
        let offset = address.wrapping_sub(self.word(MAPPINGS.word(mapping, 1))?);
        let ranges = List(self.word(DSOS.word(self.word(MAPPINGS.word(mapping, 2))? as u32, 0))?);
        let class_mask = (1 << CLASS_BITS) - 1;
        let range = self.search(RANGES, ranges, offset << CLASS_BITS | class_mask, RANGE_LEVELS)?;
        Some((self.word(RANGES.word(range, 0))? & class_mask) as u32)
    }

    #[inline(always)]
    fn facts(&self, class: u32) -> Option<Facts> {
        let word = |word| self.word(CLASSES.word(class, word));
        if class == 0 { None } else { Some(Facts([word(0)?, word(1)?, word(2)?, word(3)?])) }
    }

    /// The last entry whose first word is at most `key`. Every list starts from zero.
    #[inline(always)]
    fn search(&self, region: Region, list: List, key: u64, levels: u32) -> Option<u32> {
        let (mut entry, mut len) = (list.start(), list.entries());
        for _ in 0..levels {
            if len <= 1 {
                break;
            }
            let half = len / 2;
            let is_past = exceeds(self.word(region.word(entry + half, 0))?, key);
            entry += half * (1 - is_past as u32);
            len -= half;
        }
        (len == 1).then_some(entry)
    }
}
