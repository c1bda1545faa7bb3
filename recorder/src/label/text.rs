//! Gives text that userspace has read the form that it would have had from the kernel.

use recorder_common::labels::fold::State;
use recorder_common::labels::{EntryHeader, MAX_TEXT_BYTES, flag};

use crate::format::until_nul;

/// What follows a text that was cut.
pub const ELLIPSIS: &[u8] = "…".as_bytes();

/// Cuts and folds a text as the eBPF program would have, and marks a cut.
pub fn finished_text(bytes: &[u8], fold: Option<State>) -> Vec<u8> {
    let mut text = bytes[..bytes.len().min(MAX_TEXT_BYTES)].to_vec();
    let len = fold.map_or(text.len(), |state| state.fold(&mut text));
    text.truncate(len);
    if bytes.len() > MAX_TEXT_BYTES {
        text.extend_from_slice(ELLIPSIS);
    }
    text
}

/// How many bytes to read for a text of at most `limit`. One more than are kept shows that it is cut.
pub fn bytes_to_read(limit: u64) -> usize {
    limit.min(MAX_TEXT_BYTES as u64 + 1) as usize
}

/// The text in those `bytes`, for the entry with this header.
pub fn text_in(bytes: &[u8], header: EntryHeader) -> Vec<u8> {
    let text = if header.flags & flag::COUNTED != 0 { bytes } else { until_nul(bytes) };
    finished_text(text, State::numbered(header.fold))
}
