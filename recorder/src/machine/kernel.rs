//! The kernel's address space: its text, its modules and the code that it generates.

use super::binaries::{self, BuildIds};
use super::space::{Mapping, Space, Version};
use crate::format::record::Mode;
use crate::format::side_band::{Encoder, KernelSymbol, Mmap};
use crate::format::{Pid, Tid};
use crate::symbols::{Description, Origin, Symbols};

pub const NAME: &[u8] = b"[kernel.kallsyms]";

#[derive(Default)]
pub struct KernelSpace {
    pub text: Option<Mapping>,
    /// Modules and generated code. They take precedence over the text, whose recorded size is
    /// unreliable.
    pub extras: Space,
}

impl KernelSpace {
    #[inline]
    pub fn find(&self, address: u64) -> Option<&Mapping> {
        let text = self.text.as_ref().filter(|text| (text.start..text.end).contains(&address));
        self.extras.find(address).or(text)
    }

    #[inline]
    pub fn version(&self) -> Version {
        self.extras.version()
    }

    pub fn mappings(&self) -> impl Iterator<Item = &Mapping> {
        self.text.iter().chain(self.extras.mappings())
    }

    /// The text and the modules, sorted by address. Generated code is left out.
    pub fn text_and_modules(&self, symbols: &Symbols) -> Vec<Mapping> {
        let mut all = Space::default();
        for &mapping in self.mappings() {
            if !matches!(symbols.dso(mapping.dso).description.origin, Origin::Generated { .. }) {
                all.insert(mapping);
            }
        }
        all.mappings().into()
    }

    /// Applies an MMAP record of the kernel's text or of a module.
    pub fn map(&mut self, map: &Mmap, listed: &BuildIds, symbols: &mut Symbols) {
        let mut register = |path: &[u8], origin| {
            let build_id = map.identity.build_id().or_else(|| listed.of(path));
            let dso =
                symbols.register(Description { path: path.into(), origin, build_id }, None, 0);
            (Mapping::new(map, dso, 0, 0), build_id)
        };
        // The text's path is `[kernel.kallsyms]` plus a symbol such as `_text`, and its file offset
        // is that symbol's address.
        if let Some(anchor) = map.path.strip_prefix(&NAME[..NAME.len() - 1]) {
            let (text, build_id) = register(NAME, Origin::Kernel);
            let kernel = &mut symbols.kernel;
            kernel.build_id = build_id;
            kernel.text_len = map.len;
            kernel.anchor = Some((anchor.get(1..).unwrap_or_default().into(), map.file_offset));
            self.text =
                Some(Mapping { end: if map.len == 0 { u64::MAX } else { text.end }, ..text });
            self.extras.bump_version();
        } else if map.path.starts_with(b"/") || map.path.starts_with(b"[") {
            self.extras.insert(register(map.path, Origin::Module { start: map.start }).0);
        }
    }

    /// Applies a KSYMBOL record, which adds or removes generated code such as an eBPF program.
    pub fn apply_ksymbol(&mut self, symbol: &KernelSymbol, symbols: &mut Symbols) {
        let (start, len) = (symbol.start, u64::from(symbol.len));
        let end = start.saturating_add(len);
        if symbol.removed {
            return self.extras.remove(start, end);
        }
        let origin = Origin::Generated { start, len };
        let description = Description { path: symbol.name.into(), origin, build_id: None };
        self.extras.insert(Mapping::of_code(start..end, symbols.register(description, None, 0)));
    }

    /// Writes the records that bring a reader to this state.
    pub fn put(&self, symbols: &Symbols, encoder: &mut Encoder) {
        for mapping in self.mappings() {
            put_mapping(mapping, symbols, encoder);
        }
    }
}

pub fn put_mapping(mapping: &Mapping, symbols: &Symbols, encoder: &mut Encoder) {
    let description = &symbols.dso(mapping.dso).description;
    let map = binaries::record_of(mapping, description, Pid::NONE);
    let map = Mmap { mode: Mode::Kernel, tid: Tid(0), file_offset: 0, ..map };
    match (description.origin, &symbols.kernel.anchor) {
        (Origin::Kernel, Some((anchor, address))) => {
            let path = &[NAME, anchor].concat();
            encoder.mmap(&Mmap { path, file_offset: *address, ..map });
        }
        (Origin::Generated { start, len }, _) => {
            let name = &description.path;
            encoder.kernel_symbol(&KernelSymbol { start, len: len as u32, removed: false, name });
        }
        _ => encoder.mmap(&map),
    }
}
