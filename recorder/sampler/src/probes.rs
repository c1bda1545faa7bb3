//! The two USDT probes. Each is a no-op that an ELF note describes, with a semaphore that the kernel
//! increments while the probe is attached.

use core::arch::{asm, global_asm};
use core::sync::atomic::{AtomicU16, Ordering};

#[unsafe(link_section = ".probes")]
static ALLOC_SEMAPHORE: AtomicU16 = AtomicU16::new(0);
#[unsafe(link_section = ".probes")]
static FREE_SEMAPHORE: AtomicU16 = AtomicU16::new(0);

// Tools tell by this section's address whether the library has been moved.
global_asm!(
    ".pushsection .stapsdt.base, \"aR\"",
    ".hidden stapsdt_base",
    ".globl stapsdt_base",
    "stapsdt_base: .space 1",
    ".popsection"
);

macro_rules! probe {
    ($name:literal, $semaphore:ident, $arguments:literal, $($operands:tt)*) => {
        // SAFETY: it is a no-op. The kernel runs a program there that only reads.
        unsafe {
            asm!(
                "2: nop",
                ".pushsection .note.stapsdt, \"\", \"note\"",
                ".balign 4",
                ".4byte 8, 4f - 3f, 3",
                ".asciz \"stapsdt\"",
                "3: .8byte 2b, stapsdt_base, {semaphore}",
                concat!(".asciz \"otel_memory\", \"", $name, "\", \"", $arguments, "\""),
                "4: .balign 4",
                ".popsection",
                semaphore = sym $semaphore,
                $($operands)*
            )
        }
    };
}

#[inline(always)]
pub fn are_allocations_wanted() -> bool {
    ALLOC_SEMAPHORE.load(Ordering::Relaxed) != 0
}

#[inline(always)]
pub fn are_frees_wanted() -> bool {
    FREE_SEMAPHORE.load(Ordering::Relaxed) != 0
}

/// Each probe is inlined into one function only, and so has one site.
#[inline(always)]
pub fn alloc(block: usize, size: usize, weight: u64, caller: usize) {
    #[cfg(target_arch = "x86_64")]
    probe!(
        "alloc", ALLOC_SEMAPHORE, "8@%rdi 8@%rsi 8@%rdx",
        in("rdi") block, in("rsi") size, in("rdx") weight, in("rcx") caller
    );
    #[cfg(target_arch = "aarch64")]
    probe!(
        "alloc", ALLOC_SEMAPHORE, "8@x0 8@x1 8@x2",
        in("x0") block, in("x1") size, in("x2") weight, in("x3") caller
    );
}

#[inline(always)]
pub fn free(block: usize) {
    #[cfg(target_arch = "x86_64")]
    probe!("free", FREE_SEMAPHORE, "8@%rdi", in("rdi") block);
    #[cfg(target_arch = "aarch64")]
    probe!("free", FREE_SEMAPHORE, "8@x0", in("x0") block);
}
