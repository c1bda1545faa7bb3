//! The name tables, in which the eBPF program looks up the facts about a thread's name, a cgroup,
//! or the code at an address.
//!
//! They are one array of words, which userspace maps and writes and the program reads. Userspace
//! works out the facts of each thread name, cgroup and range of a binary that a sample has reached.
//! Each distinct set of facts is stored once, and its index is called a class.
//!
//! A list is written first and then published by a single word, and is never changed while it is
//! published. Anything missing or stale is unknown: the program then passes the sample to
//! userspace, with a miss wakeup. A process's list of mappings is trusted only if it was made after
//! the process last mapped code.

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
    /// The region that follows this one.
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
/// Userspace has applied every side-band record before this time to the tables.
pub const VALID_THROUGH: u32 = GLOBALS.word(0, 0);
/// The [`List`] of the kernel's mappings.
pub const KERNEL_MAPPINGS: u32 = GLOBALS.word(0, 1);
/// Incremented before any published list or class is overwritten. The program reads it before and
/// after its lookups, and decides nothing if it has changed.
pub const GENERATION: u32 = GLOBALS.word(0, 2);
/// Not 0 if no hook reports new mappings. The program must then watch the count of each address
/// space's lock.
pub const WATCHES_LOCKS: u32 = GLOBALS.word(0, 3);
/// The [`crate::live::LiveFilter::version`] whose facts the tables hold.
pub const FILTER_VERSION: u32 = GLOBALS.word(0, 4);
/// Indexed by pid, modulo the size. An entry has four words: when the process may last have mapped
/// code, the [`List`] of its mappings, the last seen state of its address space's lock, and how far
/// the side-band had been written then.
pub const PROCESSES: Region = GLOBALS.then(4, 1 << 13);
/// A hash table. An entry is a [`Key`] and a value (see [`Key::seal`]). The value is a class, or
/// for a file an entry of [`DSOS`].
pub const KEYS: Region = PROCESSES.then(3, 1 << 12);
/// See [`crate::files::UnknownFile`].
pub const UNKNOWN_FILES: Region = KEYS.then(7, 1 << 6);
/// Lists of mappings, each sorted by address. An entry is a start address, the bias to subtract to
/// get an offset in the binary, and an entry of [`DSOS`]. The two entries before a process's list
/// hold its [`ScanBounds`].
pub const MAPPINGS: Region = UNKNOWN_FILES.then(3, 1 << 14);
/// The [`List`] of each binary's ranges.
pub const DSOS: Region = MAPPINGS.then(1, 1 << 12);
/// Lists of the ranges of a binary, each sorted by offset. An entry has the start offset in its
/// high bits, and a class in its low [`CLASS_BITS`].
pub const RANGES: Region = DSOS.then(1, 1 << 16);
/// The [`Facts`] of each class. Class 0 is unknown.
pub const CLASSES: Region = RANGES.then(4, 1 << 11);
pub const WORDS: u32 = CLASSES.then(0, 0).start;

/// The class of addresses that nothing maps.
pub const UNMAPPED_CLASS: u32 = 1;
pub const CLASS_BITS: u32 = 16;
const CLASS_MASK: u64 = (1 << CLASS_BITS) - 1;
/// How many entries of [`KEYS`] are tried for one key.
pub const KEY_PROBES: u32 = 4;
/// The most steps of a binary search in one process's mappings: log2 of the longest list.
pub const MAPPING_LEVELS: u32 = 11;
const RANGE_LEVELS: u32 = 16;

/// A run of entries in a region and the pid that it belongs to, packed in one word. An empty list
/// means unknown.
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

/// The index of one word of a process's entry in [`PROCESSES`].
#[inline(always)]
pub fn process_word(pid: u32, word: u32) -> u32 {
    PROCESSES.word(pid % PROCESSES.entries, word)
}

/// Two address ranges of a process, each a start and a length, which cover all code that a `stack`
/// term may match and the address just past it. A stack scan looks up only the words inside them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct ScanBounds(pub [[u64; 2]; 2]);

impl ScanBounds {
    pub const ENTRIES: u32 = 2;

    #[inline(always)]
    pub fn are_empty(&self) -> bool {
        self.0[0][1] == 0
    }

    /// Whether they cover every address, as for an interpreter, whose functions leave no return
    /// addresses on the native stack.
    #[inline(always)]
    pub fn cover_everything(&self) -> bool {
        self.0[0][1] == u64::MAX
    }

    /// One range that covers both, for a cheaper first test.
    #[inline(always)]
    pub fn outer(&self) -> [u64; 2] {
        let [[first, first_len], [second, second_len]] = self.0;
        [
            first,
            if second_len == 0 { first_len } else { (second - first).saturating_add(second_len) },
        ]
    }

    #[inline(always)]
    pub fn contain(&self, word: u64) -> bool {
        let [[first, first_len], [second, second_len]] = self.0;
        word.wrapping_sub(first) < first_len || word.wrapping_sub(second) < second_len
    }
}

/// The facts about an instruction that was looked up lately. They hold for as long as its list of
/// mappings and the [`GENERATION`] are the same.
#[repr(C)]
pub struct KnownInstruction {
    pub address: u64,
    pub mappings: u64,
    pub generation: u64,
    pub facts: Facts,
    padding: u64,
}

pub const KNOWN_INSTRUCTIONS: usize = 32;

/// 2^64 over the golden ratio: a product with it has well mixed high bits.
pub const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;

