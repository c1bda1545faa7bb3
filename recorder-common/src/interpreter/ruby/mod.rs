//! Finds a thread's frames in the memory of CRuby.
//!
//! A thread-local variable points to the running fiber's *execution context*, which has a stack of
//! *control frames*. From 3.3 on no symbol says where that variable is. So the thread's storage is
//! searched for a pointer to a context whose thread points back to it.

use core::mem::{replace, take};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::code::{Table, Text};
use super::words::Words;
use super::{CodeSource, Entry, FrameReader, Interpreter, Memory, Reading, Search, Step, Thread};
use crate::names::mix;
use crate::stack::StackRange;

/// How many words of thread-local storage are searched. A preloaded allocator's come before Ruby's.
pub const MAX_SLOTS: u64 = 1024;

// The offsets that all versions share: in a context, in a control frame, and in an instruction
// sequence with its body.
const STACK: u16 = 0;
const STACK_WORDS: u16 = 8;
const TOP_FRAME: u16 = 16;
const THREAD: u16 = 48;
const INSTRUCTION: u16 = 0;
const SEQUENCE: u16 = 16;
const ENVIRONMENT: u16 = 32;
const BODY: u64 = 16;
const INSTRUCTION_COUNT: u16 = 4;
const INSTRUCTIONS: u16 = 8;
const PATH: u16 = 64;
const LABEL: u16 = 80;

// A frame's flags, which are the first word of its environment.
const FINISH: u64 = 0x20;
const IS_C: u64 = 0x80;
const KIND_MASK: u64 = 0x7fff_0001;
const DUMMY: u64 = 0x7999_0001;

// An object's flags. `IS_SPECIAL` means that a string lies outside its object, or an array inside.
const TYPE_MASK: u64 = 0x1f;
const STRING: u64 = 5;
const ARRAY: u64 = 7;
const IS_SPECIAL: u64 = 1 << 13;

/// The size of an entry of the line table.
pub const LINE_BYTES: u64 = 12;
/// The index from instructions to entries starts with a part for the first few, which blocks follow.
pub const FIRST_INDEXED: u64 = 54;
pub const FIRST_INDEX_BYTES: u64 = 48;
pub const BLOCK_INDEXED: u64 = 512;
pub const BLOCK_BYTES: u64 = 80;

/// What differs between the versions and the architectures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Layout {
    /// 8 if thread-local storage lies above the thread pointer, and -8 if below.
    pub slot_step: i64,
    pub frame_bytes: u16,
    /// The offset in a thread of its current context.
    pub context: u16,
    /// The offset in a body of `insns_info`.
    pub lines: u16,
    /// Not 0 if a short string has its length in its flags, as in 3.1.
    pub has_length_in_flags: u16,
    pub unused: [u64; 3],
}

/// The program's working memory for Ruby, on one CPU.
#[repr(C)]
pub struct Workspace {
    pub reader: Reader,
    pub processes: [KnownProcess; 64],
}

/// What the searches in one process have found.
#[repr(C)]
pub struct KnownProcess {
    pub key: u64,
    /// The variable's [`Reader::slot`], or 0 if it has not been found.
    pub slot: u64,
    /// The last thread whose search failed, and for how many more samples it is not searched again.
    pub failed_thread: u64,
    pub pause: u64,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct Reader {
    interpreter: Interpreter,
    thread_pointer: u64,
    /// The word of thread-local storage that was tried last, counted from the thread pointer.
    pub slot: u64,
    /// The start of the context's *VM stack*, which ends with the control frames.
    stack: u64,
    frame: u64,
    end_of_frames: u64,
    has_pending_end: u64,
    /// The last instruction sequence that was read, and some of its members.
    sequence: u64,
    instructions: u64,
    path: u64,
    words: Words,
}

#[inline(always)]
fn layout_of(interpreter: &Interpreter) -> &Layout {
    zerocopy::transmute_ref!(&interpreter.layout)
}

impl FrameReader for Reader {
    #[inline(always)]
    fn begin(&mut self, _: &impl Memory, interpreter: &Interpreter, thread: Thread) {
        (self.interpreter, self.thread_pointer) = (*interpreter, thread.pointer);
        (self.slot, self.has_pending_end, self.sequence) = (0, 0, 0);
    }

    #[inline(always)]
    fn search(&mut self, memory: &impl Memory) -> Search {
        self.slot += 1;
        let distance = self.slot.wrapping_mul(layout_of(&self.interpreter).slot_step as u64);
        match memory.word(self.thread_pointer.wrapping_add(distance)) {
            Some(context) if self.slot <= MAX_SLOTS => {
                self.try_context(memory, context).map_or(Search::GoOn, |()| Search::Found)
            }
            _ => Search::Exhausted,
        }
    }

    #[inline(always)]
    fn step(&mut self, memory: &impl Memory, out: &mut Reading) -> Step {
        if take(&mut self.has_pending_end) != 0 {
            out.entry = Entry::END;
            Step::Moved
        } else if self.frame == self.end_of_frames {
            Step::Ended
        } else {
            self.read_frame(memory, out).unwrap_or(Step::Broken)
        }
    }

