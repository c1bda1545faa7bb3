//! Read-only mappings of files, for those of which only small parts are read.

#![expect(unsafe_code, reason = "mmap")]

use std::ffi::c_void;
use std::fs::File;
use std::sync::Once;

use memmap2::{Mmap, MmapOptions, UncheckedAdvice};

pub struct Mapped(Mmap);

impl Mapped {
    pub fn new(file: &File) -> std::io::Result<Self> {
        static GUARD: Once = Once::new();
        GUARD.call_once(survive_truncation);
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

/// Reading past the end of a mapped file raises SIGBUS, and any user can cut their own binary
/// short while it is being read. This makes such pages read as zeros.
fn survive_truncation() {
    extern "C" fn replace_page(_: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a valid `info`. The page has nothing behind it any more, so
        // no data is lost. Any other fault comes back after the return, and is then fatal.
        unsafe {
            let (page_size, flags) = (
                libc::sysconf(libc::_SC_PAGESIZE) as usize,
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED,
            );
            let page = (*info).si_addr().map_addr(|address| address & !(page_size - 1));
            if (*info).si_code != libc::BUS_ADRERR
                || libc::mmap(page, page_size, libc::PROT_READ, flags, -1, 0) == libc::MAP_FAILED
            {
                libc::signal(libc::SIGBUS, libc::SIG_DFL);
            }
        }
    }
    // SAFETY: zeros are a valid `sigaction`, and the handler makes only plain system calls.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) =
            (replace_page as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    }
}
