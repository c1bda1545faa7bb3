//! Unwinds a user stack from its registers and its memory, by DWARF call frame information.
//!
//! Every register is tracked and expressions are evaluated, because signal frames, the dynamic
//! linker's resolver and realigned frames all need one or the other. That is why this is built on
//! gimli and not on framehop, which tracks three registers, cannot read memory in an expression,
//! and silently falls back on frame pointers.

mod cfi;
mod go;
mod memory;
mod patterns;
mod rule;
mod simulate;
#[cfg(test)]
mod tests;
mod yjit;

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use recorder_common::kernel;
use recorder_common::stack::MAX_STACK_BYTES;

pub(super) use cfi::Cfi;
pub use memory::Memory;
pub use rule::Architecture;
use rule::{Kind, Registers, Rule};

use super::dso::Files;
use super::jit::Runtime;
use super::{DsoId, Origin, Place, Symbols};
use crate::format::note::Cut;

/// The cache of rules is cleared when it has this many entries, so that memory stays bounded.
const MAX_CACHED_RULES: usize = 1 << 16;
/// A stack with more frames than this must have a cycle.
const MAX_FRAMES: usize = MAX_STACK_BYTES / 8;

/// The unwinder's view of a process's mappings and binaries at one moment.
pub trait ProcessCode {
    fn symbols(&self) -> &Symbols;
    fn time(&self) -> u64;
    fn locate(&self, address: u64) -> Place;
    /// Called before the binary that contains the address is opened.
    fn before_opening(&self, _address: u64) {}
}

/// Steps over the frames of a JIT compiler whose own description of its code can be read.
pub trait GeneratedCode {
    /// `None` if the frame is in no such code.
    fn caller(&mut self, frame: &Frame, memory: &Memory) -> Option<Result<Caller, Cut>>;
}

impl GeneratedCode for () {
    fn caller(&mut self, _: &Frame, _: &Memory) -> Option<Result<Caller, Cut>> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct Caller {
    /// The return address.
    pub address: u64,
    pub stack_pointer: u64,
    pub frame_pointer: Option<u64>,
}

/// The frame that the unwinder has reached, with its registers.
#[derive(Clone)]
pub struct Frame {
    architecture: &'static Architecture,
    registers: Registers,
    /// The instruction pointer. For a caller it is the address of the call's last byte, as in perf.
    pub address: u64,
    /// Whether the frame was stopped by a sample or a signal, and is not waiting in a call.
    is_interrupted: bool,
}

impl Frame {
    /// The innermost frame. `registers` are pairs of a number, in perf's numbering, and a value.
    pub fn new(
        architecture: &'static Architecture,
        registers: impl Iterator<Item = (u32, u64)>,
    ) -> Option<Self> {
        let (address, registers) = Registers::from_perf(architecture, registers)?;
        Some(Self { architecture, registers, address, is_interrupted: true })
    }

    pub fn stack_pointer(&self) -> u64 {
        self.registers.get(self.architecture.stack_pointer).unwrap_or(0)
    }

    pub fn frame_pointer(&self) -> Option<u64> {
        self.registers.get(self.architecture.frame_pointer)
    }

    /// By its DWARF number.
    pub fn register(&self, number: u8) -> Option<u64> {
        self.registers.get(number)
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted
    }

    pub fn architecture(&self) -> kernel::Architecture {
        self.architecture.kind
    }

    pub fn return_to(&mut self, caller: Caller) {
        self.registers.set(self.architecture.stack_pointer.into(), Some(caller.stack_pointer));
        self.registers.set(self.architecture.frame_pointer.into(), caller.frame_pointer);
        (self.address, self.is_interrupted) = (caller.address.wrapping_sub(1), false);
    }

    /// The values of all known registers, any of which may be a return address.
    pub fn known_registers(&self) -> impl Iterator<Item = u64> {
        (0..rule::REGISTERS as u8).filter_map(|number| self.registers.get(number))
    }

    /// Moves to the caller's frame. Returns false if there is no caller. An error leaves the frame
    /// unchanged.
    fn step(
        &mut self,
        rule: &Rule,
        memory: &Memory,
        locate: impl Fn(u64) -> Place,
    ) -> Result<bool, Cut> {
        let found = rule.caller(&self.registers, memory, self.architecture, self.is_interrupted);
        let (frame, caller) = match (rule.kind, found) {
            (Kind::Guess, Ok(Some(found))) if locate(found.1).dso != DsoId::UNKNOWN => found,
            (Kind::Guess, _) => return Err(Cut::NoUnwindInfo),
            (_, Ok(Some(found))) => found,
            (_, other) => return other.map(|_| false),
        };
        rule.restore(&mut self.registers, frame, memory, self.architecture);
        self.is_interrupted = rule.kind == Kind::Signal;
        self.address = caller - u64::from(!self.is_interrupted);
        Ok(true)
    }
}

/// Whether frames are still missing between the callers that [`Unwinder::recover_callers`] found
/// and the kernel's frame pointer walk.
#[derive(Debug, PartialEq, Eq)]
pub enum Gap {
    /// The walk continues from the last caller that was found, or the stack ends there.
    Closed,
    /// Frames may be missing, because the code at this address keeps no frame pointer.
    Open(u64),
}

/// What is cached for one place.
struct CacheEntry {
    /// `None` if the binary has no rule for the place.
    rule: Option<Arc<Rule>>,
    /// The rule applies only to samples from this time on. The file may have had other contents
    /// before.
    valid_from: u64,
    /// The result of [`is_entry`], once it was needed.
    is_entry: Option<bool>,
}

#[derive(Default)]
pub struct Unwinder {
    cache: HashMap<Place, CacheEntry>,
    rules: SharedRules,
}

/// Interns rules. New instructions keep being sampled for as long as a program runs, but few of
/// them have a new rule.
#[derive(Default)]
struct SharedRules(HashSet<Arc<Rule>>);

impl SharedRules {
    fn share(&mut self, rule: Rule) -> Arc<Rule> {
        self.0.get(&rule).cloned().unwrap_or_else(|| {
            let rule = Arc::new(rule);
            self.0.insert(Arc::clone(&rule));
            rule
        })
    }

