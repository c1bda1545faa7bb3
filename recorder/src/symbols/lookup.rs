//! Finds the function at a place. Embedded symbols come first, so that a recording reads the same
//! on every machine. The binary is only consulted for the places that they do not cover.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use super::dso::{DsoNames, Table};
use super::embedded::{Alias, Embedded};
use super::jit::CompiledFunction;
use super::{DsoId, Origin, Place, Symbols, demangle};

/// Identifies a function. Symbols with the same range in a DSO are equal, whether they came from
/// the recording or from the binary. The name can be looked up until the DSO is unloaded.
#[derive(Clone, Copy, Debug)]
pub struct SymbolId {
    pub dso: DsoId,
    start: u64,
    end: u64,
    name: Name,
}

/// Where a symbol's name is: an index into the DSO's symbol table, or for the other variants an
/// offset into a [`super::table::Text`].
#[derive(Clone, Copy, Debug)]
enum Name {
    InTable(u32),
    InJitMap(u32),
    Embedded(u32),
    EmbeddedJit(u32),
}

impl SymbolId {
    /// The offsets that the symbol covers.
    pub fn range(self) -> Range<u64> {
        self.start..self.end
    }

    fn key(&self) -> (DsoId, u64, u64) {
        (self.dso, self.start, self.end)
    }

    fn in_table(dso: DsoId, table: &Table, index: usize) -> Self {
        let Range { start, end } = table.symbols.entries()[index].range();
        let [start, end] = [start, end].map(|address| address.wrapping_add(table.shift));
        Self { dso, start, end, name: Name::InTable(index as u32) }
    }

    fn embedded(dso: DsoId, (start, alias): (u64, Alias)) -> Self {
        Self { dso, start, end: alias.end, name: Name::Embedded(alias.name) }
    }

    fn compiled(dso: DsoId, function: &CompiledFunction, name: fn(u32) -> Name) -> Self {
        Self {
            dso,
            start: function.range.start,
            end: function.range.end,
            name: name(function.name),
        }
    }
}

impl PartialEq for SymbolId {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for SymbolId {}

impl Hash for SymbolId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl Ord for SymbolId {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(&other.key())
    }
}

impl PartialOrd for SymbolId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// A DSO's symbols could not be read. A later attempt may succeed.
#[derive(Debug)]
pub struct Unreadable;

impl Symbols {
    /// What the recording embeds for a DSO. `--kallsyms` and `--vmlinux` override what it embeds
    /// for the kernel and its modules.
    pub(super) fn embedded(&self, id: DsoId) -> Option<&Embedded> {
        let dso = self.dso(id);
        let is_of_kernel = matches!(dso.description.origin, Origin::Kernel | Origin::Module { .. });
        if is_of_kernel && self.sources.override_kernel_symbols() {
            return None;
        }
        dso.embedded.as_deref()
    }

    pub fn symbol_at(&self, place: Place) -> Option<SymbolId> {
        let Place { dso, offset } = place;
        if let Some(symbol) = self.embedded_symbols_at(place).find(|it| offset < it.end) {
            return Some(symbol);
        }
        match self.names(dso)? {
            DsoNames::Table(table) => {
                let index = table.symbols.find(offset.wrapping_sub(table.shift))?;
                Some(SymbolId::in_table(dso, table, index))
            }
            DsoNames::Jit(_) => Some(self.compiled_at(place)?.1),
        }
    }

    /// Finds the JIT-compiled function at a place. Returns the range around the place that no later
    /// function has overwritten, the symbol, and the function's [`CompiledFunction::since`].
    pub fn compiled_at(&self, place: Place) -> Option<(Range<u64>, SymbolId, Option<u64>)> {
        let Place { dso, offset } = place;
        if let Some((piece, it)) = self.embedded(dso).and_then(|it| it.compiled.pieces.at(offset)) {
            return Some((piece, SymbolId::compiled(dso, it, Name::EmbeddedJit), it.since));
        }
        let DsoNames::Jit(names) = self.names(dso)? else { return None };
        let Some((piece, it)) = names.store.table.pieces.at(offset) else {
            names.store.note_unnamed(offset);
            return None;
        };
        Some((piece, SymbolId::compiled(dso, it, Name::InJitMap), it.since))
    }

    /// Like [`Self::symbols_at`], but only from what is embedded in the recording.
    pub fn embedded_symbols_at(&self, place: Place) -> impl Iterator<Item = SymbolId> {
        let Place { dso, offset } = place;
        self.embedded(dso).into_iter().flat_map(move |embedded| {
            let compiled = embedded.compiled.pieces.at(offset);
            let compiled = compiled.map(|(_, it)| SymbolId::compiled(dso, it, Name::EmbeddedJit));
            embedded
                .symbols_at(offset)
                .map(move |found| SymbolId::embedded(dso, found))
                .chain(compiled)
        })
    }

