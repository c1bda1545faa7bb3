//! Steps over one frame of HotSpot's code, and names it.
//!
//! A frame that waits in a call is regular. One that was interrupted may be half built, or be in a stub
//! that nothing describes. Each way in which its caller could be found is then tried in turn. A compiled
//! method knows all its return addresses, so a wrong way hardly ever passes the check.

use std::sync::Arc;

use recorder_common::kernel::Architecture;

use super::Jvm;
use super::blob::{Blob, Kind, MAX_INLINED};
use super::leaf::{self, State};
use super::methods::{INTERPRETER, MISSING, Method};
use crate::format::interpreted::Link;
use crate::format::note::Cut;
use crate::symbols::unwind::{Caller, Frame, Memory};

/// For how long a blob is taken to stay in place: in general, and once a return address
/// in it has been confirmed.
const LEAF_NS: u64 = 100_000_000;
const CALLER_NS: u64 = 60_000_000_000;
const MAX_STUB_WORDS: u64 = 512;
/// More than any stack keeps.
const MAX_LINKS: usize = 1 << 15;

// The words of an interpreted frame, below its frame pointer.
const SENDER_SP: u64 = 1;
/// Not 0 while the method calls another.
const LAST_SP: u64 = 2;
const METHOD: u64 = 3;

/// How a return address is confirmed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Check {
    /// Java code was called, so a compiled caller has a place there.
    ToJava,
    /// A stub or a native function was called, which the caller need not have described.
    ToStub,
}

/// A frame with its stack.
struct Here<'a, 'b> {
    frame: &'a Frame,
    stack: &'a Memory<'b>,
    architecture: Architecture,
}

impl Here<'_, '_> {
    fn word(&self, base: Option<u64>, words: i64) -> Option<u64> {
        self.stack.word(base?.checked_add_signed(8 * words)?).ok()
    }

    fn slot(&self, frame_pointer: Option<u64>, number: u64) -> Option<u64> {
        self.word(frame_pointer, -(number as i64))
    }

    /// The slot with an interpreted frame's bytecode pointer. One more ends the fixed part.
    fn bytecode_slot(&self) -> u64 {
        self.architecture.choose(8, 9)
    }

    fn register(&self, x86_64: u8, aarch64: u8) -> Option<u64> {
        self.frame.register(self.architecture.choose(x86_64.into(), aarch64.into()) as u8)
    }

    fn caller(
        &self,
        address: Option<u64>,
        stack_pointer: Option<u64>,
        frame_pointer: Option<u64>,
    ) -> Option<Caller> {
        // The interpreter's entry moves the stack pointer up by a word or two.
        let lowest = self.frame.stack_pointer() + u64::from(!self.frame.is_interrupted());
        let stack_pointer = stack_pointer.filter(|&it| lowest <= it && it < 1 << 62)?;
        Some(Caller {
            address: address? & self.architecture.address_mask(),
            stack_pointer,
            frame_pointer,
        })
    }

    /// For a frame that ends at `top` with the caller's frame pointer and the return address.
    fn caller_above(&self, top: Option<u64>) -> Option<Caller> {
        self.caller(self.word(top, -1), top, self.word(top, -2))
    }

    fn above_stack_pointer(&self, bytes: u64) -> Option<u64> {
        self.frame.stack_pointer().checked_add(bytes)
    }

    fn by_frame_pointer(&self) -> Option<Caller> {
        self.caller_above(self.frame.frame_pointer()?.checked_add(16))
    }

    fn in_state(&self, state: State, frame_bytes: u64) -> Option<Caller> {
        match (state, self.architecture) {
            (State::Complete, _) => self.caller_above(self.above_stack_pointer(frame_bytes)),
            (State::OnlyLinks, _) => self.caller_above(self.above_stack_pointer(16)),
            (State::Entering(bytes), Architecture::X86_64) => {
                let top = self.above_stack_pointer(bytes + 8);
                self.caller(self.word(top, -1), top, self.frame.frame_pointer())
            }
            (State::Entering(bytes), Architecture::Aarch64) => self.caller(
                self.frame.register(30),
                self.above_stack_pointer(bytes),
                self.frame.frame_pointer(),
            ),
        }
    }

