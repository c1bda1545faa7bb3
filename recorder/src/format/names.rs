//! The notes that embed a binary's symbols, lines and code, so that a recording can be read without
//! the binary.
//!
//! A note has a [`Subject`], which identifies the binary, followed by items. Each item is a range
//! of the binary and a [`Property`] that applies to it. Readers skip items of unknown kinds.

use std::ops::Range;

use bytes::{BufMut, BytesMut};

use super::cursor::Cursor;
use super::note::{MAX_TEXT_BYTES, Note};
use super::side_band::BuildId;

/// Longer names and texts are truncated. Longer machine code is split into several items.
pub const MAX_PAYLOAD_BYTES: usize = 32 << 10;
const MAX_PATH_BYTES: usize = 4096;
const SUBJECT_HEAD_BYTES: usize = 48;
const ITEM_HEAD_BYTES: usize = 20;

/// A binary, as the recording's mappings describe it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject<'a> {
    /// The kind of binary, such as a file or the vdso. It decides what `numbers` mean, as
    /// `docs/format.md` lists.
    pub kind: u8,
    pub numbers: [u64; 3],
    pub build_id: Option<BuildId>,
    pub path: &'a [u8],
}

impl<'a> Subject<'a> {
    fn parse(cursor: &mut Cursor<'a>) -> Option<Self> {
        let ([kind, id_len], path_len) = (cursor.array()?, cursor.u16()?);
        let build_id = BuildId::new(cursor.array::<20>()?.get(..id_len.into())?);
        let numbers = [cursor.u64()?, cursor.u64()?, cursor.u64()?];
        Some(Self { kind, numbers, build_id, path: cursor.bytes(path_len.into())? })
    }

    pub fn encode(&self) -> Vec<u8> {
        let path = &self.path[..self.path.len().min(MAX_PATH_BYTES)];
        let mut out = vec![self.kind, self.build_id.map_or(0, |id| id.bytes().len() as u8)];
        out.put_u16_le(path.len() as u16);
        out.put_slice(&self.build_id.map_or([0; 20], |id| *id.padded()));
        for number in self.numbers {
            out.put_u64_le(number);
        }
        out.put_slice(path);
        out
    }
}

/// Refers to a text that an earlier [`Property::Text`] of the same binary defined. 0 means no text.
pub type TextNumber = u32;

