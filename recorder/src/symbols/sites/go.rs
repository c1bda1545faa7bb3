//! Finds where to probe the entry of a Go function.
//!
//! Most begin by checking that their goroutine's stack has room. If it has not, or the goroutine is
//! asked to yield, they call the runtime and then start again from their first instruction. So the
//! probe goes after that check, which each call passes once.

use iced_x86::{Decoder, DecoderOptions, Mnemonic, Register};
use recorder_common::kernel::Architecture;
use recorder_common::probes::Trap;

/// The check is among this many instructions, even for the largest frames.
const CHECK_INSTRUCTIONS: usize = 8;
/// The offset of `stackguard0` in Go's `g`. With cgo, some functions use the next word.
const STACK_GUARD: u64 = 16;

/// The length in bytes of the stack check at the start of `code`, which is 0 if it has none.
pub fn stack_check_len(architecture: Architecture, code: &[u8]) -> u64 {
    match architecture {
        Architecture::X86_64 => x86_64(code),
        Architecture::Aarch64 => aarch64(code),
    }
    .unwrap_or(0)
}

/// How the kernel runs the instruction at the start of `code`, which follows the stack check.
pub fn trap_of(architecture: Architecture, code: &[u8]) -> Trap {
    const PUSH_RBP: u8 = 0x55;
    let is_push = architecture == Architecture::X86_64 && code.first() == Some(&PUSH_RBP);
    if is_push { Trap::Emulated } else { Trap::Stepped }
}

/// The check ends with a `cmp` against the guard, and a `jbe`.
fn x86_64(code: &[u8]) -> Option<u64> {
    let all = Decoder::new(64, code, DecoderOptions::NONE).into_iter().take(CHECK_INSTRUCTIONS);
    let before_frame = all.take_while(|it| {
        it.mnemonic() != Mnemonic::Push
            && (it.mnemonic() == Mnemonic::Cmp || it.op0_register() != Register::RSP)
            && !matches!(it.mnemonic(), Mnemonic::Call | Mnemonic::Jmp | Mnemonic::Ret)
    });
    Vec::from_iter(before_frame).array_windows().find_map(|[compare, jump]| {
        let is_check = compare.mnemonic() == Mnemonic::Cmp
            && matches!(compare.op0_register(), Register::RSP | Register::R12 | Register::RAX)
            && [STACK_GUARD, STACK_GUARD + 8].contains(&compare.memory_displacement64())
            && matches!(compare.memory_base(), Register::R14 | Register::RCX)
            && jump.mnemonic() == Mnemonic::Jbe;
        is_check.then(|| jump.next_ip())
    })
}

/// The check begins by loading the guard from `g`, which is in x28, and ends with a `b.ls`.
fn aarch64(code: &[u8]) -> Option<u64> {
    let words = code.as_chunks().0.iter().take(CHECK_INSTRUCTIONS).copied().map(u32::from_le_bytes);
    let mut words = words.peekable();
    words.peek().filter(|&&first| first & !0x41f == 0xf940_0b80)?;
    let last = words.position(|word| word & 0xff00_001f == 0x5400_0009)?;
    Some(4 * (last as u64 + 1))
}
