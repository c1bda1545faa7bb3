//! Parses and applies the `%` conversions of a format string, as the kernel's printf defines them.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::expression::Integer;

/// A limit on padding. No real format pads this far.
const MAX_WIDTH: usize = 256;

#[derive(Debug)]
pub enum Piece {
    Literal(String),
    Conversion(Conversion),
}

/// A conversion's width or precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Count {
    #[default]
    Absent,
    Fixed(usize),
    /// `*`: the next argument gives the number.
    Argument,
}

#[derive(Clone, Debug, Default)]
pub struct Conversion {
    flags: String,
    pub width: Count,
    pub precision: Count,
    /// The size of an integer argument.
    bytes: usize,
    pub letter: char,
    /// What follows `%p`, such as `S` or `I4`.
    pub extension: String,
}

/// Removes and returns the longest prefix of `rest` whose characters all satisfy `belongs`.
fn take<'a>(rest: &mut &'a str, belongs: impl Fn(char) -> bool) -> &'a str {
    let taken;
    (taken, *rest) = rest.split_at(rest.find(|c| !belongs(c)).unwrap_or(rest.len()));
    taken
}

fn count(rest: &mut &str) -> Count {
    if let Some(after) = rest.strip_prefix('*') {
        *rest = after;
        return Count::Argument;
    }
    take(rest, |c| c.is_ascii_digit()).parse().map_or(Count::Absent, Count::Fixed)
}

pub fn parse(mut rest: &str) -> Option<Vec<Piece>> {
    let mut pieces = Vec::new();
    loop {
        pieces.push(Piece::Literal(take(&mut rest, |c| c != '%').into()));
        let Some(after) = rest.strip_prefix('%') else { return Some(pieces) };
        rest = after;
        let flags = take(&mut rest, |c| "-+ #0".contains(c)).into();
        let width = count(&mut rest);
        let precision = match take(&mut rest, |c| c == '.') {
            "" => Count::Absent,
            _ => count(&mut rest),
        };
        let bytes = match take(&mut rest, |c| "hlLzZtj".contains(c)) {
            "hh" => 1,
            "h" => 2,
            "" => 4,
            _ => 8,
        };
        let letter = rest.chars().next().filter(|c| "%diuxXocsp".contains(*c))?;
        rest = &rest[1..];
        let extension = take(&mut rest, |c| letter == 'p' && c.is_ascii_alphanumeric()).into();
        pieces.push(match letter {
            '%' => Piece::Literal("%".into()),
            _ => {
                Piece::Conversion(Conversion { flags, width, precision, bytes, letter, extension })
            }
        });
    }
}

impl Conversion {
    pub fn pad(&self, out: &mut Vec<u8>, text: &[u8], width: usize) {
        let padding = std::iter::repeat_n(&b' ', width.min(MAX_WIDTH).saturating_sub(text.len()));
        if self.flags.contains('-') {
            out.extend(text.iter().chain(padding));
        } else {
            out.extend(padding.chain(text));
        }
    }

    pub fn integer(&self, value: Integer, width: usize, precision: Option<usize>) -> String {
        let has = |flag| self.flags.contains(flag);
        let bits = value.cast(self.bytes, !matches!(self.letter, 'd' | 'i')).bits;
        let marked = |prefix| if has('#') && bits != 0 { prefix } else { "" };
        let (prefix, digits) = match self.letter {
            'x' => (marked("0x"), format!("{bits:x}")),
            'X' => (marked("0X"), format!("{bits:X}")),
            'o' => (marked("0"), format!("{bits:o}")),
            'u' => ("", bits.to_string()),
            _ if (bits as i64) < 0 => ("-", bits.wrapping_neg().to_string()),
            _ if has('+') => ("+", bits.to_string()),
            _ => (if has(' ') { " " } else { "" }, bits.to_string()),
        };
        let filled = if has('0') && !has('-') { width.saturating_sub(prefix.len()) } else { 0 };
        format!("{prefix}{digits:0>0$}", precision.unwrap_or(filled).min(MAX_WIDTH))
    }

    /// The `%p` extensions that print what is pointed at: network addresses and UUIDs.
    pub fn pointee(&self, bytes: &[u8], big_endian: bool) -> Option<String> {
        let v4 = |at: usize| Some(Ipv4Addr::from(*bytes.get(at..)?.first_chunk::<4>()?));
        let v6 = |at: usize| Some(Ipv6Addr::from(*bytes.get(at..)?.first_chunk::<16>()?));
        match self.extension.as_str() {
            "I4" => Some(v4(0)?.to_string()),
            "I6c" => Some(v6(0)?.to_string()),
            "I6" => Some(v6(0)?.segments().map(|part| format!("{part:04x}")).join(":")),
            "M" => Some(hex(bytes.get(..6)?, ":")),
            "U" | "Ub" => {
                let groups = [0..4, 4..6, 6..8, 8..10, 10..16];
                let uuid = bytes.get(..16)?;
                Some(groups.map(|group| hex(&uuid[group], "")).join("-"))
            }
            "ISpc" => {
                const INET: u8 = 2;
                const INET6: u8 = 10;
                let head = bytes.first_chunk::<4>()?;
                let port = u16::from_be_bytes([head[2], head[3]]);
                match head[usize::from(big_endian)] {
                    INET => Some(format!("{}:{port}", v4(4)?)),
                    INET6 => Some(format!("[{}]:{port}", v6(8)?)),
                    _ => None,
                }
            }
            _ => None,
        }
    }
}

pub fn hex(bytes: &[u8], separator: &str) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(separator)
}
