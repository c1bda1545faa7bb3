//! Sparse histograms: a cell exists only where a sample fell.

use std::hash::BuildHasher;
use std::hash::Hash;
use std::ops::AddAssign;

use super::intern::{Interner, grow};
use crate::format::sample::Sample;
use foldhash::fast::FixedState;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Weight {
    pub samples: u64,
    pub period: u64,
}

impl Weight {
    #[inline]
    pub fn of(sample: &Sample) -> Self {
        Self { samples: sample.count(), period: sample.period }
    }

    /// For an allocation. The number of blocks is rounded up or down by chance, and so without bias.
    #[cold]
    pub fn in_blocks(sample: &Sample) -> Self {
        let size = sample.block_size().max(1);
        let chance = FixedState::default().hash_one((sample.addr, sample.time)) % size;
        Self { samples: sample.period.saturating_add(chance) / size, period: sample.period }
    }
}

impl AddAssign for Weight {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.samples = self.samples.saturating_add(other.samples);
        self.period = self.period.saturating_add(other.period);
    }
}

/// With a 16-byte key, a cell takes at most 52 bytes: 40 in the arrays and 12 in the index.
pub struct Histogram<K> {
    keys: Interner<K>,
    weights: Vec<Weight>,
}

impl<K> Default for Histogram<K> {
    fn default() -> Self {
        Self { keys: Interner::default(), weights: Vec::new() }
    }
}

impl<K: Hash + Eq> Histogram<K> {
    #[inline]
    pub fn add(&mut self, key: K, weight: Weight) {
        let cell = self.cell(key);
        self.add_to(cell, weight);
    }

    /// The number of a key's cell. The cell is created if the key is new.
    #[inline]
    pub fn cell(&mut self, key: K) -> u32 {
        let cell = self.keys.intern(key);
        if cell as usize == self.weights.len() {
            grow(&mut self.weights, 1);
            self.weights.push(Weight::default());
        }
        cell
    }

    pub fn find(&self, key: &K) -> Option<u32> {
        self.keys.find(key)
    }

    #[inline]
    pub fn add_to(&mut self, cell: u32, weight: Weight) {
        self.weights[cell as usize] += weight;
    }

    #[inline]
    pub fn get(&self, cell: u32) -> (&K, Weight) {
        (self.keys.get(cell), self.weights[cell as usize])
    }

    pub fn len(&self) -> usize {
        self.weights.len()
    }

    /// All cells, in the order in which their keys first appeared.
    pub fn iter(&self) -> impl Iterator<Item = (&K, Weight)> {
        self.keys.values().iter().zip(self.weights.iter().copied())
    }
}

#[cfg(test)]
impl<K> Histogram<K> {
    pub fn heap_bytes(&self) -> usize {
        self.keys.heap_bytes() + self.weights.capacity() * size_of::<Weight>()
    }
}
