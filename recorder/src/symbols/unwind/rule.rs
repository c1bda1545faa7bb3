//! Unwind rules, which compute a caller's registers from its callee's. The "frame address" is
//! DWARF's canonical frame address (CFA).

use addr2line::gimli::{self, EndianSlice, EvaluationResult, LittleEndian, Location, Value};
use recorder_common::kernel;

use super::memory::Memory;
use crate::format::note::Cut;

/// All registers that matter for unwinding have DWARF numbers below this.
pub const REGISTERS: usize = 32;

/// An architecture's special registers, by their DWARF numbers.
pub struct Architecture {
    pub kind: kernel::Architecture,
    pub stack_pointer: u8,
    pub frame_pointer: u8,
    /// The register that holds the return address at a function's entry, if one does.
    pub(super) link_register: Option<u8>,
    /// Converts perf's register number to DWARF's. An untracked register gives at least
    /// [`REGISTERS`].
    from_perf: fn(u32) -> usize,
    perf_instruction_pointer: u32,
}

pub const X86_64: Architecture = Architecture {
    kind: kernel::Architecture::X86_64,
    stack_pointer: 7,
    frame_pointer: 6,
    link_register: None,
    from_perf: |number| match number {
        0..=8 => [0, 3, 2, 1, 4, 5, 6, 7, 16][number as usize],
        16..=23 => number as usize - 8,
        _ => REGISTERS,
    },
    perf_instruction_pointer: 8,
};

pub const AARCH64: Architecture = Architecture {
    kind: kernel::Architecture::Aarch64,
    stack_pointer: 31,
    frame_pointer: 29,
    link_register: Some(30),
    from_perf: |number| number as usize,
    perf_instruction_pointer: 32,
};

impl Architecture {
    pub fn of(kind: kernel::Architecture) -> &'static Self {
        match kind {
            kernel::Architecture::X86_64 => &X86_64,
            kernel::Architecture::Aarch64 => &AARCH64,
        }
    }

    pub fn named(machine: &str) -> Option<&'static Self> {
        match machine {
            "x86_64" => Some(&X86_64),
            "aarch64" | "arm64" => Some(&AARCH64),
            _ => None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Registers {
    values: [u64; REGISTERS],
    /// One bit for each register whose value is known.
    known: u32,
}

impl Registers {
    /// Returns the instruction pointer and the registers. `None` if the instruction pointer is
    /// missing.
    pub fn from_perf(
        architecture: &Architecture,
        dumped: impl Iterator<Item = (u32, u64)>,
    ) -> Option<(u64, Self)> {
        let mut ip = None;
        let mut registers = Self::default();
        for (number, value) in dumped {
            if ip.is_none() && number == architecture.perf_instruction_pointer {
                ip = Some(value);
            }
            registers.set((architecture.from_perf)(number), Some(value));
        }
        Some((ip?, registers))
    }

    pub fn get(&self, number: u8) -> Option<u64> {
        let value = *self.values.get(usize::from(number))?;
        (self.known >> number & 1 != 0).then_some(value)
    }

    pub(super) fn set(&mut self, number: usize, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(number) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << number) | u32::from(value.is_some()) << number;
        }
    }
}

/// A value that is computed from the callee's registers and its frame address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Formula {
    FromFrame(i64),
    FromRegister(u8, i64),
    Expression(Box<[u8]>),
}

/// How to recover one of the caller's registers: DWARF's register rule.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Recovery {
    Undefined,
    Is(Formula),
    SavedAt(Formula),
}

/// Where a rule comes from, which decides how its result is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// An ordinary rule, such as one from the binary's unwind tables.
    Described,
    /// A signal frame. The next frame was interrupted, and may be on another stack.
    Signal,
    /// A guess, which is accepted only if its return address lies in a known mapping.
    Guess,
    /// Go's frame pointers lead from one stack to another, and end with zero.
    GoFramePointer,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    /// The frame address: the stack pointer before the call.
    pub frame: Formula,
    /// Registers that are not listed keep their values.
    pub saved: Vec<(u8, Recovery)>,
    pub return_address: Recovery,
    pub kind: Kind,
}

impl Rule {
    fn plain(frame: Formula, saved: Vec<(u8, Recovery)>, return_address: Recovery) -> Self {
        Self { frame, saved, return_address, kind: Kind::Described }
    }

    pub fn frame_pointer(architecture: &Architecture, kind: Kind) -> Self {
        let saved = vec![(architecture.frame_pointer, Recovery::SavedAt(Formula::FromFrame(-16)))];
        let frame = Formula::FromRegister(architecture.frame_pointer, 16);
        Self { frame, saved, return_address: Recovery::SavedAt(Formula::FromFrame(-8)), kind }
    }

    /// The rule for code that has not touched the stack since it was called.
    pub fn stub(architecture: &Architecture) -> Self {
        let (pushed, return_address) = match architecture.link_register {
            Some(link) => (0, Recovery::Is(Formula::FromRegister(link, 0))),
            None => (8, Recovery::SavedAt(Formula::FromFrame(-8))),
        };
        Self::plain(
            Formula::FromRegister(architecture.stack_pointer, pushed),
            Vec::new(),
            return_address,
        )
    }

    pub fn outermost(architecture: &Architecture) -> Self {
        Self { return_address: Recovery::Undefined, ..Self::stub(architecture) }
    }

