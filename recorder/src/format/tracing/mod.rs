//! Tracepoints: the layout of their raw data, and the section of a recording that describes it.

mod conversion;
mod expression;
mod print;
mod section;

use expression::{Integer, integer_type};
pub use print::{KernelLookup, TracePrinter};
pub use section::{Preamble, decode_section, decode_strings, encode_section};

use super::cursor::until_nul;

/// A longer format file is truncated. No real one comes near this size.
pub const MAX_FORMAT_BYTES: usize = 1 << 20;

/// A tracepoint, as its `format` file in tracefs describes it.
#[derive(Clone, Debug)]
pub struct Tracepoint {
    pub system: String,
    pub name: String,
    /// The `config` of its events.
    pub id: u64,
    pub fields: Vec<TraceField>,
    /// The text of the `format` file.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Inline,
    /// `__data_loc`: the field holds the length of its data, and its offset from the start of the
    /// raw data.
    Located,
    /// `__rel_loc`: as `Located`, but the offset is from the end of the field.
    Relative,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceField {
    pub name: String,
    /// The C type.
    pub declared: String,
    pub size: usize,
    pub signed: bool,
    pub offset: usize,
    pub storage: Storage,
    is_array: bool,
    big_endian: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldValue<'a> {
    Number(i128),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
}

impl Tracepoint {
    pub fn parse(system: &str, text: &[u8], big_endian: bool) -> Option<Self> {
        let text =
            String::from_utf8_lossy(text.get(..MAX_FORMAT_BYTES).unwrap_or(text)).into_owned();
        let after = |label| text.lines().find_map(|line| line.strip_prefix(label)).map(str::trim);
        let name = after("name:")?.into();
        let id = after("ID:")?.parse().ok()?;
        let fields = text.lines().filter_map(|line| TraceField::parse(line, big_endian)).collect();
        Some(Self { system: system.into(), name, id, fields, text })
    }

    /// The fields that are the tracepoint's own.
    pub fn arguments(&self) -> impl Iterator<Item = &TraceField> {
        let is_own =
            |it: &&TraceField| !it.name.starts_with("common_") && it.name != "__syscall_nr";
        self.fields.iter().filter(is_own)
    }

    pub fn field(&self, name: &str) -> Option<&TraceField> {
        let find =
            |matches: &dyn Fn(&str) -> bool| self.fields.iter().find(|field| matches(&field.name));
        find(&|known| known == name).or_else(|| find(&|known| known.eq_ignore_ascii_case(name)))
    }
}

/// Whether the event of this name counts nanoseconds instead of hits.
pub fn counts_time(event_name: &str) -> bool {
    event_name.starts_with("sched:sched_stat_")
}

impl TraceField {
    /// `field:char comm[16]; offset:8; size:16; signed:0;`
    fn parse(line: &str, big_endian: bool) -> Option<Self> {
        let part = |label| line.split(';').find_map(|part| part.trim().strip_prefix(label));
        let declaration = part("field:")?.trim();
        let scalar =
            if declaration.ends_with(']') { declaration.rsplit_once('[')?.0 } else { declaration };
        let (declared, name) = scalar.split_at(scalar.rfind([' ', '*'])? + 1);
        let storage = match declared.split(' ').next() {
            Some("__data_loc") => Storage::Located,
            Some("__rel_loc") => Storage::Relative,
            _ => Storage::Inline,
        };
        Some(Self {
            name: name.into(),
            declared: declared.trim().into(),
            size: part("size:")?.parse::<u16>().ok()?.into(),
            signed: part("signed:") == Some("1"),
            offset: part("offset:")?.parse::<u16>().ok()?.into(),
            storage,
            is_array: storage != Storage::Inline || scalar != declaration,
            big_endian,
        })
    }

    pub fn is_text(&self) -> bool {
        self.is_array
            && self.declared.contains("char")
            && !self.declared.contains('*')
            && !self.declared.contains("unsigned")
    }

    pub fn is_number(&self) -> bool {
        !self.is_array && matches!(self.size, 1 | 2 | 4 | 8)
    }

    pub fn is_pointer(&self) -> bool {
        self.declared.contains('*')
    }

    /// `None` if the raw data is too short.
    pub fn value<'a>(&self, raw: &'a [u8]) -> Option<FieldValue<'a>> {
        let bytes = self.bytes(raw)?;
        Some(if self.is_number() {
            let bits = self.integer(bytes).bits;
            FieldValue::Number(if self.signed { (bits as i64).into() } else { bits.into() })
        } else if self.is_text() {
            FieldValue::Text(until_nul(bytes))
        } else {
            FieldValue::Bytes(bytes)
        })
    }

    /// The elements of an array, from its bytes. If their type is unknown, each byte is an element.
    pub fn elements<'a>(&'a self, bytes: &'a [u8]) -> impl Iterator<Item = Integer> + 'a {
        let size = integer_type(self.declared.trim_end_matches("[]")).map_or(1, |known| known.0);
        bytes.chunks_exact(size).map(|element| self.integer(element))
    }

    fn bytes<'a>(&self, raw: &'a [u8]) -> Option<&'a [u8]> {
        let end = self.offset + self.size;
        let inline = raw.get(self.offset..if self.size == 0 { raw.len() } else { end })?;
        if self.storage == Storage::Inline {
            return Some(inline);
        }
        let location = self.word(inline);
        let base = if self.storage == Storage::Relative { end } else { 0 };
        let start = base + (location & 0xffff) as usize;
        raw.get(start..start + (location >> 16 & 0xffff) as usize)
    }

    fn word(&self, bytes: &[u8]) -> u64 {
        let push = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
        if self.big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rev().fold(0, push) }
    }

    fn integer(&self, bytes: &[u8]) -> Integer {
        Integer::signed(self.word(bytes)).cast(bytes.len(), !self.signed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_of_each_kind_survive_the_section() {
        let text = "name: demo\nID: 7\nformat:\n\
            \tfield:int delta;\toffset:0;\tsize:4;\tsigned:1;\n\
            \tfield:char comm[4];\toffset:4;\tsize:4;\tsigned:0;\n\
            \tfield:__data_loc char[] path;\toffset:8;\tsize:4;\tsigned:0;\n\
            \tfield:const char * name;\toffset:8;\tsize:8;\tsigned:0;\n";
        let written = Tracepoint::parse("sys", text.as_bytes(), false).unwrap();
        let read = decode_section(&encode_section(&Preamble::default(), &[&written])).remove(0);
        let raw = b"\xfe\xff\xff\xffab\0\0\x0c\0\x03\0/x\0\0";
        let value = |name| read.field(name).unwrap().value(raw).unwrap();
        assert_eq!((read.system.as_str(), read.id), ("sys", 7));
        assert_eq!(
            [value("Delta"), value("comm"), value("path")],
            [FieldValue::Number(-2), FieldValue::Text(b"ab"), FieldValue::Text(b"/x")]
        );
        assert!(read.field("name").unwrap().is_number());
        assert_eq!(read.field("path").unwrap().value(&raw[..13]), None);
    }
}
