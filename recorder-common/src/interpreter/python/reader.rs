//! Follows a thread's Python frames through its process's memory, in steps of bounded work. The
//! memory is not trusted: it can hold anything.
//!
//! The eBPF program runs this for samples, and userspace for threads that are blocked.

use core::hint::black_box;
use core::mem::{replace, take};

use zerocopy::{FromZeros, IntoBytes};

use super::Layout;
use crate::interpreter::{
    CodeHeader, CodeWithTexts, Entry, FILE_ROOM, Interpreter, LINES_ROOM, Memory, NAME_ROOM, Step,
    TextSize,
};
use crate::names::mix;

// The offsets that all versions share.
const NEXT_THREAD: u16 = 8;
const OUTER_ACTIVATION: u64 = 16;
const INSTRUCTION: u16 = 56;
const TYPE: u16 = 8;
const SIZE: u16 = 16;
const BASIC_SIZE: u64 = 32;
const FILE: u16 = 112;
const NAME: u16 = 128;
const LINES: u16 = 136;
const BYTES: u64 = 32;
/// An interpreter's `threads.next_unique_id` lies this many bytes before `threads.head`.
const STATES_MADE_BEFORE_LIST: u64 = 8;

/// A frame whose owner is at least this is a shim: it lies on the C stack, and marks a call from C.
const FIRST_SHIM_OWNER: u8 = 3;
/// A thread's thread pointer lies less than this many bytes after its `pthread_t`.
const MAX_THREAD_BYTES: u64 = 4096;
/// How many words from the end of a string go into a fingerprint.
const TAIL_WORDS: usize = 8;

/// The outcome of one step of the search for a thread's state.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Search {
    GoOn,
    Found,
    /// The thread runs no Python.
    Exhausted,
}

/// Where a string's characters are. `width` is 0 if they cannot be read.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
struct Text {
    end: u64,
    bytes: u64,
    width: u64,
}

/// The state of a walk over one thread's frames.
#[derive(FromZeros)]
#[repr(C)]
pub struct Reader {
    pub interpreter: Interpreter,
    pub thread_pointer: u64,
    /// The search's position: the next interpreter state and thread state to look at.
    pub next_interpreter: u64,
    pub thread: u64,
    /// How many thread states the search has looked at, and how many it may.
    searched: u64,
    search_limit: u64,
    /// How many thread states the newest interpreter had made when the search began, if that matters.
    states_made: u64,
    /// The value of `searched` after the last state that had no frames or could not be read.
    last_unsettled: u64,
    activation: u64,
    frame: u64,
    /// If not 0, the next entry is an end marker with this address.
    pending_end: u64,
    pub entry: Entry,
    /// The address of the last code object that was read. The next five fields describe that
    /// object.
    code: u64,
    code_type: u64,
    fingerprint: u64,
    first_line: u64,
    texts: [Text; 2],
    lines: u64,
    /// The first words of the object that was loaded last.
    words: [u64; 32],
}

/// Limits `bytes` to `room - 4`, in a way that shows the verifier the bound. `room` is a power of
/// two.
#[inline(always)]
fn clamp_to_room(bytes: u64, room: usize) -> usize {
    black_box(bytes.min(room as u64 - 4)) as usize % room
}

#[inline(always)]
fn layout_of(interpreter: &Interpreter) -> &Layout {
    zerocopy::transmute_ref!(&interpreter.layout)
}

impl Reader {
    #[inline(always)]
    fn load(&mut self, memory: &impl Memory, address: u64, words: usize) -> Option<()> {
        memory.read(address, self.words[..words].as_mut_bytes()).then_some(())
    }

    /// Returns the bytes of the loaded object from `offset` to the end of that word.
    #[inline(always)]
    fn at(&self, offset: u16) -> u64 {
        self.words[usize::from(offset / 8) % self.words.len()] >> (offset % 8 * 8)
    }

    /// Starts the search for the thread's state. `interpreter` and `thread_pointer` must be set.
    #[inline(always)]
    pub fn begin(&mut self, memory: &impl Memory) {
        let offset = layout_of(&self.interpreter).first_interpreter;
        let first = memory.word(self.interpreter.state.wrapping_add(offset.into()));
        (self.next_interpreter, self.thread) = (first.unwrap_or(0), 0);
        (self.pending_end, self.code, self.code_type) = (0, 0, 0);
        (self.searched, self.search_limit) = (0, u64::MAX);
        (self.states_made, self.last_unsettled) = (0, 0);
    }

