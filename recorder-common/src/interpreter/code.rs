//! Copies a code object's name, file and tables out of a process.

use core::hint::black_box;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::Memory;

/// The bytes of room for each part. A longer name or path loses its start, and a longer table its end.
const NAME_ROOM: usize = 512;
const FILE_ROOM: usize = 1024;
const TABLE_ROOMS: [usize; 2] = [8192, 1024];

/// A first table of this size may have lost its end.
pub const MAX_TABLE_BYTES: usize = TABLE_ROOMS[0] - 4;

/// Where a string's characters are. `width` is the bytes of each, or 0 if they cannot be read.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct Text {
    pub end: u64,
    pub bytes: u64,
    pub width: u64,
}

impl Text {
    pub const UNREADABLE: Self = Self { end: 0, bytes: 0, width: 0 };
    pub const EMPTY: Self = Self::of_bytes(0, 0);

    #[inline(always)]
    pub const fn of_bytes(start: u64, bytes: u64) -> Self {
        Self { end: start.wrapping_add(bytes), bytes, width: 1 }
    }
}

#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct Table {
    pub start: u64,
    pub bytes: u64,
}

impl Table {
    pub const EMPTY: Self = Self { start: 0, bytes: 0 };
}

/// Where the parts of a code object are. Each runtime decides what `format` and the tables mean.
#[derive(FromZeros)]
#[repr(C)]
pub struct CodeSource {
    pub fingerprint: u64,
    pub first_line: u32,
    pub format: u32,
    pub name: Text,
    pub file: Text,
    pub tables: [Table; 2],
}

/// The size in bytes of a string, and of each character. `width` is 0 if the string was unreadable.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TextSize {
    pub bytes: u16,
    pub width: u16,
}

/// A code object. Its name, its file and its tables follow.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CodeHeader {
    pub fingerprint: u64,
    pub first_line: u32,
    pub format: u32,
    pub name: TextSize,
    pub file: TextSize,
    pub table_bytes: [u32; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CodeWithTexts {
    pub code: CodeHeader,
    pub texts: [u8; NAME_ROOM + FILE_ROOM + TABLE_ROOMS[0] + TABLE_ROOMS[1]],
}

/// Limits `bytes` to `room - 4`, in a way that shows the verifier the bound. `room` is a power of
/// two.
#[inline(always)]
pub fn clamp_to_room(bytes: u64, room: usize) -> usize {
    black_box(bytes.min(room as u64 - 4)) as usize % room
}

impl CodeSource {
    /// Returns the size in bytes of what it has written.
    #[inline(always)]
    pub fn copy(&self, memory: &impl Memory, out: &mut CodeWithTexts) -> usize {
        let CodeWithTexts { code, texts } = out;
        (code.fingerprint, code.first_line) = (self.fingerprint, self.first_line);
        code.format = self.format;
        let mut copy_text = |text: &Text, at: usize, room: usize| {
            let bytes = clamp_to_room(text.bytes, room);
            let is_read =
                memory.read(text.end.wrapping_sub(bytes as u64), &mut texts[at..][..bytes]);
            TextSize { bytes: bytes as u16, width: if is_read { text.width as u16 } else { 0 } }
        };
        code.name = copy_text(&self.name, 0, NAME_ROOM);
        let after_name = clamp_to_room(code.name.bytes.into(), NAME_ROOM);
        code.file = copy_text(&self.file, after_name, FILE_ROOM);
        let mut copy_table = |table: &Table, at: usize, room: usize| {
            let bytes = clamp_to_room(table.bytes, room);
            if memory.read(table.start, &mut texts[at..][..bytes]) { bytes as u32 } else { 0 }
        };
        code.table_bytes[0] = copy_table(&self.tables[0], code.text_bytes(), TABLE_ROOMS[0]);
        let at = code.text_bytes() + clamp_to_room(code.table_bytes[0].into(), TABLE_ROOMS[0]);
        code.table_bytes[1] = copy_table(&self.tables[1], at, TABLE_ROOMS[1]);
        size_of::<CodeHeader>() + at + code.table_bytes[1] as usize
    }
}

impl CodeHeader {
    #[inline(always)]
    fn text_bytes(&self) -> usize {
        clamp_to_room(self.name.bytes.into(), NAME_ROOM)
            + clamp_to_room(self.file.bytes.into(), FILE_ROOM)
    }
}
