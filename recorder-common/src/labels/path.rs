//! A compiled label expression, and its evaluator, which runs both in eBPF and in userspace.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::interpreter::Memory;
use crate::kernel::Architecture;

/// The most pointers that one expression follows.
pub const MAX_LOADS: usize = 8;

/// The values of [`Path::start`]: the first value of a path.
pub mod start {
    pub const ZERO: u8 = 0;
    /// The load bias of the binary.
    pub const BASE: u8 = 1;
    /// A register, plus `scale` times another.
    pub const REGISTER: u8 = 2;
    pub const THREAD_POINTER: u8 = 3;
    /// The next three are a library's thread-local block. They differ in the relocation that the
    /// dynamic linker has applied at `slot`: an offset from the thread pointer, a module id, or a TLS
    /// descriptor.
    pub const BLOCK_BY_OFFSET: u8 = 4;
    pub const BLOCK_BY_MODULE: u8 = 5;
    pub const BLOCK_BY_DESCRIPTOR: u8 = 6;
    /// The address of a tracepoint's record, which is in the kernel.
    pub const RECORD: u8 = 7;
    /// The data that the record's `__data_loc` field at `slot` points to.
    pub const RECORD_DATA: u8 = 8;
}

/// A chain of loads. Each reads at the value so far plus its offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Path {
    pub start: u8,
    /// Indexes into `pt_regs`.
    pub register: u8,
    pub index_register: u8,
    pub scale: u8,
    pub loads: u8,
    /// The size of the last load. The others read pointers.
    pub last_bytes: u8,
    /// The result is shifted left and then right by these many bits, to leave only its own.
    pub left_shift: u8,
    pub right_shift: u8,
    pub is_signed: u32,
    /// Whether the table of a thread's TLS blocks is musl's and not glibc's.
    pub is_musl: u32,
    pub slot: u64,
    /// The offset in the thread-local block that the relocation at `slot` is for.
    pub slot_target: u64,
    pub offsets: [u64; MAX_LOADS],
    /// It is added after the last load.
    pub addend: u64,
}

/// The values of [`Recipe::form`].
pub mod form {
    pub const NUMBER: u16 = 0;
    pub const HEX: u16 = 1;
    /// Like `HEX`, but 0 is no value.
    pub const POINTER: u16 = 2;
    /// The value is the address of a text that ends with a NUL, or at the length.
    pub const TEXT: u16 = 3;
    /// The text has exactly the length.
    pub const COUNTED_TEXT: u16 = 4;
    /// The value is the address of a goroutine's labels: a map before Go 1.24, and then a slice.
    pub const GO_MAP: u16 = 5;
    pub const GO_SLICE: u16 = 6;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Recipe {
    pub value: Path,
    /// For a text.
    pub length: Path,
    pub form: u16,
    /// See [`super::EntryHeader::fold`].
    pub fold: u16,
    pub padding: u32,
}

/// Why a path leads to no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Failure {
    Unreadable = super::kind::UNKNOWN,
    Null = super::kind::NONE,
}

/// The thread that a path is followed in.
pub trait Thread: Memory {
    fn architecture(&self) -> Architecture;
    fn register(&self, index: u8) -> Option<u64>;
    fn thread_pointer(&self) -> u64;
    fn record(&self) -> u64;
    fn kernel_word(&self, address: u64) -> Option<u64>;
}

/// A TLS descriptor's argument is an offset from the thread pointer if it is this small, and
/// otherwise points to a module id.
const MAX_STATIC_OFFSET: u64 = 1 << 22;

impl Path {
    /// Whether the result is an address in the kernel.
    #[inline(always)]
    pub fn ends_in_kernel(&self) -> bool {
        self.start >= start::RECORD && self.loads == 0
    }

    /// Sets `value` to the path's first. It is not returned, since the compiler would copy it from an
    /// unset register on a failure too, which the verifier refuses.
    #[inline(always)]
    pub fn begin(&self, thread: &impl Thread, base: u64, value: &mut u64) -> Result<(), Failure> {
        let known = |word: Option<u64>| word.ok_or(Failure::Unreadable);
        *value = match self.start {
            start::ZERO => 0,
            start::BASE => base,
            start::REGISTER => {
                let index = known(thread.register(self.index_register))?;
                known(thread.register(self.register))?
                    .wrapping_add(index.wrapping_mul(self.scale.into()))
            }
            start::RECORD => thread.record(),
            start::RECORD_DATA => {
                thread.record() + (known(thread.kernel_word(thread.record() + self.slot))? & 0xffff)
            }
            _ => self.thread_local_block(thread, base)?,
        };
        Ok(())
    }

