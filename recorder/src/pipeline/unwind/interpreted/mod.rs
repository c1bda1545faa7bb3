//! Merges a thread's interpreted frames with its native ones.
//!
//! Interpreted frames come in runs, one for each call from native code into the interpreter. A run
//! ends with an address in the C stack, which identifies the native frame that executes it. The run
//! is inserted as that frame's callees. Where frames are known to be missing, a placeholder stands
//! for them, and the stack counts as cut.

mod functions;
#[cfg(test)]
mod tests;

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use log::warn;
use zerocopy::little_endian::U64;

use functions::Functions;

use super::native::Stack;
use crate::format::Pid;
use crate::format::interpreted::{InterpretedStack, Link, Volume};
use crate::format::note::Cut;
use crate::interpreter::Runtime;
use crate::machine::{Machine, MappedInterpreter};

/// How many unsupported versions are warned of.
const MAX_WARNINGS: usize = 8;

#[derive(Default)]
pub struct FrameMerger {
    /// The functions of each runtime, by the runtime's id.
    functions: HashMap<u64, Functions>,
    next_volume: Volume,
    unsupported_versions: HashSet<String>,
    /// A reused buffer for the merged chain.
    merged: Vec<U64>,
}

impl FrameMerger {
    pub fn new(first_volume: Volume) -> Self {
        Self { next_volume: first_volume, ..Self::default() }
    }

    /// Inserts the interpreted frames into a stack that was unwound from a copy.
    pub fn merge(&mut self, machine: &mut Machine, pid: Pid, stack: &mut Stack) {
        let Some(MappedInterpreter { build, eval_loop }) = &machine.process(pid).interpreter else {
            return;
        };
        let runtime = build.runtime;
        let eval_loop = eval_loop.clone();
        if let Err(version) = &build.frame_access {
            return self.warn_of_version(runtime, version);
        }
        let functions = self.functions.entry(runtime.id()).or_default();
        functions.make_room(machine, runtime, &mut self.next_volume);
        merge_frames(machine, functions, &eval_loop, stack, &mut self.merged);
    }

    fn warn_of_version(&mut self, runtime: &dyn Runtime, version: &str) {
        let known = &mut self.unsupported_versions;
        if known.len() < MAX_WARNINGS && !known.contains(version) {
            known.insert(version.into());
            warn!(
                "the frames of {version} cannot be read, so its stacks have only native ones; \
                 recorder reads {}",
                runtime.supported_versions()
            );
        }
    }
}

/// Replaces the stack's chain with the merged chain. `eval_loop` is the code of the interpreter's
/// evaluation loop, and `merged` is scratch space.
fn merge_frames(
    machine: &mut Machine,
    functions: &mut Functions,
    eval_loop: &Range<u64>,
    stack: &mut Stack,
    merged: &mut Vec<U64>,
) {
    let was_read = stack.interpreted.is_some();
    let interpreted = stack.interpreted.take().map_or_else(InterpretedStack::default, |it| *it);
    let (before, rest) = stack.chain.split_at(stack.first_unwound);
    let (native, after) = rest.split_at(stack.stack_pointers.len());
    let eval_loop_from = |first: usize| {
        (first..native.len()).find(|&frame| eval_loop.contains(&native[frame].get()))
    };
    merged.clear();
    merged.extend_from_slice(before);
    // How many native frames are in `merged` so far.
    let mut copied = 0;
    // The index of the native frame that executes the last run.
    let mut last_runner = None;
    let mut cut = interpreted.cut;
    for run in interpreted.links.split_inclusive(|link| matches!(link, Link::End(_))) {
        let runner = match run.last() {
            Some(&Link::End(address)) => frame_holding(address, &stack.stack_pointers, copied),
            _ => eval_loop_from(last_runner.map_or(0, |frame| frame + 1)).unwrap_or(native.len()),
        };
        merged.extend_from_slice(&native[copied..runner]);
        copied = runner;
        last_runner = Some(runner);
        for link in run {
            if let Link::Frame(code, instruction) = link
                && !code.is_hidden()
            {
                let address = functions.address(machine, &**code, *instruction);
                if address.is_none() {
                    cut = cut.or(Some(Cut::BadStack));
                }
                merged.push(address.unwrap_or(functions.missing()).into());
            }
        }
    }
    // Look for an eval loop that has no run. The leaf does not count, since it may be an eval loop
    // that has not set up its frames yet.
    let runner_without_frames = eval_loop_from(last_runner.unwrap_or(0) + 1);
    let may_have_had_frames = stack.cut.is_some() || eval_loop.contains(&native[0].get());
    if interpreted.cut.is_some()
        || runner_without_frames.is_some()
        || !was_read && may_have_had_frames
    {
        let ends_midway = interpreted.cut.is_some() && !interpreted.links.is_empty();
        let gap = if ends_midway { copied } else { runner_without_frames.unwrap_or(0) };
        merged.extend_from_slice(&native[copied..gap]);
        merged.push(functions.missing().into());
        copied = gap;
        cut = cut.or(Some(Cut::BadStack));
    }
    merged.extend(native[copied..].iter().chain(after));
    std::mem::swap(&mut stack.chain, merged);
    stack.cut = stack.cut.or(cut);
}

/// The index of the native frame, from `first` on, whose part of the stack contains `address`. One
/// past the last frame if the address lies beyond the frames that were unwound.
fn frame_holding(address: u64, stack_pointers: &[u64], first: usize) -> usize {
    let rest = &stack_pointers[first..];
    match rest.array_windows().position(|&[low, high]| (low..high).contains(&address)) {
        Some(found) => first + found,
        None if rest.first().is_some_and(|&lowest| address < lowest) => first,
        None => stack_pointers.len(),
    }
}
