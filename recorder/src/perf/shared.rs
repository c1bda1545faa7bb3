//! Memory that the kernel and the recorder both write.

#![expect(unsafe_code, reason = "memory shared with the kernel")]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use zerocopy::{FromBytes, IntoBytes};

pub struct SharedMemory(MmapRaw);

impl SharedMemory {
    pub fn map(fd: BorrowedFd, len: usize) -> io::Result<Self> {
        MmapOptions::new().len(len).map_raw(fd.as_raw_fd()).map(Self)
    }

    #[cfg(test)]
    pub fn private(len: usize) -> Self {
        Self(MmapOptions::new().len(len).map_anon().unwrap().into())
    }

    #[cfg(test)]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.0.len());
        // SAFETY: the range lies in the mapping, which is private.
        unsafe { self.0.as_mut_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    /// The word at a byte offset.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.0.len());
        // SAFETY: the word is aligned, lies in the mapping and is only ever accessed whole.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().add(offset).cast()) }
    }

    /// Stores a whole number of words, from a byte offset on.
    pub fn store_words(&self, offset: usize, bytes: &[u8]) {
        for (offset, word) in (offset..).step_by(8).zip(bytes.as_chunks().0) {
            self.word(offset).store(u64::from_ne_bytes(*word), Ordering::Release);
        }
    }

    /// Reads a value of a whole number of words, from a byte offset on.
    pub fn load_words<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        for (offset, word) in (offset..).step_by(8).zip(value.as_mut_bytes().as_chunks_mut().0) {
            *word = self.word(offset).load(Ordering::Acquire).to_ne_bytes();
        }
        value
    }

    /// The sum of the words at a byte offset in each entry, if the memory is an array of `T`.
    pub fn sum_over<T>(&self, offset: usize) -> u64 {
        let starts = (0..self.0.len()).step_by(size_of::<T>());
        starts.map(|start| self.word(start + offset).load(Ordering::Relaxed)).sum()
    }

    /// # Safety
    ///
    /// The kernel must not write to the range while the slice lives.
    pub unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.0.len());
        // SAFETY: the range lies in the mapping, and the caller guarantees that it does not change.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().add(range.start), range.len()) }
    }
}
