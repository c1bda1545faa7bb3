//! Guesses a rule for x86-64 code that has no unwind tables, such as all of musl. It simulates the
//! code up to a return, and tracks only the effects on the stack.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use recorder_common::kernel;

use super::rule::{Architecture, Formula, Kind, Recovery, Rule, X86_64};

const MAX_INSTRUCTIONS: usize = 4096;
/// The registers that a callee must preserve, with their DWARF numbers.
const PRESERVED: [(Register, u8); 6] = [
    (Register::RBX, 3),
    (Register::RBP, 6),
    (Register::R12, 12),
    (Register::R13, 13),
    (Register::R14, 14),
    (Register::R15, 15),
];

/// A symbolic value: a register's value at the start of the simulation, plus an offset. The
/// register is given by its DWARF number. `None` if the value is unknown.
type Value = Option<(u8, i64)>;

/// A stack address for each register of [`PRESERVED`].
type Slots = [Value; PRESERVED.len()];

fn plus(value: Value, more: i64) -> Value {
    value.map(|(base, offset)| (base, offset.wrapping_add(more)))
}

/// The state of the simulation along one path through the code.
#[derive(Clone, Copy)]
struct Path {
    at: usize,
    stack_pointer: Value,
    frame_pointer: Value,
    /// Where each register was last popped from.
    popped: Slots,
    /// Where each register was first pushed to.
    pushed: Slots,
    /// The stack pointer at the latest call.
    at_call: Value,
    /// Whether the code has released stack space since the latest call or branch, as an epilogue
    /// does.
    is_in_epilogue: bool,
}

enum Next {
    Continue,
    /// A conditional jump to this offset.
    Branch(usize),
    Return,
    DeadEnd,
}

/// `next` is the offset in `code` of the next instruction that the thread will run.
pub fn rule(
    architecture: &Architecture,
    code: &[u8],
    next: usize,
    is_interrupted: bool,
) -> Option<Rule> {
    let mut path = Path::new(architecture, next)?;
    if !is_interrupted {
        path.at_call = path.stack_pointer;
    }
    path.search(code, |path, has_returned| if has_returned { path.rule_at_return() } else { None })
}

/// For a function that never returns: simulates the code from its `start` up to `next` instead.
pub fn rule_from_start(
    architecture: &Architecture,
    code: &[u8],
    start: usize,
    next: usize,
) -> Option<Rule> {
    let path = Path::new(architecture, start)?;
    path.search(
        code,
        |path, has_returned| {
            if !has_returned && path.at == next { path.rule_since_start() } else { None }
        },
    )
}

impl Path {
    fn new(architecture: &Architecture, at: usize) -> Option<Self> {
        let [stack_pointer, frame_pointer] =
            [X86_64.stack_pointer, X86_64.frame_pointer].map(|number| Some((number, 0)));
        let (popped, pushed) = ([None; _], [None; _]);
        (architecture.kind == kernel::Architecture::X86_64).then_some(Self {
            at,
            stack_pointer,
            frame_pointer,
            popped,
            pushed,
            at_call: None,
            is_in_epilogue: false,
        })
    }

    /// Explores all paths, and visits each instruction once. `find` is called with `false` before
    /// each instruction, and with `true` after a return. The first rule that it gives is the
    /// result.
    fn search(self, code: &[u8], find: impl Fn(&Self, bool) -> Option<Rule>) -> Option<Rule> {
        let mut paths = vec![self];
        let mut seen = foldhash::HashSet::default();
        while let Some(mut path) = paths.pop()
            && seen.len() < MAX_INSTRUCTIONS
        {
            let Some(rest) = code.get(path.at..) else { continue };
            if !seen.insert(path.at) {
                continue;
            }
            if let Some(rule) = find(&path, false) {
                return Some(rule);
            }
            let bytes = &rest[..rest.len().min(15)];
            match path.execute(
                &Decoder::with_ip(64, bytes, path.at as u64, DecoderOptions::NONE).decode(),
            ) {
                Next::Continue => paths.push(path),
                Next::Branch(at) => paths.extend([Path { at, ..path }, path]),
                Next::Return if let Some(rule) = find(&path, true) => return Some(rule),
                Next::Return | Next::DeadEnd => {}
            }
        }
        None
    }

