//! Read-only memory mappings, for files of which only small parts are read.
//!
//! Reading past the end of a mapped file raises SIGBUS, and any user can truncate their own binary
//! while it is being read. A signal handler makes the missing pages read as zeros. It does so only
//! for these mappings: any other SIGBUS still kills the process.

#![expect(unsafe_code, reason = "mmap and its signal")]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use memmap2::{Mmap, MmapOptions, UncheckedAdvice};

/// Far below `vm.max_map_count`, since at that limit the memory allocator would fail too.
const MAX_MAPPINGS: usize = 8192;

/// What the signal handler knows of a mapping. The slot is free while `start` is 0.
struct Slot {
    start: AtomicUsize,
    end: AtomicUsize,
    was_cut_short: AtomicBool,
}

static SLOTS: [Slot; MAX_MAPPINGS] = [const {
    Slot {
        start: AtomicUsize::new(0),
        end: AtomicUsize::new(0),
        was_cut_short: AtomicBool::new(false),
    }
}; MAX_MAPPINGS];
static SLOTS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static PAGE_BYTES: AtomicUsize = AtomicUsize::new(0);

pub struct Mapped {
    mapping: Mmap,
    slot: &'static Slot,
}

impl Mapped {
    /// The mapping is shared, since the kernel writes the breakpoints of anyone's uprobes into every
    /// private mapping of a binary, executable or not.
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: the bytes are parsed as untrusted input with every access checked, so a file
        // that changes meanwhile can only give wrong names.
        Self::guard(unsafe { MmapOptions::new().map(file) }?)
    }

    /// For a file that refuses a shared mapping, and has no code.
    pub fn private(file: &File) -> io::Result<Self> {
        // SAFETY: as in `new`.
        Self::guard(unsafe { MmapOptions::new().map_copy_read_only(file) }?)
    }

    /// Fails if too many files are mapped already.
    fn guard(mapping: Mmap) -> io::Result<Self> {
        static GUARD: Once = Once::new();
        GUARD.call_once(catch_sigbus);
        let start = mapping.as_ptr().addr();
        let claim = |slot: &&Slot| {
            slot.start.load(Relaxed) == 0
                && slot.start.compare_exchange(0, start, Acquire, Relaxed).is_ok()
        };
        let slot = SLOTS.iter().find(claim).ok_or(io::ErrorKind::QuotaExceeded)?;
        slot.was_cut_short.store(false, Relaxed);
        slot.end.store(start + mapping.len(), Release);
        SLOTS_IN_USE.fetch_add(1, Relaxed);
        Ok(Self { mapping, slot })
    }

    /// Whether enough files are mapped that callers should avoid keeping more mappings alive.
    pub fn are_many() -> bool {
        SLOTS_IN_USE.load(Relaxed) > MAX_MAPPINGS / 4
    }

    /// Whether a read has hit a page that was gone because the file was truncated.
    pub fn was_cut_short(&self) -> bool {
        self.slot.was_cut_short.load(Relaxed)
    }

    /// Takes the pages out of the resident set. They come back from the page cache when read.
    pub fn release_pages(&self) {
        // SAFETY: the mapping is never written, so dropping its pages changes no byte.
        let _ = unsafe { self.mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
    }
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.mapping
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        self.slot.end.store(0, Relaxed);
        self.slot.start.store(0, Release);
        SLOTS_IN_USE.fetch_sub(1, Relaxed);
    }
}

/// Maps a page of zeros at `address`, if it is in one of our mappings. Returns whether it did.
fn replace_page(address: *mut c_void) -> bool {
    let covers = |slot: &&Slot| {
        let (end, start) = (slot.end.load(Acquire), slot.start.load(Relaxed));
        start != 0 && (start..end).contains(&address.addr())
    };
    let Some(slot) = SLOTS.iter().find(covers) else { return false };
    slot.was_cut_short.store(true, Relaxed);
    let len = PAGE_BYTES.load(Relaxed);
    let page = address.map_addr(|address| address & !(len - 1));
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the page is in our mapping, and the file no longer backs it, so no data is lost.
    unsafe { libc::mmap(page, len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
}

fn catch_sigbus() {
    extern "C" fn handle(signal: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a valid `info`, and these calls are allowed in a handler.
        unsafe {
            if (*info).si_code != libc::BUS_ADRERR || !replace_page((*info).si_addr()) {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
    }
    PAGE_BYTES.store(rustix::param::page_size(), Relaxed);
    // SAFETY: zeros are a valid `sigaction`, and the handler neither allocates nor locks.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn pages_that_are_gone_read_as_zeros_only_in_our_own_mappings() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[7; 1 << 18]).unwrap();
        let ours = Mapped::new(&file).unwrap();
        // SAFETY: the mapping is never read.
        let foreign = unsafe { Mmap::map(&file) }.unwrap();
        assert_eq!((ours.as_ref()[1 << 17], ours.was_cut_short()), (7, false));
        file.set_len(0).unwrap();
        let byte = std::hint::black_box(std::hint::black_box(ours.as_ref())[1 << 17]);
        assert_eq!((byte, ours.was_cut_short()), (0, true));
        assert!(!replace_page(foreign.as_ptr().cast_mut().cast()));
    }
}
