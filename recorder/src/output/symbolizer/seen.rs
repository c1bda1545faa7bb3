//! The addresses that were dealt with lately. Every frame of every sample is looked up here.

use std::hash::{BuildHasher, Hash};

use zerocopy::little_endian::U64;

use super::binary::Role;
use crate::format::record::Mode;
use crate::format::sample::{Sample, marker};

const SLOT_BITS: u32 = 13;

/// Stands for one state of a thread's mappings: a number for each role, in the kernel and in user
/// space. They are random enough that an address under one is never taken for another under another.
#[derive(Default)]
pub struct Salts([[u64; Role::ALL.len()]; 2]);

impl Salts {
    pub fn new(kernel: impl Hash, user: impl Hash) -> Self {
        let hasher = foldhash::quality::FixedState::default();
        let of = |state: u64| Role::ALL.map(|role| hasher.hash_one((state, role)));
        Self([of(hasher.hash_one((Mode::Kernel, kernel))), of(hasher.hash_one((Mode::User, user)))])
    }
}

/// Two keys to a slot, the later one first, so that two that share it do not take turns.
pub struct Seen(Box<[[u64; 2]; 1 << SLOT_BITS]>);

impl Default for Seen {
    fn default() -> Self {
        Self(vec![[0; 2]; 1 << SLOT_BITS].try_into().expect("it has that length"))
    }
}

impl Seen {
    /// Visits those of a sample's addresses that are new. Its chain starts with its own address as a
    /// rule, which then counts apart only with `tells_sampled`.
    #[inline(always)]
    pub fn add(
        &mut self,
        salts: &Salts,
        sample: &Sample,
        tells_sampled: bool,
        mut visit: impl FnMut(Mode, u64, Role),
    ) {
        let mut add =
            |mode, role, chain: &[U64]| self.add_run(salts, mode, role, chain, &mut visit);
        if tells_sampled || sample.frames().next() != Some((sample.mode(), sample.ip)) {
            add(sample.mode(), Role::Sampled, &[sample.ip.into()]);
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
                    add(mode, Role::WalkedLeaf, &rest[..1]) + add(mode, Role::Return, &rest[1..])
                }
                None => add(mode, Role::Frame, rest),
            };
            rest = &rest[done..];
        }
    }

    /// Takes the addresses up to the next marker, and returns their number.
    #[inline(always)]
    fn add_run(
        &mut self,
        salts: &Salts,
        mode: Mode,
        role: Role,
        chain: &[U64],
        visit: &mut impl FnMut(Mode, u64, Role),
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
