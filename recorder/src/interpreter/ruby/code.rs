//! Decodes a copy of an instruction sequence: its label, its path, its lines and their index.

use std::sync::Arc;

use recorder_common::interpreter::ruby::{
    BLOCK_BYTES, BLOCK_INDEXED, FIRST_INDEX_BYTES, FIRST_INDEXED, LINE_BYTES,
};

use crate::format::interpreted::Code;
use crate::interpreter::frames::{CodeParts, utf8};

#[derive(Debug)]
struct Sequence {
    fingerprint: u64,
    name: Option<String>,
    file: Option<String>,
    /// The line of each entry. An entry starts wherever an instruction has another line or event.
    lines: Vec<u32>,
    /// For each instruction, how many entries have started. Ruby calls this a succinct bit vector.
    index: Vec<u64>,
}

pub fn decode(bytes: &[u8]) -> Option<Arc<dyn Code>> {
    let CodeParts { header, name, file, tables: [lines, index] } = CodeParts::of(bytes)?;
    let lines = lines.chunks_exact(LINE_BYTES as usize).filter_map(<[u8]>::first_chunk);
    Some(Arc::new(Sequence {
        fingerprint: header.fingerprint,
        name: utf8(name, header.name),
        file: utf8(file, header.file),
        lines: lines.map(|line| u32::from_le_bytes(*line)).collect(),
        index: index.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect(),
    }))
}

impl Sequence {
    /// The first counts are stored as they are, nine to a word. After them, each block has the count
    /// before it, the counts before each of its words of bits, and those eight words.
    fn entries_up_to(&self, instruction: u64) -> Option<u64> {
        let word = |at: u64| self.index.get(at as usize).copied();
        let Some(later) = instruction.checked_sub(FIRST_INDEXED) else {
            return Some(word(instruction / 9)? >> (instruction % 9 * 7) & 0x7f);
        };
        let block = (FIRST_INDEX_BYTES + later / BLOCK_INDEXED * BLOCK_BYTES) / 8;
        let (part, bit) = (later % BLOCK_INDEXED / 64, later % 64);
        let before_part = if part == 0 { 0 } else { word(block + 1)? >> ((part - 1) * 9) & 0x1ff };
        let in_part = (word(block + 2 + part)? << (63 - bit)).count_ones();
        Some((word(block)? & 0xffff_ffff) + before_part + u64::from(in_part))
    }
}

impl Code for Sequence {
    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    fn line_at(&self, instruction: u64) -> Option<u32> {
        let entries = if self.lines.len() == 1 { 1 } else { self.entries_up_to(instruction)? };
        self.lines.get((entries as usize).checked_sub(1)?).copied()
    }
}
