//! Finds the symbols by which a runtime is recognized. Every binary that is mapped is searched, so a
//! search that fails must be quick.

use std::ops::Range;

use object::{Object, ObjectSection, ObjectSymbol};
use recorder_common::kernel::Architecture;

use crate::symbols::image::{Image, MAX_SEARCHED_SYMBOLS};

/// A larger table of unexported names is not searched.
const MAX_STRING_BYTES: usize = 32 << 20;

#[derive(Clone, Copy)]
pub struct Symbol {
    pub address: u64,
    pub size: u64,
}

impl Symbol {
    pub fn offsets(self, image: &Image) -> Option<Range<u64>> {
        let start = image.offset_of(self.address)?;
        Some(start..start.saturating_add(self.size))
    }

    /// The bytes that the file has for it, from `offset` on.
    pub fn bytes<const N: usize>(self, image: &Image, offset: u64) -> Option<[u8; N]> {
        let at = image.offset_of(self.address.checked_add(offset)?)?;
        image.bytes().get(at as usize..)?.first_chunk().copied()
    }
}

/// The symbols with these names, exported or not. `None` unless the binary defines the first.
pub fn find<const N: usize>(image: &Image, names: [&str; N]) -> Option<[Option<Symbol>; N]> {
    let elf = image.elf()?;
    let mut found = [None; N];
    for (strings, symbols) in [(".dynstr", elf.dynamic_symbols()), (".strtab", elf.symbols())] {
        let Some(strings) = elf.section_by_name(strings).and_then(|it| it.data().ok()) else {
            continue;
        };
        if strings.len() > MAX_STRING_BYTES
            || memchr::memmem::find(strings, names[0].as_bytes()).is_none()
        {
            continue;
        }
        for symbol in symbols.take(MAX_SEARCHED_SYMBOLS).filter(|it| !it.is_undefined()) {
            let name = symbol.name_bytes().unwrap_or_default();
            if let Some(index) = names.iter().position(|it| it.as_bytes() == name) {
                found[index] = Some(Symbol { address: symbol.address(), size: symbol.size() });
            }
        }
        if found.iter().all(Option::is_some) {
            break;
        }
    }
    found[0].map(|_| found)
}

/// Whether the binary's structs are laid out as this machine's.
pub fn is_native(image: &Image) -> bool {
    image.elf().is_some_and(|elf| elf.is_64()) && image.architecture() == Some(Architecture::NATIVE)
}

/// The bytes of a section, or none.
pub fn section<'a>(image: &'a Image, name: &str) -> &'a [u8] {
    image.elf().and_then(|elf| elf.section_by_name(name)?.data().ok()).unwrap_or_default()
}

/// An empty range of offsets at the start of the binary's code.
pub fn start_of_code(image: &Image) -> Option<Range<u64>> {
    let (start, _) = image.elf()?.section_by_name(".text")?.file_range()?;
    Some(start..start)
}
