//! The global and thread-local variables of a binary, by their symbols.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use memchr::memmem;
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{
    LittleEndian, Object, ObjectKind, ObjectSection, ObjectSymbol, ObjectSymbolTable,
    RelocationFlags, RelocationTarget, SymbolKind, elf,
};
use recorder_common::kernel::Architecture;

use super::demangle::demangle;
use super::image::Image;
use super::spelling::{clue, plainest, spellings};
use super::types::Types;
use crate::near_misses::NearMisses;

#[derive(Clone, Debug)]
pub struct Variable {
    pub raw_name: Vec<u8>,
    /// For a thread-local one, its offset in the binary's block.
    pub address: u64,
    pub size: u64,
    pub is_thread_local: bool,
    is_global: bool,
}

/// How a thread's block of a binary's thread-local variables is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadBlock {
    /// It is this far from the thread pointer, as a program's is.
    Fixed(u64),
    /// The dynamic linker stores at the address `slot` how far from the thread pointer the offset
    /// `target` of the block is.
    ByOffset { slot: u64, target: u64 },
    /// It stores the binary's module id there.
    ByModule { slot: u64 },
    /// It stores the argument of a TLS descriptor there, which is either of the two.
    ByDescriptor { slot: u64, target: u64 },
}

pub struct Variables {
    pub binary: Arc<Image>,
    debug: Option<Arc<Image>>,
    types: OnceCell<Option<Types>>,
}

impl Variables {
    pub fn new(binary: Arc<Image>, debug: Option<Arc<Image>>) -> Self {
        Self { binary, debug, types: OnceCell::new() }
    }

    /// `None` without debug information.
    pub fn types(&self) -> Option<&Types> {
        let open = || self.images().find(|image| has_dwarf(image)).and_then(Types::open);
        self.types.get_or_init(open).as_ref()
    }

    fn images(&self) -> impl Iterator<Item = &Arc<Image>> {
        [&self.binary].into_iter().chain(&self.debug)
    }

    /// Each variable that `is_wanted`, given its raw name and its addresses. One can come twice.
    fn all(&self, mut is_wanted: impl FnMut(&[u8], Range<u64>) -> bool) -> Vec<Variable> {
        let mut found = Vec::new();
        for elf in self.images().filter_map(|image| image.elf()) {
            for symbol in elf.symbols().chain(elf.dynamic_symbols()) {
                let (address, size, kind) = (symbol.address(), symbol.size(), symbol.kind());
                if matches!(kind, SymbolKind::Data | SymbolKind::Tls)
                    && symbol.section_index().is_some()
                    && let Ok(name) = symbol.name_bytes()
                    && is_wanted(name, address..address.saturating_add(size))
                {
                    let (is_thread_local, is_global) =
                        (kind == SymbolKind::Tls, symbol.is_global());
                    found.push(Variable {
                        raw_name: name.into(),
                        address,
                        size,
                        is_thread_local,
                        is_global,
                    });
                }
            }
        }
        found
    }

    /// The variable that has `name` among its spellings. A global one hides any static ones.
    pub fn find(&self, name: &str) -> Result<Option<Variable>> {
        let finder = memmem::Finder::new(clue(name));
        let mut found = self.all(|raw, _| {
            finder.find(raw).is_some() && spellings(raw).iter().any(|it| **it == *name.as_bytes())
        });
        if found.iter().any(|it| it.is_global) {
            found.retain(|it| it.is_global);
        }
        ensure!(
            found.iter().all(|it| it.address == found[0].address),
            "several variables are called `{name}`; start from another, or from an argument"
        );
        Ok(found.pop())
    }

    /// The name of the variable that covers an address, and its addresses.
    pub fn at(&self, address: u64) -> Option<(Vec<u8>, Range<u64>)> {
        let found = self.all(|_, addresses| addresses.contains(&address));
        let it = found.into_iter().find(|it| !it.is_thread_local)?;
        Some((demangle(&it.raw_name).into(), it.address..it.address.saturating_add(it.size)))
    }

    /// Offers every name as a suggestion for one that was not found.
    pub fn offer_names(&self, near: &mut NearMisses) {
        self.all(|raw, _| {
            near.offer(&plainest(raw));
            false
        });
    }

