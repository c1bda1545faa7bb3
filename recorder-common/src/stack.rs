//! How the used part of a user stack gets to userspace.
//!
//! A stack is one range of memory, or up to three where a signal handler or Go's runtime runs on a
//! stack of its own. Before the sample itself, the program writes each range to the sample's ring
//! through the stack output event, in pieces of at most a page. Both sides cache the last [`SLOTS`]
//! pages that went through each ring, so an unchanged page is not sent again.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::kernel::Architecture;

/// Stacks are read in aligned pieces of this size. No kernel has smaller pages.
pub const PAGE_BYTES: usize = 4096;
pub const PAGE_WORDS: usize = PAGE_BYTES / 8;
pub const SLOTS: usize = 128;
/// How much of a stack is read at most.
pub const MAX_STACK_BYTES: usize = SLOTS * PAGE_BYTES;
pub const MAX_RANGES: usize = 3;
/// The most that a thread's stack holds above Ruby's VM stack.
pub const MAX_ABOVE_VM_STACK: u64 = 64 << 10;
/// Words are scanned and compared in blocks of this many. A block of zeros follows a piece's words,
/// so that its last block can be read whole.
pub const BLOCK_WORDS: usize = 8;

/// The slot for the page at `address`, in the cache of the pages that were sent.
#[inline(always)]
pub fn slot_of(address: u64) -> usize {
    address as usize / PAGE_BYTES % SLOTS
}

/// Bits of [`PieceHeader::flags`].
pub mod piece {
    /// The piece is the lowest of its range, and is sent last. A piece without this flag is a page
    /// to put in the cache.
    pub const ENDS_RANGE: u32 = 1;
    /// The piece ends the stack's first range, so it begins a new copy.
    pub const FIRST_RANGE: u32 = 2;
    /// The ranges are certain to hold every frame.
    pub const REACHES_TOP: u32 = 4;
    /// The stack may continue beyond [`MAX_STACK_BYTES`](super::MAX_STACK_BYTES).
    pub const REACHES_LIMIT: u32 = 8;
    /// The piece is not stack memory, but a code object or frames. See [`crate::interpreter`].
    pub const INTERPRETED_CODE: u32 = 16;
    pub const INTERPRETED_FRAMES: u32 = 32;
}

/// What comes before the bytes of a piece.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct PieceHeader {
    pub address: u64,
    pub len: u32,
    pub flags: u32,
    /// With [`piece::ENDS_RANGE`], `end` is the address where the range ends. `unread` has a bit
    /// for the slot of each page of the range that could not be read, because it was never touched
    /// or is swapped out.
    pub end: u64,
    pub unread: [u64; SLOTS / 64],
}

#[repr(C)]
pub struct Piece {
    pub header: PieceHeader,
    pub words: [u64; PAGE_WORDS + BLOCK_WORDS],
}

/// The program's copy of a page that userspace has cached.
#[repr(C)]
pub struct Slot {
    pub len: u64,
    pub words: [u64; PAGE_WORDS + BLOCK_WORDS],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct StackRange {
    pub start: u64,
    pub end: u64,
}

/// The memory that holds the running thread's user frames.
#[repr(C)]
pub struct Extent {
    /// The innermost range comes first. There is one more than is used, so that masking an index
    /// proves it in bounds.
    pub ranges: [StackRange; MAX_RANGES + 1],
    pub len: u64,
    /// Bits of [`piece`].
    pub flags: u32,
    /// How many more pages may be read.
    pub room: u32,
    /// Whether the extent has been found for the current sample.
    pub is_known: u32,
    pub is_go: u32,
    /// The index of the range that is being scanned or sent, and the address of its next piece.
    pub range: u64,
    pub next: u64,
}

/// The byte offsets of the kernel's struct members that show the extent of a user stack.
#[derive(Clone, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct TaskLayout {
    /// In `task_struct`.
    pub address_space: u64,
    pub thread_pointer: u64,
    pub signal_stack: u64,
    pub signal_stack_size: u64,
    pub kernel_stack: u64,
    /// The offset of `pt_regs` in the kernel stack. It is for kernels without `bpf_task_pt_regs`.
    pub user_registers: u64,
    /// In `mm_struct`.
    pub main_stack_top: u64,
    /// In `vm_area_struct`.
    pub mapping_end: u64,
}

impl TaskLayout {
    pub const UNKNOWN: Self = Self {
        address_space: 0,
        thread_pointer: 0,
        signal_stack: 0,
        signal_stack_size: 0,
        kernel_stack: 0,
        user_registers: 0,
        main_stack_top: 0,
        mapping_end: 0,
    };
}

impl Architecture {
    /// The architecture that userspace runs on.
    pub const NATIVE: Self =
        if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    #[inline(always)]
    pub fn choose(self, x86_64: u64, aarch64: u64) -> u64 {
        match self {
            Self::X86_64 => x86_64,
            Self::Aarch64 => aarch64,
        }
    }

    /// The bits of a return address that are not a pointer authentication code.
    #[inline(always)]
    pub fn address_mask(self) -> u64 {
        self.choose(u64::MAX, (1 << 48) - 1)
    }

    /// Whether these eight bytes of code may end with a call instruction. If not, the address after
    /// them is not a return address, though it may be a pointer to the next function.
    #[inline(always)]
    pub fn may_end_with_call(self, code: u64) -> bool {
        let byte = |from_end: u64| (code >> (64 - 8 * from_end)) as u8;
        match self {
            Self::X86_64 => {
                // The ModRM byte tells a near or far call from the other meanings of opcode 0xff.
                let is_indirect = |len: u64| (code >> (64 - 8 * len)) & 0x30ff == 0x10ff;
                byte(5) == 0xe8
                    || is_indirect(2)
                    || is_indirect(3)
                    || is_indirect(4)
                    || is_indirect(6)
                    || is_indirect(7)
            }
            // `bl`, and the forms of `blr`.
            Self::Aarch64 => byte(1) & 0xfc == 0x94 || byte(1) & 0xfe == 0xd6 && byte(2) == 0x3f,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn may_end_with_call(last: &[u8]) -> bool {
        let mut code = [0x90; 8];
        code[8 - last.len()..].copy_from_slice(last);
        Architecture::X86_64.may_end_with_call(u64::from_le_bytes(code))
    }

    #[test]
    fn every_form_of_call_is_known_and_the_end_of_a_function_is_not_one() {
        let calls: [&[u8]; 7] = [
            &[0xe8, 0x86, 0xff, 0xff, 0xff],
            &[0x41, 0xff, 0xd7],
            &[0xff, 0x50, 8],
            &[0xff, 0x5d, 8],
            &[0xff, 0x54, 0x24, 8],
            &[0xff, 0x15, 1, 2, 3, 0],
            &[0xff, 0x94, 0x24, 1, 2, 0, 0],
        ];
        assert_eq!(calls.map(may_end_with_call), [true; 7]);
        assert!(!may_end_with_call(&[0xe8, 0x86, 0xff, 0xff, 0xff, 0xc9, 0xc3]));
        assert!(!may_end_with_call(&[0xff, 0xe0]));
    }
}
