//! Parses symbol tables that are text: kallsyms, and the lines and hexadecimal numbers that JIT
//! maps consist of too.

use std::io::Read;
use std::sync::Arc;

use foldhash::HashMap;

use super::table::{Entry, SymbolTable};

pub const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_LINE_BYTES: u64 = 64 << 10;

/// Visits each line of a file, including any text after the last newline. A line that is too long
/// loses its start. Returns the offset at which that final, unterminated text starts.
pub fn for_each_line(file: impl Read, mut visit: impl FnMut(&[u8]) -> Option<()>) -> u64 {
    let mut file = file.take(MAX_FILE_BYTES);
    let mut buffer = Vec::new();
    while (&mut file).take(MAX_LINE_BYTES).read_to_end(&mut buffer).is_ok_and(|len| len > 0) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &buffer) {
            visit(buffer[start..end].trim_ascii());
            start = end + 1;
        }
        let is_too_long = buffer.len() - start > MAX_LINE_BYTES as usize;
        let consumed = if is_too_long { buffer.len() } else { start };
        buffer.drain(..consumed);
    }
    visit(buffer.trim_ascii());
    MAX_FILE_BYTES - file.limit() - buffer.len() as u64
}

/// The value of each hexadecimal digit. A table, since branches on digits cannot be predicted.
const DIGITS: [u8; 256] = {
    let mut table = [u8::MAX; 256];
    let mut value = 0;
    while value < 16 {
        let digit = b"0123456789abcdef"[value as usize];
        table[digit as usize] = value;
        table[digit.to_ascii_uppercase() as usize] = value;
        value += 1;
    }
    table
};

/// Parses a hexadecimal number that is followed by whitespace. Also returns the text after that.
pub fn take_hex(text: &[u8]) -> Option<(u64, &[u8])> {
    let ([b'0', b'x' | b'X', digits @ ..] | digits) = text;
    let mut rest = digits;
    let mut value = 0u64;
    while let digit @ 0..16 = DIGITS[usize::from(*rest.first()?)] {
        rest = &rest[1..];
        value = value << 4 | u64::from(digit);
    }
    rest[0].is_ascii_whitespace().then(|| (value, rest.trim_ascii_start()))
}

#[derive(Default)]
pub struct Kallsyms {
    pub kernel: Arc<SymbolTable>,
    /// Each module's symbols, by its name in brackets.
    pub modules: HashMap<Vec<u8>, Arc<SymbolTable>>,
    /// The addresses of `_text` and `_stext`, which recordings use to say where the kernel was
    /// loaded.
    pub anchors: HashMap<Vec<u8>, u64>,
}

impl Kallsyms {
    /// Lines are `ADDRESS TYPE NAME [MODULE]`.
    pub fn parse(file: impl Read) -> Self {
        type Pending = (SymbolTable, Vec<Entry>);
        let mut kernel = Pending::default();
        let mut modules = HashMap::<Vec<u8>, Pending>::default();
        let mut anchors = HashMap::default();
        for_each_line(file, |line| {
            let (address, [kind, b' ', rest @ ..]) = take_hex(line).filter(|found| found.0 != 0)?
            else {
                return None;
            };
            let (name, module) =
                rest.split_at(memchr::memchr2(b'\t', b' ', rest).unwrap_or(rest.len()));
            if matches!(name, b"_text" | b"_stext") {
                anchors.insert(name.to_vec(), address);
            }
            if b"TWDB".contains(&kind.to_ascii_uppercase()) && !name.starts_with(b"$") {
                let (table, entries) = if module.is_empty() {
                    &mut kernel
                } else {
                    modules.entry(module.trim_ascii().into()).or_default()
                };
                // Many kernels have a symbol such as `__pfx_read` before each function, so the
                // function can share the end of that name.
                let shared = entries
                    .last()
                    .and_then(|last| table.entry_named_as_end_of(last, address, name));
                entries.push(shared.unwrap_or_else(|| table.entry_named(address, 0, name)));
            }
            Some(())
        });
        let finish = |(mut table, entries): Pending| {
            table.extend(entries);
            Arc::new(table)
        };
        Self {
            kernel: finish(kernel),
            modules: modules.into_iter().map(|(name, pending)| (name, finish(pending))).collect(),
            anchors,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_at(table: &SymbolTable, address: u64) -> Option<&[u8]> {
        table.find(address).map(|index| table.raw_name(&table.entries()[index]))
    }

    #[test]
    fn kallsyms_keeps_modules_apart() {
        let text = "1000 T _text\n1000 T startup\n1040 r constant\n1080 t helper\r\n9000 t probe\t[ext4]\n0000 T hidden\n";
        let parsed = Kallsyms::parse(text.as_bytes());
        assert_eq!(name_at(&parsed.kernel, 0x1050), Some(&b"startup"[..]));
        assert_eq!(name_at(&parsed.kernel, 0x1080), Some(&b"helper"[..]));
        assert_eq!(name_at(&parsed.kernel, 0x9000), None);
        assert_eq!(name_at(&parsed.modules[&b"[ext4]"[..]], 0x9001), Some(&b"probe"[..]));
    }
}
