//! Reads the user stack of a thread that is off its CPU, given the registers that an eBPF iterator
//! has reported for it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytes::BufMut;
use recorder_common::kernel::Architecture;
use recorder_common::stack::MAX_ABOVE_VM_STACK;
use recorder_common::stack::MAX_STACK_BYTES;
use recorder_common::tasks::UserState;

use crate::format::attr::{Attr, SampleType};
use crate::format::stack_copy::{Piece, StackCopy};

/// How much is copied of a stack whose end is not known, such as a goroutine's.
const GUESSED_STACK_BYTES: u64 = 64 << 10;
/// The largest stack dump that fits in a record beside a kernel stack and the registers.
const MAX_DUMP_BYTES: u32 = 62 << 10;
/// How much of that is left to labels, if there are any.
const LABEL_BYTES: u32 = 12 << 10;

/// For each of perf's x86 registers, its index in `pt_regs`. The four segment registers from DS to
/// GS are never sampled.
const X86_REGISTER_INDEXES: [usize; 24] =
    [10, 5, 11, 12, 13, 14, 4, 19, 16, 18, 17, 20, 0, 0, 0, 0, 9, 8, 7, 6, 3, 2, 1, 0];

pub struct StoppedThread<'a> {
    pub state: &'a UserState,
    is_main: bool,
    /// The thread's `/proc/TID/mem`.
    pub memory: io::Result<File>,
}

impl<'a> StoppedThread<'a> {
    pub fn new(pid: u32, tid: u32, state: &'a UserState) -> Self {
        Self { state, is_main: pid == tid, memory: File::open(format!("/proc/{tid}/mem")) }
    }

    /// The register with this number in perf's numbering.
    pub fn perf_register(&self, number: usize) -> u64 {
        let index = if cfg!(target_arch = "aarch64") {
            Some(&number)
        } else {
            X86_REGISTER_INDEXES.get(number)
        };
        index.and_then(|&at| self.state.registers.get(at).copied()).unwrap_or(0)
    }

    /// Takes the register's index in `pt_regs` on each architecture.
    fn register(&self, x86_64: u64, aarch64: u64) -> u64 {
        self.state.registers[Architecture::NATIVE.choose(x86_64, aarch64) as usize]
    }

    fn stack_pointer(&self) -> u64 {
        self.register(19, 31)
    }

    fn is_32_bit(&self) -> bool {
        let status = self.register(17, 33);
        if cfg!(target_arch = "aarch64") { status & 0x10 != 0 } else { status as u16 == 0x23 }
    }

    /// Reads up to `len` bytes of the thread's memory, as far as they are mapped.
    pub fn read(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        let read =
            self.memory.as_ref().ok().and_then(|memory| memory.read_at(&mut bytes, address).ok());
        bytes.truncate(read.unwrap_or(0));
        bytes
    }

    /// Walks the user stack by frame pointers, as the kernel would.
    pub fn walk(&self, max_frames: usize) -> Vec<u64> {
        let mut frames = vec![self.register(16, 32)];
        let mut pointer = self.register(4, 29);
        while frames.len() < max_frames
            && !self.is_32_bit()
            && let ([outer, caller], _) = self.read(pointer, 16).as_chunks()
        {
            frames.push(u64::from_le_bytes(*caller) & Architecture::NATIVE.address_mask());
            let outer = u64::from_le_bytes(*outer);
            if outer <= pointer {
                break;
            }
            pointer = outer;
        }
        frames
    }

    /// Copies the part of the user stack that is in use.
    pub fn copy(&self) -> StackCopy {
        self.copy_from(self.stack_pointer())
    }

    /// Copies the user stack from an address to its top.
    pub fn copy_from(&self, address: u64) -> StackCopy {
        let address = address & !7;
        let top = if self.is_main { self.state.main_stack_top } else { self.state.thread_pointer };
        let used = top.wrapping_sub(address).saturating_add(8) & !7;
        let is_known = used <= MAX_STACK_BYTES as u64;
        let wanted = if is_known { used } else { GUESSED_STACK_BYTES };
        let bytes = self.read(address, wanted);
        let is_full = bytes.len() as u64 == wanted;
        let pieces = if bytes.is_empty() {
            Vec::new()
        } else {
            vec![Piece { address, bytes: bytes.into() }]
        };
        StackCopy {
            is_complete: is_known && is_full,
            reaches_limit: !is_known && is_full,
            pieces,
            ..StackCopy::default()
        }
    }

    /// Adds the outermost frames of a thread to a copy that has stopped short of them.
    pub fn add_top(&self, copy: &mut StackCopy) {
        let address = self.state.thread_pointer.saturating_sub(MAX_ABOVE_VM_STACK) & !7;
        let ends_below = |last: &Piece| last.address + last.bytes.len() as u64 <= address;
        if !self.is_main && copy.reaches_limit && copy.pieces.last().is_some_and(ends_below) {
            let bytes = self.read(address, MAX_ABOVE_VM_STACK).into();
            copy.pieces.push(Piece { address, bytes });
        }
    }

    /// Encodes the user registers and the stack dump, as in a SAMPLE record.
    pub fn dump(&self, attr: &Attr) -> Vec<u8> {
        let mut out = Vec::new();
        if attr.samples(SampleType::REGS_USER) {
            out.put_u64_le(if self.is_32_bit() { 1 } else { 2 });
            for number in (0..64).filter(|number| attr.user_regs >> number & 1 != 0) {
                out.put_u64_le(self.perf_register(number));
            }
        }
        if attr.samples(SampleType::STACK_USER) {
            let for_labels = if attr.has_labels() { LABEL_BYTES } else { 0 };
            let room = attr.user_stack_bytes.min(MAX_DUMP_BYTES - for_labels).into();
            let bytes = self.read(self.stack_pointer(), room);
            out.put_u64_le(room);
            out.put_slice(&bytes);
            out.put_bytes(0, room as usize - bytes.len());
            out.put_u64_le(bytes.len() as u64);
        }
        out
    }
}
