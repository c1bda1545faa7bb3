//! A loaded library's table of dynamic symbols, which the sampler changes in memory to steer the
//! bindings that the dynamic linker makes later.

use core::ffi::{CStr, c_char, c_int};
use core::slice;

use crate::strcmp;

/// The offsets of `e_phoff` and `e_phnum` in `Elf64_Ehdr`.
const SEGMENTS_OFFSET: usize = 32;
const SEGMENT_COUNT_OFFSET: usize = 56;
const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PF_X: u32 = 1;
const PF_W: u32 = 2;
const DT_NULL: usize = 0;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const PROT_READ: c_int = 1;
const PROT_WRITE: c_int = 2;
const PROT_EXEC: c_int = 4;

/// `Elf64_Phdr`.
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

/// `Elf64_Sym`.
#[repr(C)]
struct RawSymbol {
    name: u32,
    kind_and_visibility: u16,
    section: u16,
    value: usize,
    size: usize,
}

unsafe extern "C" {
    /// The linker defines it.
    static __ehdr_start: u8;
    fn mprotect(start: usize, length: usize, protection: c_int) -> c_int;
}

pub struct SymbolTable {
    base: usize,
    symbols: *mut RawSymbol,
    count: usize,
    strings: usize,
    /// It starts at `base`, is read-only, and has the symbols.
    first_segment: &'static Segment,
}

#[derive(Clone, Copy)]
pub struct Symbol<'a> {
    table: &'a SymbolTable,
    raw: *mut RawSymbol,
}

/// The number of symbols, which a GNU hash table tells only by where its last chain ends.
///
/// # Safety
/// `header` must point to such a table.
unsafe fn count_by_gnu_hash(header: *const u32) -> usize {
    // SAFETY: four words are followed by the Bloom filter's double words, the buckets and the chains.
    unsafe {
        let [bucket_count, first_hashed, bloom_size] = [0, 1, 2].map(|it| *header.add(it) as usize);
        let buckets = slice::from_raw_parts(header.add(4 + 2 * bloom_size), bucket_count);
        let chains = buckets.as_ptr_range().end;
        let Some(&last_chain @ 1..) = buckets.iter().max() else { return 0 };
        let mut count = last_chain as usize + 1;
        while *chains.add(count - 1 - first_hashed) & 1 == 0 {
            count += 1;
        }
        count
    }
}

impl SymbolTable {
    pub fn own() -> Option<Self> {
        // SAFETY: the sampler is never unloaded.
        unsafe { Self::of_library(&raw const __ehdr_start as usize) }
    }

    /// `None` unless the library is laid out as linkers do it, with the symbols in its first segment.
    ///
    /// # Safety
    /// `base` must be the address of the ELF header of a library that stays loaded.
    pub unsafe fn of_library(base: usize) -> Option<Self> {
        // SAFETY: the dynamic linker has used the same headers and tables.
        unsafe {
            let segments: &[Segment] = slice::from_raw_parts(
                (base + *((base + SEGMENTS_OFFSET) as *const usize)) as *const Segment,
                usize::from(*((base + SEGMENT_COUNT_OFFSET) as *const u16)),
            );
            let segment = |kind| segments.iter().find(|it| it.kind == kind);
            let first_segment =
                segment(PT_LOAD).filter(|it| it.address == 0 && it.flags & PF_W == 0)?;
            let dynamic = (base + segment(PT_DYNAMIC)?.address) as *const [usize; 2];
            let table = |tag| {
                let entries = (0..).map(|index| *dynamic.add(index));
                let [_, value] =
                    entries.take_while(|it| it[0] != DT_NULL).find(|it| it[0] == tag)?;
                // glibc relocates the entries, and musl does not.
                Some(if value < base { base + value } else { value })
            };
            let count = match table(DT_HASH) {
                Some(header) => *(header as *const u32).add(1) as usize,
                None => count_by_gnu_hash(table(DT_GNU_HASH)? as *const u32),
            };
            let (symbols, strings) = (table(DT_SYMTAB)? as *mut RawSymbol, table(DT_STRTAB)?);
            (symbols.add(count) as usize <= base + first_segment.size).then_some(Self {
                base,
                symbols,
                count,
                strings,
                first_segment,
            })
        }
    }

    pub fn symbols(&self) -> impl Iterator<Item = Symbol<'_>> {
        (0..self.count).map(|index| Symbol { table: self, raw: self.symbols.wrapping_add(index) })
    }

    /// Moves each symbol to the address that `new_address` gives for it, if any. An address of 0
    /// withdraws it. Does nothing if the process may not make the table writable.
    pub fn change(&self, new_address: impl Fn(Symbol) -> Option<usize>) {
        let Segment { flags, size, .. } = *self.first_segment;
        // Other threads may be running the segment's code.
        let protection = if flags & PF_X == 0 { PROT_READ } else { PROT_READ | PROT_EXEC };
        // SAFETY: the segment only gains a right, and has the symbols. The dynamic linker adds the base
        // to a value even if that wraps, and skips a symbol that has neither section nor value.
        unsafe {
            if mprotect(self.base, size, protection | PROT_WRITE) != 0 {
                return;
            }
            for symbol in self.symbols() {
                match new_address(symbol) {
                    Some(0) => ((*symbol.raw).value, (*symbol.raw).section) = (0, 0),
                    Some(address) => (*symbol.raw).value = address.wrapping_sub(self.base),
                    None => {}
                }
            }
            mprotect(self.base, size, protection);
        }
    }
}

impl Symbol<'_> {
    pub fn address(self) -> usize {
        // SAFETY: the symbol is in its table.
        self.table.base.wrapping_add(unsafe { (*self.raw).value })
    }

    pub fn is_named(self, name: &CStr) -> bool {
        // SAFETY: the symbol is in its table, and both names end with a NUL.
        unsafe {
            let own = self.table.strings + (*self.raw).name as usize;
            strcmp(own as *const c_char, name.as_ptr()) == 0
        }
    }
}
