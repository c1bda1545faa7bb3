//! Builds a sample's native call chain from its user stack data, and finds out whether the chain is
//! complete. A stack dump or copy is unwound. A chain that the kernel walked by frame pointers is
//! fixed up and checked.

use std::collections::BTreeMap;

use zerocopy::little_endian::U64;

use super::java::{JavaFrames, Jvms};
use crate::format::Header;
use crate::format::attr::UserStack;
use crate::format::features::Feature;
use crate::format::interpreted::{InterpretedStack, Link};
use crate::format::note::Cut;
use crate::format::record::Mode;
use crate::format::sample::{Details, Sample, marker};
use crate::format::stack_copy::{SampleKey, StackCopy, Unwound, WaitingCopies};
use crate::machine::ThreadView;
use crate::symbols::unwind::{
    Architecture, Frame, Gap, Memory, ProcessCode, Unwinder, may_skip_callers,
};
use crate::symbols::{Place, Symbols};
use crate::text::printable;

/// How many binaries without frame pointers are counted separately.
const MAX_COUNTED_BINARIES: usize = 256;
/// How many of those binaries the warning lists.
const MAX_LISTED_BINARIES: usize = 3;

/// A sample's call chain, and what is known about its missing frames.
#[derive(Default)]
pub struct Stack {
    pub chain: Vec<U64>,
    pub cut: Option<Cut>,
    /// The index in `chain` of the first frame that was unwound.
    pub first_unwound: usize,
    /// The stack pointer of each unwound frame. Only for a process that runs an interpreter.
    pub stack_pointers: Vec<u64>,
    /// The interpreted frames that are yet to be merged into `chain`.
    pub interpreted: Option<Box<InterpretedStack>>,
    /// The Java methods that are yet to take the places of native frames. Each run ends with the address
    /// of its frame.
    pub java: Vec<Link>,
    /// See [`Self::unexplored`]. Empty if those words are not known.
    unexplored: Vec<u64>,
    /// An address in the code at which a walk by frame pointers broke off.
    broken_at: Option<u64>,
}

#[derive(Default)]
pub struct NativeUnwinder {
    pub unwinder: Unwinder,
    pub copies: WaitingCopies,
    jvms: Jvms,
    /// A reused buffer for the callers that [`Self::fix_up`] recovers.
    recovered: Vec<u64>,
    /// How many walks broke off in each binary.
    broken_walks: BTreeMap<Vec<u8>, u64>,
}

/// A thread's user code at the time of a sample, for the unwinder.
pub struct UserCode<'a> {
    pub thread: &'a ThreadView<'a>,
    pub time: u64,
    /// `None` if the recording's architecture cannot be unwound.
    pub architecture: Option<&'static Architecture>,
}

impl ProcessCode for UserCode<'_> {
    fn symbols(&self) -> &Symbols {
        &self.thread.machine.symbols
    }

    fn time(&self) -> u64 {
        self.time
    }

    #[inline]
    fn locate(&self, address: u64) -> Place {
        self.thread.locate(Mode::User, address)
    }

    fn before_opening(&self, address: u64) {
        if let Some(mapping) = self.thread.mapping(Mode::User, address) {
            self.thread.note_binary_reachable(mapping);
        }
    }
}

impl UserCode<'_> {
    fn frame(&self, details: &Details) -> Option<Frame> {
        innermost_frame(self.architecture?, details)
    }

    /// Whether the thread is in the middle of an exec, so that its user registers still belong to
    /// the old program. That program's stack is gone, so there are no callers to find.
    fn is_within_exec(&self, sample: &Sample, address: u64) -> bool {
        let Some(exec_time) = self.thread.process.exec_time else { return false };
        let mapping = self.thread.mapping(Mode::User, address);
        sample.was_in_kernel() && mapping.is_none_or(|mapping| mapping.time < exec_time)
    }
}

/// The recording's architecture, or `None` if the unwinder does not support it.
pub fn architecture_of(header: &Header) -> Option<&'static Architecture> {
    Architecture::named(header.features.text(Feature::ARCH).unwrap_or(std::env::consts::ARCH))
}

/// The frame that a sample's user registers describe. `None` for a kernel thread, which has no user
/// registers, and for 32-bit code.
pub fn innermost_frame(architecture: &'static Architecture, details: &Details) -> Option<Frame> {
    const ABI_64_BIT: u64 = 2;
    if details.user_regs.abi != ABI_64_BIT {
        return None;
    }
    Frame::new(architecture, details.user_regs.iter())
}

/// The part of a chain after its user marker.
fn user_part(chain: &[U64]) -> &[U64] {
    chain.iter().position(|entry| entry.get() == marker::USER).map_or(&[], |at| &chain[at + 1..])
}

impl NativeUnwinder {
    pub fn evict(&mut self, symbols: &Symbols, now: u64) {
        self.unwinder.evict(symbols);
        self.jvms.evict(now);
    }

