//! Symbols sorted by address. Names stay where they were found until one is asked for.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use super::demangle::demangle;
use super::image::Image;

/// How far back a lookup goes for a symbol that encloses smaller ones.
const MAX_NESTED_SYMBOLS: usize = 64;
const PAGE: u64 = 4096;

/// In the order in which aliases are preferred, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    Weak,
    Local,
    Global,
}

/// One of a table's sources of names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strings(u8);

/// The table's own text.
const OWN_TEXT: Strings = Strings(u8::MAX);

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub start: u64,
    pub len: u64,
    pub strings: Strings,
    pub name_offset: u32,
    pub binding: Binding,
}

impl Entry {
    pub fn range(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.len)
    }
}

#[derive(Default)]
pub struct SymbolTable {
    entries: Vec<Entry>,
    string_tables: Vec<(Arc<Image>, Range<usize>)>,
    text: Vec<u8>,
}

impl SymbolTable {
    /// Lets entries name themselves by an offset into a range of `image`.
    pub fn add_strings(&mut self, image: &Arc<Image>, range: Range<usize>) -> Strings {
        self.string_tables.push((Arc::clone(image), range));
        Strings(self.string_tables.len() as u8 - 1)
    }

    /// An entry whose name the table keeps itself.
    pub fn entry_named(&mut self, start: u64, len: u64, name: &[u8]) -> Entry {
        let name_offset = self.text.len() as u32;
        self.text.extend_from_slice(name);
        self.text.push(0);
        Entry { start, len, strings: OWN_TEXT, name_offset, binding: Binding::Global }
    }

    /// Adds one list of symbols. As in perf, the last of those without a size at an address
    /// reaches to the next address, and the very last to the end of the next page.
    pub fn extend(&mut self, mut entries: Vec<Entry>) {
        entries.sort_by_key(|entry| entry.start);
        for index in 0..entries.len() {
            let start = entries[index].start;
            let last_end =
                || start.checked_next_multiple_of(PAGE).unwrap_or(start).saturating_add(PAGE);
            if entries[index].len == 0 {
                entries[index].len =
                    entries.get(index + 1).map_or_else(last_end, |next| next.start) - start;
            }
        }
        entries.retain(|entry| entry.len > 0);
        if self.entries.is_empty() {
            self.entries = entries;
        } else {
            self.entries.append(&mut entries);
            self.entries.sort_by_key(|entry| entry.start);
        }
        self.entries.shrink_to_fit();
    }

    /// Copies the names, so that the table holds no file open.
    pub fn copy_names(&mut self) {
        let mut copy = Self::default();
        for entry in &self.entries {
            let named = copy.entry_named(entry.start, entry.len, self.raw_name(entry));
            copy.entries.push(Entry { binding: entry.binding, ..named });
        }
        *self = copy;
    }

    /// Whether the files that hold the names are as they were.
    pub fn is_intact(&self) -> bool {
        self.string_tables.iter().all(|(image, _)| image.is_intact())
    }

    /// Ends at `address` the symbols just before it that reach past it.
    pub fn cut_at(&mut self, address: u64) {
        let before = self.entries.partition_point(|entry| entry.start < address);
        let nearest = self.entries[..before].chunk_by_mut(|a, b| a.start == b.start).next_back();
        for entry in nearest.into_iter().flatten() {
            entry.len = entry.len.min(address - entry.start);
        }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn raw_name(&self, entry: &Entry) -> &[u8] {
        let strings = match self.string_tables.get(usize::from(entry.strings.0)) {
            Some((image, range)) => image.bytes().get(range.clone()).unwrap_or_default(),
            None => &self.text,
        };
        let rest = strings.get(entry.name_offset as usize..).unwrap_or_default();
        &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
    }

    /// The index of the symbol that covers `address`.
    pub fn find(&self, address: u64) -> Option<usize> {
        let end = self.entries.partition_point(|entry| entry.start <= address);
        let covers =
            |index: &usize| address - self.entries[*index].start < self.entries[*index].len;
        let last = (0..end).rev().take(MAX_NESTED_SYMBOLS).find(covers)?;
        let is_alias = |index: &usize| self.entries[*index].start == self.entries[last].start;
        let first = (0..last).rev().take_while(is_alias).last().unwrap_or(last);
        self.preferred((first..=last).filter(covers))
    }

    /// The alias that perf shows: the strongest, then that with the fewest leading underscores,
    /// then the longest, then the first.
    fn preferred(&self, aliases: impl Iterator<Item = usize> + Clone) -> Option<usize> {
        let name = |index: usize| self.raw_name(&self.entries[index]);
        let first = aliases.clone().next()?;
        if aliases.clone().skip(1).all(|index| name(index) == name(first)) {
            return Some(first);
        }
        aliases.max_by_key(|&index| {
            let shown = demangle(name(index));
            let underscores = shown.iter().take_while(|&&byte| byte == b'_').count();
            (self.entries[index].binding, Reverse(underscores), shown.len(), Reverse(index))
        })
    }

    pub fn release_pages(&self) {
        self.string_tables.iter().for_each(|(image, _)| image.release_pages());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_gaps_and_nested_symbols() {
        let mut table = SymbolTable::default();
        let symbols = [
            (0x10, 8, "__read"),
            (0x10, 8, "read"),
            (0x20, 0x40, "outer"),
            (0x30, 4, "inner"),
            (0x80, 0, "label"),
            (0x90, 4, "end"),
        ];
        let entries =
            symbols.map(|(start, len, name)| table.entry_named(start, len, name.as_bytes()));
        table.extend(entries.into());
        let name =
            |address| table.find(address).map(|index| table.raw_name(&table.entries()[index]));
        assert_eq!([0xf, 0x18, 0x94].map(name), [None; 3]);
        assert_eq!(
            [0x17, 0x31, 0x34, 0x8f].map(|address| name(address).unwrap()),
            ["read", "inner", "outer", "label"].map(str::as_bytes)
        );
    }
}