    fn execute(&mut self, instruction: &Instruction) -> Next {
        self.at += instruction.len();
        let target = instruction.near_branch_target() as usize;
        let written = instruction.op0_register();
        let releases_stack = matches!(
            (instruction.mnemonic(), written),
            (Mnemonic::Pop | Mnemonic::Leave, _) | (Mnemonic::Add, Register::RSP)
        );
        self.is_in_epilogue = releases_stack
            || self.is_in_epilogue && target == 0 && instruction.mnemonic() != Mnemonic::Call;
        match instruction.mnemonic() {
            Mnemonic::INVALID | Mnemonic::Hlt | Mnemonic::Ud2 | Mnemonic::Int3 => {
                return Next::DeadEnd;
            }
            Mnemonic::Ret => return Next::Return,
            Mnemonic::Call => self.at_call = self.stack_pointer,
            Mnemonic::Jmp if target != 0 => self.at = target,
            // An indirect jump is a tail call if it ends an epilogue or goes through the GOT. Any
            // other is a `switch`.
            Mnemonic::Jmp if self.is_in_epilogue || instruction.memory_base() == Register::RIP => {
                return Next::Return;
            }
            Mnemonic::Jmp => return Next::DeadEnd,
            _ if target != 0 => return Next::Branch(target),
            Mnemonic::Push | Mnemonic::Pushfq => self.push(written),
            Mnemonic::Pop | Mnemonic::Popfq => self.pop(written),
            Mnemonic::Leave => {
                self.stack_pointer = self.frame_pointer;
                self.pop(Register::RBP);
            }
            Mnemonic::Cmp | Mnemonic::Test => {}
            _ if written == Register::RSP => self.stack_pointer = self.result_of(instruction),
            _ if matches!(written, Register::RBP | Register::EBP) => {
                self.frame_pointer = self.result_of(instruction);
            }
            _ => {}
        }
        Next::Continue
    }

    fn push(&mut self, register: Register) {
        self.stack_pointer = plus(self.stack_pointer, -8);
        if let Some(index) = PRESERVED.iter().position(|preserved| preserved.0 == register) {
            self.pushed[index] = self.pushed[index].or(self.stack_pointer);
        }
    }

    fn pop(&mut self, register: Register) {
        if let Some(index) = PRESERVED.iter().position(|preserved| preserved.0 == register) {
            self.popped[index] = self.stack_pointer;
        }
        if register == Register::RBP {
            self.frame_pointer = None;
        }
        self.stack_pointer = plus(self.stack_pointer, 8);
    }

    fn value_of(&self, register: Register) -> Value {
        match register {
            Register::RSP => self.stack_pointer,
            Register::RBP => self.frame_pointer,
            _ => None,
        }
    }

    fn result_of(&self, instruction: &Instruction) -> Value {
        let old = self.value_of(instruction.op0_register());
        let constant = instruction.try_immediate(1).ok();
        match instruction.mnemonic() {
            Mnemonic::Add => plus(old, constant? as i64),
            Mnemonic::Sub => plus(old, (constant? as i64).wrapping_neg()),
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register => {
                self.value_of(instruction.op1_register())
            }
            Mnemonic::Lea if instruction.memory_index() == Register::None => plus(
                self.value_of(instruction.memory_base()),
                instruction.memory_displacement64() as i64,
            ),
            _ => None,
        }
    }