    /// The symbols that cover a place, and their aliases, innermost first. Among symbols with the
    /// same start, the one to show comes first.
    pub fn symbols_at(&self, place: Place) -> Result<Vec<SymbolId>, Unreadable> {
        let embedded = Vec::from_iter(self.embedded_symbols_at(place));
        if !embedded.is_empty() {
            return Ok(embedded);
        }
        match self.names(place.dso) {
            Some(DsoNames::Table(table)) => {
                let indexes = table.symbols.find_all(place.offset.wrapping_sub(table.shift));
                Ok(indexes.into_iter().map(|it| SymbolId::in_table(place.dso, table, it)).collect())
            }
            Some(DsoNames::Jit(_)) => Ok(self.symbol_at(place).into_iter().collect()),
            None if self.is_embedded_as_nameless(place) => Ok(Vec::new()),
            None => Err(Unreadable),
        }
    }

    /// Whether the recording says that the binary had no symbol for a place.
    pub fn is_embedded_as_nameless(&self, place: Place) -> bool {
        self.embedded(place.dso).is_some_and(|it| it.nameless.at(place.offset).is_some())
    }

    /// For a place without a symbol, the offsets of its function according to the unwind tables.
    pub fn nameless_function_at(&self, place: Place) -> Option<Range<u64>> {
        match self.embedded(place.dso).and_then(|it| it.nameless.at(place.offset)) {
            Some((_, function)) => function.clone(),
            None => self.files(place.dso)?.cfi().function_at(place.offset),
        }
    }

    pub fn raw_name(&self, symbol: SymbolId) -> &[u8] {
        let name = match symbol.name {
            Name::Embedded(at) => self.embedded(symbol.dso).map(|it| it.text.get(at)),
            Name::EmbeddedJit(at) => self.embedded(symbol.dso).map(|it| it.compiled.text.get(at)),
            Name::InTable(at) | Name::InJitMap(at) => match self.names(symbol.dso) {
                Some(DsoNames::Table(Table { symbols, .. })) => {
                    symbols.entries().get(at as usize).map(|entry| symbols.raw_name(entry))
                }
                Some(DsoNames::Jit(map)) => Some(map.store.table.text.get(at)),
                None => None,
            },
        };
        name.unwrap_or_default()
    }

    pub fn name(&self, symbol: SymbolId) -> Cow<'_, [u8]> {
        demangle::demangle(self.raw_name(symbol))
    }

    /// The raw names of all symbols that are embedded in the recording.
    pub fn embedded_names(&self) -> impl Iterator<Item = &[u8]> {
        self.dsos().filter_map(|dso| dso.embedded.as_deref()).flat_map(Embedded::names)
    }

    /// Visits the offsets and the raw name of each symbol in a DSO's files. If this fails, the
    /// caller must discard the symbols that were already visited.
    pub fn for_each_symbol(
        &self,
        id: DsoId,
        mut visit: impl FnMut(Range<u64>, &[u8]),
    ) -> Result<(), Unreadable> {
        let loaded = &self.dso(id).loaded;
        let names = self.names(id).ok_or(Unreadable)?;
        if loaded.has_failed.get() {
            return Err(Unreadable);
        }
        match names {
            DsoNames::Table(table) => {
                for (index, entry) in table.symbols.entries().iter().enumerate() {
                    visit(
                        SymbolId::in_table(id, table, index).range(),
                        table.symbols.raw_name(entry),
                    );
                }
                table.symbols.release_pages();
            }
            DsoNames::Jit(map) => {
                for (piece, function) in map.store.table.pieces.iter() {
                    visit(piece, map.store.table.text.get(function.name));
                }
            }
        }
        self.check_unchanged(id)
    }

    /// Fails unless the symbols that were found for a place are valid for all samples in its DSO.
    /// They are not if the file has changed since it was first mapped.
    pub fn check_valid_for_all_samples(&self, place: Place) -> Result<(), Unreadable> {
        if self.embedded_symbols_at(place).next().is_some() || self.is_embedded_as_nameless(place) {
            return Ok(());
        }
        if !self.dso(place.dso).is_valid_for_all_mappings() {
            return Err(Unreadable);
        }
        self.check_unchanged(place.dso)
    }

    /// Fails if the DSO's file was overwritten since it was opened, since what was read from it may
    /// then belong to a different binary.
    fn check_unchanged(&self, id: DsoId) -> Result<(), Unreadable> {
        let dso = self.dso(id);
        let is_copy = dso.loaded.files.borrow().iter().any(|it| it.binary.copied_bytes().is_some());
        let was_rewritten = !is_copy
            && dso.version.get().is_some_and(|read| {
                self.current_version(dso).is_some_and(|current| !read.may_be_same_as(&current))
            });
        if was_rewritten || !dso.loaded.is_intact() {
            dso.loaded.has_failed.set(true);
            return Err(Unreadable);
        }
        Ok(())
    }
}