/// One step of a hash.
#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(SCATTER);
    product ^ product >> 29
}

/// A key of [`KEYS`]: a thread's name padded with zeros, a cgroup's id, or one version of a file
/// under one name.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Key(pub [u64; 2]);

impl Key {
    pub fn of_comm(name: &[u8]) -> Self {
        let mut padded = [0; 16];
        padded.iter_mut().zip(name).take(15).for_each(|(to, from)| *to = *from);
        Self([0, 1].map(|half| u64::from_ne_bytes(padded.as_chunks().0[half])))
    }

    /// Cannot collide with a thread's name, whose last byte is always 0.
    #[inline(always)]
    pub fn of_cgroup(id: u64) -> Self {
        Self([id, u64::MAX])
    }

    /// `inode` is the address of the kernel's `struct inode`, which can later be reused for another
    /// file.
    #[inline(always)]
    pub fn of_file(inode: u64, hash_of_the_rest: u64) -> Self {
        Self([inode, 0xfe << 56 | hash_of_the_rest >> 8])
    }

    #[inline(always)]
    fn hash(self) -> u64 {
        (self.0[0].wrapping_mul(SCATTER).rotate_left(29) ^ self.0[1]).wrapping_mul(SCATTER)
    }

    /// The entry of [`KEYS`] to try for this key at the given probe.
    #[inline(always)]
    pub fn entry(self, probe: u32) -> u32 {
        ((self.hash() >> 48) as u32 + probe) % KEYS.entries
    }

    /// Combines a value with this key's hash, so that an entry which is read while it is
    /// overwritten for another key does not match.
    #[inline(always)]
    pub fn seal(self, class: u32) -> u64 {
        self.hash() & !CLASS_MASK | u64::from(class)
    }
}

/// Lookups in the name tables. `None` means unknown.
pub trait Tables {
    fn word(&self, index: u32) -> Option<u64>;

    /// Whether the process last mapped code, and the running thread began, before
    /// [`VALID_THROUGH`].
    #[inline(always)]
    fn is_current(&self, pid: u32, thread_start: u64) -> Option<bool> {
        let valid_through = self.word(VALID_THROUGH)?;
        Some(self.word(process_word(pid, 0))? < valid_through && thread_start < valid_through)
    }

    /// The mappings of a process, which may be used only if it [is current](Self::is_current).
    #[inline(always)]
    fn mappings_of(&self, pid: u32) -> Option<List> {
        Some(List(self.word(process_word(pid, 1))?)).filter(|list| list.owner() == pid)
    }

    #[inline(always)]
    fn scan_bounds_of(&self, mappings: List) -> Option<ScanBounds> {
        let first = mappings.start().checked_sub(ScanBounds::ENTRIES)?;
        let word = |range, word| self.word(MAPPINGS.word(first + range, word));
        Some(ScanBounds([[word(0, 0)?, word(0, 1)?], [word(1, 0)?, word(1, 1)?]]))
    }

    #[inline(always)]
    fn value_of_key(&self, key: Key) -> Option<u32> {
        for probe in 0..KEY_PROBES {
            let entry = key.entry(probe);
            if self.word(KEYS.word(entry, 0))? == key.0[0]
                && self.word(KEYS.word(entry, 1))? == key.0[1]
            {
                let value = self.word(KEYS.word(entry, 2))? ^ key.seal(0);
                if value <= CLASS_MASK {
                    return Some(value as u32);
                }
            }
        }
        None
    }

    /// The facts about a thread's name or a cgroup.
    #[inline(always)]
    fn facts_of_key(&self, key: Key) -> Option<Facts> {
        self.facts(self.value_of_key(key)?)
    }

    /// The facts about the sampled instruction. It must be mapped, so if the list says otherwise, a
    /// record is missing and the facts are unknown.
    #[inline(always)]
    fn facts_of_instruction(&self, mappings: List, address: u64) -> Option<Facts> {
        self.facts(
            self.class_of_address(mappings, address).filter(|&class| class != UNMAPPED_CLASS)?,
        )
    }

    #[inline(always)]
    fn facts_of_frame(&self, mappings: List, address: u64) -> Option<Facts> {
        self.facts(self.class_of_address(mappings, address)?)
    }

    #[inline(always)]
    fn class_of_address(&self, mappings: List, address: u64) -> Option<u32> {
        let mapping = self.search(MAPPINGS, mappings, address, MAPPING_LEVELS)?;
        let offset = address.wrapping_sub(self.word(MAPPINGS.word(mapping, 1))?);
        self.class_of_offset(self.word(MAPPINGS.word(mapping, 2))? as u32, offset)
    }

    /// `dso` is an entry of [`DSOS`].
    #[inline(always)]
    fn class_of_offset(&self, dso: u32, offset: u64) -> Option<u32> {
        let ranges = List(self.word(DSOS.word(dso, 0))?);
        let range = self.search(RANGES, ranges, offset << CLASS_BITS | CLASS_MASK, RANGE_LEVELS)?;
        Some((self.word(RANGES.word(range, 0))? & CLASS_MASK) as u32)
    }

    #[inline(always)]
    fn facts(&self, class: u32) -> Option<Facts> {
        let word = |word| self.word(CLASSES.word(class, word));
        if class == 0 { None } else { Some(Facts([word(0)?, word(1)?, word(2)?, word(3)?])) }
    }

    /// Finds the last entry whose first word is at most `key`, by a binary search of at most
    /// `levels` steps. Every list begins with an entry for address or offset 0, so there is always
    /// one.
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
