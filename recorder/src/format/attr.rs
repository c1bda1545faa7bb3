//! `perf_event_attr`: what an event counts and what its samples hold.

use bitflags::bitflags;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

macro_rules! flag_words {
    ($($(#[$doc:meta])* $name:ident { $($flag:ident = $bit:literal),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
        #[repr(transparent)]
        pub struct $name(u64);

        bitflags! {
            impl $name: u64 {
                $(const $flag = 1 << $bit;)*
                const _ = !0;
            }
        }
    )*};
}

flag_words! {
    /// The fields of a sample.
    SampleType {
        IP = 0, TID = 1, TIME = 2, ADDR = 3, READ = 4, CALLCHAIN = 5, ID = 6, CPU = 7, PERIOD = 8,
        STREAM_ID = 9, RAW = 10, BRANCH_STACK = 11, REGS_USER = 12, STACK_USER = 13, WEIGHT = 14,
        DATA_SRC = 15, IDENTIFIER = 16, TRANSACTION = 17, REGS_INTR = 18, PHYS_ADDR = 19, AUX = 20,
        CGROUP = 21, DATA_PAGE_SIZE = 22, CODE_PAGE_SIZE = 23, WEIGHT_STRUCT = 24,
    }
    /// The values that reading a counter returns.
    ReadFormat { TIME_ENABLED = 0, TIME_RUNNING = 1, ID = 2, GROUP = 3, LOST = 4 }
    /// The bit fields of the attr.
    Flags {
        DISABLED = 0, INHERIT = 1, PINNED = 2, EXCLUSIVE = 3, EXCLUDE_USER = 4, EXCLUDE_KERNEL = 5,
        EXCLUDE_HV = 6, EXCLUDE_IDLE = 7, MMAP = 8, COMM = 9, FREQ = 10, ENABLE_ON_EXEC = 12,
        TASK = 13, WATERMARK = 14, MMAP_DATA = 17, SAMPLE_ID_ALL = 18, EXCLUDE_HOST = 19,
        EXCLUDE_GUEST = 20, EXCLUDE_CALLCHAIN_KERNEL = 21, EXCLUDE_CALLCHAIN_USER = 22, MMAP2 = 23,
        COMM_EXEC = 24, USE_CLOCKID = 25, CONTEXT_SWITCH = 26, KSYMBOL = 29, CGROUP = 32,
        BUILD_ID = 34, DEFER_CALLCHAIN = 38,
    }
    /// The options of a branch stack that change its layout.
    BranchType { HW_INDEX = 17, COUNTERS = 19 }
}

/// Values of [`Attr::kind`] that every kernel has. The numbers of other PMUs are found in sysfs.
pub mod pmu {
    pub const HARDWARE: u32 = 0;
    pub const SOFTWARE: u32 = 1;
    pub const TRACEPOINT: u32 = 2;
    pub const CACHE: u32 = 3;
    pub const RAW: u32 = 4;
    pub const BREAKPOINT: u32 = 5;
}

/// Values of [`Attr::config`] for software events.
pub mod software {
    pub const CPU_CLOCK: u64 = 0;
    pub const TASK_CLOCK: u64 = 1;
    pub const DUMMY: u64 = 9;
    pub const BPF_OUTPUT: u64 = 10;
}

// recorder's tags in `signal_data`, a field that has no other meaning in a file. The two for stacks
// are used only between the rings and the unwinder, and are never written to a file.
const AGGREGATED: u64 = u64::from_le_bytes(*b"aggregat");
const COPIED: u64 = u64::from_le_bytes(*b"stackcpy");
const NEEDS_LEAF_FIXUP: u64 = u64::from_le_bytes(*b"stacktop");
/// Values of `max_stack` for call chains that recorder unwound or fixed up. Such a chain is known
/// to be cut by its sample's marks, not by its length.
const UNWOUND: u16 = u16::MAX;
const LEAF_FIXED_UP: u16 = u16::MAX - 1;
const PRECISE_SHIFT: u32 = 15;

/// The form in which a sample with a call chain contains the user stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum UserStack {
    /// Return addresses, which the kernel found by following frame pointers.
    #[default]
    Walked,
    /// As `Walked`, plus the registers and the top of the stack, to recover a leaf's caller from.
    NeedsLeafFixup,
    /// The registers, and the kernel's fixed-size dump of the stack.
    Dumped,
    /// The registers. A copy of the used part of the stack is passed separately from the sample.
    Copied,
    /// Addresses within the call instructions, found by DWARF unwinding.
    Unwound,
}

impl UserStack {
    /// Whether the call chain has yet to be unwound or fixed up.
    #[inline]
    pub fn is_raw(self) -> bool {
        !matches!(self, Self::Walked | Self::Unwound)
    }

    #[inline]
    pub fn is_walked(self) -> bool {
        matches!(self, Self::Walked | Self::NeedsLeafFixup)
    }
}

/// The first 136 bytes of `perf_event_attr`, in the kernel's layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Attr {
    pub kind: u32,
    pub size: u32,
    pub config: u64,
    /// Samples per second with [`Flags::FREQ`], else occurrences per sample.
    pub period_or_freq: u64,
    pub sample_type: SampleType,
    pub read_format: ReadFormat,
    pub flags: Flags,
    /// In bytes with [`Flags::WATERMARK`], else in samples.
    pub wakeup_after: u32,
    pub breakpoint_type: u32,
    pub config1: u64,
    pub config2: u64,
    pub branch_type: BranchType,
    pub user_regs: u64,
    pub user_stack_bytes: u32,
    pub clock_id: i32,
    pub intr_regs: u64,
    pub aux_watermark: u32,
    pub max_stack: u16,
    pub reserved: u16,
    pub aux_sample_bytes: u32,
    pub aux_action: u32,
    pub signal_data: u64,
    pub config3: u64,
}

