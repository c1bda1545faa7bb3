//! Looks through the user's registers and stack for words that point into code which a `stack`
//! term matches. An old return address counts too, which only leaves the sample to userspace.

use core::hint::black_box;

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use recorder_common::field::Facts;
use recorder_common::kernel::{Architecture, Scratch, Settings};
use recorder_common::names::{List, Tables};
use recorder_common::stack::{BLOCK_WORDS, PAGE_WORDS, SLOTS, piece};

use super::extent::{Registers, find_extent, stretch};
use super::read_piece;
use crate::decide::{scratch, settings};
use crate::fetch::read_user_word;
use crate::live::tested;
use crate::names::{Names, mappings};

const GO_ON: u64 = 0;
const DONE: u64 = 1;
/// What one call scans.
const RUN_WORDS: usize = 8 * BLOCK_WORDS;
/// It heads the vector registers in the context of a signal on aarch64.
const FPSIMD_MAGIC: u32 = 0x4650_8001;

/// Adds to the facts that are possible.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn scan_user_stack() -> u64 {
    let settings = settings();
    if !(settings.scans_stacks() && scan(settings).is_some())
        && let Some(scratch) = scratch()
    {
        scratch.possible = !Facts::NONE;
    }
    black_box(0)
}

/// `None` if anything is possible.
#[inline(always)]
fn scan(settings: &Settings) -> Option<()> {
    let mappings = mappings(settings, true);
    let hulls = Names.hulls_of(mappings);
    // The process has no such code, so it does not matter what its stack holds.
    if hulls.is_some_and(|hulls| hulls.0[0][1] == 0) {
        return Some(());
    }
    find_extent();
    let scratch = scratch()?;
    if scratch.extent.len == 0 {
        return (scratch.extent.flags & piece::REACHES_TOP != 0).then_some(());
    }
    scratch.saw_unknown |= u64::from(hulls.is_none());
    (scratch.mappings, scratch.hulls) = (mappings.0, hulls?);
    if scratch.extent.flags & piece::REACHES_TOP == 0 || scratch.hulls.are_boundless() {
        return None;
    }
    (scratch.extent.stretch, scratch.extent.next) = (0, scratch.extent.stretches[0].start);
    read_registers(scratch, Registers::of_this_thread(settings))?;
    if scan_piece() == GO_ON {
        (0..=SLOTS).find(|_| scan_next_page() == DONE)?;
    }
    Some(())
}