    /// The ways in which the interpreter and its adapters hold a call's return address and the caller's
    /// stack pointer, while there is no frame.
    fn between_frames(&self) -> [Option<Caller>; 5] {
        let (own, frame_pointer) = (self.frame.stack_pointer(), self.frame.frame_pointer());
        let being_built =
            frame_pointer.filter(|it| it.wrapping_sub(own) < 8 * (self.bytecode_slot() + 4));
        let on_stack = self.word(Some(own), 0);
        let (first, second) = (self.register(13, 19), self.register(3, 13));
        let in_frame = self.slot(being_built, SENDER_SP).filter(|_| being_built != Some(own));
        let built =
            self.caller(self.word(being_built, 1), in_frame.or(first), self.word(being_built, 0));
        let held = match self.architecture {
            Architecture::X86_64 => [
                (self.frame.register(0), first),
                (on_stack, first),
                (on_stack, second),
                (first, second),
            ],
            Architecture::Aarch64 => [first, second, Some(own), self.register(0, 20)]
                .map(|it| (self.frame.register(30), it)),
        };
        let [a, b, c, d] =
            held.map(|(address, stack_pointer)| self.caller(address, stack_pointer, frame_pointer));
        [built, a, b, c, d]
    }

    /// The barrier at a method's entry has a word between its frame and the return address. C1's test of
    /// a subtype saves four registers, and its caller has pushed two arguments.
    fn of_irregular_stubs(&self) -> [Option<Caller>; 2] {
        let (own, frame_pointer) = (Some(self.frame.stack_pointer()), self.frame.frame_pointer());
        let above_barrier = frame_pointer.and_then(|it| it.checked_add(24));
        let of_barrier =
            self.caller(self.word(frame_pointer, 2), above_barrier, self.word(frame_pointer, 0));
        let of_subtype =
            self.caller(self.word(own, 4), self.above_stack_pointer(56), frame_pointer);
        [of_barrier, of_subtype.filter(|_| self.frame.is_interrupted())]
            .map(|it| it.filter(|_| self.architecture == Architecture::X86_64))
    }

    fn follows_call(&self, blob: &Blob, offset: u64) -> bool {
        let before = offset.checked_sub(8).and_then(|at| blob.code.word(at));
        before.is_some_and(|code| self.architecture.may_end_with_call(code))
    }
}

impl Jvm {
    /// `None` if the frame is not in the JVM's generated code. Otherwise adds its names to `links`,
    /// innermost first, and then an end with its address. `is_native` tells the addresses of other code.
    pub fn step(
        &mut self,
        frame: &Frame,
        stack: &Memory,
        is_native: &dyn Fn(u64) -> bool,
        links: &mut Vec<Link>,
    ) -> Option<Result<Caller, Cut>> {
        let here = Here { frame, stack, architecture: frame.architecture() };
        let address = frame.address.checked_add(u64::from(!frame.is_interrupted()))?;
        self.layout.heap_of(address)?;
        if links.len() > MAX_LINKS {
            return Some(Err(Cut::TooDeep));
        }
        let caller = if self.layout.interpreter.contains(&address) {
            self.step_interpreted(&here, links)
        } else {
            self.step_blob(&here, address, is_native, links)
        };
        links.extend(caller.is_none().then(|| Link::Frame(Arc::<Method>::clone(&MISSING), 0)));
        links.push(Link::End(frame.address));
        Some(caller.ok_or(stack.failure_at(frame.stack_pointer().saturating_add(256))))
    }

    /// The method of the interpreted frame at a frame pointer, and its bytecode, if there is such a frame.
    fn interpreted_at(
        &mut self,
        here: &Here,
        frame_pointer: Option<u64>,
    ) -> Option<(Arc<Method>, u64)> {
        let (method, bytecode) =
            (here.slot(frame_pointer, METHOD)?, here.slot(frame_pointer, here.bytecode_slot())?);
        let is_above = here.slot(frame_pointer, SENDER_SP)?.wrapping_sub(frame_pointer?) < 1 << 20;
        (is_above && method.is_multiple_of(8) && method >= 1 << 16).then_some(())?;
        let method = self.methods.get(&self.process, &self.layout, method)?;
        let Method { bytecodes, .. } = &*method;
        let index = if bytecodes.is_empty() {
            0
        } else {
            bytecodes.contains(&bytecode).then(|| bytecode - bytecodes.start)?
        };
        Some((method, index))
    }

