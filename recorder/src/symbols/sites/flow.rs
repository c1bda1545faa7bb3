//! Decodes a function's instructions, and classifies each by its control flow.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use recorder_common::kernel::Architecture;

use super::effects::{self, Effects};

/// Far larger than any function that is written by hand or worth probing.
const MAX_FUNCTION_BYTES: usize = 4 << 20;
/// A jump through a jump table computes its target with an `add` at most this many instructions
/// before it.
const JUMP_TABLE_LOOKBACK: usize = 4;

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next instruction, also after a call.
    Continue,
    /// Through a jump table, within the function.
    Table,
    Return,
    Jump(u64),
    /// A conditional jump.
    Branch(u64),
    /// An indirect jump that does not use a jump table, so it may be a tail call.
    Indirect,
}

/// One decoded instruction.
#[derive(Clone, Copy, Debug)]
pub struct DecodedInstruction {
    pub offset: u64,
    pub flow: Flow,
    /// Whether a uprobe on this instruction works on every kernel.
    pub can_be_probed: bool,
    /// Whether the probe on a function's entry may go after this instruction instead.
    may_be_skipped: bool,
    pub effects: Effects,
}

/// A decoded function. `extent` is its range of file offsets.
pub struct Body {
    pub extent: Range<u64>,
    pub instructions: Vec<DecodedInstruction>,
}

impl Body {
    /// Decodes `code`, which lies at the file offset `start`. `None` unless all of it is valid
    /// instructions, and every jump within it lands on an instruction.
    pub fn decode(architecture: Architecture, code: &[u8], start: u64) -> Option<Self> {
        let extent = start..start.checked_add(code.len() as u64)?;
        if code.len() > MAX_FUNCTION_BYTES {
            return None;
        }
        let instructions = match architecture {
            Architecture::X86_64 => x86_64(code, start)?,
            Architecture::Aarch64 => aarch64(code, &extent)?,
        };
        let body = Self { extent, instructions };
        // glibc jumps past a `lock` prefix if the process has only one thread.
        let skips_lock = |target: u64| {
            body.has_instruction_at(target - 1) && code[(target - 1 - start) as usize] == LOCK
        };
        let agrees = |target| body.has_instruction_at(target) || skips_lock(target);
        let is_sound = body.targets().filter(|target| body.extent.contains(target)).all(agrees);
        is_sound.then_some(body)
    }

    pub fn has_instruction_at(&self, offset: u64) -> bool {
        self.index_of(offset).is_some()
    }

    pub fn index_of(&self, offset: u64) -> Option<usize> {
        self.instructions.binary_search_by_key(&offset, |decoded| decoded.offset).ok()
    }

    /// The targets of all direct jumps.
    pub fn targets(&self) -> impl Iterator<Item = u64> {
        self.instructions.iter().filter_map(|decoded| match decoded.flow {
            Flow::Jump(target) | Flow::Branch(target) => Some(target),
            _ => None,
        })
    }

    /// The instructions that can follow the one at `index`, as offsets. A jump table is taken to
    /// lead to every instruction that no other falls through to.
    pub fn successors(&self, index: usize) -> Vec<u64> {
        let next = self.instructions.get(index + 1).map(|next| next.offset);
        match self.instructions[index].flow {
            Flow::Continue => Vec::from_iter(next),
            Flow::Branch(target) => next.into_iter().chain([target]).collect(),
            Flow::Jump(target) => vec![target],
            Flow::Return | Flow::Indirect => Vec::new(),
            Flow::Table => {
                let pairs = self.instructions.array_windows();
                let blocks =
                    pairs.filter(|[it, _]| !matches!(it.flow, Flow::Continue | Flow::Branch(_)));
                blocks.map(|[_, next]| next.offset).collect()
            }
        }
    }

    /// Where to probe the function's entry: an instruction that every call reaches before it has
    /// changed the stack.
    pub fn entry(&self) -> Option<&DecodedInstruction> {
        let skipped = self.instructions.iter().take_while(|decoded| decoded.may_be_skipped).count();
        let is_passed_once = |decoded: &&DecodedInstruction| {
            !self.targets().any(|target| self.extent.start < target && target <= decoded.offset)
        };
        let later = self.instructions.get(skipped).filter(is_passed_once);
        later.into_iter().chain(self.instructions.first()).find(|it| it.can_be_probed)
    }
}

const LOCK: u8 = 0xf0;

/// The kernel refuses to probe instructions with some prefixes, and some kernels mistake vector
/// instructions for jumps.
fn x86_64_can_be_probed(bytes: &[u8]) -> bool {
    let is_harmless_prefix = |byte: &&u8| matches!(byte, 0x64..=0x67 | 0xf2 | 0xf3);
    let first = bytes.iter().find(|byte| !is_harmless_prefix(byte));
    !matches!(first, Some(0x26 | 0x2e | 0x36 | 0x3e | &LOCK | 0x62 | 0x8f | 0xc4 | 0xc5 | 0xcc))
}

/// `earlier` are the function's instructions before this one.
fn x86_64_flow(instruction: &Instruction, earlier: &[Instruction]) -> Flow {
    let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
    let computes_target = |other: &Instruction| {
        other.mnemonic() == Mnemonic::Add
            && other.op1_kind() == OpKind::Register
            && other.op0_register() == instruction.op0_register()
    };
    let uses_jump_table = || match instruction.op0_kind() {
        OpKind::Register => earlier.iter().rev().take(JUMP_TABLE_LOOKBACK).any(computes_target),
        _ => instruction.memory_base() == Register::None,
    };
    match instruction.mnemonic() {
        Mnemonic::Ret => Flow::Return,
        Mnemonic::Call => Flow::Continue,
        Mnemonic::Jmp if is_direct => Flow::Jump(instruction.near_branch64()),
        Mnemonic::Jmp if uses_jump_table() => Flow::Table,
        Mnemonic::Jmp => Flow::Indirect,
        _ if is_direct => Flow::Branch(instruction.near_branch64()),
        _ => Flow::Continue,
    }
}

