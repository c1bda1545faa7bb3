//! Reads and folds the text of a label.

use core::hint::black_box;

use aya_ebpf::helpers::generated::{
    bpf_probe_read_kernel_str, bpf_probe_read_user, bpf_probe_read_user_str,
};
use recorder_common::labels::fold::STATES;
use recorder_common::labels::{Entry, MAX_TEXT_BYTES, flag, kind};

use super::{open_entry, payload_word, put_word, tables, workspace};

/// How many bytes one call of [`fold_run`] folds.
const RUN_BYTES: u64 = 64;

/// The helper for texts reads byte by byte. So this many bytes are first copied at once.
const SHORT_TEXT_BYTES: u64 = 256;

/// Returns the length of the text, if it ends within [`SHORT_TEXT_BYTES`], `size` and its page.
#[inline(always)]
fn read_short_text(entry: &mut Entry, address: u64, size: u32) -> Option<i64> {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let bytes = black_box(u64::from(size).min(4096 - address % 4096)).min(SHORT_TEXT_BYTES);
    // SAFETY: the payload has room for that many bytes, and the helper checks the address.
    if unsafe { bpf_probe_read_user(entry.payload.as_mut_ptr().cast(), bytes as u32, address as _) }
        != 0
    {
        return None;
    }
    let (index, zeros) = (0..SHORT_TEXT_BYTES / 8).find_map(|index| {
        let word = payload_word(entry, index as usize);
        let zeros = word.wrapping_sub(ONES) & !word & (ONES << 7);
        (zeros != 0).then_some((index, zeros))
    })?;
    // Each byte below the first NUL leaves a bit, and the multiplication adds those up.
    let in_word = (((zeros - 1) & !zeros) >> 7 & ONES).wrapping_mul(ONES) >> 56;
    Some(8 * index + in_word).filter(|&len| len < bytes).map(|len| len as i64)
}

/// Reads a text of at most `limit` bytes into the open entry, whose flags say how. Returns its kind.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn read_text(owner: u64, address: u64, limit: u64) -> u64 {
    let Some(work) = workspace(owner) else { return 0 };
    let Some(entry) = open_entry(work) else { return 0 };
    let (flags, room) = (entry.header.flags, entry.payload.as_mut_ptr().cast());
    // One byte more shows whether the text is cut.
    let size = || black_box(limit.min(MAX_TEXT_BYTES as u64 + 1)) as u32 % 1024;
    // SAFETY: the payload has room for any such size, and the helpers check the address.
    let len = unsafe {
        if limit == 0 {
            0
        } else if flags & flag::IN_KERNEL != 0 {
            bpf_probe_read_kernel_str(room, size() + 1, address as _) - 1
        } else if work.is_surveyed != 0 {
            -1
        } else if flags & flag::COUNTED == 0 {
            read_short_text(entry, address, size())
                .unwrap_or_else(|| bpf_probe_read_user_str(room, size() + 1, address as _) - 1)
        } else if bpf_probe_read_user(room, size(), address as _) == 0 {
            size().into()
        } else {
            -1
        }
    };
    if len < 0 {
        put_word(entry, 0, address);
        put_word(entry, 8, limit);
        entry.header.len = 16;
        return kind::UNREAD.into();
    }
    let cut = if len > MAX_TEXT_BYTES as i64 { flag::CUT } else { 0 };
    entry.header.flags = flags & flag::KEY | cut;
    entry.header.len = len.min(MAX_TEXT_BYTES as i64) as u16;
    black_box(kind::TEXT.into())
}

/// Folds the text of the open entry, whose header must ask for that.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn fold_text(owner: u64) -> u64 {
    let Some(work) = workspace(owner) else { return 0 };
    let Some(entry) = open_entry(work) else { return 0 };
    work.cursor = [entry.header.fold.into(), 0, 0];
    for first in (0..1024).step_by(RUN_BYTES as usize) {
        if black_box(first) >= entry.header.len.into() {
            break;
        }
        fold_run(owner, first);
    }
    let len = black_box(&*work).cursor[1] as usize;
    let ends_with_space = len > 0 && entry.payload[black_box(len - 1) % 1024] == b' ';
    entry.header.len = len as u16 - u16::from(ends_with_space);
    entry.header.fold = 0;
    black_box(0)
}

/// The cursor holds the state, and the length of the folded text.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn fold_run(owner: u64, first: u64) -> u64 {
    let Some(work) = workspace(owner) else { return 0 };
    let (Some(entry), Some(tables)) = (open_entry(work), tables()) else { return 0 };
    let (mut state, mut len) = (work.cursor[0] as usize % STATES, work.cursor[1] as usize);
    let left = u64::from(entry.header.len) - first;
    let first = first as usize % 1024;
    for index in 0..RUN_BYTES {
        if index == left {
            break;
        }
        let transition = tables.folds[state][usize::from(entry.payload[first + index as usize])];
        entry.payload[len.wrapping_sub(transition.back()) % 1024] = transition.output();
        len += transition.advance();
        state = transition.next_state();
    }
    (work.cursor[0], work.cursor[1]) = (state as u64, len as u64);
    black_box(0)
}
