//! Decodes a copy of a Python code object: its function name, its file name and its line table.

use std::sync::Arc;

use recorder_common::interpreter::{CodeHeader, TextSize};
use zerocopy::FromBytes;

use crate::format::interpreted::Code;

#[derive(Debug)]
struct CodeObject {
    fingerprint: u64,
    name: Option<String>,
    file: Option<String>,
    first_line: u32,
    line_table: Vec<u8>,
}

/// Takes a string off the front of `bytes`. Python stores all of a string's code points in 1, 2 or
/// 4 bytes each, whichever is the smallest width that fits.
fn take_text(bytes: &mut &[u8], size: TextSize) -> Option<String> {
    let text = bytes.split_off(..size.bytes.into())?;
    let character = |unit: &[u8]| {
        let point = unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
        char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    matches!(size.width, 1 | 2 | 4).then(|| text.chunks(size.width.into()).map(character).collect())
}

pub fn decode(bytes: &[u8]) -> Option<Arc<dyn Code>> {
    let (head, mut rest) = CodeHeader::read_from_prefix(bytes).ok()?;
    Some(Arc::new(CodeObject {
        fingerprint: head.fingerprint,
        name: take_text(&mut rest, head.name),
        file: take_text(&mut rest, head.file),
        first_line: head.first_line,
        line_table: rest.get(..head.lines_bytes as usize)?.into(),
    }))
}

impl Code for CodeObject {
    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    /// From 3.13 on, the interpreter puts a frame of its own under each call of `__init__`.
    fn is_hidden(&self) -> bool {
        self.name == self.file && self.name.as_deref() == Some("__init__")
    }

    /// In the line table, only the first byte of an entry has its top bit set. That byte gives the
    /// entry's form, and how many 2-byte code units the entry covers.
    fn line_at(&self, offset: u64) -> Option<u32> {
        // A frame that has yet to start points just before its instructions.
        let Ok(mut units) = u32::try_from(offset / 2) else { return Some(self.first_line) };
        let mut line = self.first_line;
        for entry in self.line_table.chunk_by(|_, next| next & 0x80 == 0) {
            let (form, covered) = (entry[0] >> 3 & 15, u32::from(entry[0] & 7) + 1);
            line = line.wrapping_add_signed(match form {
                11 | 12 => i32::from(form) - 10,
                13 | 14 => signed_number(&entry[1..]),
                _ => 0,
            });
            if units < covered {
                return (form != 15).then_some(line);
            }
            units -= covered;
        }
        None
    }
}

/// Decodes the line table's signed varint. Each byte has six bits of the value, lowest first, and
/// 0x40 is set if another byte follows. The value's lowest bit is the sign.
fn signed_number(bytes: &[u8]) -> i32 {
    let len = bytes.iter().position(|byte| byte & 0x40 == 0).map_or(0, |last| last + 1);
    let number = bytes[..len].iter().rev().fold(0u32, |all, &byte| all << 6 | u32::from(byte & 63));
    if number & 1 == 0 { (number >> 1) as i32 } else { -((number >> 1) as i32) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_entry_gives_its_line() {
        let entries: [&[u8]; 6] = [
            &[0x80, 0x11],
            &[0x80 | 12 << 3 | 1, 4, 9],
            &[0x80 | 15 << 3],
            &[0x80 | 14 << 3, 0x48, 3, 0, 1, 1],
            &[0x80 | 13 << 3, 7],
            &[0x80 | 10 << 3, 0, 0],
        ];
        let line_table = entries.concat();
        let code = CodeObject { fingerprint: 1, name: None, file: None, first_line: 5, line_table };
        let lines = [-1, 0, 1, 2, 3, 4, 5, 6, 7].map(|unit: i64| code.line_at((2 * unit) as u64));
        assert_eq!(lines.map(|line| line.unwrap_or(0)), [5, 5, 7, 7, 0, 107, 104, 104, 0]);
    }

    #[test]
    fn a_text_of_any_width_is_read() {
        let text = |mut bytes: &[u8], width| {
            let size = TextSize { bytes: bytes.len() as u16, width };
            take_text(&mut bytes, size)
        };
        assert_eq!(text(b"caf\xe9", 1).unwrap(), "café");
        assert_eq!(text(b"\xbb\x03\x00\xd8", 2).unwrap(), "λ\u{fffd}");
        assert_eq!(text(b"\x0d\xf4\x01\x00", 4).unwrap(), "🐍");
        assert_eq!([text(b"abc", 0), text(b"abc", 3)], [None, None]);
    }
}