    #[inline(always)]
    fn thread_local_block(&self, thread: &impl Thread, base: u64) -> Result<u64, Failure> {
        let word = |address: u64| thread.word(address).ok_or(Failure::Unreadable);
        // Either is 0 until the dynamic linker has set it.
        let set = |value: u64| if value == 0 { Err(Failure::Unreadable) } else { Ok(value) };
        let pointer = set(thread.thread_pointer())?;
        if self.start == start::THREAD_POINTER {
            return Ok(pointer);
        }
        let relocated = set(word(base.wrapping_add(self.slot))?)?;
        let is_small = relocated.wrapping_add(MAX_STATIC_OFFSET) < 2 * MAX_STATIC_OFFSET;
        let module = match self.start {
            start::BLOCK_BY_MODULE => relocated,
            start::BLOCK_BY_DESCRIPTOR if !is_small => word(relocated)?,
            _ => return Ok(pointer.wrapping_add(relocated).wrapping_sub(self.slot_target)),
        };
        // The thread's vector has an entry for each module, and its length just before the first.
        let (vector_offset, entry_bytes, length_offset) = if self.is_musl != 0 {
            (thread.architecture().choose(8, -8i64 as u64), 8, 0)
        } else {
            (thread.architecture().choose(8, 0), 16, 16)
        };
        let vector = word(pointer.wrapping_add(vector_offset))?;
        if module > word(vector.wrapping_sub(length_offset))? {
            return Err(Failure::Null);
        }
        match word(vector.wrapping_add(module.wrapping_mul(entry_bytes)))? {
            // The block is allocated when the thread first uses it.
            0 | u64::MAX => Err(Failure::Null),
            block => Ok(block),
        }
    }

    /// Replaces the first `value` with the last. With `is_address`, a null pointer at the end is no
    /// value, whatever is added to it.
    #[inline(always)]
    pub fn follow(
        &self,
        thread: &impl Thread,
        value: &mut u64,
        is_address: bool,
    ) -> Result<(), Failure> {
        let is_null =
            |value: u64, loads: u8| value == 0 && (loads > 0 || self.start == start::REGISTER);
        for load in (0..MAX_LOADS as u8).take_while(|&it| core::hint::black_box(it) < self.loads) {
            if is_null(*value, load) {
                return Err(Failure::Null);
            }
            let address = value.wrapping_add(self.offsets[usize::from(load)]);
            if load == 0 && self.start >= start::RECORD {
                *value = thread.kernel_word(address).ok_or(Failure::Unreadable)?;
                continue;
            }
            let bytes = if load + 1 == self.loads { self.last_bytes } else { 8 };
            let len = core::hint::black_box(usize::from(bytes).wrapping_sub(1)) % 8 + 1;
            *value = 0;
            if !thread.read(address, &mut value.as_mut_bytes()[..len]) {
                return Err(Failure::Unreadable);
            }
        }
        if is_address && is_null(*value, self.loads) {
            return Err(Failure::Null);
        }
        let shifted = value.wrapping_add(self.addend).wrapping_shl(self.left_shift.into());
        *value = if self.is_signed != 0 {
            (shifted as i64).wrapping_shr(self.right_shift.into()) as u64
        } else {
            shifted.wrapping_shr(self.right_shift.into())
        };
        Ok(())
    }
}

impl Recipe {
    #[inline(always)]
    pub fn is_address(&self) -> bool {
        self.form >= form::POINTER
    }

    /// The [`super::kind`] of its entries, if it gives a number.
    #[inline(always)]
    pub fn number_kind(&self) -> Option<u8> {
        match self.form {
            form::NUMBER if self.value.is_signed != 0 => Some(super::kind::SIGNED),
            form::NUMBER => Some(super::kind::UNSIGNED),
            form::HEX | form::POINTER => Some(super::kind::HEX),
            _ => None,
        }
    }
}
