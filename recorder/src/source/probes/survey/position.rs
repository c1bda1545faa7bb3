//! Tells from a thread's stack whether the thread is inside a call.

use std::ops::Range;
use std::sync::Arc;

use recorder_common::kernel::Architecture;
use recorder_common::probes::ListedThread;

use super::stack::{Stack, StackFrame};
use crate::source::stopped_thread::StoppedThread;
use crate::symbols::sites::{CallCode, FunctionCode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Outside,
    /// The fields are those of `recorder_common::calls::Caller`.
    Inside {
        stack_pointer: u64,
        return_address: u64,
    },
    Unknown,
}

/// A mapping of a binary that has code of a subject.
pub struct MappedCalls {
    pub addresses: Range<u64>,
    /// An address, less this, is an offset in the binary.
    pub bias: u64,
    pub code: Arc<CallCode>,
}

impl MappedCalls {
    fn offset_of(&self, address: u64) -> Option<u64> {
        self.addresses.contains(&address).then(|| address.wrapping_sub(self.bias))
    }

    fn has(&self, address: u64) -> bool {
        self.offset_of(address).is_some_and(|offset| self.code.contains(offset))
    }

    pub fn is_opaque(&self) -> bool {
        matches!(*self.code, CallCode::Opaque)
    }

    /// The position that the frame at `depth` shows by itself.
    fn position_at(&self, stack: &Stack, depth: usize) -> Position {
        let StackFrame { address, stack_pointer } = stack.frames[depth];
        match &*self.code {
            CallCode::Function(function) => self.position_in_function(function, stack, depth),
            CallCode::Span(span) => match self.offset_of(address).map(|it| span.is_inside(it)) {
                None | Some(Some(false)) => Position::Outside,
                Some(Some(true)) => Position::Inside { stack_pointer, return_address: 0 },
                Some(None) => Position::Unknown,
            },
            CallCode::Opaque => Position::Unknown,
        }
    }

    fn position_in_function(
        &self,
        function: &FunctionCode,
        stack: &Stack,
        depth: usize,
    ) -> Position {
        let address = stack.frames[depth].address;
        let offset = self.offset_of(address);
        // The thread has yet to pass the probe, or is being stepped over it.
        let is_at_entry = |offset: u64| {
            function.entries.iter().any(|it| (*it.start()..=it.end() + 1).contains(&offset))
        };
        if depth == 0 && offset.is_some_and(is_at_entry) {
            return Position::Outside;
        }
        let is_jumped_to =
            offset.is_some_and(|at| function.jumped_to.iter().any(|it| it.contains(&at)));
        let Some(caller) = stack.frames.get(depth + 1) else {
            return if self.has(address) || is_jumped_to {
                Position::Unknown
            } else {
                Position::Outside
            };
        };
        // After a tail call, only the caller's instruction shows which function it has called.
        let callee = callee_of(&stack.thread, caller.address + 1);
        let is_entry = |offset| function.entries.iter().any(|it| *it.start() == offset);
        if self.has(address) || callee.and_then(|it| self.offset_of(it)).is_some_and(is_entry) {
            let stack_pointer = caller.stack_pointer - Architecture::NATIVE.choose(8, 0);
            Position::Inside { stack_pointer, return_address: caller.address + 1 }
        } else if is_jumped_to && callee.is_none() {
            Position::Unknown
        } else {
            Position::Outside
        }
    }
}

fn word<const N: usize>(thread: &StoppedThread, address: u64) -> Option<[u8; N]> {
    thread.read(address, N as u64).try_into().ok()
}

/// The function that the call before `return_address` went to. `None` if that was through a register.
fn callee_of(thread: &StoppedThread, return_address: u64) -> Option<u64> {
    if cfg!(target_arch = "aarch64") {
        let call = return_address.checked_sub(4)?;
        let bl = Some(u32::from_le_bytes(word(thread, call)?)).filter(|it| it >> 26 == 0b100101)?;
        return Some(call.wrapping_add_signed(4 * i64::from((bl << 6) as i32 >> 6)));
    }
    let relative = |end: u64, bytes| end.wrapping_add_signed(i32::from_le_bytes(bytes).into());
    let through_got = |end, bytes| word(thread, relative(end, bytes)).map(u64::from_le_bytes);
    let target = match word::<6>(thread, return_address.checked_sub(6)?)? {
        [_, 0xe8, distance @ ..] => relative(return_address, distance),
        [0xff, 0x15, distance @ ..] => return through_got(return_address, distance),
        _ => return None,
    };
    // An entry of the PLT: perhaps `endbr64` and `bnd`, and then a jump through the GOT.
    let stub: [u8; 11] = word(thread, target)?;
    let rest = stub.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(&stub);
    match rest.strip_prefix(&[0xf2]).unwrap_or(rest) {
        jump @ &[0xff, 0x25, a, b, c, d, ..] => {
            through_got(target + (stub.len() - jump.len() + 6) as u64, [a, b, c, d])
        }
        _ => Some(target),
    }
}

/// A thread's position in the outermost call on its stack, or in the innermost.
pub fn of(stack: &Stack, calls: &[MappedCalls], is_innermost: bool) -> Position {
    let frames = 0..stack.frames.len();
    let positions =
        frames.flat_map(|depth| calls.iter().map(move |it| it.position_at(stack, depth)));
    let positions = Vec::from_iter(positions);
    let mut inside = positions.iter().filter(|it| matches!(it, Position::Inside { .. }));
    if let Some(&found) = if is_innermost { inside.next() } else { inside.next_back() } {
        return found;
    }
    let is_return_into_call = |word: &u64| {
        let address = (word & Architecture::NATIVE.address_mask()).wrapping_sub(1);
        calls.iter().any(|it| it.has(address))
    };
    let is_ruled_out =
        stack.unexplored.as_ref().is_some_and(|it| !it.iter().any(is_return_into_call));
    if is_ruled_out && !positions.contains(&Position::Unknown) {
        Position::Outside
    } else {
        Position::Unknown
    }
}

/// A thread's position in a span between two tracepoints, which may be that of a system call.
pub fn in_kernel_span(thread: &ListedThread, system_call: Option<u64>) -> Position {
    let latest = thread.user.registers[Architecture::NATIVE.choose(15, 35) as usize] as u32;
    match system_call {
        Some(number) if number != u64::from(latest) => Position::Outside,
        Some(_) if thread.is_runnable == 0 && thread.is_on_cpu == 0 => {
            Position::Inside { stack_pointer: 1, return_address: 0 }
        }
        _ => Position::Unknown,
    }
}
