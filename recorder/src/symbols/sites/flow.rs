//! A function's instructions, by where control goes from each.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use recorder_common::kernel::Architecture;

/// Far larger than any function that is written by hand or worth probing.
const MAX_FUNCTION_BYTES: usize = 4 << 20;
/// A jump through a table adds up its address within so many instructions before it.
const TABLE_REACH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next one, or within the function by a table.
    Onward,
    Return,
    Jump(u64),
    /// A jump that may not be taken.
    Branch(u64),
    /// A jump to an address that is in a register or in memory.
    Computed,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub offset: u64,
    pub flow: Flow,
    /// Whether every kernel can run it from under a probe.
    pub takes_probe: bool,
    /// Whether a function's entry is as well probed after it.
    may_be_skipped: bool,
}

pub struct Body {
    pub extent: Range<u64>,
    pub steps: Vec<Step>,
}

impl Body {
    /// `None` unless all of `code`, which lies at the offset `start`, is instructions.
    pub fn decode(architecture: Architecture, code: &[u8], start: u64) -> Option<Self> {
        let extent = start..start.checked_add(code.len() as u64)?;
        let steps = match architecture {
            _ if code.len() > MAX_FUNCTION_BYTES => return None,
            Architecture::X86_64 => x86_64(code, start)?,
            Architecture::Aarch64 => aarch64(code, &extent)?,
        };
        let body = Self { extent, steps };
        // glibc jumps past a `lock` prefix where a process has one thread.
        let skips_lock = |target: u64| {
            body.has_instruction_at(target - 1) && code[(target - 1 - start) as usize] == LOCK
        };
        let agrees = |target| body.has_instruction_at(target) || skips_lock(target);
        let is_sound = body.targets().filter(|target| body.extent.contains(target)).all(agrees);
        is_sound.then_some(body)
    }

    pub fn has_instruction_at(&self, offset: u64) -> bool {
        self.steps.binary_search_by_key(&offset, |step| step.offset).is_ok()
    }

    pub fn targets(&self) -> impl Iterator<Item = u64> {
        self.steps.iter().filter_map(|step| match step.flow {
            Flow::Jump(target) | Flow::Branch(target) => Some(target),
            _ => None,
        })
    }

    /// An instruction that each call passes first, with the stack as it came.
    pub fn entry(&self) -> Option<u64> {
        let skipped = self.steps.iter().take_while(|step| step.may_be_skipped).count();
        let is_passed_once = |step: &&Step| {
            !self.targets().any(|target| self.extent.start < target && target <= step.offset)
        };
        let later = self.steps.get(skipped).filter(is_passed_once);
        later.into_iter().chain(self.steps.first()).find(|it| it.takes_probe).map(|it| it.offset)
    }
}

const LOCK: u8 = 0xf0;

/// The kernel refuses some prefixes, and has taken vector instructions for jumps.
fn x86_64_takes_probe(bytes: &[u8]) -> bool {
    let is_harmless_prefix = |byte: &&u8| matches!(byte, 0x64..=0x67 | 0xf2 | 0xf3);
    let first = bytes.iter().find(|byte| !is_harmless_prefix(byte));
    !matches!(first, Some(0x26 | 0x2e | 0x36 | 0x3e | &LOCK | 0x62 | 0x8f | 0xc4 | 0xc5 | 0xcc))
}

/// `earlier` ends with the instruction before it.
fn x86_64_flow(instruction: &Instruction, earlier: &[Instruction]) -> Flow {
    let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
    let adds_up_address = |other: &Instruction| {
        other.mnemonic() == Mnemonic::Add
            && other.op1_kind() == OpKind::Register
            && other.op0_register() == instruction.op0_register()
    };
    let is_by_table = || match instruction.op0_kind() {
        OpKind::Register => earlier.iter().rev().take(TABLE_REACH).any(adds_up_address),
        _ => instruction.memory_base() == Register::None,
    };
    match instruction.mnemonic() {
        Mnemonic::Ret => Flow::Return,
        Mnemonic::Call => Flow::Onward,
        Mnemonic::Jmp if is_direct => Flow::Jump(instruction.near_branch64()),
        Mnemonic::Jmp if !is_by_table() => Flow::Computed,
        _ if is_direct => Flow::Branch(instruction.near_branch64()),
        _ => Flow::Onward,
    }
}

fn x86_64(code: &[u8], start: u64) -> Option<Vec<Step>> {
    let instructions = Vec::from_iter(Decoder::with_ip(64, code, start, DecoderOptions::NONE));
    let step = |(index, instruction): (usize, &Instruction)| {
        (!instruction.is_invalid()).then_some(())?;
        let (offset, flow) = (instruction.ip(), x86_64_flow(instruction, &instructions[..index]));
        let bytes = &code[(offset - start) as usize..][..instruction.len()];
        let takes_probe = x86_64_takes_probe(bytes);
        // The kernel has to step through an `endbr64`, but emulates the `push` that tends to follow.
        let may_be_skipped = match instruction.mnemonic() {
            Mnemonic::Endbr64 => true,
            Mnemonic::Call | Mnemonic::Jmp | Mnemonic::Pop | Mnemonic::Push => false,
            _ => !takes_probe && flow == Flow::Onward,
        };
        Some(Step { offset, flow, takes_probe, may_be_skipped })
    };
    instructions.iter().enumerate().map(step).collect()
}

fn aarch64(code: &[u8], extent: &Range<u64>) -> Option<Vec<Step>> {
    let (words, []) = code.as_chunks() else { return None };
    let words = Vec::from_iter(words.iter().copied().map(u32::from_le_bytes));
    let step = |(index, &word): (usize, &u32)| {
        let offset = extent.start + 4 * index as u64;
        // By a signed number of words, in so many bits from the lowest one on.
        let target = |lowest: u32, bits: u32| {
            offset.wrapping_add_signed(
                4 * i64::from((word << (32 - lowest - bits)) as i32 >> (32 - bits)),
            )
        };
        let adds_up_address = |other: &u32| other >> 24 == 0x8b && other & 31 == word >> 5 & 31;
        let is_by_table = || words[..index].iter().rev().take(TABLE_REACH).any(adds_up_address);
        let flow = match word {
            // A load of a constant that lies among the instructions.
            _ if word & 0x3b00_0000 == 0x1800_0000 && extent.contains(&target(5, 19)) => {
                return None;
            }
            _ if word & 0xffff_fc1f == 0xd65f_0000 => Flow::Return,
            _ if word & 0xffff_fc1f == 0xd61f_0000 && !is_by_table() => Flow::Computed,
            _ if word >> 26 == 0b101 => Flow::Jump(target(0, 26)),
            _ if word >> 24 == 0x54 || word >> 25 & 0x3f == 0x1a => Flow::Branch(target(5, 19)),
            _ if word >> 25 & 0x3f == 0x1b => Flow::Branch(target(5, 14)),
            _ => Flow::Onward,
        };
        Some(Step { offset, flow, takes_probe: true, may_be_skipped: false })
    };
    words.iter().enumerate().map(step).collect()
}