fn x86_64(code: &[u8], start: u64) -> Option<Vec<DecodedInstruction>> {
    let instructions = Vec::from_iter(Decoder::with_ip(64, code, start, DecoderOptions::NONE));
    let has_frame_pointer = instructions.iter().any(effects::sets_frame_pointer);
    let decode = |(index, instruction): (usize, &Instruction)| {
        if instruction.is_invalid() {
            return None;
        }
        let offset = instruction.ip();
        let flow = x86_64_flow(instruction, &instructions[..index]);
        let bytes = &code[(offset - start) as usize..][..instruction.len()];
        let can_be_probed = x86_64_can_be_probed(bytes);
        // The kernel must single-step an `endbr64`, but emulates the `push` that usually follows.
        let may_be_skipped = match instruction.mnemonic() {
            Mnemonic::Endbr64 => true,
            Mnemonic::Call | Mnemonic::Jmp | Mnemonic::Pop | Mnemonic::Push => false,
            _ => !can_be_probed && flow == Flow::Continue,
        };
        let effects =
            effects::x86_64(instruction, bytes, &instructions[..index], has_frame_pointer);
        Some(DecodedInstruction { offset, flow, can_be_probed, may_be_skipped, effects })
    };
    instructions.iter().enumerate().map(decode).collect()
}

fn aarch64(code: &[u8], extent: &Range<u64>) -> Option<Vec<DecodedInstruction>> {
    let (words, []) = code.as_chunks() else { return None };
    let words = Vec::from_iter(words.iter().copied().map(u32::from_le_bytes));
    let decode = |(index, &word): (usize, &u32)| {
        let offset = extent.start + 4 * index as u64;
        // The target of an instruction that has a signed word offset in `bits` bits, starting at
        // bit `lowest`.
        let target = |lowest: u32, bits: u32| {
            offset.wrapping_add_signed(
                4 * i64::from((word << (32 - lowest - bits)) as i32 >> (32 - bits)),
            )
        };
        let computes_target = |other: &u32| other >> 24 == 0x8b && other & 31 == word >> 5 & 31;
        let uses_jump_table =
            || words[..index].iter().rev().take(JUMP_TABLE_LOOKBACK).any(computes_target);
        // A literal load from inside the function means that there is data among the instructions.
        if word & 0x3b00_0000 == 0x1800_0000 && extent.contains(&target(5, 19)) {
            return None;
        }
        let flow = if word & 0xffff_fc1f == 0xd65f_0000 || word & !0x400 == 0xd65f_0bff {
            Flow::Return // ret, retaa, retab
        } else if word & 0xffff_fc1f == 0xd61f_0000 {
            if uses_jump_table() { Flow::Table } else { Flow::Indirect } // br
        } else if word >> 26 == 0b101 {
            Flow::Jump(target(0, 26)) // b
        } else if word >> 24 == 0x54 || word >> 25 & 0x3f == 0x1a {
            Flow::Branch(target(5, 19)) // b.cond, cbz, cbnz
        } else if word >> 25 & 0x3f == 0x1b {
            Flow::Branch(target(5, 14)) // tbz, tbnz
        } else {
            Flow::Continue
        };
        // A trap between an exclusive load and its store would make the store fail every time.
        let exclusives = words[..index].iter().rev().take(EXCLUSIVE_LOOKBACK);
        let latest = exclusives.copied().find(|&other| is_exclusive(other));
        let is_in_exclusive = latest.is_some_and(|other| other & LOAD_BIT != 0);
        let can_be_probed = aarch64_can_be_probed(word) && !is_in_exclusive;
        let may_be_skipped = !can_be_probed && flow == Flow::Continue;
        let effects = effects::aarch64(word);
        Some(DecodedInstruction { offset, flow, can_be_probed, may_be_skipped, effects })
    };
    words.iter().enumerate().map(decode).collect()
}

/// The most instructions between an exclusive load and its store that the architecture allows.
const EXCLUSIVE_LOOKBACK: usize = 32;
const LOAD_BIT: u32 = 1 << 22;

/// Whether it is `ldxr`, `stxr` or one of their forms. `ldar`, `stlr` and `cas` are not.
fn is_exclusive(word: u32) -> bool {
    let is_cas_of_pair = word & 0x8020_0000 == 0x0020_0000;
    word & 0x3f80_0000 == 0x0800_0000 && !is_cas_of_pair
}

/// The kernel can neither step nor simulate these instructions, and refuses to probe them.
fn aarch64_can_be_probed(word: u32) -> bool {
    const DAIF: u32 = 0xd53b_4220;
    let is_waiting_hint = (0xd503_203f..=0xd503_20bf).contains(&word) && word & 31 == 31;
    let refused = [
        word & 0x3f80_0000 == 0x0800_0000, // ldxr, stxr, casp
        word & 0x3b00_0000 == 0x1800_0000, // a literal load
        word & 0xfff0_0000 == 0xd510_0000, // msr of a register
        word & 0xfff8_f01f == 0xd500_401f, // msr of an immediate
        word & !31 == DAIF,                // mrs of the interrupt masks
        word >> 24 == 0xd4,                // svc, brk
        word & 0x3b20_0c00 == 0x1900_0400, // the memory copy and set instructions
        word & 0xfe9f_0800 == 0xd61f_0800, // a branch that authenticates its target
        is_waiting_hint,                   // yield, wfe, wfi, sev, sevl
    ];
    !refused.contains(&true)
}