    /// Whether the binary is linked against another C library than glibc, which is taken to be musl.
    pub fn is_for_musl(&self) -> bool {
        let elf = self.binary.elf();
        let names = elf.as_ref().and_then(|elf| elf.section_by_name(".dynstr")?.data().ok());
        let has = |text: &str| memmem::find(names.unwrap_or_default(), text.as_bytes()).is_some();
        has("libc.musl-") || has("libc.so\0")
    }

    /// `None` for a library whose own code never uses its thread-local variables.
    pub fn thread_block(&self) -> Option<ThreadBlock> {
        if self.is_program() { self.block_of_program() } else { self.block_by_relocation() }
    }

    fn is_program(&self) -> bool {
        let Some(elf) = self.binary.elf() else { return false };
        let dynamic = elf.section_by_name(".dynamic").and_then(|it| it.data().ok());
        let entries = dynamic.unwrap_or_default().as_chunks().0.as_chunks::<2>().0.iter();
        let has_soname =
            entries.clone().any(|[tag, _]| u64::from_le_bytes(*tag) == elf::DT_SONAME as u64);
        let is_pie = entries.map(|it| it.map(u64::from_le_bytes)).any(|[tag, flags]| {
            tag == elf::DT_FLAGS_1 as u64 && flags & u64::from(elf::DF_1_PIE) != 0
        });
        // Older linkers set no flag. libc has an interpreter too, but also a name.
        elf.kind() == ObjectKind::Executable
            || is_pie
            || self.binary.has_section(".interp") && !has_soname
    }

    fn block_of_program(&self) -> Option<ThreadBlock> {
        let elf = ElfFile64::<LittleEndian>::parse(self.binary.bytes()).ok()?;
        let block =
            elf.elf_program_headers().iter().find(|it| it.p_type(LittleEndian) == elf::PT_TLS)?;
        let (address, size) = (block.p_vaddr(LittleEndian), block.p_memsz(LittleEndian));
        let mask = block.p_align(LittleEndian).max(1) - 1;
        // It ends at the thread pointer on x86-64, and begins two words after it on aarch64. Either
        // way it keeps the alignment of its address.
        Some(ThreadBlock::Fixed(match self.binary.architecture()? {
            Architecture::X86_64 => {
                size.wrapping_add(address.wrapping_add(size).wrapping_neg() & mask).wrapping_neg()
            }
            Architecture::Aarch64 => (address.wrapping_sub(16) & mask).wrapping_add(16),
        }))
    }

    /// Any relocation for one of the library's own variables shows where its whole block is. One
    /// without a symbol is preferred, since another binary can override a symbol.
    fn block_by_relocation(&self) -> Option<ThreadBlock> {
        let elf = self.binary.elf()?;
        let symbols = elf.dynamic_symbol_table()?;
        let is_x86_64 = self.binary.architecture()? == Architecture::X86_64;
        let blocks = elf.dynamic_relocations()?.filter_map(|(slot, relocation)| {
            let RelocationFlags::Elf { r_type } = relocation.flags() else { return None };
            let symbol = match relocation.target() {
                RelocationTarget::Symbol(index) => Some(symbols.symbol_by_index(index).ok()?),
                _ => None,
            };
            if symbol.as_ref().is_some_and(|it| it.is_undefined()) {
                return None;
            }
            let start = symbol.as_ref().map_or(0, |it| it.address());
            let target = start.wrapping_add_signed(relocation.addend());
            let block = match (is_x86_64, r_type) {
                (true, elf::R_X86_64_TPOFF64) | (false, elf::R_AARCH64_TLS_TPREL) => {
                    ThreadBlock::ByOffset { slot, target }
                }
                (true, elf::R_X86_64_DTPMOD64) | (false, elf::R_AARCH64_TLS_DTPMOD) => {
                    ThreadBlock::ByModule { slot }
                }
                (true, elf::R_X86_64_TLSDESC) | (false, elf::R_AARCH64_TLSDESC) => {
                    ThreadBlock::ByDescriptor { slot: slot.wrapping_add(8), target }
                }
                _ => return None,
            };
            Some((symbol.is_some(), block))
        });
        blocks.min_by_key(|(has_symbol, _)| *has_symbol).map(|(_, block)| block)
    }
}

fn has_dwarf(image: &Image) -> bool {
    image.has_section(".debug_info")
}
