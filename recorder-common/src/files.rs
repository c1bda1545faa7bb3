//! Lets the eBPF program identify a binary by its file, when it has no current list of the
//! process's mappings.
//!
//! Only the program can tell which file an address is in, and only userspace can tell which binary
//! that file is. So the program looks the file up by its inode, name and ctime, and writes an
//! [`UnknownFile`] if it finds nothing. Userspace then adds the file to [`crate::names::KEYS`].

use zerocopy::{Immutable, IntoBytes};

use crate::names::{Key, UNKNOWN_FILES, mix};

/// The byte offsets of the kernel's struct members that identify a mapped file.
#[derive(Clone, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct FileLayout {
    /// In `vm_area_struct`.
    pub mapping_start: u64,
    pub mapping_first_page: u64,
    pub mapping_file: u64,
    /// In `file`.
    pub inode: u64,
    pub directory_entry: u64,
    /// In `dentry`: a hash of the file's name and its directory.
    pub name_hash: u64,
    /// In `inode`.
    pub number: u64,
    pub size: u64,
    pub change_seconds: u64,
    pub change_nanoseconds: u64,
    /// Not an offset: the page size, which is the unit of `vm_pgoff`.
    pub page_bytes: u64,
}

impl FileLayout {
    pub const UNKNOWN: Self = Self {
        mapping_start: 0,
        mapping_first_page: 0,
        mapping_file: 0,
        inode: 0,
        directory_entry: 0,
        name_hash: 0,
        number: 0,
        size: 0,
        change_seconds: 0,
        change_nanoseconds: 0,
        page_bytes: 0,
    };

    #[inline(always)]
    pub fn is_known(&self) -> bool {
        self.page_bytes != 0
    }
}

/// A file that the program found a process running at `address`, and could not look up.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct UnknownFile {
    /// When the program saw the file, by the monotonic clock.
    pub time: u64,
    pub key: Key,
    /// The file's ctime, in nanoseconds.
    pub changed_at: u64,
    pub pid: u64,
    pub address: u64,
}

impl UnknownFile {
    /// Indexes of words in an entry of [`UNKNOWN_FILES`]. The time is 0 while the entry is free.
    /// For the seal, see [`Self::seal`].
    pub const TIME: u32 = 0;
    pub const SEAL: u32 = 6;

    /// The entry of [`UNKNOWN_FILES`] that this file is reported in.
    #[inline(always)]
    pub fn entry(&self) -> u32 {
        self.key.entry(0) % UNKNOWN_FILES.entries
    }

    #[inline(always)]
    pub fn words(&self) -> [u64; 6] {
        [self.time, self.key.0[0], self.key.0[1], self.changed_at, self.pid, self.address]
    }

    pub fn from_words([time, low, high, changed_at, pid, address]: [u64; 6]) -> Self {
        Self { time, key: Key([low, high]), changed_at, pid, address }
    }

    /// A checksum of the words and of the address's `offset` in the file. It shows that the entry
    /// is not torn, as two CPUs can write it at once, and that the kernel and userspace agree on
    /// the offset.
    #[inline(always)]
    pub fn seal(&self, offset: u64) -> u64 {
        self.words().into_iter().fold(offset, mix)
    }
}
