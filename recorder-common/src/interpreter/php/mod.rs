//! Finds the frames in the memory of a PHP without thread safety, where one global points to them.

use core::mem::{replace, take};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::code::{Table, Text};
use super::words::Words;
use super::{CodeSource, Entry, FrameReader, Interpreter, Memory, Reading, Search, Step, Thread};
use crate::names::mix;

// The offsets that all versions share: in a frame, a function, an instruction, a class and a string.
const INSTRUCTION: u16 = 0;
const FUNCTION: u16 = 24;
const THIS: u16 = 32;
const CALL_FLAGS: u16 = 40;
const CALLER: u16 = 48;
const NAME: u16 = 8;
const CLASS: u16 = 16;
const LINE: u64 = 24;
const CLASS_NAME: u64 = 8;
const CHARACTERS: u64 = 24;
// In a generator: its frame, and the generator that it waits for in `yield from`.
const GENERATOR_FRAME: u64 = 56;
const DELEGATE: u64 = 152;
/// The type of `THIS`, in the first byte of the flags.
const OBJECT: u8 = 8;

/// The flag of a frame that was called from C.
const TOP: u64 = 1 << 17;
/// The kinds of function, in its first byte.
pub const BUILT_IN: u32 = 1;
const USER: u32 = 2;
const EVALUATED: u32 = 4;

/// The byte offsets that differ between the versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Layout {
    /// In `executor_globals`.
    pub current_frame: u32,
    /// In a user function. Its first and last line follow.
    pub file: u32,
    pub unused: [u64; 4],
}

#[derive(FromZeros)]
#[repr(C)]
pub struct Reader {
    interpreter: Interpreter,
    frame: u64,
    has_pending_end: u64,
    /// The last function that was read, and its last line.
    function: u64,
    last_line: u64,
    delegation: Delegation,
    words: Words,
}

/// One frame without a function stands for all generators that wait in `yield from`. They are linked from
/// the outermost on, so each is found by a search from there.
#[derive(FromZeros)]
#[repr(C)]
struct Delegation {
    /// 0 outside such a frame.
    outermost: u64,
    searched: u64,
    /// The generator that was read last. At first that is the running one, and this is 0.
    last_read: u64,
}

#[inline(always)]
fn layout_of(interpreter: &Interpreter) -> &Layout {
    zerocopy::transmute_ref!(&interpreter.layout)
}

impl FrameReader for Reader {
    /// Any other thread than the main one belongs to a library.
    #[inline(always)]
    fn begin(&mut self, memory: &impl Memory, interpreter: &Interpreter, thread: Thread) {
        self.interpreter = *interpreter;
        let current = interpreter.state.wrapping_add(layout_of(interpreter).current_frame.into());
        self.frame = if thread.is_main { memory.word(current).unwrap_or(0) } else { 0 };
        (self.has_pending_end, self.function, self.delegation.outermost) = (0, 0, 0);
    }

    #[inline(always)]
    fn search(&mut self, _: &impl Memory) -> Search {
        if self.frame == 0 { Search::Exhausted } else { Search::Found }
    }

    #[inline(always)]
    fn step(&mut self, memory: &impl Memory, out: &mut Reading) -> Step {
        if take(&mut self.has_pending_end) != 0 {
            out.entry = Entry::END;
            Step::Moved
        } else if self.frame == 0 && self.delegation.outermost == 0 {
            Step::Ended
        } else {
            self.read_frame(memory, out).unwrap_or(Step::Broken)
        }
    }
}

impl Delegation {
    /// Takes one step. Returns the next frame, or 0 if the search goes on.
    #[inline(always)]
    fn search(&mut self, memory: &impl Memory) -> Option<u64> {
        let delegate = memory.word(self.searched.wrapping_add(DELEGATE))?;
        let is_next = match self.last_read {
            0 => memory.word(delegate.wrapping_add(DELEGATE))? == 0,
            last => delegate == last,
        };
        if !is_next {
            self.searched = delegate;
            return Some(0);
        }
        self.last_read = replace(&mut self.searched, self.outermost);
        if self.last_read == self.outermost {
            self.outermost = 0;
        }
        memory.word(self.last_read.wrapping_add(GENERATOR_FRAME))
    }
}