/// A return address can be in any of them: the link register, or one that `vfork` chose. The
/// instruction pointer is the last, so it counts as it is.
#[inline(always)]
fn read_registers(scratch: &mut Scratch, registers: Registers) -> Option<()> {
    let (piece, words) = (&mut scratch.piece, registers.general_words());
    piece.header.len = 8 * words as u32;
    piece.words[words..][..BLOCK_WORDS].copy_from_slice(&[0; BLOCK_WORDS]);
    // SAFETY: the buffer is as large as is said, and the helper checks the address.
    let status = unsafe {
        bpf_probe_read_kernel(
            piece.words.as_mut_ptr().cast(),
            8 * words as u32,
            registers.address as _,
        )
    };
    (status == 0).then_some(())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn scan_next_page() -> u64 {
    let settings = settings();
    let Some(scratch) = scratch().filter(|_| settings.scans_stacks()) else { return DONE };
    let extent = &mut scratch.extent;
    if extent.next >= stretch(extent, extent.stretch).end {
        extent.stretch += 1;
        extent.next = stretch(extent, extent.stretch).start;
    }
    if extent.stretch >= extent.len {
        return DONE;
    }
    // A page that was never touched cannot be told from one that is swapped out.
    if !read_piece(&mut scratch.piece, extent.next, stretch(extent, extent.stretch).end) {
        scratch.possible = !Facts::NONE;
        return DONE;
    }
    extent.next += u64::from(scratch.piece.header.len);
    scan_piece()
}

/// `DONE` once nothing is left to rule out.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn scan_piece() -> u64 {
    let Some(scratch) = scratch().filter(|_| settings().scans_stacks()) else { return DONE };
    let words = u64::from(scratch.piece.header.len / 8);
    for first in (0..PAGE_WORDS as u64).step_by(RUN_WORDS) {
        if black_box(first) >= black_box(words) {
            break;
        }
        if scan_run(first) == DONE {
            return DONE;
        }
    }
    GO_ON
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn scan_run(first: u64) -> u64 {
    let settings = settings();
    let Some(scratch) = scratch().filter(|_| settings.scans_stacks()) else { return DONE };
    let ([low, len], mask) = (scratch.hulls.outer(), settings.architecture.address_mask());
    let left = u64::from(scratch.piece.header.len / 8) - first;
    let run = &scratch.piece.words[(first as usize % PAGE_WORDS) & !(RUN_WORDS - 1)..][..RUN_WORDS];
    let mut suspects = 0u64;
    for (number, block) in run.as_chunks::<BLOCK_WORDS>().0.iter().enumerate() {
        if (number * BLOCK_WORDS) as u64 >= left {
            break;
        }
        let is_suspect = match settings.architecture {
            Architecture::X86_64 => block.iter().any(|word| word.wrapping_sub(low) < len),
            Architecture::Aarch64 => block.iter().any(|word| (word & mask).wrapping_sub(low) < len),
        };
        if is_suspect {
            suspects |= 1 << number;
        }
    }
    for number in 0..(RUN_WORDS / BLOCK_WORDS) as u64 {
        if suspects >> number & 1 != 0 && look_up_block(first + number * BLOCK_WORDS as u64) == DONE
        {
            return DONE;
        }
    }
    GO_ON
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn look_up_block(first: u64) -> u64 {
    let settings = settings();
    // Linux 6.1 refuses a loop that the compiler has made to start in its middle, and a chain of
    // calls has 512 bytes of stack in all. This form avoids both.
    for index in (first..).take(BLOCK_WORDS) {
        let Some(scratch) = scratch().filter(|_| settings.scans_stacks()) else { return DONE };
        if scratch.hulls.contain(word_at(settings, scratch, index)) && look_up_word(index) == DONE {
            return DONE;
        }
    }
    GO_ON
}

#[inline(always)]
fn word_at(settings: &Settings, scratch: &Scratch, index: u64) -> u64 {
    scratch.piece.words[index as usize % PAGE_WORDS] & settings.architecture.address_mask()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn look_up_word(index: u64) -> u64 {
    let settings = settings();
    let Some(before) = scratch().filter(|_| settings.scans_stacks()) else { return DONE };
    let word = word_at(settings, before, index);
    // A mere pointer to a function is neither of these.
    if may_be_interrupted_at(settings, before, index as usize % PAGE_WORDS) {
        add_facts_at(word, 0);
    }
    add_facts_at(word - 1, 1);
    scratch()
        .is_none_or(|after| (tested(settings, after).stack & !after.possible).is_empty())
        .into()
}

/// Whether a word may be the address of an instruction that is yet to run. In a signal's context,
/// the code segment or the vector registers follow that. Go's preemption leaves no such sign.
#[inline(always)]
fn may_be_interrupted_at(settings: &Settings, scratch: &Scratch, index: usize) -> bool {
    let words = &scratch.piece.words;
    let is_in_context = match settings.architecture {
        Architecture::X86_64 => words[index + 2] as u16 == 0x33,
        Architecture::Aarch64 => words[index + 3] as u32 == FPSIMD_MAGIC,
    };
    is_in_context || index + 3 >= scratch.piece.header.len as usize / 8 || scratch.extent.is_go != 0
}

/// With `needs_call`, only if a call may end at the address.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_facts_at(address: u64, needs_call: u64) -> u64 {
    let settings = settings();
    let Some(scratch) = scratch().filter(|_| settings.scans_stacks()) else { return 0 };
    let facts = Names.facts_of_frame(List(scratch.mappings), address).unwrap_or_else(|| {
        scratch.saw_unknown = 1;
        !Facts::NONE
    });
    let news = facts & tested(settings, scratch).stack & !scratch.possible;
    let is_call = || {
        read_user_word(address - 7).is_none_or(|code| settings.architecture.may_end_with_call(code))
    };
    if !news.is_empty() && (needs_call == 0 || is_call()) {
        scratch.possible = scratch.possible | news;
    }
    black_box(0)
}