    /// Fills `stack` for a sample. `is_tested` means that a filter will test the stack, and so
    /// needs to know whether frames are missing.
    pub fn build_chain(
        &mut self,
        header: &Header,
        sample: &Sample,
        thread: &ThreadView,
        is_tested: bool,
        stack: &mut Stack,
    ) {
        let code = UserCode { thread, time: sample.time, architecture: architecture_of(header) };
        stack.chain.clear();
        stack.unexplored.clear();
        stack.stack_pointers.clear();
        stack.java.clear();
        stack.cut = None;
        stack.broken_at = None;
        if !sample.attr.user_stack().is_walked() {
            return self.unwind(sample, &code, is_tested, stack);
        }
        stack.chain.extend_from_slice(sample.callchain);
        stack.cut = sample.marks.cut;
        if sample.attr.user_stack() == UserStack::NeedsLeafFixup {
            self.fix_up(sample, &code, stack);
        }
        if is_tested && matches!(sample.marks.cut, None | Some(Cut::DepthLimit)) {
            self.check_walk(sample, &code, stack);
        }
    }

    /// Unwinds the sample's stack dump or copy. If that stops short of an entry point, the chain
    /// ends with a second user marker.
    fn unwind(&mut self, sample: &Sample, code: &UserCode, is_tested: bool, stack: &mut Stack) {
        let chain = &mut stack.chain;
        chain.extend(sample.callchain.iter().take_while(|entry| entry.get() != marker::USER));
        let is_copied = sample.attr.user_stack() == UserStack::Copied;
        let owner =
            SampleKey { time: sample.time, pid: sample.pid, tid: sample.tid, event: sample.event };
        let mut copy = self.copies.take(owner);
        let runs_interpreter = is_copied && code.thread.process.interpreter.is_some();
        let unwound = copy.as_mut().and_then(|copy| copy.unwound.take());
        stack.interpreted = copy.as_mut().and_then(|copy| copy.interpreted.take());
        if !is_copied {
            copy = None;
        }
        // The eBPF program sends no copy for a thread that has no address space.
        let has_no_stack =
            is_copied && copy.is_none() && (sample.mode() != Mode::User || sample.was_in_kernel());
        if has_no_stack {
            return;
        }
        let Some(details) = sample.details().filter(|it| it.user_regs.abi != 0) else { return };
        chain.push(marker::USER.into());
        let Some(mut frame) = code.frame(&details) else {
            if sample.mode() == Mode::User {
                chain.push(U64::new(sample.ip));
            }
            chain.push(marker::USER.into());
            stack.cut = Some(Cut::NoUnwindInfo);
            return;
        };
        if code.is_within_exec(sample, frame.address) {
            return chain.push(frame.address.into());
        }
        // A stack that was unwound ahead lacks the stack pointers that interpreted frames need.
        if !runs_interpreter
            && let Some(Unwound { version, addresses }) = unwound
            && (version, addresses[0]) == (code.thread.version(Mode::User), frame.address)
        {
            return chain.extend(addresses.into_iter().map(U64::new));
        }
        let is_full = details.user_stack.len() + 512 >= sample.attr.user_stack_bytes as usize;
        let memory = match &copy {
            Some(copy) => Memory::of_copy(copy),
            None => {
                Memory::of_dump(frame.stack_pointer(), details.user_stack, is_full && !is_copied)
            }
        };
        let innermost = frame.stack_pointer();
        stack.first_unwound = chain.len();
        let mut java = JavaFrames {
            jvms: &mut self.jvms,
            thread: code.thread,
            time: code.time,
            links: &mut stack.java,
        };
        let outcome = self.unwinder.unwind(&mut frame, &memory, code, &mut java, |frame| {
            chain.push(frame.address.into());
            if runs_interpreter {
                stack.stack_pointers.push(frame.stack_pointer());
            }
        });
        let Err(cut) = outcome else { return };
        if cut != Cut::NoFramePointer && self.reaches_entry(user_part(chain), false, code) {
            // The stack is complete. An unmapped address beyond the entry point is not a caller.
            chain.pop_if(|last| code.thread.mapping(Mode::User, last.get()).is_none());
            stack.stack_pointers.truncate(chain.len() - stack.first_unwound);
        } else {
            // The remedy for that cause is to unwind, which this has done.
            stack.cut = Some(if cut == Cut::NoFramePointer { Cut::NoUnwindInfo } else { cut });
            chain.push(marker::USER.into());
            if let Some(copy) = copy.filter(|copy| is_tested && copy.is_complete) {
                stack.save_unexplored(&frame, innermost, &copy);
            }
        }
    }

    /// Inserts the callers that the kernel's walk by frame pointers skipped because the innermost
    /// functions had no frames.
    fn fix_up(&mut self, sample: &Sample, code: &UserCode, stack: &mut Stack) {
        let (Some(details), walked @ 1..) = (sample.details(), user_part(&stack.chain).len())
        else {
            return;
        };
        let Some(frame) =
            code.frame(&details).filter(|it| !code.is_within_exec(sample, it.address))
        else {
            return;
        };
        let memory = Memory::of_dump(frame.stack_pointer(), details.user_stack, true);
        let gap = self.unwinder.recover_callers(frame, &memory, code, &mut self.recovered);
        let after_leaf = stack.chain.len() - walked + 1;
        // From Linux 6.12 on, the kernel itself inserts the caller of a probed function.
        let first_walked = stack.chain.get(after_leaf).map(|entry| entry.get());
        if sample.attr.event_kind().is_from_uprobe()
            && first_walked.is_some()
            && first_walked == self.recovered.first().copied()
        {
            stack.chain.remove(after_leaf);
        }
        let known = after_leaf - 1..after_leaf + self.recovered.len();
        stack.chain.splice(after_leaf..after_leaf, self.recovered.drain(..).map(U64::new));
        if let Gap::Open(address) = gap
            && !self.reaches_entry(&stack.chain[known], true, code)
        {
            stack.cut = Some(Cut::NoFramePointer);
            stack.broken_at = Some(address);
        }
    }