impl Reader {
    #[inline(always)]
    fn read_frame(&mut self, memory: &impl Memory, out: &mut Reading) -> Option<Step> {
        let is_waiting = self.delegation.outermost != 0;
        let frame = if is_waiting { self.delegation.search(memory)? } else { self.frame };
        if frame == 0 {
            return Some(Step::Skipped);
        }
        self.words.load(memory, frame, 7)?;
        if !is_waiting {
            self.frame = self.words.at(CALLER);
        }
        let (function, instruction) = (self.words.at(FUNCTION), self.words.at(INSTRUCTION));
        let is_top = if is_waiting { 0 } else { self.words.at(CALL_FLAGS) & TOP };
        if function == 0 {
            if self.words.at(CALL_FLAGS) as u8 == OBJECT {
                let outermost = self.words.at(THIS);
                self.delegation = Delegation { outermost, searched: outermost, last_read: 0 };
            }
            return Some(Step::Skipped);
        }
        if replace(&mut self.function, function) != function {
            self.read_function(memory, function, &mut out.code)?;
        }
        out.entry = Entry { fingerprint: out.code.fingerprint, place: 0 };
        if out.code.format == BUILT_IN {
            // One without a name is the bottom of a fiber. The frames beyond are of whoever resumed it.
            return Some(if out.code.name.bytes == 0 { Step::Ended } else { Step::Moved });
        }
        // The innermost frame's instruction is saved only now and then, and at first is another's.
        let line = memory.word(instruction.wrapping_add(LINE)).unwrap_or(0) & 0xffff_ffff;
        if u64::from(out.code.first_line) <= line && line <= self.last_line {
            out.entry.place = line;
        }
        self.has_pending_end = is_top;
        Some(Step::Moved)
    }

    /// The class's name goes into the second table. Each request allocates its functions anew, so the
    /// fingerprint is of their contents.
    #[inline(always)]
    fn read_function(
        &mut self,
        memory: &impl Memory,
        function: u64,
        out: &mut CodeSource,
    ) -> Option<()> {
        self.words.load(memory, function, 3)?;
        let (name, class) = (self.words.at(NAME), self.words.at(CLASS));
        (out.format, out.first_line) = (self.words.at(0) as u8 as u32, 0);
        let mut file = 0;
        if out.format != BUILT_IN {
            (out.format == USER || out.format == EVALUATED).then_some(())?;
            self.words.load(
                memory,
                function.wrapping_add(layout_of(&self.interpreter).file.into()),
                2,
            )?;
            (file, out.first_line, self.last_line) =
                (self.words.at(0), self.words.at(8) as u32, self.words.at(12));
        }
        out.fingerprint = mix(mix(self.interpreter.key, out.format.into()), out.first_line.into());
        let class = if class == 0 { 0 } else { memory.word(class.wrapping_add(CLASS_NAME))? };
        self.read_string(memory, class, &mut out.name, &mut out.fingerprint)?;
        out.tables =
            [Table::EMPTY, Table { start: class.wrapping_add(CHARACTERS), bytes: out.name.bytes }];
        self.read_string(memory, name, &mut out.name, &mut out.fingerprint)?;
        self.read_string(memory, file, &mut out.file, &mut out.fingerprint)?;
        out.fingerprint |= 1;
        Some(())
    }

    /// A null string counts as empty.
    #[inline(always)]
    fn read_string(
        &mut self,
        memory: &impl Memory,
        string: u64,
        text: &mut Text,
        fingerprint: &mut u64,
    ) -> Option<()> {
        *text = Text::EMPTY;
        *fingerprint = mix(*fingerprint, 1);
        if string != 0 {
            self.words.load(memory, string, 4)?;
            let (hash, length, start) = (self.words.0[1], self.words.0[2], self.words.0[3]);
            *text = Text::of_bytes(string.wrapping_add(CHARACTERS), length);
            // A string that is not interned may have no hash yet.
            let identity = if hash == 0 { mix(string, start) } else { hash };
            *fingerprint = mix(mix(*fingerprint, identity), length);
        }
        Some(())
    }
}
