//! The sampled thread's stack: evaluating `stack` terms on it, and sending it to userspace.
//!
//! The program does no DWARF unwinding, and no unwind table goes into the kernel: the README of
//! OpenTelemetry's profiler cites a patent (US 11,604,718) on unwinding with such tables there.
//!
//! So a `stack` test is true if a frame that the kernel can walk to matches. It is false only if no
//! register and no word of the user stack points into code that matches. Otherwise userspace
//! decides.

mod copy;
mod extent;
mod interpreter;
mod scan;

use aya_ebpf::bindings::BPF_F_USER_STACK;
use aya_ebpf::helpers::generated::{bpf_get_stack, bpf_probe_read_user};
use core::hint::black_box;
use recorder_common::field::Facts;
use recorder_common::kernel::{MAX_FRAMES, Scratch, Settings};
use recorder_common::names::{List, Tables};
use recorder_common::stack::{BLOCK_WORDS, PAGE_BYTES, Piece};

pub use copy::send;

use crate::decide::{scratch, settings};
use crate::live::tested;
use crate::names::{NameMap, mappings};
use crate::source::Source;

/// A walk from a tracepoint starts in the eBPF program itself, which the name tables lack. Its
/// frame is among this many innermost ones, and the rest of those are in the kernel's own text.
const OWN_FRAMES: u64 = if cfg!(feature = "waits") { 3 } else { 0 };

/// Walks the kernel stack or the user stack into the scratch's frames, from index `first` on.
/// Returns its depth.
#[inline(always)]
pub fn walk_stack(
    source: impl Source,
    scratch: &mut Scratch,
    first: usize,
    user: bool,
) -> Option<u64> {
    let frames = &mut scratch.frames[first % MAX_FRAMES..][..MAX_FRAMES];
    let flags = if user { BPF_F_USER_STACK.into() } else { 0 };
    // SAFETY: the buffer has the given size.
    let bytes = unsafe {
        bpf_get_stack(
            source.context(),
            frames.as_mut_ptr().cast(),
            size_of_val(frames) as u32,
            flags,
        )
    };
    match bytes {
        0.. => Some(bytes as u64 / 8),
        // A kernel thread has no user stack. Any other cause would have failed the walk of the
        // kernel stack too, which comes first.
        _ if user && source.has_kernel_frames() => Some(0),
        _ => None,
    }
}

/// Sets the facts about the stack that can be proved true or false. The others stay unknown.
#[inline(always)]
pub fn learn(source: impl Source, settings: &Settings) -> Option<()> {
    scratch()?.possible = Facts::NONE;
    if source.has_kernel_frames() {
        learn_from_walk(source, settings, false)?;
    }
    scan::scan_user_stack();
    if settings.walks_user_stacks != 0 && !scratch()?.possible.is_empty() {
        learn_from_walk(source, settings, true)?;
    }
    let scratch = scratch()?;
    scratch.values.learn(tested(settings, scratch).stack & !scratch.possible, Facts::NONE);
    Some(())
}

#[inline(always)]
fn learn_from_walk(source: impl Source, settings: &Settings, user: bool) -> Option<()> {
    let scratch = scratch()?;
    scratch.mappings = mappings(settings, user).0;
    let depth = match settings.may_walk_stacks {
        0 => None,
        _ => walk_stack(source, black_box(&mut *scratch), 0, user),
    };
    if depth.is_none_or(|depth| depth >= settings.max_stack.min(MAX_FRAMES as u64)) && !user {
        scratch.possible = Facts::ALL;
    }
    scratch.depth = depth.unwrap_or(0);
    learn_from_frames(user.into());
    Some(())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn learn_from_frames(user: u64) -> u64 {
    let Some(scratch) = scratch().filter(|_| !settings().tested.stack.is_empty()) else { return 0 };
    let depth = scratch.depth;
    for index in (0..MAX_FRAMES as u64).take_while(|&index| black_box(index) < black_box(depth)) {
        learn_from_frame(index, user);
    }
    black_box(0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn learn_from_frame(index: u64, user: u64) -> u64 {
    let settings = settings();
    let Some(scratch) = scratch().filter(|_| !settings.tested.stack.is_empty()) else { return 0 };
    // A user caller is looked up at its call instruction, just before the return address.
    let address = scratch.frames[index as usize % MAX_FRAMES] - u64::from(user != 0 && index > 0);
    match NameMap.facts_of_frame(List(scratch.mappings), address) {
        Some(facts) if user != 0 && !(facts & Facts::UNSURE).is_empty() => {}
        Some(facts) => scratch.values.learn(facts & tested(settings, scratch).stack, facts),
        None if user != 0 || (0..OWN_FRAMES).contains(&index) => {}
        None => (scratch.possible, scratch.missed_name) = (Facts::ALL, 1),
    }
    black_box(0)
}

/// Reads user memory from `address` up to `end` or the end of the page, whichever is first. Returns
/// whether it was readable.
#[inline(always)]
fn read_piece(piece: &mut Piece, address: u64, end: u64) -> bool {
    let page_end = (address | (PAGE_BYTES as u64 - 1)) + 1;
    let words = bounded_words((end.min(page_end) - address) / 8);
    (piece.header.address, piece.header.len) = (address, 8 * words as u32);
    piece.words[words..][..BLOCK_WORDS].copy_from_slice(&[0; BLOCK_WORDS]);
    // SAFETY: the buffer has the given size, and the helper checks the address.
    unsafe {
        bpf_probe_read_user(piece.words.as_mut_ptr().cast(), 8 * words as u32, address as _) == 0
    }
}

/// Returns `words` unchanged if it is from 1 to the words of a page, in a way that shows the
/// verifier that bound.
#[inline(always)]
fn bounded_words(words: u64) -> usize {
    (black_box(words.wrapping_sub(1)) as usize) % (PAGE_BYTES / 8) + 1
}
