//! Gives each distinct value a small number, and keeps one copy of it.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

/// Makes room for `more` items. It grows by a quarter instead of doubling, so little memory is
/// wasted.
pub fn grow<T>(items: &mut Vec<T>, more: usize) {
    if items.capacity() - items.len() < more {
        items.reserve_exact(more.max(items.len() / 4));
    }
}

/// Values are numbered from 0 in the order of their first appearance.
pub struct Interner<T> {
    values: Vec<T>,
    index: HashTable<u32>,
    hasher: RandomState,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { values: Vec::new(), index: HashTable::new(), hasher: RandomState::default() }
    }
}

impl<T: Hash + Eq> Interner<T> {
    #[inline]
    pub fn intern(&mut self, value: T) -> u32 {
        let Self { values, index, hasher } = self;
        let rehash = |&id: &u32| hasher.hash_one(&values[id as usize]);
        match index.entry(hasher.hash_one(&value), |&id| values[id as usize] == value, rehash) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                grow(values, 1);
                values.push(value);
                *entry.insert(values.len() as u32 - 1).get()
            }
        }
    }

    pub fn find(&self, value: &T) -> Option<u32> {
        self.index
            .find(self.hasher.hash_one(value), |&id| self.values[id as usize] == *value)
            .copied()
    }

    pub fn values(&self) -> &[T] {
        &self.values
    }

    #[inline]
    pub fn get(&self, id: u32) -> &T {
        &self.values[id as usize]
    }
}

#[cfg(test)]
impl<T> Interner<T> {
    pub fn heap_bytes(&self) -> usize {
        self.values.capacity() * size_of::<T>() + self.index.allocation_size()
    }
}

/// Like [`Interner`], for slices, which it stores end to end.
pub struct SliceInterner<T> {
    items: Vec<T>,
    ends: Vec<usize>,
    index: HashTable<u32>,
    hasher: RandomState,
}

impl<T> Default for SliceInterner<T> {
    fn default() -> Self {
        Self {
            items: Vec::new(),
            ends: Vec::new(),
            index: HashTable::new(),
            hasher: RandomState::default(),
        }
    }
}

fn slice<'a, T>(items: &'a [T], ends: &[usize], id: u32) -> &'a [T] {
    let start = (id as usize).checked_sub(1).map_or(0, |previous| ends[previous]);
    &items[start..ends[id as usize]]
}

impl<T: Hash + Eq + Copy> SliceInterner<T> {
    #[inline]
    pub fn intern(&mut self, value: &[T]) -> u32 {
        let Self { items, ends, index, hasher } = self;
        let rehash = |&id: &u32| hasher.hash_one(slice(items, ends, id));
        match index.entry(hasher.hash_one(value), |&id| slice(items, ends, id) == value, rehash) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                grow(items, value.len());
                items.extend_from_slice(value);
                grow(ends, 1);
                ends.push(items.len());
                *entry.insert(ends.len() as u32 - 1).get()
            }
        }
    }

    pub fn find(&self, value: &[T]) -> Option<u32> {
        self.index.find(self.hasher.hash_one(value), |&id| self.get(id) == value).copied()
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    #[inline]
    pub fn get(&self, id: u32) -> &[T] {
        slice(&self.items, &self.ends, id)
    }
}