    fn forget_unused(&mut self) {
        self.0.retain(|rule| Arc::strong_count(rule) > 1);
    }
}

impl Unwinder {
    /// Visits `frame` and its callers. After an error, `frame` is the first frame whose caller may be
    /// missing, which need not be the last that was visited.
    pub fn unwind(
        &mut self,
        frame: &mut Frame,
        memory: &Memory,
        code: &impl ProcessCode,
        generated: &mut impl GeneratedCode,
        mut visit: impl FnMut(&Frame),
    ) -> Result<(), Cut> {
        let (mut doubtful, mut outcome) = (None, Err(Cut::BadStack));
        for _ in 0..MAX_FRAMES {
            visit(frame);
            let has_caller = match self.rule(frame, code) {
                Ok(rule) => frame.step(rule, memory, |address| code.locate(address)),
                Err(_) if let Some(caller) = generated.caller(frame, memory) => {
                    caller.map(|caller| frame.return_to(caller)).map(|()| true)
                }
                Err(_) if let Some(caller) = yjit::caller(frame, memory, code) => {
                    frame.return_to(caller);
                    Ok(true)
                }
                // Code without unwind information may still keep frame pointers.
                Err(cause) => {
                    if doubtful.is_none()
                        && may_skip_callers(code.symbols(), code.locate(frame.address))
                    {
                        doubtful = Some(frame.clone());
                    }
                    let guess = Rule::frame_pointer(frame.architecture, Kind::Guess);
                    frame.step(&guess, memory, |address| code.locate(address)).map_err(|_| cause)
                }
            };
            outcome = match has_caller {
                Ok(true) => continue,
                Err(cause) if !is_new_thread(frame, code) => Err(cause),
                _ => Ok(()),
            };
            break;
        }
        let Some(doubtful) = doubtful else { return outcome };
        *frame = doubtful;
        Err(Cut::NoFramePointer)
    }

    /// The addresses that `unwind` would visit at `time`, if the cached rules suffice for the whole
    /// stack. It opens no file, so any thread can call it.
    pub fn unwind_by_known_rules(
        &self,
        mut frame: Frame,
        memory: &Memory,
        time: u64,
        locate: impl Fn(u64) -> Place,
    ) -> Option<Vec<u64>> {
        let mut addresses = Vec::with_capacity(32);
        while addresses.len() < MAX_FRAMES {
            addresses.push(frame.address);
            let cached =
                self.cache.get(&locate(frame.address)).filter(|it| time >= it.valid_from)?;
            if !frame.step(cached.rule.as_deref()?, memory, &locate).ok()? {
                return Some(addresses);
            }
        }
        None
    }

    /// Adds to `found` the return addresses that a frame pointer walk skips because the innermost
    /// functions have not set up a frame. If the gap stays open, only the leaf's return address is
    /// added.
    pub fn recover_callers(
        &mut self,
        mut frame: Frame,
        memory: &Memory,
        code: &impl ProcessCode,
        found: &mut Vec<u64>,
    ) -> Gap {
        const MAX_FRAMELESS: usize = 16;
        let start_of_walk = frame.frame_pointer();
        let before = found.len();
        let mut frameless_address = frame.address;
        while found.len() < before + MAX_FRAMELESS && frame.frame_pointer() == start_of_walk {
            let Ok(rule) = self.rule(&frame, code) else { return Gap::Closed };
            if rule.owns_frame_pointer(&frame.registers, memory, frame.architecture) {
                return Gap::Closed;
            }
            if found.len() == before + 1 {
                frameless_address = frame.address;
            }
            match frame.step(rule, memory, |address| code.locate(address)) {
                Ok(true) => found.push(frame.address + 1),
                Ok(false) => return Gap::Closed,
                Err(_) => break,
            }
        }
        found.truncate(before + 1);
        Gap::Open(frameless_address)
    }

