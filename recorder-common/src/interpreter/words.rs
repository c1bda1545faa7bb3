//! The first words of the object that a reader has loaded last.

use zerocopy::{FromZeros, IntoBytes};

use super::Memory;

#[derive(FromZeros)]
#[repr(C)]
pub struct Words(pub [u64; 32]);

impl Words {
    #[inline(always)]
    pub fn load(&mut self, memory: &impl Memory, address: u64, words: usize) -> Option<()> {
        memory.read(address, self.0[..words].as_mut_bytes()).then_some(())
    }

    /// Returns the object's bytes from `offset` to the end of that word.
    #[inline(always)]
    pub fn at(&self, offset: u16) -> u64 {
        self.0[usize::from(offset / 8) % self.0.len()] >> (offset % 8 * 8)
    }

    #[inline(always)]
    pub fn u32_at(&self, offset: u16) -> u64 {
        self.at(offset) & 0xffff_ffff
    }
}
