//! Reads words from the stack memory that came with a sample: the kernel's stack dump, or the eBPF
//! program's stack copy.

use std::cell::Cell;

use crate::format::note::Cut;
use crate::format::stack_copy::{Piece, StackCopy};

pub struct Memory<'a> {
    /// The address and bytes of the piece that was read last.
    current: Cell<(u64, &'a [u8])>,
    pieces: &'a [Piece],
    /// The error for a read above the end of all the memory.
    beyond: Cut,
}

impl<'a> Memory<'a> {
    /// `is_full` means that the dump reached its size limit, so the stack continues beyond it.
    pub fn of_dump(start: u64, bytes: &'a [u8], is_full: bool) -> Self {
        let beyond = if is_full { Cut::DumpTooSmall } else { Cut::BadStack };
        Self { current: Cell::new((start, bytes)), pieces: &[], beyond }
    }

    pub fn of_copy(copy: &'a StackCopy) -> Self {
        let beyond = if copy.reaches_limit { Cut::TooDeep } else { Cut::BadStack };
        Self { current: Cell::new((0, &[])), pieces: &copy.pieces, beyond }
    }

    #[inline]
    pub fn word(&self, address: u64) -> Result<u64, Cut> {
        word_in(self.current.get(), address).map_or_else(|| self.word_elsewhere(address), Ok)
    }

    /// Why a step has failed that needed the stack up to about this address.
    pub fn failure_at(&self, address: u64) -> Cut {
        self.word(address)
            .err()
            .filter(|&cause| cause != Cut::BadStack)
            .unwrap_or(Cut::NoUnwindInfo)
    }

    fn word_elsewhere(&self, address: u64) -> Result<u64, Cut> {
        let after = self.pieces.partition_point(|piece| piece.address <= address);
        if let Some(piece) = self.pieces[..after].last() {
            self.current.set((piece.address, &piece.bytes));
        }
        let is_beyond = address >= self.current.get().0 && after == self.pieces.len();
        word_in(self.current.get(), address).ok_or(if is_beyond {
            self.beyond
        } else {
            Cut::BadStack
        })
    }
}

#[inline]
fn word_in((start, bytes): (u64, &[u8]), address: u64) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(address.checked_sub(start)? as usize..)?.first_chunk()?))
}
