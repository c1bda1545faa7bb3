//! Remembers what an address came to, so that each is resolved about once.

use super::space::Version;

const SLOT_BITS: u32 = 15;

/// Direct-mapped and of fixed size. A change of mappings changes their version, which is part of
/// the key, so nothing is ever invalidated.
pub struct AddressCache<V>(Box<[Option<(Version, u64, V)>]>);

impl<V: Copy> Default for AddressCache<V> {
    fn default() -> Self {
        Self(vec![None; 1 << SLOT_BITS].into())
    }
}

impl<V: Copy> AddressCache<V> {
    #[inline]
    pub fn get_or_insert_with(
        &mut self,
        version: Version,
        address: u64,
        resolve: impl FnOnce() -> V,
    ) -> V {
        let mixed = (address ^ version.get().rotate_left(40)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        match &mut self.0[(mixed >> (64 - SLOT_BITS)) as usize] {
            Some((cached_version, cached_address, value))
                if (*cached_version, *cached_address) == (version, address) =>
            {
                *value
            }
            slot => slot.insert((version, address, resolve())).2,
        }
    }
}
