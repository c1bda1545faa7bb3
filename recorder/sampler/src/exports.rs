//! Withdraws symbols that the sampler exports, by changing its own symbol table in memory.
//!
//! A program without C++ may load a library with it later. The sampler's operators would come before
//! that library's own, and there would be no next ones to call.

use core::ffi::{CStr, c_char, c_int};

use crate::strcmp;

const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const PROT_READ: c_int = 1;
const PROT_WRITE: c_int = 2;

/// `Elf64_Sym`.
#[repr(C)]
struct Symbol {
    name: u32,
    kind_and_visibility: u16,
    section: u16,
    value: u64,
    size: u64,
}

unsafe extern "C" {
    // The linker defines these two.
    static __ehdr_start: u8;
    static _DYNAMIC: [usize; 2];
    fn mprotect(start: *const u8, length: usize, protection: c_int) -> c_int;
}

/// The address in the dynamic section's entry with this tag, which must exist.
fn table(tag: usize) -> usize {
    let base = &raw const __ehdr_start as usize;
    // SAFETY: the search ends within the section.
    let entries = (0..).map(|index| unsafe { *(&raw const _DYNAMIC).add(index) });
    let value = entries.into_iter().find(|entry| entry[0] == tag).map_or(0, |entry| entry[1]);
    // glibc relocates the entries, and musl does not.
    if value < base { base + value } else { value }
}

pub fn withdraw(names: impl Iterator<Item = &'static CStr>) {
    let (base, symbols, strings) =
        (&raw const __ehdr_start, table(DT_SYMTAB) as *mut Symbol, table(DT_STRTAB));
    // SAFETY: the hash table's second word is the number of symbols. They lie in the first segment,
    // which has no code. The dynamic linker skips a symbol that has neither section nor value.
    unsafe {
        let count = *(table(DT_HASH) as *const u32).add(1) as usize;
        let length = symbols.add(count) as usize - base as usize;
        if mprotect(base, length, PROT_READ | PROT_WRITE) != 0 {
            return;
        }
        for name in names {
            for symbol in (0..count).map(|index| symbols.add(index)) {
                if strcmp((strings + (*symbol).name as usize) as *const c_char, name.as_ptr()) == 0
                {
                    ((*symbol).value, (*symbol).section) = (0, 0);
                }
            }
        }
        mprotect(base, length, PROT_READ);
    }
}