    fn step_interpreted(&mut self, here: &Here, links: &mut Vec<Link>) -> Option<Caller> {
        let frame_pointer = here.frame.frame_pointer();
        let fixed_part = here.above_stack_pointer(8 * (here.bytecode_slot() + 1));
        let own = self.interpreted_at(here, frame_pointer).filter(|_| fixed_part <= frame_pointer);
        if here.frame.is_interrupted()
            && (own.is_none() || here.slot(frame_pointer, LAST_SP) != Some(0))
            && let Some(caller) = self.first_confirmed(here, here.between_frames(), Check::ToJava)
        {
            links.push(Link::Frame(Arc::<Method>::clone(&INTERPRETER), 0));
            return Some(caller);
        }
        let (method, saved) = own?;
        // The running frame has its bytecode pointer in a register.
        let running = here
            .register(13, 22)
            .filter(|it| here.frame.is_interrupted() && method.bytecodes.contains(it));
        let index = running.map_or(saved, |it| it - method.bytecodes.start);
        links.push(Link::Frame(method, index));
        let caller = here.caller(
            here.word(frame_pointer, 1),
            here.slot(frame_pointer, SENDER_SP),
            here.word(frame_pointer, 0),
        );
        self.first_confirmed(here, [caller], Check::ToJava)
    }

    fn step_blob(
        &mut self,
        here: &Here,
        address: u64,
        is_native: &dyn Fn(u64) -> bool,
        links: &mut Vec<Link>,
    ) -> Option<Caller> {
        let is_leaf = here.frame.is_interrupted();
        let blob = self.code.get(
            &self.process,
            &self.layout,
            address,
            if !is_leaf && address == self.confirmed { CALLER_NS } else { LEAF_NS },
        )?;
        let (offset, frame_bytes) = (blob.offset_of(address)?, blob.frame_bytes);
        let frameless = is_leaf.then(|| here.in_state(State::Entering(0), 0)).flatten();
        let state = match &blob.kind {
            _ if frame_bytes == 0 => State::Entering(0),
            Kind::Compiled(_) if is_leaf => leaf::state(here.architecture, blob, offset),
            _ => State::Complete,
        };
        let regular = here.in_state(state, frame_bytes).filter(|_| is_leaf || frame_bytes > 0);
        let Blob { kind, code_start, .. } = blob;
        let compiled = match kind {
            Kind::Compiled(compiled) => compiled,
            Kind::Stub(stub) => {
                links.push(Link::Frame(Arc::<Method>::clone(stub), 0));
                return self.caller_of_stub(here, address, [frameless, regular], is_native);
            }
        };
        let offset = match compiled.deopt_handlers.contains(&address) && !is_leaf {
            true => here
                .word(here.above_stack_pointer(compiled.original_pc), 0)?
                .checked_sub(*code_start)?,
            false => offset,
        };
        // Only safepoints and calls have places. Any other instruction counts for the next of them.
        let place = compiled.place_from(offset).filter(|_| state == State::Complete);
        let scopes = std::iter::successors(place.and_then(|it| compiled.scopes.get(&it.1)), |it| {
            compiled.scopes.get(&it.caller)
        });
        let scopes = scopes.take(MAX_INLINED).map(|it| (it.method, it.bytecode));
        for (index, bytecode) in scopes.chain(place.is_none().then_some((0, 0))) {
            let inlined = &mut compiled.methods[index as usize];
            if inlined.method.is_none() {
                inlined.method = self.methods.get(&self.process, &self.layout, inlined.address);
            }
            links.push(Link::Frame(
                Arc::<Method>::clone(inlined.method.as_ref().unwrap_or(&MISSING)),
                bytecode.into(),
            ));
        }
        // The wrapper of a native method keeps a frame pointer, and may move its stack pointer.
        let of_wrapper =
            here.by_frame_pointer().filter(|_| compiled.places.is_empty() && frame_bytes > 0);
        self.first_confirmed(here, [regular, frameless, of_wrapper], Check::ToJava)
    }

