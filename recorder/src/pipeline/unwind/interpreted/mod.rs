//! Merges a thread's interpreted frames with its native ones.
//!
//! Interpreted frames come in runs, one for each call from native code into the interpreter. A run
//! ends with an address in the C stack, which identifies the native frame that executes it. The run
//! is inserted as that frame's callees. Where a runtime gives no such address, the runs are paired with
//! the frames of its eval loop by their order. Where frames are known to be missing, a placeholder stands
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
use crate::interpreter::{Runtime, java};
use crate::machine::{Machine, MappedInterpreter, Mapping};

/// How many unsupported versions are warned of.
const MAX_WARNINGS: usize = 8;

#[derive(Default)]
pub struct FrameMerger {
    /// The functions of each runtime, by its name.
    functions: HashMap<&'static str, Functions>,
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
        end_at_coroutine(machine, pid, runtime, &eval_loop, stack);
        place_runs(&eval_loop, stack);
        let functions = self.functions.entry(runtime.name()).or_default();
        functions.make_room(machine, runtime.name(), &mut self.next_volume);
        merge_frames(
            machine,
            functions,
            &eval_loop,
            runtime.delegates_loop(),
            stack,
            &mut self.merged,
        );
    }

    /// Replaces each of the JVM's frames by the methods that it stands for.
    pub fn name_java_frames(&mut self, machine: &mut Machine, stack: &mut Stack) {
        let functions = self.functions.entry(java::NAME).or_default();
        functions.make_room(machine, java::NAME, &mut self.next_volume);
        let mut runs = stack.java.split_inclusive(Link::is_end).peekable();
        self.merged.clear();
        for &entry in &stack.chain {
            match runs.next_if(
                |run| matches!(run.last(), Some(&Link::End(address)) if address == entry.get()),
            ) {
                Some(run) => add_run(machine, functions, run, &mut self.merged, &mut stack.cut),
                None => self.merged.push(entry),
            }
        }
        std::mem::swap(&mut stack.chain, &mut self.merged);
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

impl Stack {
    /// The addresses of the frames that were unwound.
    fn unwound(&self) -> &[U64] {
        &self.chain[self.first_unwound..][..self.stack_pointers.len()]
    }

    /// How many runs of interpreted frames it has, if they are all known.
    fn runs(&self) -> Option<usize> {
        let interpreted = self.interpreted.as_ref().filter(|it| it.cut.is_none())?;
        Some(interpreted.links.iter().filter(|link| link.is_end()).count())
    }
}

/// Drops the native frames beyond the start of a coroutine, and so makes its stack whole.
fn end_at_coroutine(
    machine: &Machine,
    pid: Pid,
    runtime: &dyn Runtime,
    eval_loop: &Range<u64>,
    stack: &mut Stack,
) {
    let Some(mut runs @ 1..) = stack.runs() else { return };
    let mappings = machine.process(pid).space.mappings();
    let start = stack.unwound().iter().position(|address| {
        runs = runs.saturating_sub(eval_loop.contains(&address.get()).into());
        let mapping = || Mapping::among(mappings, address.get());
        runs == 0
            && mapping().is_some_and(|it| {
                runtime.starts_coroutines(&machine.symbols.dso(it.dso).short_name)
            })
    });
    if let Some(start) = start {
        stack.stack_pointers.truncate(start + 1);
        stack.chain.truncate(stack.first_unwound + start + 1);
        stack.cut = None;
    }
}

/// Gives an address to each end that has none. The innermost eval loop may not have its frames yet, and
/// the innermost frames may not have their eval loop. So a whole stack is paired from its root.
fn place_runs(eval_loop: &Range<u64>, stack: &mut Stack) {
    let loops = stack
        .unwound()
        .iter()
        .zip(&stack.stack_pointers)
        .filter(|it| eval_loop.contains(&it.0.get()));
    let loops = Vec::from_iter(loops.map(|it| *it.1));
    let surplus = stack
        .runs()
        .filter(|_| stack.cut.is_none())
        .map_or(0, |runs| loops.len() as isize - runs as isize);
    let links = stack.interpreted.iter_mut().flat_map(|it| &mut it.links);
    let ends = links
        .filter_map(|link| if let Link::End(address @ 0) = link { Some(address) } else { None });
    for (index, address) in (surplus.min(1)..).zip(ends) {
        *address =
            usize::try_from(index).map_or(1, |index| loops.get(index).copied().unwrap_or(u64::MAX));
    }
}

fn add_run(
    machine: &mut Machine,
    functions: &mut Functions,
    run: &[Link],
    merged: &mut Vec<U64>,
    cut: &mut Option<Cut>,
) {
    for link in run {
        if let Link::Frame(code, instruction) = link
            && !code.is_hidden()
        {
            let address = functions.address(machine, &**code, *instruction);
            if address.is_none() {
                *cut = cut.or(Some(Cut::BadStack));
            }
            merged.push(address.unwrap_or(functions.missing()).into());
        }
    }
}

/// Replaces the stack's chain with the merged chain. `eval_loop` is the code of the interpreter's
/// evaluation loop, and `merged` is scratch space.
fn merge_frames(
    machine: &mut Machine,
    functions: &mut Functions,
    eval_loop: &Range<u64>,
    delegates_loop: bool,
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
    for run in interpreted.links.split_inclusive(Link::is_end) {
        let runner = match run.last() {
            Some(&Link::End(address)) => frame_holding(address, &stack.stack_pointers, copied),
            _ => eval_loop_from(last_runner.map_or(0, |frame| frame + 1)).unwrap_or(native.len()),
        };
        let place =
            runner.saturating_sub((delegates_loop && runner < native.len()).into()).max(copied);
        merged.extend_from_slice(&native[copied..place]);
        (copied, last_runner) = (place, Some(runner));
        add_run(machine, functions, run, merged, &mut cut);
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
