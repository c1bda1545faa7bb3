//! The context of a `perf_event` program: `struct bpf_perf_event_data`.

use core::arch::asm;
use core::ffi::c_void;

use aya_ebpf::helpers::bpf_probe_read_kernel;
use recorder_common::kernel::Architecture;

/// The interrupted registers, followed by the period and the data address.
#[derive(Clone, Copy)]
pub struct Context {
    pub pointer: *mut c_void,
    pub architecture: Architecture,
}

impl Context {
    #[inline(always)]
    pub fn ip(self) -> u64 {
        self.word::<128, 256>()
    }

    #[inline(always)]
    pub fn period(self) -> u64 {
        self.word::<168, 272>()
    }

    #[inline(always)]
    pub fn addr(self) -> u64 {
        self.word::<176, 280>()
    }

    /// By the code segment's privilege level, or the exception level.
    #[inline(always)]
    pub fn in_user_space(self) -> bool {
        match self.architecture {
            Architecture::X86_64 => self.load::<136>() & 3 != 0,
            Architecture::Aarch64 => self.load::<264>() & 0xf == 0,
        }
    }

    /// The address of the kernel's `perf_sample_data`. Behind the view that the verifier presents,
    /// the context is three pointers: registers, sample and event.
    #[inline(always)]
    pub fn prepared_sample(self) -> Option<u64> {
        read_kernel_word(self.pointer as u64 + 8)
    }

    #[inline(always)]
    fn word<const X86_64: usize, const AARCH64: usize>(self) -> u64 {
        match self.architecture {
            Architecture::X86_64 => self.load::<X86_64>(),
            Architecture::Aarch64 => self.load::<AARCH64>(),
        }
    }

    /// The verifier wants the offset inside the load instruction. Given plain loads, the compiler
    /// would merge those of the two architectures into one with a computed address.
    #[inline(always)]
    fn load<const OFFSET: usize>(self) -> u64 {
        let word;
        // SAFETY: the verifier checks the offset against the context of the running architecture.
        unsafe {
            asm!(
                "{word} = *(u64 *)({context} + {offset})",
                word = out(reg) word,
                context = in(reg) self.pointer,
                offset = const OFFSET,
                options(nostack, readonly),
            );
        }
        word
    }
}

#[inline(always)]
pub fn read_kernel_word(address: u64) -> Option<u64> {
    // SAFETY: the helper returns an error for an address that cannot be read.
    unsafe { bpf_probe_read_kernel(address as *const u64) }.ok()
}
