//! A table of symbols, sorted by address. Names are read from the files' string tables on demand.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use super::budget::{Account, Lease, OverBudget};
use super::demangle::demangle;
use super::image::Image;
use crate::format::names::MAX_PAYLOAD_BYTES;
use crate::format::until_nul;

/// How many start addresses a lookup goes back, to find a symbol that encloses smaller ones.
pub const MAX_NESTED_SYMBOLS: usize = 64;
/// The limit on the symbols with the same start that are returned or embedded. A linker can fold
/// thousands of identical functions into one.
pub const MAX_ALIASES: usize = 256;
const MAX_COPIED_BYTES: usize = 256 << 20;
const PAGE: u64 = 4096;

/// A symbol's binding. Among aliases, a later variant is preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    Weak,
    Local,
    Global,
}

/// Which of a [`SymbolTable`]'s string tables has an entry's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StringTableId(u8);

/// The name is in the symbol table's own `text`, and not in a file.
const OWN_TEXT: StringTableId = StringTableId(u8::MAX);

/// A buffer of NUL-terminated names, each identified by its offset.
#[derive(Default)]
pub struct NameBuffer(Vec<u8>);

impl NameBuffer {
    pub fn add(&mut self, name: &[u8]) -> u32 {
        let offset = self.0.len() as u32;
        self.0.extend_from_slice(name_at(name, 0));
        self.0.push(0);
        offset
    }

    pub fn get(&self, offset: u32) -> &[u8] {
        name_at(&self.0, offset)
    }
}

/// The NUL-terminated name at an offset, cut to the length that a recording can embed.
pub fn name_at(strings: &[u8], offset: u32) -> &[u8] {
    let rest = strings.get(offset as usize..).unwrap_or_default();
    until_nul(&rest[..rest.len().min(MAX_PAYLOAD_BYTES)])
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub start: u64,
    pub len: u64,
    pub strings: StringTableId,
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
    text: NameBuffer,
    lease: Lease,
}

impl SymbolTable {
    /// Counts the finished table's memory against an account, until the table is dropped.
    pub fn charge_to(&mut self, account: &Account) -> Result<(), OverBudget> {
        let copies = self.string_tables.iter().filter_map(|(image, _)| image.copied_bytes());
        let bytes = size_of_val(&self.entries[..]) + self.text.0.len() + copies.sum::<usize>();
        self.lease = account.lease(bytes)?;
        Ok(())
    }

    /// Registers a range of `image` as a string table, which entries can refer to for their names.
    pub fn add_strings(&mut self, image: &Arc<Image>, range: Range<usize>) -> StringTableId {
        self.string_tables.push((Arc::clone(image), range));
        StringTableId(self.string_tables.len() as u8 - 1)
    }

    /// Makes an entry whose name is copied into the table. [`Self::extend`] adds the entry.
    pub fn entry_named(&mut self, start: u64, len: u64, name: &[u8]) -> Entry {
        let name_offset = self.text.add(name);
        Entry { start, len, strings: OWN_TEXT, name_offset, binding: Binding::Global }
    }

    /// Makes an entry without a size that reuses the end of `other`'s name. `None` unless that name
    /// ends with `name`.
    pub fn entry_named_as_end_of(&self, other: &Entry, start: u64, name: &[u8]) -> Option<Entry> {
        let skipped = self.raw_name(other).strip_suffix(name)?.len() as u32;
        Some(Entry { start, len: 0, name_offset: other.name_offset + skipped, ..*other })
    }

