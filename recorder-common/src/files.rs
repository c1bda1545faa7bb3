//! How the kernel comes to know a binary by its file, and so needs no table of the process.
//!
//! Only the program can tell which file an address is in, and only userspace which binary. So the
//! program leaves a [`UnknownFile`] of each file that it does not know, and userspace answers it.

use zerocopy::{Immutable, IntoBytes};

use crate::names::{Key, UNKNOWN_FILES, mix};

/// Where the kernel keeps what identifies a mapped file, as byte offsets.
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
    /// In `dentry`: a hash of the name and its folder.
    pub name_hash: u64,
    /// In `inode`.
    pub number: u64,
    pub size: u64,
    pub change_seconds: u64,
    pub change_nanoseconds: u64,
    /// No offset, but what the first page is counted in.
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

/// A file that a process ran at some moment.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct UnknownFile {
    /// By the monotonic clock.
    pub time: u64,
    pub key: Key,
    /// The file's ctime, in nanoseconds.
    pub changed_at: u64,
    pub pid: u64,
    pub address: u64,
}

impl UnknownFile {
    /// Of an entry of [`UNKNOWN_FILES`]: the time, which is 0 while the entry is free, and the seal.
    pub const TIME: u32 = 0;
    pub const SEAL: u32 = 6;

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

    /// Shows that the words are of one sighting, though two CPUs can write at once, and that both
    /// sides put the address at the same offset in the file.
    #[inline(always)]
    pub fn seal(&self, offset: u64) -> u64 {
        self.words().into_iter().fold(offset, mix)
    }
}
