//! A cache of the addresses that were seen recently. Every frame of every sample is looked up here.

use std::hash::{BuildHasher, Hash};

use zerocopy::little_endian::U64;

use super::binary::AddressRole;
use crate::format::record::Mode;
use crate::format::sample::{Sample, marker};

const SLOT_BITS: u32 = 13;

/// Hashes of one version of a thread's mappings: one for each role, in the kernel and in user
/// space. A cache key is an address XORed with its salt, so changed mappings make all addresses
/// new. The salts are random enough that different pairs of address and salt do not collide in
/// practice.
#[derive(Default)]
pub struct Salts([[u64; AddressRole::ALL.len()]; 2]);

impl Salts {
    pub fn new(kernel: impl Hash, user: impl Hash) -> Self {
        let hasher = foldhash::quality::FixedState::default();
        let of = |state: u64| AddressRole::ALL.map(|role| hasher.hash_one((state, role)));
        Self([of(hasher.hash_one((Mode::Kernel, kernel))), of(hasher.hash_one((Mode::User, user)))])
    }
}

/// A two-way set-associative cache, so that two keys with the same slot do not keep evicting each
/// other. The newer key of a slot comes first.
pub struct SeenAddresses(Box<[[u64; 2]; 1 << SLOT_BITS]>);

impl Default for SeenAddresses {
    fn default() -> Self {
        Self(vec![[0; 2]; 1 << SLOT_BITS].try_into().expect("it has that length"))
    }
}

impl SeenAddresses {
    /// Adds a sample's addresses, and calls `visit` for each that is new. The call chain usually
    /// starts with the sample's instruction pointer. In that case the pointer is also added in the
    /// role `Sampled` only if `always_adds_ip` is set.
    #[inline(always)]
    pub fn add(
        &mut self,
        salts: &Salts,
        sample: &Sample,
        always_adds_ip: bool,
        mut visit: impl FnMut(Mode, u64, AddressRole),
    ) {
        let mut add =
            |mode, role, chain: &[U64]| self.add_run(salts, mode, role, chain, &mut visit);
        if always_adds_ip || sample.frames().next() != Some((sample.mode(), sample.ip)) {
            add(sample.mode(), AddressRole::Sampled, &[sample.ip.into()]);
        }
        let is_walked = sample.attr.user_stack().is_walked();
        let (mut mode, mut rest) = (Mode::User, sample.callchain);
        while let Some(first) = rest.first() {
            let done = match marker::mode_after(first.get()) {
                Some(marked) => {
                    mode = marked;
                    1
                }
                None if is_walked && mode == Mode::User => {
                    add(mode, AddressRole::WalkedLeaf, &rest[..1])
                        + add(mode, AddressRole::Return, &rest[1..])
                }
                None => add(mode, AddressRole::Frame, rest),
            };
            rest = &rest[done..];
        }
    }

    /// Adds the addresses up to the next context marker, and returns how many there were.
    #[inline(always)]
    fn add_run(
        &mut self,
        salts: &Salts,
        mode: Mode,
        role: AddressRole,
        chain: &[U64],
        visit: &mut impl FnMut(Mode, u64, AddressRole),
    ) -> usize {
        let addresses = chain.iter().map(|entry| entry.get()).take_while(|&it| it < marker::LOWEST);
        let salt = match mode {
            Mode::Kernel => salts.0[0][role as usize],
            Mode::User => salts.0[1][role as usize],
            _ => return addresses.count(),
        };
        let add = |&address: &u64| {
            let key = address ^ salt;
            let slot = &mut self.0[((key ^ key >> SLOT_BITS) % (1 << SLOT_BITS)) as usize];
            if (slot[0] != key) & (slot[1] != key) {
                std::hint::cold_path();
                *slot = [key, slot[0]];
                visit(mode, address, role);
            }
        };
        addresses.inspect(add).count()
    }
}
