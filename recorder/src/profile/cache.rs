//! Remembers what an address came to, so that each is resolved about once.

use recorder_common::names::SCATTER;

use crate::machine::Version;

const SLOT_BITS: u32 = 15;

/// What an address is looked up in.
pub trait Scope: Copy + Eq {
    fn bits(self) -> u64;
}

impl Scope for Version {
    #[inline]
    fn bits(self) -> u64 {
        self.get()
    }
}

impl Scope for (Version, u32) {
    #[inline]
    fn bits(self) -> u64 {
        self.0.get() ^ u64::from(self.1) << 12
    }
}

/// Direct-mapped and of fixed size. A change of mappings changes their version, which is part of
/// the key, so nothing is ever invalidated.
pub struct AddressCache<V, S = Version>(Box<[Option<(S, u64, V)>]>);

impl<V: Copy, S: Scope> Default for AddressCache<V, S> {
    fn default() -> Self {
        Self(vec![None; 1 << SLOT_BITS].into())
    }
}

impl<V: Copy, S: Scope> AddressCache<V, S> {
    #[inline(always)]
    fn slot(scope: S, address: u64) -> usize {
        let mixed = (address ^ scope.bits().rotate_left(40)).wrapping_mul(SCATTER);
        (mixed >> (64 - SLOT_BITS)) as usize
    }

    #[inline(always)]
    pub fn get(&self, scope: S, address: u64) -> Option<V> {
        let entry = self.0[Self::slot(scope, address)].as_ref()?;
        ((entry.0, entry.1) == (scope, address)).then_some(entry.2)
    }

    pub fn insert(&mut self, scope: S, address: u64, value: V) {
        self.0[Self::slot(scope, address)] = Some((scope, address, value));
    }

    #[inline(always)]
    pub fn get_or_insert_with(&mut self, scope: S, address: u64, resolve: impl FnOnce() -> V) -> V {
        self.get(scope, address).unwrap_or_else(|| {
            std::hint::cold_path();
            let value = resolve();
            self.insert(scope, address, value);
            value
        })
    }
}
