//! Follows a thread's Python frames.

use core::mem::{replace, take};

use zerocopy::{FromZeros, IntoBytes};

use super::Layout;
use crate::interpreter::code::{Table, Text, clamp_to_room};
use crate::interpreter::words::Words;
use crate::interpreter::{
    CodeSource, Entry, FrameReader, Interpreter, Memory, Reading, Search, Step, Thread,
};
use crate::names::mix;

// The offsets that all versions share.
const NEXT_THREAD: u16 = 8;
const OUTER_ACTIVATION: u64 = 16;
const TYPE: u16 = 8;
const SIZE: u16 = 16;
const BASIC_SIZE: u64 = 32;
const BYTES: u64 = 32;
/// An interpreter's `threads.next_unique_id` lies this many bytes before `threads.head`. Before 3.11
/// that word is `next`, which is 0 whenever it is read here.
const STATES_MADE_BEFORE_LIST: u64 = 8;

/// A frame whose owner is at least this is a shim: it lies on the C stack, and marks a call from C.
const FIRST_SHIM_OWNER: u8 = 3;
/// A thread's thread pointer lies less than this many bytes after its `pthread_t`.
const MAX_THREAD_BYTES: u64 = 4096;
/// How many words from the end of a string go into a fingerprint.
const TAIL_WORDS: usize = 8;

/// The state of a walk over one thread's frames.
#[derive(FromZeros)]
#[repr(C)]
pub struct Reader {
    interpreter: Interpreter,
    thread_pointer: u64,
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
    /// If not 0, the next entry is an end marker. From 3.11 on, this is its address.
    pending_end: u64,
    /// The address of the last code object that was read, of its type, and of its line table.
    code: u64,
    code_type: u64,
    lines: u64,
    words: Words,
}

#[inline(always)]
fn layout_of(interpreter: &Interpreter) -> &Layout {
    zerocopy::transmute_ref!(&interpreter.layout)
}

impl FrameReader for Reader {
    #[inline(always)]
    fn begin(&mut self, memory: &impl Memory, interpreter: &Interpreter, thread: Thread) {
        (self.interpreter, self.thread_pointer) = (*interpreter, thread.pointer);
        let offset = layout_of(interpreter).first_interpreter;
        let first = memory.word(interpreter.state.wrapping_add(offset.into()));
        (self.next_interpreter, self.thread) = (first.unwrap_or(0), 0);
        (self.pending_end, self.code, self.code_type) = (0, 0, 0);
        (self.searched, self.search_limit) = (0, u64::MAX);
        (self.states_made, self.last_unsettled) = (0, 0);
    }