impl Attr {
    /// The size of the first published attr.
    pub const OLDEST_SIZE: usize = 64;

    pub fn new(kind: u32, config: u64) -> Self {
        Self { kind, config, ..Self::default() }
    }

    /// Reads an attr of any size: a short one is extended with zeros, and a long one is truncated.
    pub fn parse(bytes: &[u8], big_endian: bool) -> Self {
        let mut attr = Self::new_zeroed();
        let len = bytes.len().min(size_of::<Self>());
        attr.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
        if big_endian {
            super::swap::attr(&mut attr);
        }
        attr
    }

    /// The size to write this attr with. It is kept small, as perf refuses an attr larger than its
    /// own.
    pub fn needed_size(&self) -> usize {
        if self.config3 == 0 { 128 } else { size_of::<Self>() }
    }

    pub fn encode(&self, size: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(&Self { size: size as u32, ..*self }.as_bytes()[..size]);
    }

    /// Whether the event's samples contain any of `fields`.
    #[inline]
    pub fn samples(&self, fields: SampleType) -> bool {
        self.sample_type.intersects(fields)
    }

    #[inline]
    pub fn has(&self, flag: Flags) -> bool {
        self.flags.contains(flag)
    }

    /// `precise_ip`, from 0 to 3. A higher level asks for less skid.
    pub fn precision(&self) -> u8 {
        (self.flags.0 >> PRECISE_SHIFT & 3) as u8
    }

    pub fn set_precision(&mut self, level: u8) {
        self.flags.0 = self.flags.0 & !(3 << PRECISE_SHIFT) | u64::from(level) << PRECISE_SHIFT;
    }

    /// Marks the event as having merged samples. The unused half of a sample's CPU field then holds
    /// how many samples were merged into it, or 0 for an ordinary sample. Merged samples contain
    /// IDENTIFIER, IP, TID, TIME, CPU and PERIOD, and perhaps CALLCHAIN and a CGROUP of 0.
    pub fn mark_aggregated(&mut self) {
        self.signal_data = AGGREGATED;
    }

    #[inline]
    pub fn is_aggregated(&self) -> bool {
        self.signal_data == AGGREGATED
    }

    /// Whether the AUX field of its samples holds labels. perf's own AUX samples have a size.
    #[inline]
    pub fn has_labels(&self) -> bool {
        self.samples(SampleType::AUX) && self.aux_sample_bytes == 0
    }

    /// Whether its samples' user stacks are dumps that have yet to be unwound.
    #[inline]
    pub fn has_dumps(&self) -> bool {
        self.sample_type
            .contains(SampleType::CALLCHAIN | SampleType::REGS_USER | SampleType::STACK_USER)
    }

    #[inline]
    pub fn user_stack(&self) -> UserStack {
        match self.signal_data {
            COPIED => UserStack::Copied,
            NEEDS_LEAF_FIXUP => UserStack::NeedsLeafFixup,
            _ if self.has_dumps() => UserStack::Dumped,
            _ if self.max_stack == UNWOUND => UserStack::Unwound,
            _ => UserStack::Walked,
        }
    }

    /// Tags the attr with the form of its user stacks, for the forms that `sample_type` does not
    /// imply.
    pub fn mark_user_stack(&mut self, kind: UserStack) {
        match kind {
            UserStack::Copied => self.signal_data = COPIED,
            UserStack::NeedsLeafFixup => self.signal_data = NEEDS_LEAF_FIXUP,
            _ => {}
        }
    }

    /// The attr that describes the samples once their raw user stacks have become call chains.
    pub fn with_finished_stacks(mut self) -> Self {
        self.max_stack =
            if self.user_stack() == UserStack::NeedsLeafFixup { LEAF_FIXED_UP } else { UNWOUND };
        self.user_stack_bytes = 0;
        self.signal_data = 0;
        self.flags -= Flags::EXCLUDE_CALLCHAIN_USER;
        self.sample_type -= SampleType::STACK_USER;
        self
    }

    /// The most frames that the kernel puts in a call chain.
    pub fn frame_limit(&self) -> usize {
        const KERNEL_DEFAULT: u16 = 127;
        if self.max_stack == 0 { KERNEL_DEFAULT } else { self.max_stack }.into()
    }

    /// Whether the event takes no samples, and exists only for its side-band records.
    pub fn is_dummy(&self) -> bool {
        (self.kind, self.config) == (pmu::SOFTWARE, software::DUMMY)
    }

    /// Whether a timer drives the event, so that it counts nanoseconds.
    pub fn is_clock(&self) -> bool {
        self.kind == pmu::SOFTWARE
            && matches!(self.config, software::CPU_CLOCK | software::TASK_CLOCK)
    }

    /// Whether kernel code counts each occurrence, as opposed to a timer or a hardware counter.
    pub fn counts_in_software(&self) -> bool {
        !self.is_hardware() && !self.is_clock()
    }

    /// Whether the event needs a hardware counter, of which a CPU has only a few.
    pub fn is_hardware(&self) -> bool {
        !matches!(self.kind, pmu::SOFTWARE | pmu::TRACEPOINT | pmu::BREAKPOINT)
    }

    /// Whether each occurrence is a sample, so that the samples add up to the event's count.
    pub fn samples_every_occurrence(&self) -> bool {
        self.counts_in_software() && !self.has(Flags::FREQ) && self.period_or_freq == 1
    }
}
