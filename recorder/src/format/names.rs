//! The notes that carry what is known of a binary, so that a recording can be read without it.
//!
//! A note is a subject, which says what binary is meant, and items that each tell a fact about a
//! range of it. Readers skip the items that they do not know.

use std::ops::Range;

use bytes::{BufMut, BytesMut};

use super::cursor::Cursor;
use super::note::{MAX_TEXT_BYTES, Note};
use super::side_band::BuildId;

/// Longer names and texts lose their ends, and code is split.
pub const MAX_PAYLOAD_BYTES: usize = 32 << 10;
const MAX_PATH_BYTES: usize = 4096;
const SUBJECT_HEAD_BYTES: usize = 48;
const ITEM_HEAD_BYTES: usize = 20;

/// A binary, as the recording's mappings describe it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject<'a> {
    /// What kind of thing it is, which gives the numbers their meaning.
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
        self.numbers.into_iter().for_each(|number| out.put_u64_le(number));
        out.put_slice(path);
        out
    }
}

/// A text that an earlier [`Fact::Text`] of the same binary gave. 0 is none.
pub type TextNumber = u32;

/// What holds for a range of a binary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fact<'a> {
    /// Of those that start together, the first that covers a place is shown.
    Symbol {
        name: &'a [u8],
    },
    /// It is part of a function that a JIT compiler made, whatever it was before.
    Compiled {
        function: Range<u64>,
        name: &'a [u8],
        /// From when its addresses are in the era that the top 16 bits of its offsets give.
        since: Option<u64>,
    },
    /// It is one function by the unwind tables, and has no symbol.
    NamelessFunction,
    /// It has neither a symbol nor an entry in the unwind tables.
    Nameless,
    /// A stack that has reached its first byte is whole.
    EntryPoint,
    /// A stack returns to its first byte, though no call comes before that.
    AfterNoCall,
    /// The binary had debug information. The range means nothing.
    DebugInfo,
    /// The binary's lines, inlined functions and code are included. The range means nothing.
    Archived,
    /// The range means nothing.
    Text {
        number: TextNumber,
        text: &'a [u8],
    },
    Line {
        file: TextNumber,
        line: u32,
    },
    /// The functions that are active at its first byte, innermost first: for each, the little-endian
    /// numbers of its name, its file and its line.
    Scopes(&'a [[[u8; 4]; 3]]),
    /// The text of a source line. The range means nothing.
    Source {
        file: TextNumber,
        line: u32,
        text: &'a [u8],
    },
    /// The range is a function, which starts at `address` in a binary for that ELF `machine`. These
    /// are its bytes from `skipped` on.
    Code {
        address: u64,
        machine: u16,
        skipped: u32,
        bytes: &'a [u8],
    },
}

impl<'a> Fact<'a> {
    fn parse(kind: u16, payload: &'a [u8]) -> Option<Self> {
        let mut it = Cursor::new(payload);
        Some(match kind {
            1 => Self::Symbol { name: payload },
            2 => Self::Compiled { function: take_range(&mut it)?, name: it.rest(), since: None },
            3 => Self::NamelessFunction,
            4 => Self::Nameless,
            5 => Self::EntryPoint,
            6 => Self::AfterNoCall,
            7 => Self::DebugInfo,
            8 => Self::Archived,
            9 => Self::Text { number: it.u32()?, text: it.rest() },
            10 => Self::Line { file: it.u32()?, line: it.u32()? },
            11 => Self::Scopes(payload.as_chunks().0.as_chunks().0),
            12 => Self::Source { file: it.u32()?, line: it.u32()?, text: it.rest() },
            13 => Self::Code {
                address: it.u64()?,
                machine: it.u16()?,
                skipped: it.u32()?,
                bytes: it.rest(),
            },
            14 => Self::Compiled {
                function: take_range(&mut it)?,
                since: Some(it.u64()?),
                name: it.rest(),
            },
            _ => return None,
        })
    }

    /// Writes the numbers of its payload. Returns its kind, and the rest of that.
    fn put_numbers(&self, out: &mut Vec<u8>) -> (u16, &'a [u8]) {
        let mut put = |numbers: &[u32]| numbers.iter().for_each(|&number| out.put_u32_le(number));
        match *self {
            Self::Symbol { name } => (1, name),
            Self::Compiled { ref function, name, since } => {
                put_range(out, function);
                out.extend(since.into_iter().flat_map(u64::to_le_bytes));
                (if since.is_some() { 14 } else { 2 }, name)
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
            Self::Scopes(scopes) => (11, scopes.as_flattened().as_flattened()),
            Self::Source { file, line, text } => {
                put(&[file, line]);
                (12, text)
            }
            Self::Code { address, machine, skipped, bytes } => {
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
pub fn parse(body: &[u8]) -> Option<(Subject<'_>, impl Iterator<Item = (Range<u64>, Fact<'_>)>)> {
    let mut cursor = Cursor::new(body);
    let subject = Subject::parse(&mut cursor)?;
    let items = std::iter::from_fn(move || {
        let (range, kind, len) = (take_range(&mut cursor)?, cursor.u16()?, cursor.u16()?);
        Some(Fact::parse(kind, cursor.bytes(len.into())?).map(|fact| (range, fact)))
    });
    Some((subject, items.flatten()))
}

/// Items of one binary that are yet to be written.
#[derive(Default)]
pub struct Items {
    /// Each fits into a note, beside any subject.
    batches: Vec<Vec<u8>>,
}

impl Items {
    pub fn add(&mut self, range: Range<u64>, fact: &Fact) {
        const ROOM: usize = MAX_TEXT_BYTES - SUBJECT_HEAD_BYTES - MAX_PATH_BYTES;
        let mut payload = Vec::new();
        let (kind, rest) = fact.put_numbers(&mut payload);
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

    /// Writes them as notes, and is then empty. `subject` is encoded.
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
    fn every_fact_comes_back_across_notes_and_a_long_name_loses_its_end() {
        let (long, path) = (vec![b'x'; 100_000], vec![b'/'; MAX_PATH_BYTES]);
        let build_id = BuildId::new(&[1, 2, 3]);
        let subject = Subject { kind: 2, numbers: [3, 4, 5], build_id, path: &path };
        let facts = |name| {
            [
                Fact::Symbol { name },
                Fact::Compiled { function: 1..9, name, since: None },
                Fact::Compiled { function: 1..9, name, since: Some(7) },
                Fact::NamelessFunction,
                Fact::Nameless,
                Fact::EntryPoint,
                Fact::AfterNoCall,
                Fact::DebugInfo,
                Fact::Archived,
                Fact::Text { number: 7, text: b"a.c" },
                Fact::Line { file: 7, line: 12 },
                Fact::Scopes(&[[[1; 4], [2; 4], [3; 4]]]),
                Fact::Source { file: 7, line: 12, text: name },
                Fact::Code { address: 1 << 40, machine: 62, skipped: 5, bytes: b"\xc3" },
            ]
        };
        let (mut items, mut out) = (Items::default(), BytesMut::new());
        facts(&long[..]).iter().for_each(|fact| items.add(2..5, fact));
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