    /// Looks at one more thread state.
    #[inline(always)]
    fn search(&mut self, memory: &impl Memory) -> Search {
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

    #[inline(always)]
    fn step(&mut self, memory: &impl Memory, out: &mut Reading) -> Step {
        if self.pending_end != 0 {
            let place = take(&mut self.pending_end);
            out.entry =
                if self.has_old_frames() { Entry::END } else { Entry { fingerprint: 0, place } };
            Step::Moved
        } else if self.frame != 0 {
            self.thread = 0;
            self.read_frame(memory, out).unwrap_or(Step::Broken)
        } else if out.entry.fingerprint != 0 {
            Step::Broken
        } else if self.search(memory) == Search::Exhausted {
            Step::Ended
        } else {
            // A subinterpreter's callers are in the thread's state of an older interpreter.
            Step::Skipped
        }
    }

    #[inline(always)]
    fn locate_code(&mut self, memory: &impl Memory, code: &mut CodeSource) {
        let bytes = memory.word(self.lines.wrapping_add(SIZE.into())).unwrap_or(0);
        code.tables = [Table { start: self.lines.wrapping_add(BYTES), bytes }, Table::EMPTY];
        code.format = layout_of(&self.interpreter).minor.into();
    }
}

impl Reader {
    /// Whether frames are objects, each of which has a call of the eval loop to itself.
    #[inline(always)]
    fn has_old_frames(&self) -> bool {
        layout_of(&self.interpreter).minor < 11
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

    /// Returns `Some` if `self.thread` is the wanted thread's state, and otherwise advances it to
    /// the next state. A state without frames never matches, since it may have the id of a thread
    /// that has exited, or of the thread that created it.
    #[inline(always)]
    pub fn try_thread(&mut self, memory: &impl Memory) -> Option<()> {
        let state = take(&mut self.thread);
        let earlier = replace(&mut self.last_unsettled, self.searched);
        self.words.load(memory, state, 23)?;
        self.thread = self.words.at(NEXT_THREAD);
        let layout = layout_of(&self.interpreter);
        let is_own =
            self.thread_pointer.wrapping_sub(self.words.at(layout.thread_id)) < MAX_THREAD_BYTES;
        // Reading the frames of other threads pays only if this search is likely to fail.
        (is_own || self.states_made != 0).then_some(())?;
        self.activation =
            if layout.activation == 0 { state } else { self.words.at(layout.activation) };
        // From 3.15 on, a state without frames has its base frame, to which the next member points too.
        let none = if layout.minor >= 15 { self.words.at(layout.current_frame + 8) } else { 0 };
        let frame = self.current_frame(memory).filter(|&frame| frame != 0 && frame != none)?;
        self.last_unsettled = earlier;
        is_own.then(|| (self.thread, self.frame) = (state, frame))
    }

    #[inline(always)]
    fn current_frame(&self, memory: &impl Memory) -> Option<u64> {
        memory.word(self.activation.wrapping_add(layout_of(&self.interpreter).current_frame.into()))
    }

    #[inline(always)]
    fn read_frame(&mut self, memory: &impl Memory, out: &mut Reading) -> Option<Step> {
        self.words.load(memory, self.frame, if self.has_old_frames() { 14 } else { 10 })?;
        let layout = layout_of(&self.interpreter);
        let caller = self.words.at(layout.caller);
        let frame = replace(&mut self.frame, caller);
        if layout.owner != 0 && self.words.at(layout.owner.into()) as u8 >= FIRST_SHIM_OWNER {
            if layout.minor >= 15 && caller == 0 {
                return Some(Step::Skipped);
            }
            out.entry = Entry { fingerprint: 0, place: frame };
            return Some(Step::Moved);
        }
        // From 3.14 on, the low bits of a reference are flags.
        let code = self.words.at(layout.code) & !7;
        let instruction = self.words.at(layout.instruction);
        if self.has_old_frames() {
            (out.entry.place, self.pending_end) = (instruction as i32 as u64, 1);
        } else {
            out.entry.place = instruction.wrapping_sub(code.wrapping_add(layout.code_size.into()));
        }
        if layout.entry_flag != 0 && self.words.at(layout.entry_flag.into()) as u8 != 0 {
            let outer = memory.word(self.activation.wrapping_add(OUTER_ACTIVATION))?;
            self.pending_end = replace(&mut self.activation, outer);
            // CPython installs an activation a moment before it sets that activation's frame.
            (self.current_frame(memory)? == caller).then_some(())?;
        }
        if code == 0 || replace(&mut self.code, code) != code {
            self.read_code(memory, code, &mut out.code)?;
        }
        out.entry.fingerprint = out.code.fingerprint;
        Some(Step::Moved)
    }

    /// Reads a code object and computes its fingerprint. A code object and its strings are often
    /// allocated where similar ones were just freed, so the fingerprint covers their contents as
    /// well as their addresses.
    #[inline(always)]
    fn read_code(&mut self, memory: &impl Memory, code: u64, out: &mut CodeSource) -> Option<()> {
        self.words.load(memory, code, 18)?;
        let (layout, kind) = (layout_of(&self.interpreter), self.words.at(TYPE));
        if kind == 0 || replace(&mut self.code_type, kind) != kind {
            let basic_size = memory.word(kind.wrapping_add(BASIC_SIZE))?;
            (basic_size == layout.code_size.into()).then_some(())?;
        }
        (out.first_line, self.lines) =
            (self.words.at(layout.first_line) as u32, self.words.at(layout.lines));
        let numbers = [code, self.words.at(SIZE), out.first_line.into(), self.lines];
        out.fingerprint = numbers.into_iter().fold(self.interpreter.key, mix);
        let (name, file) = (self.words.at(layout.name), self.words.at(layout.file));
        self.read_text(memory, name, &mut out.name, &mut out.fingerprint);
        self.read_text(memory, file, &mut out.file, &mut out.fingerprint);
        out.fingerprint |= 1;
        Some(())
    }

    /// Locates a string's characters, and mixes the last of them into the fingerprint.
    #[inline(always)]
    fn read_text(
        &mut self,
        memory: &impl Memory,
        string: u64,
        text: &mut Text,
        fingerprint: &mut u64,
    ) -> Option<()> {
        const COMPACT: u64 = 1 << 5;
        const ASCII: u64 = 1 << 6;
        *text = Text::UNREADABLE;
        self.words.load(memory, string, 5)?;
        let (layout, state) = (layout_of(&self.interpreter), self.words.0[4]);
        let start = if state & ASCII != 0 { layout.ascii_text } else { layout.wide_text };
        let width = (state & COMPACT != 0).then_some(state >> 2 & 7)?;
        let bytes = self.words.at(SIZE).wrapping_mul(width);
        let end = string.wrapping_add(start.into()).wrapping_add(bytes);
        let tail = clamp_to_room(bytes, 8 * TAIL_WORDS);
        self.words.0[..TAIL_WORDS].copy_from_slice(&[0; TAIL_WORDS]);
        let room = &mut self.words.0.as_mut_bytes()[..tail];
        memory.read(end.wrapping_sub(tail as u64), room).then_some(())?;
        *text = Text { end, bytes, width };
        let seed = mix(mix(*fingerprint, end), bytes);
        *fingerprint = self.words.0[..TAIL_WORDS].iter().copied().fold(seed, mix);
        Some(())
    }
}