    pub fn is_outermost(&self) -> bool {
        self.return_address == Recovery::Undefined
    }

    /// Whether this function has set up its own frame: the frame pointer points to the slot in
    /// which the caller's frame pointer is saved.
    pub fn owns_frame_pointer(
        &self,
        registers: &Registers,
        memory: &Memory,
        architecture: &Architecture,
    ) -> bool {
        let frame = self.frame.value(registers, None, memory).ok();
        self.saved.iter().any(|(number, recovery)| {
            matches!(recovery, Recovery::SavedAt(slot) if *number == architecture.frame_pointer
                && slot.value(registers, frame, memory).is_ok_and(|slot| Some(slot) == registers.get(*number)))
        })
    }

    /// Returns the frame address and the return address, or `None` if there is no caller. Unless
    /// the rule may change stacks, the frame address must be above the stack pointer, or for an
    /// interrupted frame at least equal to it.
    #[inline]
    pub fn caller(
        &self,
        registers: &Registers,
        memory: &Memory,
        architecture: &Architecture,
        is_interrupted: bool,
    ) -> Result<Option<(u64, u64)>, Cut> {
        let ends_chain = self.kind == Kind::GoFramePointer
            && registers.get(architecture.frame_pointer) == Some(0);
        if self.is_outermost() || ends_chain {
            return Ok(None);
        }
        let frame = self.frame.value(registers, None, memory)?;
        let top = registers.get(architecture.stack_pointer).unwrap_or(0);
        if frame < top.saturating_add((!is_interrupted).into()) && !self.may_change_stacks() {
            return Err(Cut::BadStack);
        }
        let caller = self.return_address.follow(registers, frame, memory)?
            & architecture.kind.address_mask();
        Ok((caller != 0).then_some((frame, caller)))
    }

    fn may_change_stacks(&self) -> bool {
        matches!(self.kind, Kind::GoFramePointer | Kind::Signal)
    }

    /// Turns `registers` into the caller's.
    #[inline]
    pub fn restore(
        &self,
        registers: &mut Registers,
        frame: u64,
        memory: &Memory,
        architecture: &Architecture,
    ) {
        let top =
            if self.may_change_stacks() { None } else { registers.get(architecture.stack_pointer) };
        // On aarch64, Go keeps the frame pointer just below the stack pointer.
        let lowest_slot = top.unwrap_or(0).saturating_sub(architecture.kind.choose(0, 8));
        let is_in_frame =
            |recovery: &Recovery| matches!(recovery, Recovery::SavedAt(Formula::FromFrame(_)));
        if self.saved.iter().any(|(_, recovery)| !is_in_frame(recovery)) {
            let callee = registers.clone();
            for (number, recovery) in
                self.saved.iter().filter(|(_, recovery)| !is_in_frame(recovery))
            {
                registers.set((*number).into(), recovery.follow(&callee, frame, memory).ok());
            }
        }
        for (number, recovery) in &self.saved {
            // In an epilogue, the rules still list the slots of registers that were already popped.
            // Those slots lie below the stack pointer, and are skipped.
            if let Recovery::SavedAt(Formula::FromFrame(offset)) = recovery
                && let slot = frame.wrapping_add_signed(*offset)
                && slot >= lowest_slot
            {
                registers.set((*number).into(), memory.word(slot).ok());
            }
        }
        registers.set(architecture.stack_pointer.into(), Some(frame));
    }
}

impl Recovery {
    #[inline(always)]
    fn follow(&self, registers: &Registers, frame: u64, memory: &Memory) -> Result<u64, Cut> {
        match self {
            Self::Undefined => Err(Cut::BadStack),
            Self::Is(formula) => formula.value(registers, Some(frame), memory),
            Self::SavedAt(formula) => memory.word(formula.value(registers, Some(frame), memory)?),
        }
    }
}

impl Formula {
    #[inline(always)]
    fn value(
        &self,
        registers: &Registers,
        frame: Option<u64>,
        memory: &Memory,
    ) -> Result<u64, Cut> {
        let (base, offset) = match self {
            Self::FromFrame(offset) => (frame, offset),
            Self::FromRegister(number, offset) => (registers.get(*number), offset),
            Self::Expression(code) => return evaluate(code, registers, frame, memory),
        };
        Ok(base.ok_or(Cut::BadStack)?.wrapping_add_signed(*offset))
    }
}

#[cold]
fn evaluate(
    code: &[u8],
    registers: &Registers,
    frame: Option<u64>,
    memory: &Memory,
) -> Result<u64, Cut> {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation =
        gimli::Expression(EndianSlice::new(code, LittleEndian)).evaluation(encoding);
    evaluation.set_max_iterations(256);
    if let Some(frame) = frame {
        evaluation.set_initial_value(frame);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.map_err(|_| Cut::NoUnwindInfo)? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(Value::Generic(memory.word(address)?))
            }
            EvaluationResult::RequiresRegister { register, .. } => {
                let value = u8::try_from(register.0).ok().and_then(|number| registers.get(number));
                evaluation.resume_with_register(Value::Generic(value.ok_or(Cut::BadStack)?))
            }
            _ => return Err(Cut::NoUnwindInfo),
        };
    }
    match evaluation.as_result() {
        [gimli::Piece { location: Location::Address { address }, .. }] => Ok(*address),
        _ => Err(Cut::NoUnwindInfo),
    }
}
