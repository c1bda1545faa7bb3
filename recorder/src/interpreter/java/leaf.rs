//! Tells how much of its frame an interrupted method has, by the instructions that HotSpot's compilers
//! make for its start and its return.

use recorder_common::kernel::Architecture;

use super::blob::Blob;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Complete,
    /// The stack pointer is this many bytes below where it was at the method's start, and the frame pointer
    /// is the caller's. On aarch64, the return address is in its register.
    Entering(u64),
    /// Only the return address and the caller's frame pointer are on the stack.
    OnlyLinks,
}

pub fn state(architecture: Architecture, blob: &Blob, offset: u64) -> State {
    let (code, at, complete) = (&blob.code.0[..], offset as usize, blob.frame_complete as usize);
    let found = match (architecture, code.get(..complete).filter(|_| at < complete)) {
        (Architecture::X86_64, Some(prologue)) => x86_64_prologue(prologue, at, blob.frame_bytes),
        (Architecture::X86_64, None) => x86_64_epilogue(code, at),
        (Architecture::Aarch64, Some(prologue)) => aarch64_prologue(prologue, at, blob.frame_bytes),
        (Architecture::Aarch64, None) => aarch64_epilogue(code, at),
    };
    found.unwrap_or(State::Complete)
}

const PUSH_RBP: u8 = 0x55;
const POP_RBP: u8 = 0x5d;

/// It is `push rbp; sub rsp`, perhaps with `mov rbp, rsp` between, or else `sub rsp; mov [rsp + N], rbp`.
fn x86_64_prologue(prologue: &[u8], at: usize, frame_bytes: u64) -> Option<State> {
    let is_subtraction = |it: &[u8]| matches!(it, [0x48, 0x81 | 0x83, 0xec]);
    let Some(subtraction) = prologue.windows(3).position(is_subtraction) else {
        // A frame of 16 bytes needs only the push.
        let push = prologue.iter().rposition(|&byte| byte == PUSH_RBP)?;
        return (at <= push).then_some(State::Entering(0));
    };
    let after = subtraction + if prologue[subtraction + 1] == 0x81 { 7 } else { 4 };
    let push = match prologue[..subtraction] {
        [.., PUSH_RBP] => Some(subtraction - 1),
        [.., PUSH_RBP, 0x48, 0x8b, 0xec] => Some(subtraction - 4),
        _ => None,
    };
    match push {
        _ if at <= push.unwrap_or(subtraction) => Some(State::Entering(0)),
        Some(_) if at < after => Some(State::OnlyLinks),
        None if at == after => Some(State::Entering(frame_bytes.checked_sub(8)?)),
        _ => None,
    }
}

/// It is `add rsp; pop rbp; cmp rsp, [r15 + N]; ja; ret`.
fn x86_64_epilogue(code: &[u8], at: usize) -> Option<State> {
    match (code.get(..at)?, code.get(at..)?) {
        (_, [POP_RBP, ..]) => Some(State::OnlyLinks),
        ([.., POP_RBP], [0x49, 0x3b, 0x67 | 0xa7, ..] | [0xe9, ..])
        | ([.., POP_RBP, 0x49, 0x3b, 0x67, _] | [.., POP_RBP, 0x49, 0x3b, 0xa7, _, _, _, _], _)
        | (_, [0xc3, ..]) => Some(State::Entering(0)),
        _ => None,
    }
}

fn instructions(code: &[u8]) -> impl DoubleEndedIterator<Item = u32> {
    code.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it))
}

/// It is `sub sp; stp x29, x30`, or for a large frame `stp x29, x30, [sp, #-16]!; sub sp`.
fn aarch64_prologue(prologue: &[u8], at: usize, frame_bytes: u64) -> Option<State> {
    const PUSH_LINKS: u32 = 0xa9bf_7bfd;
    let is_subtraction =
        |it: u32| it & 0xff80_03ff == 0xd100_03ff || it & 0xffe0_03ff == 0xcb20_03ff;
    let is_store_of_links = |it: u32| it & 0xffc0_7fff == 0xa900_7bfd;
    let has_run = |is_it: &dyn Fn(u32) -> bool| instructions(&prologue[..at]).any(is_it);
    match (has_run(&|it| it == PUSH_LINKS), has_run(&is_subtraction)) {
        (false, false) => Some(State::Entering(0)),
        (true, false) => Some(State::OnlyLinks),
        (false, true) if !has_run(&is_store_of_links) => Some(State::Entering(frame_bytes)),
        _ => None,
    }
}

/// It is `ldp x29, x30; add sp`, or for a large frame `add sp; ldp x29, x30, [sp], #16`. A test for a
/// safepoint and `ret` follow.
fn aarch64_epilogue(code: &[u8], at: usize) -> Option<State> {
    const POP_LINKS: u32 = 0xa8c1_7bfd;
    const RETURN: u32 = 0xd65f_03c0;
    let releases_stack = |it: u32| it == POP_LINKS || it & 0xff80_03ff == 0x9100_03ff;
    let ahead = || instructions(code.get(at..).unwrap_or_default()).take(5);
    if ahead().next()? == POP_LINKS {
        return Some(State::OnlyLinks);
    }
    let left = ahead().position(|it| it == RETURN)?;
    let has_released = instructions(&code[..at]).rev().take(4 - left).any(releases_stack);
    (has_released && !ahead().take(left).any(releases_stack)).then_some(State::Entering(0))
}
