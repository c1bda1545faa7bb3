//! Builds the symbol table of an ELF file. Symbols are keyed by file offset, as mappings are.

use std::ops::Range;
use std::sync::Arc;

use lzma_rust2::XzReader;
use object::read::elf::{ElfFile, FileHeader, SectionHeader, Sym};
use object::{Object, ObjectSection, elf};

use super::budget::OverBudget;
use super::go_table::GoTable;
use super::image::Image;
use super::plt;
use super::section::{inflate, inflation_limit};
use super::table::{Binding, Entry, SymbolTable};

/// The memory limit for the xz decoder. xz's highest level needs 65 MiB.
const MAX_XZ_KIB: u32 = 80 << 10;

/// The memory that a symbol takes while a table is built: its entry, space for sorting, and its
/// share of the file's pages.
const BYTES_PER_SYMBOL: usize = 2 * size_of::<Entry>();

/// `binary` is the file that was mapped, and `debug` its separate debug file.
pub fn symbols(binary: &Arc<Image>, debug: Option<&Arc<Image>>) -> Result<SymbolTable, OverBudget> {
    let mut table = SymbolTable::default();
    let to_offset = |address| binary.offset_of(address);
    let full = debug.into_iter().chain([binary]).find(|image| image.has_section(".symtab"));
    let account = full.unwrap_or(binary).account();
    let full = match full {
        Some(full) => Some(Arc::clone(full)),
        None => mini_debug_info(binary)?.map(Arc::new),
    };
    let _building = binary.account().lease(count(binary, elf::SHT_DYNSYM) * BYTES_PER_SYMBOL)?;
    if let Some(full) = full {
        let inflated = full.copied_bytes().unwrap_or(0);
        account.check(inflated + count(&full, elf::SHT_SYMTAB) * BYTES_PER_SYMBOL)?;
        add_table(&mut table, &full, elf::SHT_SYMTAB, &to_offset);
    } else if let Some(go) = GoTable::find(binary) {
        account.check(go.function_count().saturating_mul(BYTES_PER_SYMBOL))?;
        add_go_functions(&mut table, binary, &go);
    }
    add_table(&mut table, binary, elf::SHT_DYNSYM, &to_offset);
    plt::add_stubs(&mut table, binary);
    table.release_pages();
    Ok(table)
}

/// The number of symbols in `.symtab` or `.dynsym`, depending on the section type `kind`.
fn count(image: &Image, kind: u32) -> usize {
    match (image.elf(), kind) {
        (Some(object::File::Elf32(file)), elf::SHT_SYMTAB) => file.elf_symbol_table().len(),
        (Some(object::File::Elf64(file)), elf::SHT_SYMTAB) => file.elf_symbol_table().len(),
        (Some(object::File::Elf32(file)), _) => file.elf_dynamic_symbol_table().len(),
        (Some(object::File::Elf64(file)), _) => file.elf_dynamic_symbol_table().len(),
        _ => 0,
    }
}

fn add_go_functions(table: &mut SymbolTable, binary: &Arc<Image>, go: &GoTable) {
    let strings = table.add_strings(binary, go.names());
    let entries = go.functions().filter(|it| !it.addresses.is_empty()).filter_map(|function| {
        let Range { start, end } = function.addresses;
        Some(Entry {
            start: binary.offset_of(start)?,
            len: end - start,
            strings,
            name_offset: function.name,
            binding: Binding::Global,
        })
    });
    table.extend(entries.collect());
}

/// The symbols of a kernel image, keyed by address.
pub fn kernel_symbols(vmlinux: &Arc<Image>) -> SymbolTable {
    let mut table = SymbolTable::default();
    add_table(&mut table, vmlinux, elf::SHT_SYMTAB, &Some);
    table.release_pages();
    table
}

/// The xz-compressed ELF file in which some distributions keep a stripped binary's local symbols.
fn mini_debug_info(binary: &Image) -> Result<Option<Image>, OverBudget> {
    let section = || binary.elf()?.section_by_name(".gnu_debugdata")?.data().ok();
    let Some(compressed) = section() else { return Ok(None) };
    let limit = inflation_limit(compressed);
    // The decoder's dictionary can grow as large as its output, so the output gets half the room.
    let room = binary.account().room() as u64 / 2;
    let decoder = XzReader::new_mem_limit(compressed, false, MAX_XZ_KIB);
    let Some(bytes) = inflate(decoder, limit.min(room)) else { return Ok(None) };
    binary.account().check(2 * bytes.len())?;
    Ok(if bytes.len() as u64 <= limit { Image::from_bytes(bytes) } else { None })
}

/// Adds the symbols of `.symtab` or `.dynsym`. `to_key` converts an ELF address to a table key.
fn add_table(
    table: &mut SymbolTable,
    image: &Arc<Image>,
    kind: u32,
    to_key: &dyn Fn(u64) -> Option<u64>,
) {
    let entries = match image.elf() {
        Some(object::File::Elf32(file)) => read_table(table, image, &file, kind, to_key),
        Some(object::File::Elf64(file)) => read_table(table, image, &file, kind, to_key),
        _ => None,
    };
    table.extend(entries.unwrap_or_default());
}

fn read_table<Elf: FileHeader>(
    table: &mut SymbolTable,
    image: &Arc<Image>,
    file: &ElfFile<Elf>,
    kind: u32,
    to_key: &dyn Fn(u64) -> Option<u64>,
) -> Option<Vec<Entry>> {
    let endian = file.endian();
    let sections = file.elf_section_table();
    let symbols = if kind == elf::SHT_SYMTAB {
        file.elf_symbol_table()
    } else {
        file.elf_dynamic_symbol_table()
    };
    let (offset, len) = sections.section(symbols.string_section()).ok()?.file_range(endian)?;
    let strings = table.add_strings(image, offset as usize..offset.checked_add(len)? as usize);
    let machine = file.elf_header().e_machine(endian);
    let is_arm = matches!(machine, elf::EM_ARM | elf::EM_AARCH64);
    let entries = symbols.enumerate().filter_map(|(index, symbol)| {
        let section =
            sections.section(symbols.symbol_section(endian, symbol, index).ok()??).ok()?;
        let is_wanted = match symbol.st_type() {
            elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_OBJECT => true,
            // Labels in assembly code are wanted. Arm's `$x` and `$d` only mark code and data.
            elf::STT_NOTYPE => {
                let name = sections.section_name(endian, section).ok()?;
                name.windows(4).any(|part| part == b"text" || part == b"data")
                    && !matches!(symbol.st_visibility(), elf::STV_HIDDEN | elf::STV_INTERNAL)
                    && !(is_arm && symbols.symbol_name(endian, symbol).ok()?.starts_with(b"$"))
            }
            _ => false,
        };
        let is_loaded = section.sh_flags(endian).into() & u64::from(elf::SHF_ALLOC) != 0;
        let thumb_bit = u64::from(machine == elf::EM_ARM && symbol.st_type() == elf::STT_FUNC);
        (is_wanted && is_loaded && symbol.st_name(endian) != 0).then_some(Entry {
            start: to_key(symbol.st_value(endian).into() & !thumb_bit)?,
            len: symbol.st_size(endian).into(),
            strings,
            name_offset: symbol.st_name(endian),
            binding: match symbol.st_bind() {
                elf::STB_WEAK => Binding::Weak,
                elf::STB_GLOBAL => Binding::Global,
                _ => Binding::Local,
            },
        })
    });
    Some(entries.collect())
}
