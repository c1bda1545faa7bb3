//! Read-only mappings of files, for those of which only small parts are read.

#![expect(unsafe_code, reason = "mmap")]

use std::fs::File;

use memmap2::{Mmap, MmapOptions, UncheckedAdvice};

pub struct Mapped(Mmap);

impl Mapped {
    pub fn new(file: &File) -> std::io::Result<Self> {
        // SAFETY: the bytes are parsed as untrusted input with every access checked, so a file
        // that changes meanwhile can only give wrong names.
        unsafe { MmapOptions::new().map_copy_read_only(file) }.map(Self)
    }

    /// Takes the pages out of the resident set. They come back from the page cache when read.
    pub fn release_pages(&self) {
        // SAFETY: the mapping is never written, so dropping its pages changes no byte.
        let _ = unsafe { self.0.unchecked_advise(UncheckedAdvice::DontNeed) };
    }
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
