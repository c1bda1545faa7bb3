//! What a probe on an instruction costs, and whether a call may be taken to begin after that
//! instruction or to end before it.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use recorder_common::probes::{Condition, Trap};

/// A larger frame may reach a new page of the stack, whose fault belongs to the call.
const MAX_FRAME_BYTES: u64 = 4096;
/// The offset of the stack protector's canary in thread-local storage.
const CANARY: u64 = 0x28;

#[derive(Clone, Copy, Debug)]
pub struct Effects {
    pub trap: Trap,
    pub is_call: bool,
    pub is_no_op: bool,
    /// Whether it takes a cycle or two, and touches only registers, its own frame and the canary.
    pub is_trivial: bool,
    /// Whether it is the stack protector's jump, and if so, whether that is taken when the canary is
    /// intact.
    pub is_taken_if_intact: Option<bool>,
    /// Set for a conditional jump on x86-64.
    pub condition: Option<Condition>,
}

fn has_memory_operand(instruction: &Instruction) -> bool {
    (0..instruction.op_count()).any(|operand| instruction.op_kind(operand) == OpKind::Memory)
}

fn reads_canary(instruction: &Instruction) -> bool {
    has_memory_operand(instruction)
        && instruction.segment_prefix() == Register::FS
        && instruction.memory_base() == Register::None
        && instruction.memory_displacement64() == CANARY
}

pub fn sets_frame_pointer(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Mov
        && (instruction.op0_register(), instruction.op1_register())
            == (Register::RBP, Register::RSP)
}

fn x86_64_is_trivial(instruction: &Instruction, has_frame_pointer: bool) -> bool {
    use Mnemonic::*;
    let is_in_frame = || {
        let is_below = (instruction.memory_displacement64() as i64) < 0;
        instruction.memory_index() == Register::None
            && match instruction.memory_base() {
                Register::RSP => true,
                Register::RBP => has_frame_pointer && is_below,
                _ => reads_canary(instruction),
            }
    };
    let makes_large_frame = || {
        instruction.op0_register() == Register::RSP
            && instruction.try_immediate(1).map_or(true, |bytes| bytes > MAX_FRAME_BYTES)
    };
    match instruction.mnemonic() {
        Endbr64 | Nop | Lea | Leave | Vzeroupper => true,
        Sub if makes_large_frame() => false,
        Mov | Movzx | Movsx | Movsxd | Cdqe | Push | Pop | Add | Sub | And | Or | Xor | Not
        | Neg | Inc | Dec | Imul | Shl | Shr | Sar | Cmp | Test | Sete | Setne | Seta | Setae
        | Setb | Setbe | Setg | Setge | Setl | Setle | Cmove | Cmovne | Movd | Movq | Movaps
        | Movapd | Movups | Pxor | Xorps => {
            !instruction.has_lock_prefix() && (!has_memory_operand(instruction) || is_in_frame())
        }
        _ => false,
    }
}

/// `bytes` are the instruction's own, and `earlier` the function's instructions before it.
pub fn x86_64(
    instruction: &Instruction,
    bytes: &[u8],
    earlier: &[Instruction],
    has_frame_pointer: bool,
) -> Effects {
    let condition = match bytes {
        [opcode @ 0x70..=0x7f, ..] | [0x0f, opcode @ 0x80..=0x8f, ..] => {
            Some(Condition(opcode & 15))
        }
        _ => None,
    };
    let trap = match bytes {
        _ if condition.is_some() => Trap::Emulated,
        // `nop`, `push` of a register, `call` and `jmp`.
        [0x90 | 0x50..=0x57] | [0x41, 0x50..=0x57] | [0xe8 | 0xe9 | 0xeb, ..] => Trap::Emulated,
        [0x0f, 0x1f, 0x44, 0, 0] => Trap::NoOp,
        _ => Trap::Stepped,
    };
    // gcc compares with the canary itself, and clang loads it just before.
    let checks_canary = match earlier {
        [.., last] if last.mnemonic() == Mnemonic::Mov => false,
        [.., last] if reads_canary(last) => true,
        [.., load, compare] => compare.mnemonic() == Mnemonic::Cmp && reads_canary(load),
        _ => false,
    };
    Effects {
        trap,
        is_call: instruction.mnemonic() == Mnemonic::Call,
        is_no_op: instruction.mnemonic() == Mnemonic::Nop,
        is_trivial: x86_64_is_trivial(instruction, has_frame_pointer),
        is_taken_if_intact: match instruction.mnemonic() {
            Mnemonic::Je if checks_canary => Some(true),
            Mnemonic::Jne if checks_canary => Some(false),
            _ => None,
        },
        condition,
    }
}

/// The kernel emulates a return, so the jumps before it are of no interest.
pub fn aarch64(word: u32) -> Effects {
    const NOP: u32 = 0xd503_201f;
    let is_call = word >> 26 == 0b100101 || word & 0xffff_fc1f == 0xd63f_0000;
    let emulated = [
        word >> 26 & 0x1f == 0b101,        // b, bl
        word >> 24 == 0x54,                // b.cond
        word >> 26 & 0x1f == 0b1101,       // cbz, cbnz, tbz, tbnz
        word & 0xff9f_fc1f == 0xd61f_0000, // br, blr, ret
        word >> 24 & 0x1f == 0x10,         // adr, adrp
    ];
    let trivial = [
        word & 0xffff_fc1f == 0xd503_241f,                // bti
        word & 0xffff_ffbf == 0xd503_233f || word == NOP, // paciasp, pacibsp, nop
        word & 0x1fc0_0000 == 0x1100_0000,                // add or sub of under 4096
        word & 0x1f80_0000 == 0x1280_0000,                // mov of an immediate
        word & 0x1f00_0000 == 0x0a00_0000,                // mov of a register, and logic
        word & 0x3a00_03e0 == 0x2800_03e0,                // ldp or stp on the stack
        word & 0x3b00_03e0 == 0x3900_03e0,                // ldr or str on the stack
    ];
    let trap = match word {
        NOP => Trap::NoOp,
        _ if emulated.contains(&true) => Trap::Emulated,
        _ => Trap::Stepped,
    };
    let is_trivial = trivial.contains(&true);
    Effects {
        trap,
        is_call,
        is_no_op: word == NOP,
        is_trivial,
        is_taken_if_intact: None,
        condition: None,
    }
}