    fn rule_at_return(&self) -> Option<Rule> {
        let (base, frame) = plus(self.stack_pointer, 8)?;
        // The stack is 16-byte aligned at every call. If it is not, a call never returns, and the
        // simulation has run on into the next function.
        if self.at_call.is_some_and(|(other, offset)| other == base && (frame - offset) % 16 != 0) {
            return None;
        }
        Some(guess(Formula::FromRegister(base, frame), self.popped, (base, frame)))
    }

    /// The rule for a path that began at the function's start, where the return address is on top
    /// of the stack.
    fn rule_since_start(&self) -> Option<Rule> {
        let start = X86_64.stack_pointer;
        let frame = match (self.stack_pointer, self.frame_pointer) {
            (Some((base, offset)), _) if base == start => Formula::FromRegister(start, 8 - offset),
            (_, Some((base, offset))) if base == start => {
                Formula::FromRegister(X86_64.frame_pointer, 8 - offset)
            }
            _ => return None,
        };
        Some(guess(frame, self.pushed, (start, 8)))
    }
}

/// The last argument is the frame address, as a symbolic value like those in `slots`.
fn guess(frame: Formula, slots: Slots, (base, frame_offset): (u8, i64)) -> Rule {
    let saved = PRESERVED.iter().zip(slots).filter_map(|(&(_, number), slot)| {
        let (_, offset) = slot.filter(|&(other, _)| other == base)?;
        Some((number, Recovery::SavedAt(Formula::FromFrame(offset - frame_offset))))
    });
    let return_address = Recovery::SavedAt(Formula::FromFrame(-8));
    Rule { frame, saved: saved.collect(), return_address, kind: Kind::Guess }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALL: &[u8] = b"\xe8\0\0\0\0";

    fn frame(code: &[u8], start: usize, is_interrupted: bool) -> Option<Formula> {
        Some(rule(&X86_64, code, start, is_interrupted)?.frame)
    }

    #[test]
    fn each_instruction_of_a_function_has_the_size_of_its_frame_there() {
        // push rbx; sub rsp, 32; call; jne to the call; add rsp, 32; pop rbx; ret
        let code = [b"\x53\x48\x83\xec\x20", CALL, b"\x75\xf9\x48\x83\xc4\x20\x5b\xc3"].concat();
        for (start, bytes) in [(0, 8), (1, 16), (5, 48), (10, 48), (16, 16), (17, 8)] {
            assert_eq!(frame(&code, start, true), Some(Formula::FromRegister(7, bytes)), "{start}");
        }
        let saved = rule(&X86_64, &code, 10, false).unwrap().saved;
        assert_eq!(saved, [(3, Recovery::SavedAt(Formula::FromFrame(-16)))]);
    }

    #[test]
    fn a_frame_of_varying_size_is_found_by_its_frame_pointer() {
        // push rbp; mov rbp, rsp; sub rsp, rax; call; leave; ret
        let code = [b"\x55\x48\x89\xe5\x48\x29\xc4", CALL, b"\xc9\xc3"].concat();
        assert_eq!(frame(&code, 1, true), Some(Formula::FromRegister(7, 16)));
        assert_eq!(frame(&code, 12, false), Some(Formula::FromRegister(6, 16)));
    }

    #[test]
    fn a_function_that_never_returns_is_followed_from_its_start() {
        // push rbx; sub rsp, 16; call; hlt
        let code = [b"\x53\x48\x83\xec\x10", CALL, b"\xf4"].concat();
        let rule = rule_from_start(&X86_64, &code, 0, 10).unwrap();
        assert_eq!(rule.frame, Formula::FromRegister(7, 32));
        assert_eq!(rule.saved, [(3, Recovery::SavedAt(Formula::FromFrame(-16)))]);
    }

    #[test]
    fn the_function_after_a_call_that_never_returns_is_not_taken_for_this_one() {
        assert_eq!(frame(&[CALL, b"\x53\x5b\xc3"].concat(), 5, false), None);
        assert_eq!(frame(b"\xeb\xfe", 0, true), None);
    }
}
