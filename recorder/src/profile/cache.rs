//! Remembers what an address came to, so that each is resolved about once.

use super::space::Version;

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
    pub fn get_or_insert_with(&mut self, scope: S, address: u64, resolve: impl FnOnce() -> V) -> V {
        let mixed = (address ^ scope.bits().rotate_left(40)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        match &mut self.0[(mixed >> (64 - SLOT_BITS)) as usize] {
            Some(entry) if (entry.0, entry.1) == (scope, address) => entry.2,
            slot => {
                std::hint::cold_path();
                slot.insert((scope, address, resolve())).2
            }
        }
    }
}