    /// For a thread whose last search failed: skips the states that it found
    /// [settled](Self::settled). The search must have taken its first step, into the only
    /// interpreter.
    #[inline(always)]
    pub fn skip_settled(&mut self, memory: &impl Memory, newest_interpreter: u64, settled: u64) {
        let first_thread = u64::from(layout_of(&self.interpreter).first_thread);
        let count = newest_interpreter.wrapping_add(first_thread - STATES_MADE_BEFORE_LIST);
        self.states_made = memory.word(count).unwrap_or(0);
        if settled != 0 && settled <= self.states_made {
            self.search_limit = self.states_made - settled + 1;
        }
    }

    /// After a search that failed: a number from which on the next one must look again. A new state
    /// goes to the head of the list, and one that has frames stays with its thread. So only the new
    /// states can become this thread's, and those up to the last that had no frames. Returns 0 if
    /// that is the whole list, which can also look short while it is changed.
    #[inline(always)]
    pub fn settled(&self) -> u64 {
        if self.last_unsettled == self.searched {
            return 0;
        }
        // One state may have been counted, and not yet be in the list.
        self.states_made.saturating_sub(self.last_unsettled + 1)
    }

    /// Looks at one more thread state.
    #[inline(always)]
    pub fn search(&mut self, memory: &impl Memory) -> Search {
        if self.searched == self.search_limit {
            return Search::Exhausted;
        }
        if self.thread != 0 {
            self.searched += 1;
            return self.try_thread(memory).map_or(Search::GoOn, |()| Search::Found);
        }
        let (state, layout) = (self.next_interpreter, layout_of(&self.interpreter));
        if state == 0 {
            return Search::Exhausted;
        }
        let member = |offset: u32| memory.word(state.wrapping_add(offset.into())).unwrap_or(0);
        self.thread = member(layout.first_thread);
        self.next_interpreter = member(layout.next_interpreter);
        Search::GoOn
    }

    /// Returns `Some` if `self.thread` is the wanted thread's state, and otherwise advances it to
    /// the next state. A state without frames never matches, since it may have the id of a thread
    /// that has exited, or of the thread that created it.
    #[inline(always)]
    pub fn try_thread(&mut self, memory: &impl Memory) -> Option<()> {
        let state = take(&mut self.thread);
        let earlier = replace(&mut self.last_unsettled, self.searched);
        self.load(memory, state, 20)?;
        self.thread = self.at(NEXT_THREAD);
        let layout = layout_of(&self.interpreter);
        let is_own = self.thread_pointer.wrapping_sub(self.at(layout.thread_id)) < MAX_THREAD_BYTES;
        // Reading the frames of other threads pays only if this search is likely to fail.
        (is_own || self.states_made != 0).then_some(())?;
        self.activation = if layout.activation == 0 { state } else { self.at(layout.activation) };
        self.frame = self.current_frame(memory).filter(|&frame| frame != 0)?;
        self.last_unsettled = earlier;
        is_own.then(|| self.thread = state)
    }

    #[inline(always)]
    fn current_frame(&self, memory: &impl Memory) -> Option<u64> {
        memory.word(self.activation.wrapping_add(layout_of(&self.interpreter).current_frame.into()))
    }

    /// Reads the next frame or end marker into `self.entry`.
    #[inline(always)]
    pub fn step(&mut self, memory: &impl Memory) -> Step {
        if self.pending_end != 0 {
            self.entry = Entry { fingerprint: 0, place: take(&mut self.pending_end) };
            Step::Moved
        } else if self.frame != 0 {
            self.read_frame(memory).map_or(Step::Broken, |()| Step::Moved)
        } else if self.entry.fingerprint == 0 {
            Step::Ended
        } else {
            Step::Broken
        }
    }

    #[inline(always)]
    fn read_frame(&mut self, memory: &impl Memory) -> Option<()> {
        self.load(memory, self.frame, 10)?;
        let layout = layout_of(&self.interpreter);
        let caller = self.at(layout.caller);
        let frame = replace(&mut self.frame, caller);
        if layout.owner != 0 && self.at(layout.owner) as u8 >= FIRST_SHIM_OWNER {
            self.entry = Entry { fingerprint: 0, place: frame };
            return Some(());
        }
        // From 3.14 on, the low bits of a reference are flags.
        let code = self.at(layout.code) & !7;
        let first_instruction = code.wrapping_add(layout.instructions.into());
        self.entry.place = self.at(INSTRUCTION).wrapping_sub(first_instruction);
        if layout.entry_flag != 0 && self.at(layout.entry_flag) as u8 != 0 {
            let outer = memory.word(self.activation.wrapping_add(OUTER_ACTIVATION))?;
            self.pending_end = replace(&mut self.activation, outer);
            // CPython installs an activation a moment before it sets that activation's frame.
            (self.current_frame(memory)? == caller).then_some(())?;
        }
        if code == 0 || replace(&mut self.code, code) != code {
            self.read_code(memory, code)?;
        }
        self.entry.fingerprint = self.fingerprint;
        Some(())
    }

