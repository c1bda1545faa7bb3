//! Puts a thread's Python frames among its native ones: each run of them just inside the native frame
//! that runs it.

mod functions;
#[cfg(test)]
mod tests;

use std::ops::Range;

use foldhash::HashSet;
use log::warn;
use zerocopy::little_endian::U64;

use functions::Functions;

use super::native::Stack;
use crate::format::Pid;
use crate::format::note::Cut;
use crate::format::python::{Link, PythonStack};
use crate::machine::{Machine, Python};

/// Of the kinds of Python that are noted as not understood.
const MAX_NOTES: usize = 8;
const MAX_UNREAD: usize = 1024;

#[derive(Default)]
pub struct Weaver {
    pub functions: Functions,
    /// The processes whose samples came without frames, since these were last taken.
    pub unread: HashSet<Pid>,
    noted: HashSet<String>,
    /// Kept for its buffer.
    woven: Vec<U64>,
}

impl Weaver {
    /// For a stack that was unwound from a copy.
    pub fn weave(&mut self, machine: &mut Machine, pid: Pid, stack: &mut Stack) {
        let Some(Python { build, eval_loop }) = &machine.process(pid).python else { return };
        if let Err(kind) = &build.reading {
            return self.note(kind);
        }
        let (eval_loop, python) = (eval_loop.clone(), stack.python.take());
        if python.is_none() && self.unread.len() < MAX_UNREAD {
            self.unread.insert(pid);
        }
        self.functions.make_room(machine);
        self.merge(machine, python.as_deref(), &eval_loop, stack);
    }

    fn note(&mut self, kind: &str) {
        if self.noted.len() < MAX_NOTES && !self.noted.contains(kind) {
            self.noted.insert(kind.into());
            warn!(
                "the frames of {kind} cannot be read, so its stacks have only native ones; \
                 recorder reads the releases of CPython 3.11 to 3.14 that have the GIL"
            );
        }
    }

    fn merge(
        &mut self,
        machine: &mut Machine,
        python: Option<&PythonStack>,
        eval_loop: &Range<u64>,
        stack: &mut Stack,
    ) {
        let (Self { functions, woven, .. }, none) = (self, PythonStack::default());
        let (was_unread, python) = (python.is_none(), python.unwrap_or(&none));
        let (before, rest) = stack.chain.split_at(stack.first_unwound);
        let (native, after) = rest.split_at(stack.pointers.len());
        woven.clear();
        woven.extend_from_slice(before);
        let (mut done, mut cut, mut outermost) = (0, python.cut, None);
        for run in python.links.split_inclusive(|link| matches!(link, Link::End(_))) {
            let next_eval_loop = || {
                let from = outermost.map_or(0, |frame| frame + 1).min(native.len());
                let found = native[from..].iter().position(|it| eval_loop.contains(&it.get()));
                found.map_or(native.len(), |found| from + found)
            };
            let frame = match run.last() {
                Some(&Link::End(address)) => holder_of(address, &stack.pointers, done),
                _ => next_eval_loop(),
            };
            woven.extend_from_slice(&native[done..frame]);
            (done, outermost) = (frame, Some(frame));
            for link in run {
                let Link::Frame(code, instruction) = link else { continue };
                if !code.is_trampoline() {
                    let address = functions.address(machine, code, *instruction);
                    cut = cut.or(address.is_none().then_some(Cut::BadStack));
                    woven.push(address.unwrap_or(functions.missing()).into());
                }
            }
        }
        // The innermost frame may be an evaluator that has yet to take its frames.
        let mut further = outermost.unwrap_or(0) + 1..native.len();
        let unserved = further.find(|&frame| eval_loop.contains(&native[frame].get()));
        let is_unread = was_unread && (stack.cut.is_some() || eval_loop.contains(&native[0].get()));
        if python.cut.is_some() || unserved.is_some() || is_unread {
            let ends_midway = python.cut.is_some() && !python.links.is_empty();
            let frame = if ends_midway { done } else { unserved.unwrap_or(0) };
            woven.extend_from_slice(&native[done..frame]);
            woven.push(functions.missing().into());
            (done, cut) = (frame, cut.or(Some(Cut::BadStack)));
        }
        woven.extend(native[done..].iter().chain(after));
        std::mem::swap(&mut stack.chain, woven);
        stack.cut = stack.cut.or(cut);
    }
}

/// The native frame, from `first` on, whose part of the stack holds an address. One past the last if it
/// lies beyond those that were unwound.
fn holder_of(address: u64, pointers: &[u64], first: usize) -> usize {
    let rest = &pointers[first..];
    match rest.array_windows().position(|&[low, high]| (low..high).contains(&address)) {
        Some(found) => first + found,
        None if rest.first().is_some_and(|&lowest| address < lowest) => first,
        None => pointers.len(),
    }
}
