//! Allocates a growing file's blocks ahead of its writes. On ext4 that saves a fifth of the cost of
//! writing, which otherwise reserves each block on its own. A failure costs only that saving.

use std::fs::File;

use rustix::fs::{FallocateFlags, fallocate, fstatfs};

/// Nothing is allocated ahead until a file is larger than this.
const START: u64 = 1 << 20;
/// The most that a killed recorder leaves allocated past the end of its file.
const LARGEST_STEP: u64 = 8 << 20;

pub struct Reservation {
    /// The end of the allocated space. `None` unless the file is on ext4.
    end: Option<u64>,
}

impl Reservation {
    pub fn new(file: &File) -> Self {
        let is_ext4 = fstatfs(file).is_ok_and(|system| system.f_type == libc::EXT4_SUPER_MAGIC);
        Self { end: is_ext4.then_some(START) }
    }

    /// Prepares for the file to grow to `len`.
    pub fn reserve_for(&mut self, file: &File, len: u64) {
        if let Some(old_end) = self.end
            && old_end < len
        {
            let new_end = len + len.min(LARGEST_STEP);
            self.end = Some(new_end);
            let _ = fallocate(file, FallocateFlags::KEEP_SIZE, old_end, new_end - old_end);
        }
    }

    /// Frees the space that was allocated past the file's final length.
    pub fn release(&self, file: &File, len: u64) {
        if self.end.is_some_and(|end| end > START) {
            let _ = file.set_len(len);
        }
    }
}
