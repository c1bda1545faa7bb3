//! Scans the user registers and stack for words that point into code which a `stack` term matches.
//! A leftover return address counts too, which at worst passes a sample to userspace needlessly.
//!
//! The stack's ranges (its extent) are read a piece at a time, which is at most a page. A piece is
//! scanned in runs of eight blocks of words. Only a word inside the process's `ScanBounds`, a cheap
//! test of two address ranges, is looked up in the name tables.
//!
//! An older verifier checks each global function even if nothing calls it. So each tests
//! `scans_stacks` first, and is dead code where the filter has no `stack` term. A constant result
//! goes through `black_box`, or the compiler could leave it unset.

use core::hint::black_box;

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use recorder_common::field::Facts;
use recorder_common::kernel::{Architecture, Scratch, Settings};
use recorder_common::names::{List, Tables};
use recorder_common::stack::{BLOCK_WORDS, PAGE_WORDS, Piece, SLOTS, piece};

use super::extent::{Registers, find_extent, range_at};
use super::read_piece;
use crate::decide::{scratch, settings};
use crate::fetch::read_user_word;
use crate::live::tested;
use crate::names::{NameMap, mappings};

const GO_ON: u64 = 0;
const DONE: u64 = 1;
/// How many words one call of [`scan_run`] scans.
const RUN_WORDS: usize = 8 * BLOCK_WORDS;
/// The magic number in front of the vector registers in a signal's context on aarch64.
const FPSIMD_MAGIC: u32 = 0x4650_8001;
/// The code segment of 64-bit user space on x86-64.
const USER_CS: u16 = 0x33;
/// The address of a piece that holds the registers.
const REGISTERS: u64 = 0;
/// For [`add_facts_at`], which as a global function takes only numbers.
const ANY_INSTRUCTION: u64 = 0;
const ONLY_END_OF_CALL: u64 = 1;

/// Adds the facts that the scan cannot rule out to `Scratch::possible`.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn scan_user_stack() -> u64 {
    let settings = settings();
    let was_scanned = settings.scans_stacks() && scan(settings).is_some();
    if !was_scanned && let Some(scratch) = scratch() {
        scratch.possible = Facts::ALL;
    }
    black_box(0)
}

/// `None` if the scan can rule nothing out.
#[inline(always)]
fn scan(settings: &Settings) -> Option<()> {
    let in_user_space = true;
    let mappings = mappings(settings, in_user_space);
    let scan_bounds = NameMap.scan_bounds_of(mappings);
    // The process has no code that matches, so it does not matter what its stack holds.
    if scan_bounds.is_some_and(|bounds| bounds.are_empty()) {
        return Some(());
    }
    find_extent();
    let scratch = scratch()?;
    // No range was found: either the task has no user stack, or the search has failed.
    if scratch.extent.len == 0 {
        return (scratch.extent.flags & piece::REACHES_TOP != 0).then_some(());
    }
    scratch.missed_name |= u64::from(scan_bounds.is_none());
    scratch.scan_bounds = scan_bounds?;
    scratch.mappings = mappings.0;
    if scratch.extent.flags & piece::REACHES_TOP == 0 || scratch.scan_bounds.cover_everything() {
        return None;
    }
    (scratch.extent.range, scratch.extent.next) = (0, scratch.extent.ranges[0].start);
    read_registers(scratch, Registers::of_this_thread(settings))?;
    if scan_piece() == GO_ON {
        // Gives up on a stack of more than `SLOTS` pages. The last call only finds the end.
        (0..=SLOTS).find(|_| scan_next_page() == DONE)?;
    }
    Some(())
}

/// Copies the registers into the scratch's piece, to be scanned like stack words. A return address
/// can be in any of them: the link register, or one that `vfork` chose. The instruction pointer is
/// the last word, so [`may_be_interrupted_at`] accepts it.
#[inline(always)]
fn read_registers(scratch: &mut Scratch, registers: Registers) -> Option<()> {
    let (piece, words) = (&mut scratch.piece, registers.general_words());
    piece.header.address = REGISTERS;
    piece.header.len = 8 * words as u32;
    piece.words[words..][..BLOCK_WORDS].copy_from_slice(&[0; BLOCK_WORDS]);
    // SAFETY: the buffer has the given size, and the helper checks the address.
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
    if extent.next >= range_at(extent, extent.range).end {
        extent.range += 1;
        extent.next = range_at(extent, extent.range).start;
    }
    if extent.range >= extent.len {
        return DONE;
    }
    // An unreadable page may be swapped out rather than untouched, so it may hold anything.
    if !read_piece(&mut scratch.piece, extent.next, range_at(extent, extent.range).end) {
        scratch.possible = Facts::ALL;
        return DONE;
    }
    extent.next += u64::from(scratch.piece.header.len);
    scan_piece()
}

