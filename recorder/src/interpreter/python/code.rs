//! Decodes a copy of a Python code object: its function name, its file name and its line table.

use std::sync::Arc;

use recorder_common::interpreter::MAX_TABLE_BYTES;

use crate::format::interpreted::Code;
use crate::interpreter::frames::CodeParts;

#[derive(Debug)]
struct CodeObject {
    fingerprint: u64,
    name: Option<String>,
    file: Option<String>,
    first_line: u32,
    line_table: Vec<u8>,
    /// The second number of the version, which decides the table's format.
    minor: u32,
}

/// Python stores all of a string's code points in 1, 2 or
/// 4 bytes each, whichever is the smallest width that fits.
fn decode_text(text: &[u8], width: u16) -> Option<String> {
    let character = |unit: &[u8]| {
        let point = unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
        char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    matches!(width, 1 | 2 | 4).then(|| text.chunks(width.into()).map(character).collect())
}

pub fn decode(bytes: &[u8]) -> Option<Arc<dyn Code>> {
    let CodeParts { header, name, file, tables: [lines, _] } = CodeParts::of(bytes)?;
    Some(Arc::new(CodeObject {
        fingerprint: header.fingerprint,
        name: decode_text(name, header.name.width),
        file: decode_text(file, header.file.width),
        first_line: header.first_line,
        line_table: lines.into(),
        minor: header.format,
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

    fn line_at(&self, instruction: u64) -> Option<u32> {
        // A frame that has yet to start points just before its instructions.
        let Ok(instruction) = u32::try_from(instruction) else { return Some(self.first_line) };
        match self.minor {
            9 => self.line_in_3_9(instruction),
            10 => self.line_in_3_10(instruction.saturating_mul(2)),
            _ => self.line_since_3_11(instruction / 2),
        }
    }
}

impl CodeObject {
    /// Each pair of bytes moves the offset on, and gives the change of line that applies from there.
    fn line_in_3_9(&self, offset: u32) -> Option<u32> {
        let (mut start, mut line) = (0, self.first_line);
        for &[bytes, change] in self.line_table.as_chunks().0 {
            start += u32::from(bytes);
            if start > offset {
                return Some(line);
            }
            line = line.wrapping_add_signed((change as i8).into());
        }
        (self.line_table.len() < MAX_TABLE_BYTES).then_some(line)
    }

    /// Each pair of bytes is the length of a range, and its change of line. -128 means no line.
    fn line_in_3_10(&self, offset: u32) -> Option<u32> {
        let (mut end, mut line) = (0, self.first_line);
        for &[bytes, change] in self.line_table.as_chunks().0 {
            let change = Some(change as i8).filter(|&it| it != i8::MIN);
            (end, line) =
                (end + u32::from(bytes), line.wrapping_add_signed(change.unwrap_or(0).into()));
            if end > offset {
                return change.map(|_| line);
            }
        }
        None
    }

    /// Only the first byte of an entry has its top bit set. That byte gives the entry's form, and how
    /// many 2-byte code units the entry covers.
    fn line_since_3_11(&self, mut units: u32) -> Option<u32> {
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
        let code = CodeObject {
            fingerprint: 1,
            name: None,
            file: None,
            first_line: 5,
            line_table,
            minor: 11,
        };
        let lines = [-1, 0, 1, 2, 3, 4, 5, 6, 7].map(|unit: i64| code.line_at((2 * unit) as u64));
        assert_eq!(lines.map(|line| line.unwrap_or(0)), [5, 5, 7, 7, 0, 107, 104, 104, 0]);
    }

    #[test]
    fn a_text_of_any_width_is_read() {
        let text = decode_text;
        assert_eq!(text(b"caf\xe9", 1).unwrap(), "café");
        assert_eq!(text(b"\xbb\x03\x00\xd8", 2).unwrap(), "λ\u{fffd}");
        assert_eq!(text(b"\x0d\xf4\x01\x00", 4).unwrap(), "🐍");
        assert_eq!([text(b"abc", 0), text(b"abc", 3)], [None, None]);
    }
}