/// What an item says about its range of a binary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Property<'a> {
    /// The range is a symbol. If several symbols start at the same offset, the first that covers a
    /// place is shown.
    Symbol { name: &'a [u8] },
    /// The range is part of a JIT-compiled function. This replaces earlier items for the range.
    JitFunction {
        function: Range<u64>,
        name: &'a [u8],
        /// If the function reuses the addresses of other code, the time at which it took them over.
        /// The top 16 bits of its offsets then give the era: how often they have been reused.
        since: Option<u64>,
    },
    /// The range is one function according to the unwind tables, but has no symbol.
    NamelessFunction,
    /// The range has neither a symbol nor an entry in the unwind tables.
    Nameless,
    /// The range's first byte is in an entry point, so a stack that ends there is complete.
    EntryPoint,
    /// The range's first byte is a return address, though no call instruction precedes it.
    AfterNoCall,
    /// The binary had debug information. The range is unused.
    DebugInfo,
    /// The binary's lines, inlined functions and code are embedded. The range is unused.
    Archived,
    /// Defines a text that later items refer to by its number. The range is unused.
    Text { number: TextNumber, text: &'a [u8] },
    /// The source line of the range.
    Line { file: TextNumber, line: u32 },
    /// The function at the range's first byte and the functions that it is inlined into, innermost
    /// first. Each is three little-endian numbers: the [`TextNumber`]s of its name and its file,
    /// and its line.
    InlineFrames(&'a [[[u8; 4]; 3]]),
    /// The text of a source line. The range is unused.
    Source { file: TextNumber, line: u32, text: &'a [u8] },
    /// The range is a function, which starts at `address` in a binary for the ELF `machine`.
    /// `bytes` is its machine code, from `skipped` bytes into the function.
    MachineCode { address: u64, machine: u16, skipped: u32, bytes: &'a [u8] },
}

impl<'a> Property<'a> {
    fn parse(kind: u16, payload: &'a [u8]) -> Option<Self> {
        let mut it = Cursor::new(payload);
        Some(match kind {
            1 => Self::Symbol { name: payload },
            2 => Self::JitFunction { function: take_range(&mut it)?, name: it.rest(), since: None },
            3 => Self::NamelessFunction,
            4 => Self::Nameless,
            5 => Self::EntryPoint,
            6 => Self::AfterNoCall,
            7 => Self::DebugInfo,
            8 => Self::Archived,
            9 => Self::Text { number: it.u32()?, text: it.rest() },
            10 => Self::Line { file: it.u32()?, line: it.u32()? },
            11 => Self::InlineFrames(payload.as_chunks().0.as_chunks().0),
            12 => Self::Source { file: it.u32()?, line: it.u32()?, text: it.rest() },
            13 => Self::MachineCode {
                address: it.u64()?,
                machine: it.u16()?,
                skipped: it.u32()?,
                bytes: it.rest(),
            },
            14 => Self::JitFunction {
                function: take_range(&mut it)?,
                since: Some(it.u64()?),
                name: it.rest(),
            },
            _ => return None,
        })
    }

    /// Writes the fixed-size fields of the payload. Returns the item's kind, and the rest of the
    /// payload for the caller to write.
    fn put_fixed_fields(&self, out: &mut Vec<u8>) -> (u16, &'a [u8]) {
        let mut put = |numbers: &[u32]| numbers.iter().for_each(|&number| out.put_u32_le(number));
        match *self {
            Self::Symbol { name } => (1, name),
            Self::JitFunction { ref function, name, since } => {
                put_range(out, function);
                let Some(since) = since else { return (2, name) };
                out.put_u64_le(since);
                (14, name)
            }
            Self::NamelessFunction => (3, &[]),
            Self::Nameless => (4, &[]),
            Self::EntryPoint => (5, &[]),
            Self::AfterNoCall => (6, &[]),
            Self::DebugInfo => (7, &[]),
            Self::Archived => (8, &[]),
            Self::Text { number, text } => {
                put(&[number]);
                (9, text)
            }
            Self::Line { file, line } => {
                put(&[file, line]);
                (10, &[])
            }
            Self::InlineFrames(scopes) => (11, scopes.as_flattened().as_flattened()),
            Self::Source { file, line, text } => {
                put(&[file, line]);
                (12, text)
            }
            Self::MachineCode { address, machine, skipped, bytes } => {
                out.put_u64_le(address);
                out.put_u16_le(machine);
                out.put_u32_le(skipped);
                (13, bytes)
            }
        }
    }
}

fn take_range(cursor: &mut Cursor) -> Option<Range<u64>> {
    let start = cursor.u64()?;
    Some(start..start.saturating_add(cursor.u64()?))
}

fn put_range(out: &mut Vec<u8>, range: &Range<u64>) {
    out.put_u64_le(range.start);
    out.put_u64_le(range.end.wrapping_sub(range.start));
}

/// The subject and the items of a [`Note::Names`].
pub fn parse(
    body: &[u8],
) -> Option<(Subject<'_>, impl Iterator<Item = (Range<u64>, Property<'_>)>)> {
    let mut cursor = Cursor::new(body);
    let subject = Subject::parse(&mut cursor)?;
    let items = std::iter::from_fn(move || {
        let (range, kind, len) = (take_range(&mut cursor)?, cursor.u16()?, cursor.u16()?);
        Some(Property::parse(kind, cursor.bytes(len.into())?).map(|fact| (range, fact)))
    });
    Some((subject, items.flatten()))
}

/// Items of one binary that are yet to be written.
#[derive(Default)]
pub struct Items {
    /// Encoded items. Each batch fits in one note, together with the largest possible subject.
    batches: Vec<Vec<u8>>,
}

impl Items {
    pub fn add(&mut self, range: Range<u64>, fact: &Property) {
        const ROOM: usize = MAX_TEXT_BYTES - SUBJECT_HEAD_BYTES - MAX_PATH_BYTES;
        let mut payload = Vec::new();
        let (kind, rest) = fact.put_fixed_fields(&mut payload);
        payload.put_slice(&rest[..rest.len().min(MAX_PAYLOAD_BYTES)]);
        let batch = match self.batches.last_mut() {
            Some(last) if last.len() + ITEM_HEAD_BYTES + payload.len() <= ROOM => last,
            _ => self.batches.push_mut(Vec::new()),
        };
        put_range(batch, &range);
        batch.put_u16_le(kind);
        batch.put_u16_le(payload.len() as u16);
        batch.put_slice(&payload);
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Writes the items as notes, and clears them. `subject` comes from [`Subject::encode`].
    pub fn put(&mut self, subject: &[u8], is_late: bool, out: &mut BytesMut) {
        for batch in std::mem::take(&mut self.batches) {
            Note::Names { is_late, body: &[subject, &batch].concat() }.put(out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::record::Record;

    #[test]
    fn items_round_trip_across_notes_and_long_names_are_truncated() {
        let long = vec![b'x'; 100_000];
        let path = vec![b'/'; MAX_PATH_BYTES];
        let build_id = BuildId::new(&[1, 2, 3]);
        let subject = Subject { kind: 2, numbers: [3, 4, 5], build_id, path: &path };
        let facts = |name| {
            [
                Property::Symbol { name },
                Property::JitFunction { function: 1..9, name, since: None },
                Property::JitFunction { function: 1..9, name, since: Some(7) },
                Property::NamelessFunction,
                Property::Nameless,
                Property::EntryPoint,
                Property::AfterNoCall,
                Property::DebugInfo,
                Property::Archived,
                Property::Text { number: 7, text: b"a.c" },
                Property::Line { file: 7, line: 12 },
                Property::InlineFrames(&[[[1; 4], [2; 4], [3; 4]]]),
                Property::Source { file: 7, line: 12, text: name },
                Property::MachineCode { address: 1 << 40, machine: 62, skipped: 5, bytes: b"\xc3" },
            ]
        };
        let mut items = Items::default();
        let mut out = BytesMut::new();
        for fact in &facts(&long[..]) {
            items.add(2..5, fact);
        }
        items.put(&subject.encode(), false, &mut out);
        let mut read = Vec::new();
        for record in Record::all(&out) {
            let Some(Note::Names { body, .. }) = Note::parse(record) else { panic!("no names") };
            let (found, items) = parse(body).unwrap();
            assert_eq!((found, record.bytes().len() % 8), (subject, 0));
            read.extend(items);
        }
        assert!(read.into_iter().eq(facts(&long[..MAX_PAYLOAD_BYTES]).map(|fact| (2..5, fact))));
    }
}