    fn caller_of_stub(
        &mut self,
        here: &Here,
        address: u64,
        usual: [Option<Caller>; 2],
        is_native: &dyn Fn(u64) -> bool,
    ) -> Option<Caller> {
        if address == self.layout.entry_return {
            return here.by_frame_pointer();
        }
        // One that the JVM calls may have an address of generated code as its argument.
        if let Some(native) = usual[0].filter(|it| is_native(it.address)) {
            return Some(native);
        }
        // A stub without a frame has the frame pointer of some interpreted caller.
        let by_frame_pointer = here
            .by_frame_pointer()
            .filter(|_| self.interpreted_at(here, here.frame.frame_pointer()).is_none());
        let is_leaf = here.frame.is_interrupted();
        let just_begun = here.in_state(State::OnlyLinks, 0).filter(|_| is_leaf);
        let ways = [usual[0], usual[1], just_begun, by_frame_pointer];
        let of_adapter = here.between_frames().map(|it| it.filter(|_| is_leaf));
        (self.first_confirmed(here, ways, Check::ToStub))
            .or_else(|| self.first_confirmed(here, of_adapter, Check::ToJava))
            .or_else(|| self.first_confirmed(here, here.of_irregular_stubs(), Check::ToStub))
            .or_else(|| {
                ways.into_iter()
                    .flatten()
                    .find(|it| is_native(it.address) && self.skips_nothing(here, it))
            })
    }

    /// Whether a stub's frame is small and has no address of generated code, which could be a caller's.
    fn skips_nothing(&self, here: &Here, caller: &Caller) -> bool {
        let (own, mask) = (here.frame.stack_pointer(), here.architecture.address_mask());
        let words = (caller.stack_pointer - own) / 8;
        let is_other = |index| {
            here.word(Some(own), index as i64)
                .is_some_and(|it| self.layout.heap_of(it & mask).is_none())
        };
        words <= MAX_STUB_WORDS && (0..words).all(is_other)
    }

    fn first_confirmed<const N: usize>(
        &mut self,
        here: &Here,
        ways: [Option<Caller>; N],
        check: Check,
    ) -> Option<Caller> {
        let caller =
            ways.into_iter().flatten().find(|caller| self.confirms(here, caller, check))?;
        self.confirmed = caller.address;
        Some(caller)
    }

    fn confirms(&mut self, here: &Here, caller: &Caller, check: Check) -> bool {
        let Caller { address, stack_pointer, frame_pointer } = *caller;
        if address == self.layout.entry_return {
            return frame_pointer.is_some_and(|it| it > stack_pointer);
        } else if self.layout.interpreter.contains(&address) {
            return frame_pointer > Some(stack_pointer)
                && self.interpreted_at(here, frame_pointer).is_some();
        }
        let Self { code, process, layout, .. } = self;
        let mut is_return_address = |max_age| {
            let blob = code.get(process, layout, address, max_age)?;
            let offset = blob.offset_of(address)?;
            let follows_call = here.follows_call(blob, offset);
            let Some(compiled) = blob.compiled().filter(|it| !it.places.is_empty()) else {
                return Some(follows_call);
            };
            let is_known = compiled.deopt_handlers.contains(&address)
                || compiled.place_from(offset).is_some_and(|it| it.0 == offset)
                || check == Check::ToStub && follows_call;
            // A wrong stack pointer shows in the next return address.
            let next = here.word(Some(stack_pointer + blob.frame_bytes), -1);
            Some(
                is_known
                    && next.is_none_or(|it| {
                        layout.heap_of(it & here.architecture.address_mask()).is_some()
                    }),
            )
        };
        [CALLER_NS, 0].into_iter().any(|max_age| is_return_address(max_age) == Some(true))
    }
}