    /// Like the function [`is_entry`], but cached.
    pub fn is_entry(
        &mut self,
        architecture: &Architecture,
        address: u64,
        is_interrupted: bool,
        code: &impl ProcessCode,
    ) -> bool {
        let place = code.locate(address);
        let symbols = code.symbols();
        match self.cache_entry(architecture, address, is_interrupted, code) {
            Ok(cached) => {
                *cached.is_entry.get_or_insert_with(|| is_entry(symbols, place, is_interrupted))
            }
            Err(_) => is_known_as_entry(symbols, place),
        }
    }

    /// Drops the rules of the binaries that are closed.
    pub fn evict(&mut self, symbols: &Symbols) {
        self.cache.retain(|place, _| symbols.is_open(place.dso));
        self.rules.forget_unused();
    }

    fn rule(&mut self, frame: &Frame, code: &impl ProcessCode) -> Result<&Rule, Cut> {
        let cached =
            self.cache_entry(frame.architecture, frame.address, frame.is_interrupted, code)?;
        cached.rule.as_deref().ok_or(Cut::NoUnwindInfo)
    }

    /// Returns the cache entry for an address, and fills it if it is new. `is_interrupted` need not
    /// be part of the key, since no instruction starts at a call's last byte.
    fn cache_entry(
        &mut self,
        architecture: &Architecture,
        address: u64,
        is_interrupted: bool,
        code: &impl ProcessCode,
    ) -> Result<&mut CacheEntry, Cut> {
        if self.cache.len() == MAX_CACHED_RULES {
            self.cache.clear();
            self.rules.forget_unused();
        }
        let place = code.locate(address);
        let symbols = code.symbols();
        let cached = match self.cache.entry(place) {
            Entry::Occupied(cached) => cached.into_mut(),
            Entry::Vacant(new) => {
                code.before_opening(address);
                let dso = symbols.dso(place.dso);
                let files = symbols.files(place.dso).ok_or(match dso.description.origin {
                    Origin::File { .. } | Origin::Vdso { .. } => Cut::NoBinary,
                    Origin::Jit(_) => Cut::NoUnwindInfo,
                    _ => Cut::BadStack,
                })?;
                let rule = rule_at(symbols, &files, place, architecture, is_interrupted);
                if !files.binary.is_intact() {
                    return Err(Cut::NoBinary);
                }
                new.insert(CacheEntry {
                    rule: rule.map(|rule| self.rules.share(rule)),
                    valid_from: dso.valid_from(),
                    is_entry: None,
                })
            }
        };
        if code.time() < cached.valid_from { Err(Cut::NoBinary) } else { Ok(cached) }
    }
}

/// Whether a place is in generated code that is not known to keep a frame pointer. That register may then
/// still be some outer caller's, so a walk by it can skip frames and yet reach the entry point.
pub fn may_skip_callers(symbols: &Symbols, place: Place) -> bool {
    let dso = symbols.dso(place.dso);
    matches!(dso.description.origin, Origin::Jit(_))
        && !dso.compiler.runtime.is_some_and(Runtime::keeps_frame_pointers)
}

/// Whether the frame is that of a thread which has just come out of `clone`, and so has no caller. Its
/// parent is at the same instruction, but has the thread's id as the result.
fn is_new_thread(frame: &Frame, code: &impl ProcessCode) -> bool {
    const RESULT_REGISTER: u8 = 0;
    frame.is_interrupted && frame.registers.get(RESULT_REGISTER) == Some(0) && {
        let place = code.locate(frame.address);
        code.symbols().files(place.dso).is_some_and(|files| files.cfi().follows_clone(place.offset))
    }
}

fn rule_at(
    symbols: &Symbols,
    files: &Files,
    place: Place,
    architecture: &Architecture,
    is_interrupted: bool,
) -> Option<Rule> {
    let function = || symbols.symbol_at(place).map(|it| (symbols.raw_name(it), it.range().start));
    files.cfi().rule(place.offset, architecture, is_interrupted, function)
}

/// Whether a place is in `main`, or in the code that starts a process or a thread. A stack that
/// reaches such a place lacks no caller that matters.
pub fn is_entry(symbols: &Symbols, place: Place, is_interrupted: bool) -> bool {
    let by_code = || {
        let files = symbols.files(place.dso)?;
        let architecture = Architecture::of(files.binary.architecture()?);
        let rule = rule_at(symbols, &files, place, architecture, is_interrupted);
        Some(
            rule.is_some_and(|rule| rule.is_outermost())
                || !is_interrupted && files.cfi().ends_thread(place.offset, architecture),
        )
    };
    is_known_as_entry(symbols, place) || by_code() == Some(true)
}

/// The part of [`is_entry`] that needs only symbols and embedded names, and not the binary's code.
fn is_known_as_entry(symbols: &Symbols, place: Place) -> bool {
    let name = symbols.symbol_at(place).map_or(&[][..], |symbol| symbols.raw_name(symbol));
    // The other two start a fiber, with Boost.Context and in PHP.
    matches!(name, b"main" | b"make_fcontext" | b"zend_fiber_trampoline")
        || go::starts_threads(name)
        || symbols.embedded(place.dso).is_some_and(|it| it.entry_points.contains(&place.offset))
}