    /// Marks a walked stack as cut unless it reaches an entry point. The kernel's walk stops
    /// without any sign at code that keeps no frame pointer.
    fn check_walk(&mut self, sample: &Sample, code: &UserCode, stack: &mut Stack) {
        if stack.broken_at.is_some() {
            return;
        }
        let frames = user_part(&stack.chain);
        let Some(leaf) = frames.first() else { return };
        let mut addresses = frames.iter().map(|entry| entry.get());
        let doubtful = addresses.find(|&it| may_skip_callers(code.symbols(), code.locate(it)));
        if doubtful.is_some() {
            stack.cut = Some(Cut::NoFramePointer);
        } else if code.is_within_exec(sample, leaf.get()) || self.reaches_entry(frames, true, code)
        {
            stack.cut = None;
        } else if stack.cut.is_none() {
            let mut addresses = frames.iter().rev().map(|entry| entry.get());
            let is_code = |&address: &u64| {
                code.thread.mapping(Mode::User, address).is_some_and(|it| it.is_executable())
            };
            stack.broken_at = addresses.find(is_code);
            stack.cut = Some(Cut::NoFramePointer);
        }
    }

    /// Whether any of the frames is in `main`, or in the code that starts a process or a thread.
    /// With `is_walked`, the callers' addresses are return addresses.
    fn reaches_entry(&mut self, frames: &[U64], is_walked: bool, code: &UserCode) -> bool {
        let Some(architecture) = code.architecture else { return false };
        frames.iter().enumerate().rev().any(|(depth, entry)| {
            let address = if is_walked && depth > 0 {
                code.thread.call_site(entry.get())
            } else {
                entry.get()
            };
            self.unwinder.is_entry(
                architecture,
                address,
                depth == 0 || is_walked && address == entry.get(),
                code,
            )
        })
    }

    /// Counts a broken walk against the binary that it broke off in. Called for samples that the
    /// filter keeps or cannot decide.
    pub fn note_broken_walk(&mut self, stack: &Stack, thread: &ThreadView) {
        let Some(address) = stack.broken_at else { return };
        let name = &thread.machine.symbols.dso(thread.locate(Mode::User, address).dso).short_name;
        if let Some(count) = self.broken_walks.get_mut(name) {
            *count += 1;
        } else if self.broken_walks.len() < MAX_COUNTED_BINARIES {
            self.broken_walks.insert(name.clone(), 1);
        }
    }

    pub fn broken_walk_warning(&self) -> Option<String> {
        let mut binaries: Vec<_> = self.broken_walks.iter().collect();
        binaries.sort_by_key(|&(_, &count)| std::cmp::Reverse(count));
        let named = binaries
            .iter()
            .take(MAX_LISTED_BINARIES)
            .map(|(name, count)| format!("{count} in {}", printable(name)));
        let others = if binaries.len() > MAX_LISTED_BINARIES { ", and more elsewhere" } else { "" };
        (!binaries.is_empty()).then(|| {
            format!(
                "stacks broke off in code without frame pointers ({}{others}), so the filter cannot \
                 see all their callers; record with --call-graph dwarf in place of -g",
                named.collect::<Vec<_>>().join(", ")
            )
        })
    }
}

impl Stack {
    /// For a stack that is cut: every register and stack word that can hold the address of a
    /// missing caller. `None` if those are not all known.
    pub fn unexplored(&self) -> Option<&[u64]> {
        Some(&self.unexplored[..]).filter(|words| !words.is_empty())
    }

    /// Saves the registers of the frame `stuck`, at which unwinding failed, and the stack words
    /// that unwinding has not passed. Unwinding began at the stack pointer `innermost`.
    fn save_unexplored(&mut self, stuck: &Frame, innermost: u64, copy: &StackCopy) {
        // Frames lie in order only within one contiguous region of memory.
        let is_contiguous = copy
            .pieces
            .array_windows()
            .all(|[low, high]| low.address + low.bytes.len() as u64 == high.address);
        let passed = innermost..if is_contiguous { stuck.stack_pointer() } else { innermost };
        self.unexplored.extend(stuck.known_registers());
        for piece in &copy.pieces {
            let words = (piece.address..).step_by(8).zip(piece.bytes.as_chunks().0);
            self.unexplored.extend(
                words
                    .filter(|(at, _)| !passed.contains(at))
                    .map(|(_, word)| u64::from_le_bytes(*word)),
            );
        }
    }
}