    /// Reads a code object and computes its fingerprint. A code object and its strings are often
    /// allocated where similar ones were just freed, so the fingerprint covers their contents as
    /// well as their addresses.
    #[inline(always)]
    fn read_code(&mut self, memory: &impl Memory, code: u64) -> Option<()> {
        self.load(memory, code, 18)?;
        let (layout, kind) = (layout_of(&self.interpreter), self.at(TYPE));
        if kind == 0 || replace(&mut self.code_type, kind) != kind {
            let basic_size = memory.word(kind.wrapping_add(BASIC_SIZE))?;
            (basic_size == layout.instructions.into()).then_some(())?;
        }
        (self.first_line, self.lines) = (self.at(layout.first_line) & 0xffff_ffff, self.at(LINES));
        let numbers = [code, self.at(SIZE), self.first_line, self.lines];
        self.fingerprint = numbers.into_iter().fold(self.interpreter.key, mix);
        let (name, file) = (self.at(NAME), self.at(FILE));
        self.read_text(memory, 0, name);
        self.read_text(memory, 1, file);
        self.fingerprint |= 1;
        Some(())
    }

    /// Locates the characters of the name (`which` is 0) or the file (1), and mixes the last of
    /// them into the fingerprint.
    #[inline(always)]
    fn read_text(&mut self, memory: &impl Memory, which: usize, string: u64) -> Option<()> {
        const COMPACT: u64 = 1 << 5;
        const ASCII: u64 = 1 << 6;
        self.texts[which] = Text { end: 0, bytes: 0, width: 0 };
        self.load(memory, string, 5)?;
        let (layout, state) = (layout_of(&self.interpreter), self.words[4]);
        let start = if state & ASCII != 0 { layout.ascii_text } else { layout.wide_text };
        let width = (state & COMPACT != 0).then_some(state >> 2 & 7)?;
        let bytes = self.at(SIZE).wrapping_mul(width);
        let end = string.wrapping_add(start.into()).wrapping_add(bytes);
        let tail = clamp_to_room(bytes, 8 * TAIL_WORDS);
        self.words[..TAIL_WORDS].copy_from_slice(&[0; TAIL_WORDS]);
        let room = &mut self.words.as_mut_bytes()[..tail];
        memory.read(end.wrapping_sub(tail as u64), room).then_some(())?;
        self.texts[which] = Text { end, bytes, width };
        let seed = mix(mix(self.fingerprint, end), bytes);
        self.fingerprint = self.words[..TAIL_WORDS].iter().copied().fold(seed, mix);
        Some(())
    }

    /// Writes the code object of the latest frame to `out`. Returns its size in bytes.
    #[inline(always)]
    pub fn describe(&self, memory: &impl Memory, out: &mut CodeWithTexts) -> usize {
        let CodeWithTexts { code, texts } = out;
        (code.fingerprint, code.first_line) = (self.fingerprint, self.first_line as u32);
        let mut copy = |text: &Text, at: usize, room: usize| {
            let bytes = clamp_to_room(text.bytes, room);
            let is_read =
                memory.read(text.end.wrapping_sub(bytes as u64), &mut texts[at..][..bytes]);
            TextSize { bytes: bytes as u16, width: if is_read { text.width as u16 } else { 0 } }
        };
        code.name = copy(&self.texts[0], 0, NAME_ROOM);
        let after_name = clamp_to_room(code.name.bytes.into(), NAME_ROOM);
        code.file = copy(&self.texts[1], after_name, FILE_ROOM);
        let size = memory.word(self.lines.wrapping_add(SIZE.into())).unwrap_or(0);
        let after_file = clamp_to_room(code.name.bytes.into(), NAME_ROOM)
            + clamp_to_room(code.file.bytes.into(), FILE_ROOM);
        let bytes = clamp_to_room(size, LINES_ROOM);
        let is_read =
            memory.read(self.lines.wrapping_add(BYTES), &mut texts[after_file..][..bytes]);
        code.lines_bytes = if is_read { bytes as u32 } else { 0 };
        size_of::<CodeHeader>() + after_file + code.lines_bytes as usize
    }
}
