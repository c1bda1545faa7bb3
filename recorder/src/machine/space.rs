//! The mappings of one address space.

use std::num::NonZeroU64;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::format::side_band::{Mmap, map_bits};
use crate::symbols::{DsoId, Place};

/// Identifies one state of the mappings. Spaces with equal versions have equal mappings.
pub type Version = NonZeroU64;

fn new_version() -> Version {
    static VERSIONS: AtomicU64 = AtomicU64::new(0);
    Version::MIN.saturating_add(VERSIONS.fetch_add(1, Ordering::Relaxed))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub dso: DsoId,
    /// What to subtract from an address to get its offset in the DSO.
    pub bias: u64,
    /// When the mapping was made, or read from /proc.
    pub time: u64,
    /// See [`map_bits`].
    pub protection: u32,
    pub flags: u32,
}

impl Mapping {
    pub(super) fn new(map: &Mmap, dso: DsoId, bias: u64, time: u64) -> Self {
        let Mmap { start, len, protection, flags, .. } = *map;
        Self { start, end: start.saturating_add(len), dso, bias, time, protection, flags }
    }

    pub(super) fn of_code(Range { start, end }: Range<u64>, dso: DsoId) -> Self {
        Self { start, end, dso, bias: 0, time: 0, protection: map_bits::EXECUTE, flags: 0 }
    }

    /// Finds the mapping that contains `address`. `mappings` must be sorted and must not overlap,
    /// like those of a [`Space`].
    #[inline]
    pub fn among(mappings: &[Self], address: u64) -> Option<&Self> {
        let after = mappings.get(mappings.partition_point(|mapping| mapping.end <= address));
        after.filter(|mapping| mapping.start <= address)
    }

    #[inline]
    pub fn is_executable(&self) -> bool {
        self.protection & map_bits::EXECUTE != 0
    }

    #[inline]
    pub fn place(&self, address: u64) -> Place {
        Place { dso: self.dso, offset: address.wrapping_sub(self.bias) }
    }
}

/// An address space. A clone shares the mappings until one of the two changes.
#[derive(Clone, Debug)]
pub struct Space {
    /// Sorted, and without overlaps.
    mappings: Rc<Vec<Mapping>>,
    version: Version,
}

impl Default for Space {
    fn default() -> Self {
        Self { mappings: Rc::default(), version: new_version() }
    }
}

impl Space {
    pub fn version(&self) -> Version {
        self.version
    }

    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    /// How many mappings dropping this space would free.
    pub fn unshared_len(&self) -> usize {
        if Rc::strong_count(&self.mappings) == 1 { self.mappings.len() } else { 0 }
    }

    /// The kernel does not report unmappings, so a new mapping trims or splits those that it
    /// overlaps.
    pub fn insert(&mut self, new: Mapping) {
        if new.start < new.end {
            self.replace(new.start, new.end, Some(new));
        }
    }

    pub fn remove(&mut self, start: u64, end: u64) {
        if start < end {
            self.replace(start, end, None);
        }
    }

    pub fn remove_older_than(&mut self, time: u64) {
        if self.mappings.iter().any(|mapping| mapping.time < time) {
            Rc::make_mut(&mut self.mappings).retain(|mapping| mapping.time >= time);
            self.bump_version();
        }
    }

    fn replace(&mut self, start: u64, end: u64, new: Option<Mapping>) {
        let mappings = Rc::make_mut(&mut self.mappings);
        let overlap = mappings.partition_point(|old| old.end <= start)
            ..mappings.partition_point(|old| old.start < end);
        let overlapped = &mappings[overlap.clone()];
        let head = overlapped
            .first()
            .filter(|old| old.start < start)
            .map(|old| Mapping { end: start, ..*old });
        let tail =
            overlapped.last().filter(|old| old.end > end).map(|old| Mapping { start: end, ..*old });
        mappings.splice(overlap, [head, new, tail].into_iter().flatten());
        self.bump_version();
    }

    /// Assigns a new version, which invalidates whatever was cached under the old one.
    pub fn bump_version(&mut self) {
        self.version = new_version();
    }

    #[inline]
    pub fn find(&self, address: u64) -> Option<&Mapping> {
        Mapping::among(&self.mappings, address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_mapping_of_each_address_wins() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (mut space, mut model) = (Space::default(), [None; 64]);
        for bias in 0..500 {
            let (start, end) = (rng.u64(..64), rng.u64(..=64));
            let before = space.clone();
            space.insert(Mapping { bias, ..Mapping::of_code(start..end, DsoId::UNKNOWN) });
            assert_eq!(before.find(start).map(|mapping| mapping.bias), model[start as usize]);
            (start..end).for_each(|address| model[address as usize] = Some(bias));
            assert!((0..64).all(|address| space.find(address).map(|mapping| mapping.bias)
                == model[address as usize]));
        }
    }
}
