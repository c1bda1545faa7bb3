//! Sends the used part of the user stack ahead of its sample. See `recorder_common::stack`.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_CURRENT_CPU;
use aya_ebpf::helpers::generated::{bpf_perf_event_output, bpf_probe_read_kernel};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerfEventArray};
use recorder_common::kernel::{CpuState, Scratch};
use recorder_common::stack::{
    BLOCK_WORDS, PAGE_BYTES, PAGE_WORDS, PieceHeader, SLOTS, Slot, piece, slot_of,
};

use super::extent::{find_extent, range_at};
use super::{bounded_words, interpreter, read_piece};
use crate::decide::{scratch, settings};
use crate::source::Source;

/// For each CPU, the stack output event, which writes pieces to the sample ring.
#[map]
static STACK_OUTPUTS: PerfEventArray<PieceHeader> = PerfEventArray::new(0);

/// The cache of the pages that were sent: [`SLOTS`] entries for each CPU that is sampled.
#[map]
static SENT_PAGES: Array<Slot> = Array::with_max_entries(1, 0);

// The results of preparing or comparing a piece.
const SEND: u64 = 0;
const SKIP: u64 = 1;
const DONE: u64 = 2;
/// How many words one call of [`compare_run`] compares.
const RUN_WORDS: usize = 8 * BLOCK_WORDS;

/// `None` if the ring had no room for a piece.
#[inline(always)]
pub fn send(source: impl Source, state: *mut CpuState) -> Option<()> {
    // SAFETY: the state belongs to this CPU.
    scratch()?.rank = unsafe { (*state).rank };
    find_extent();
    if settings().reads_interpreters != 0 {
        interpreter::find_frames();
    }
    start_range(scratch()?, 0);
    for _ in 0..SLOTS {
        match prepare_piece() {
            SEND => write_piece(source)?,
            SKIP => {}
            _ => break,
        }
    }
    if settings().reads_interpreters == 0 { Some(()) } else { interpreter::send(source) }
}

/// Writes a header and the `len` bytes that follow it. `None` if the ring has no room.
///
/// # Safety
///
/// The header must be followed by at least `len` bytes of the same map entry.
#[inline(always)]
pub unsafe fn write(source: impl Source, header: *mut PieceHeader, len: usize) -> Option<()> {
    let (stack_outputs, cpu) =
        ((&raw const STACK_OUTPUTS).cast_mut().cast(), BPF_F_CURRENT_CPU as u32 as u64);
    let bytes = (size_of::<PieceHeader>() + len) as u64;
    // SAFETY: the caller guarantees the size.
    let status = unsafe {
        bpf_perf_event_output(source.context(), stack_outputs, cpu, header.cast(), bytes)
    };
    (status == 0).then_some(())
}

#[inline(always)]
fn write_piece(source: impl Source) -> Option<()> {
    let piece = &mut scratch()?.piece;
    let len = 8 * bounded_words((piece.header.len / 8).into());
    // SAFETY: the piece has room for `len` bytes after its header.
    unsafe { write(source, (&raw mut *piece).cast(), len) }.map(|()| _ = remember_piece())
}

/// Starts on the range with this index. Its lowest page is sent last, so it begins with the second.
#[inline(always)]
fn start_range(scratch: &mut Scratch, index: u64) {
    let extent = &mut scratch.extent;
    extent.range = index;
    extent.next = (range_at(extent, index).start | (PAGE_BYTES as u64 - 1)) + 1;
    scratch.unread = [0; _];
}

#[inline(always)]
fn mark_unread(scratch: &mut Scratch, address: u64) {
    let slot = black_box(slot_of(address));
    scratch.unread[slot / 64 % (SLOTS / 64)] |= 1 << (slot % 64);
}

/// Reads the next page of the stack into the scratch's piece. Returns `SEND`, `SKIP` or `DONE`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn prepare_piece() -> u64 {
    let Some(scratch) = scratch().filter(|_| settings().copies_stacks != 0) else { return DONE };
    let (index, next) = (scratch.extent.range, scratch.extent.next);
    if index >= scratch.extent.len {
        return DONE;
    }
    let whole = *range_at(&mut scratch.extent, index);
    if next < whole.end {
        scratch.extent.next += PAGE_BYTES as u64;
        scratch.piece.header.flags = 0;
        if read_piece(&mut scratch.piece, next, whole.end) {
            return compare_piece();
        }
        mark_unread(scratch, next);
        return SKIP;
    }
    if !read_piece(&mut scratch.piece, whole.start, whole.end) {
        mark_unread(scratch, whole.start);
    }
    let header = &mut scratch.piece.header;
    let first = if index == 0 { piece::FIRST_RANGE } else { 0 };
    header.flags = scratch.extent.flags | piece::ENDS_RANGE | first;
    (header.end, header.unread) = (whole.end, scratch.unread);
    start_range(scratch, index + 1);
    SEND
}

#[inline(always)]
fn slot_for(scratch: &Scratch) -> Option<&'static mut Slot> {
    let slot = slot_of(scratch.piece.header.address);
    let index = (scratch.rank as u32 - 1) * SLOTS as u32 + slot as u32;
    // SAFETY: the entry belongs to this CPU, like the scratch.
    SENT_PAGES.get_ptr_mut(index).map(|slot| unsafe { &mut *slot })
}

/// Returns `SKIP` if userspace already has the piece in its cache, and `SEND` if not.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn compare_piece() -> u64 {
    let Some(scratch) = scratch().filter(|_| settings().copies_stacks != 0) else { return SEND };
    let len = u64::from(scratch.piece.header.len);
    if slot_for(scratch).is_none_or(|slot| slot.len != len) {
        return SEND;
    }
    for first in (0..PAGE_WORDS as u64).step_by(RUN_WORDS) {
        if black_box(8 * first) >= black_box(len) {
            break;
        }
        if compare_run(first) == SEND {
            return SEND;
        }
    }
    SKIP
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn compare_run(first: u64) -> u64 {
    let Some(scratch) = scratch().filter(|_| settings().copies_stacks != 0) else { return SEND };
    let Some(slot) = slot_for(scratch) else { return SEND };
    let left = u64::from(scratch.piece.header.len / 8) - first;
    let first = (first as usize % PAGE_WORDS) & !(RUN_WORDS - 1);
    let (new, old) =
        (&scratch.piece.words[first..][..RUN_WORDS], &slot.words[first..][..RUN_WORDS]);
    for block in (0..RUN_WORDS).step_by(BLOCK_WORDS).take_while(|&block| (block as u64) < left) {
        if (block..block + BLOCK_WORDS).fold(0, |bits, word| bits | new[word] ^ old[word]) != 0 {
            return SEND;
        }
    }
    SKIP
}

/// Copies a page that was just sent into the cache.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn remember_piece() -> u64 {
    if let Some(scratch) = scratch().filter(|_| settings().copies_stacks != 0)
        && scratch.piece.header.flags & piece::ENDS_RANGE == 0
        && let Some(slot) = slot_for(scratch)
    {
        let piece = &scratch.piece;
        slot.len = piece.header.len.into();
        let bytes = 8 * (bounded_words(slot.len / 8) + BLOCK_WORDS) as u32;
        // SAFETY: both arrays have room for `bytes`.
        unsafe {
            bpf_probe_read_kernel(
                slot.words.as_mut_ptr().cast(),
                bytes,
                piece.words.as_ptr().cast(),
            )
        };
    }
    black_box(0)
}