    /// Adds a list of symbols. As in perf, a symbol without a size reaches to the next symbol in
    /// the list, so it is dropped if that has the same start. The very last one reaches to the end
    /// of the next page.
    pub fn extend(&mut self, mut entries: Vec<Entry>) {
        // A label comes before the symbols with a size at its address, and so gives way to them.
        entries.sort_by_key(|entry| (entry.start, entry.len != 0));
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

    /// Copies the names into the table, so that it keeps no file mapped. Does nothing if they would
    /// take more than `max_bytes`.
    pub fn copy_names(&mut self, max_bytes: usize) {
        let mut copy = Self::default();
        for entry in &self.entries {
            let named = copy.entry_named(entry.start, entry.len, self.raw_name(entry));
            copy.entries.push(Entry { binding: entry.binding, ..named });
            if copy.text.0.len() > MAX_COPIED_BYTES.min(max_bytes) {
                return;
            }
        }
        *self = copy;
    }

    /// False once a file that contains names is seen to have been overwritten in place.
    pub fn is_intact(&self) -> bool {
        self.string_tables.iter().all(|(image, _)| image.is_intact())
    }

    /// Shortens the symbols that start last before `address`, so that they do not reach past it.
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
            None => &self.text.0,
        };
        name_at(strings, entry.name_offset)
    }

    /// The index of the symbol that covers `address`.
    pub fn find(&self, address: u64) -> Option<usize> {
        let mut aliases = self.groups_at(address).next()?.filter(|&it| self.covers(it, address));
        let first = aliases.clone().next()?;
        let name = |index| self.raw_name(&self.entries[index]);
        if aliases.clone().skip(1).all(|index| name(index) == name(first)) {
            return aliases.next();
        }
        aliases.min_by_key(|&index| self.rank(index))
    }

    /// The indexes of the symbols that cover `address`, and of their aliases, innermost first.
    /// Among symbols with the same start, the one to show comes first.
    pub fn find_all(&self, address: u64) -> Vec<usize> {
        let ranked = |group: Range<usize>| {
            let mut aliases = Vec::from_iter(group);
            if aliases.len() > 1 {
                aliases.sort_by_cached_key(|&index| self.rank(index));
            }
            aliases.into_iter().take(MAX_ALIASES)
        };
        self.groups_at(address).flat_map(ranked).collect()
    }

    fn covers(&self, index: usize, address: u64) -> bool {
        self.entries[index].range().contains(&address)
    }

    /// The groups of symbols with the same start in which some symbol covers `address`, innermost
    /// first. Each group is a range of indexes.
    fn groups_at(&self, address: u64) -> impl Iterator<Item = Range<usize>> {
        let mut end = self.entries.partition_point(|entry| entry.start <= address);
        let groups = self.entries[..end].chunk_by(|a, b| a.start == b.start).rev();
        let indexes = groups.take(MAX_NESTED_SYMBOLS).map(move |group| {
            end -= group.len();
            end..end + group.len()
        });
        indexes.filter(move |group| group.clone().any(|index| self.covers(index, address)))
    }

    /// A sort key that is smallest for the alias that perf shows. It prefers the strongest binding,
    /// then the fewest leading underscores, then the longest name, then the first in the table.
    fn rank(&self, index: usize) -> impl Ord + use<> {
        let shown = demangle(self.raw_name(&self.entries[index]));
        let underscores = shown.iter().take_while(|&&byte| byte == b'_').count();
        (Reverse(self.entries[index].binding), underscores, Reverse(shown.len()), index)
    }

    pub fn release_pages(&self) {
        for (image, _) in &self.string_tables {
            image.release_pages();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookups_handle_aliases_gaps_and_nested_symbols() {
        let mut table = SymbolTable::default();
        let symbols = [
            (0x10, 8, "__read"),
            (0x10, 8, "read"),
            (0x20, 0x40, "outer"),
            (0x30, 4, "inner"),
            (0x80, 0, "label"),
            (0x90, 4, "end"),
            (0x90, 0, "code_begin"),
            (0xa0, 4, "next"),
        ];
        let entries =
            symbols.map(|(start, len, name)| table.entry_named(start, len, name.as_bytes()));
        table.extend(entries.into());
        let name =
            |address| table.find(address).map(|index| table.raw_name(&table.entries()[index]));
        assert_eq!([0xf, 0x18, 0x94].map(name), [None; 3]);
        assert_eq!(
            [0x17, 0x31, 0x34, 0x8f, 0x91].map(|address| name(address).unwrap()),
            ["read", "inner", "outer", "label", "end"].map(str::as_bytes)
        );
    }
}
