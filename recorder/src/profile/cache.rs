//! Caches the result of resolving an address, so that each address is resolved about once.

use recorder_common::names::SCATTER;

use crate::machine::Version;

const SLOT_BITS: u32 = 15;

/// The part of a key besides the address: the version of the mappings, and perhaps more.
pub trait AddressSpaceKey: Copy + Eq {
    /// The bits to mix into the key's hash.
    fn bits(self) -> u64;
}

impl AddressSpaceKey for Version {
    #[inline]
    fn bits(self) -> u64 {
        self.get()
    }
}

impl AddressSpaceKey for (Version, u32) {
    #[inline]
    fn bits(self) -> u64 {
        self.0.get() ^ u64::from(self.1) << 12
    }
}

/// A direct-mapped cache of fixed size. A change of mappings changes their version, which is part
/// of the key, so entries never need to be invalidated.
pub struct AddressCache<V, S = Version>(Box<[Option<(S, u64, V)>]>);

impl<V: Copy, S: AddressSpaceKey> Default for AddressCache<V, S> {
    fn default() -> Self {
        Self(vec![None; 1 << SLOT_BITS].into())
    }
}

impl<V: Copy, S: AddressSpaceKey> AddressCache<V, S> {
    #[inline(always)]
    fn slot(space: S, address: u64) -> usize {
        let mixed = (address ^ space.bits().rotate_left(40)).wrapping_mul(SCATTER);
        (mixed >> (64 - SLOT_BITS)) as usize
    }

    #[inline(always)]
    pub fn get(&self, space: S, address: u64) -> Option<V> {
        let entry = self.0[Self::slot(space, address)].as_ref()?;
        ((entry.0, entry.1) == (space, address)).then_some(entry.2)
    }

    pub fn insert(&mut self, space: S, address: u64, value: V) {
        self.0[Self::slot(space, address)] = Some((space, address, value));
    }

    #[inline(always)]
    pub fn get_or_insert_with(&mut self, space: S, address: u64, resolve: impl FnOnce() -> V) -> V {
        self.get(space, address).unwrap_or_else(|| {
            std::hint::cold_path();
            let value = resolve();
            self.insert(space, address, value);
            value
        })
    }
}