/// Scans the scratch's piece. Returns `DONE` once no fact is left that could be ruled out.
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
    let ([low, len], mask) = (scratch.scan_bounds.outer(), settings.architecture.address_mask());
    let left = u64::from(scratch.piece.header.len / 8) - first;
    let run = &scratch.piece.words[(first as usize % PAGE_WORDS) & !(RUN_WORDS - 1)..][..RUN_WORDS];
    let mut blocks_to_look_up = 0u64;
    for (number, block) in run.as_chunks::<BLOCK_WORDS>().0.iter().enumerate() {
        if (number * BLOCK_WORDS) as u64 >= left {
            break;
        }
        let needs_lookup = match settings.architecture {
            Architecture::X86_64 => block.iter().any(|word| word.wrapping_sub(low) < len),
            Architecture::Aarch64 => block.iter().any(|word| (word & mask).wrapping_sub(low) < len),
        };
        if needs_lookup {
            blocks_to_look_up |= 1 << number;
        }
    }
    for number in 0..(RUN_WORDS / BLOCK_WORDS) as u64 {
        if blocks_to_look_up >> number & 1 != 0
            && look_up_block(first + number * BLOCK_WORDS as u64) == DONE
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
    // calls may use only 512 bytes of stack in all. A counted loop that fetches the scratch
    // anew in each turn avoids both problems.
    for index in (first..).take(BLOCK_WORDS) {
        let Some(scratch) = scratch().filter(|_| settings.scans_stacks()) else { return DONE };
        if scratch.scan_bounds.contain(word_at(settings, scratch, index))
            && look_up_word(index) == DONE
        {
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
    // A word counts as an interrupted instruction's address, or as a return address. A mere pointer
    // to a function is neither.
    if may_be_interrupted_at(settings, before, index as usize % PAGE_WORDS) {
        add_facts_at(word, ANY_INSTRUCTION);
    }
    add_facts_at(word - 1, ONLY_END_OF_CALL);
    // The calls have changed the scratch, so it is fetched again.
    let are_all_possible =
        scratch().is_none_or(|after| (tested(settings, after).stack & !after.possible).is_empty());
    if are_all_possible { DONE } else { GO_ON }
}

/// Whether the word at `index` may be the address of an interrupted instruction. In a signal's
/// context, the code segment or the vector registers follow that address. Go's preemption leaves no
/// such sign, and nor does the instruction pointer, which is the last of the registers.
#[inline(always)]
fn may_be_interrupted_at(settings: &Settings, scratch: &Scratch, index: usize) -> bool {
    let Piece { header, words } = &scratch.piece;
    let sign_at = index + settings.architecture.choose(2, 3) as usize;
    let sign = if sign_at < header.len as usize / 8 {
        Some(words[sign_at])
    } else if header.address == REGISTERS {
        None
    } else {
        read_user_word(header.address + 8 * sign_at as u64)
    };
    let is_sign = |word| match settings.architecture {
        Architecture::X86_64 => word as u16 == USER_CS,
        Architecture::Aarch64 => word as u32 == FPSIMD_MAGIC,
    };
    sign.is_none_or(is_sign) || scratch.extent.is_go != 0
}

/// Adds the facts about the code at `address` to those that are possible. With
/// [`ONLY_END_OF_CALL`], it does so only if a call instruction may end at that address.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_facts_at(address: u64, which: u64) -> u64 {
    let settings = settings();
    let Some(scratch) = scratch().filter(|_| settings.scans_stacks()) else { return 0 };
    let facts = NameMap.facts_of_frame(List(scratch.mappings), address).unwrap_or_else(|| {
        scratch.missed_name = 1;
        Facts::ALL
    });
    let new_facts = facts & tested(settings, scratch).stack & !scratch.possible;
    let is_call = || {
        read_user_word(address - 7).is_none_or(|code| settings.architecture.may_end_with_call(code))
    };
    if !new_facts.is_empty() && (which == ANY_INSTRUCTION || is_call()) {
        scratch.possible = scratch.possible | new_facts;
    }
    black_box(0)
}