    #[inline(always)]
    fn locate_code(&mut self, memory: &impl Memory, code: &mut CodeSource) {
        code.file = Text::UNREADABLE;
        self.read_path(memory, &mut code.file);
    }
}

impl Reader {
    /// A fiber has this at the top of its native stack, and any thread but the first near the top.
    #[inline(always)]
    pub fn vm_stack(&self) -> StackRange {
        StackRange { start: self.stack, end: self.end_of_frames }
    }

    #[inline(always)]
    fn try_context(&mut self, memory: &impl Memory, context: u64) -> Option<()> {
        // Reading at a bad address costs a fault, so other numbers are not tried.
        let is_pointer = |word: u64| word.is_multiple_of(8) && (1 << 16..1 << 48).contains(&word);
        is_pointer(context).then_some(())?;
        self.words.load(memory, context, 7)?;
        let thread = Some(self.words.at(THREAD)).filter(|&it| is_pointer(it))?;
        let stack = self.words.at(STACK);
        self.stack = stack;
        self.frame = self.words.at(TOP_FRAME);
        self.end_of_frames = stack.wrapping_add(self.words.at(STACK_WORDS) << 3);
        // A thread points to its context at the same offset, and must not pass for one.
        (is_pointer(stack) && self.words.at(STACK_WORDS) < 1 << 28).then_some(())?;
        (stack <= self.frame && self.frame <= self.end_of_frames).then_some(())?;
        let current = memory.word(thread + u64::from(layout_of(&self.interpreter).context))?;
        (current == context).then_some(())
    }

    #[inline(always)]
    fn read_frame(&mut self, memory: &impl Memory, out: &mut Reading) -> Option<Step> {
        (self.frame < self.end_of_frames).then_some(())?;
        self.words.load(memory, self.frame, 5)?;
        self.frame = self.frame.wrapping_add(layout_of(&self.interpreter).frame_bytes.into());
        let (instruction, sequence) = (self.words.at(INSTRUCTION), self.words.at(SEQUENCE));
        if instruction == 0 || sequence == 0 {
            return Some(Step::Skipped);
        }
        let flags = memory.word(self.words.at(ENVIRONMENT))?;
        if flags & IS_C != 0 || flags & KIND_MASK == DUMMY {
            return Some(Step::Skipped);
        }
        if replace(&mut self.sequence, sequence) != sequence {
            self.read_sequence(memory, sequence, &mut out.code)?;
        }
        // A frame points to its next instruction.
        let place = (instruction.wrapping_sub(self.instructions) / 8).saturating_sub(1);
        out.entry = Entry { fingerprint: out.code.fingerprint, place };
        self.has_pending_end = flags & FINISH;
        Some(Step::Moved)
    }

    #[inline(always)]
    fn read_sequence(
        &mut self,
        memory: &impl Memory,
        sequence: u64,
        out: &mut CodeSource,
    ) -> Option<()> {
        let body = memory.word(sequence.wrapping_add(BODY))?;
        self.words.load(memory, body, 19)?;
        let (words, lines) = (&self.words, layout_of(&self.interpreter).lines);
        (self.instructions, self.path) = (words.at(INSTRUCTIONS), words.at(PATH));
        let (count, label) = (words.u32_at(INSTRUCTION_COUNT), words.at(LABEL));
        let blocks = count.saturating_sub(FIRST_INDEXED).div_ceil(BLOCK_INDEXED);
        let index_bytes = FIRST_INDEX_BYTES.min(count.div_ceil(9) * 8) + blocks * BLOCK_BYTES;
        out.tables[0] =
            Table { start: words.at(lines), bytes: words.u32_at(lines + 16) * LINE_BYTES };
        out.tables[1] = Table { start: words.at(lines + 24), bytes: index_bytes };
        (out.first_line, out.format) = (0, 0);
        let numbers = [sequence, body, self.instructions, count, self.path, label, words.at(lines)];
        out.fingerprint = numbers.into_iter().fold(self.interpreter.key, mix);
        self.read_string(memory, label, &mut out.name)?;
        // All of those addresses can be used again, so the start of the name counts too.
        out.fingerprint = self.words.0[2..5].iter().copied().fold(out.fingerprint, mix) | 1;
        Some(())
    }

    #[inline(always)]
    fn read_string(&mut self, memory: &impl Memory, string: u64, text: &mut Text) -> Option<()> {
        self.words.load(memory, string, 5)?;
        let (flags, length, pointer) = (self.words.0[0], self.words.0[2], self.words.0[3]);
        (flags & TYPE_MASK == STRING).then_some(())?;
        *text = if flags & IS_SPECIAL != 0 {
            Text::of_bytes(pointer, length)
        } else if layout_of(&self.interpreter).has_length_in_flags != 0 {
            Text::of_bytes(string.wrapping_add(16), flags >> 14 & 31)
        } else {
            Text::of_bytes(string.wrapping_add(24), length)
        };
        Some(())
    }

    /// The path is a string, or an array of it and the real path.
    #[inline(always)]
    fn read_path(&mut self, memory: &impl Memory, text: &mut Text) -> Option<()> {
        self.words.load(memory, self.path, 5)?;
        let string = match (self.words.0[0] & TYPE_MASK, self.words.0[0] & IS_SPECIAL) {
            (ARRAY, 0) => memory.word(self.words.0[4])?,
            (ARRAY, _) => self.words.0[2],
            _ => self.path,
        };
        self.read_string(memory, string, text)
    }
}
