//! The TRACING_DATA feature: copies of tracefs files, each preceded by its size.

use bytes::BufMut;
use foldhash::HashMap;

use super::Tracepoint;
use crate::format::cursor::{Cursor, until_nul};

const MAGIC: &[u8] = b"\x17\x08\x44tracing";

/// The tracefs files that describe ftrace's ring buffer, which perf requires, and the kernel's
/// constant strings.
#[derive(Default)]
pub struct Preamble {
    pub page_bytes: u32,
    pub header_page: Vec<u8>,
    pub header_event: Vec<u8>,
    pub printk_formats: Vec<u8>,
}

pub fn encode_section(preamble: &Preamble, tracepoints: &[&Tracepoint]) -> Vec<u8> {
    let put_file = |out: &mut Vec<u8>, bytes: &[u8]| {
        out.put_u64_le(bytes.len() as u64);
        out.put_slice(bytes);
    };
    // The version, then little-endian with 8-byte longs.
    let mut out = [MAGIC, b"0.6\0", &[0, 8], &preamble.page_bytes.to_le_bytes()].concat();
    for (name, bytes) in
        [("header_page\0", &preamble.header_page), ("header_event\0", &preamble.header_event)]
    {
        out.put_slice(name.as_bytes());
        put_file(&mut out, bytes);
    }
    let mut tracepoints = tracepoints.to_vec();
    tracepoints.sort_by_key(|tracepoint| (&tracepoint.system, tracepoint.id));
    tracepoints.dedup_by_key(|tracepoint| tracepoint.id);
    let systems = tracepoints.chunk_by(|a, b| a.system == b.system);
    // None of ftrace's own events.
    out.put_u32_le(0);
    out.put_u32_le(systems.clone().count() as u32);
    for system in systems {
        out.put_slice(system[0].system.as_bytes());
        out.put_u8(0);
        out.put_u32_le(system.len() as u32);
        for tracepoint in system {
            put_file(&mut out, tracepoint.text.as_bytes());
        }
    }
    // No kallsyms, the constant strings, and no saved command names.
    out.put_u32_le(0);
    out.put_u32_le(preamble.printk_formats.len() as u32);
    out.put_slice(&preamble.printk_formats);
    put_file(&mut out, &[]);
    out
}

/// The tracepoints of a section. If it is damaged, only the ones before the damage are returned.
pub fn decode_section(section: &[u8]) -> Vec<Tracepoint> {
    let mut tracepoints = Vec::new();
    decode(section, &mut tracepoints);
    tracepoints
}

/// The kernel's constant strings by address, from lines such as `0xffffffff81000000 : "text"`.
pub fn decode_strings(section: &[u8]) -> Option<HashMap<u64, Vec<u8>>> {
    let mut cursor = decode(section, &mut Vec::new())?;
    let mut short_file = || cursor.u32().and_then(|len| cursor.bytes(len.into()));
    let (_kallsyms, strings) = (short_file()?, short_file()?);
    let entry = |line: &str| {
        let (address, quoted) = line.strip_prefix("0x")?.split_once(" : \"")?;
        let text = quoted.strip_suffix('"')?.trim_end_matches("\\n");
        Some((u64::from_str_radix(address, 16).ok()?, text.into()))
    };
    Some(String::from_utf8_lossy(strings).lines().filter_map(entry).collect())
}

fn text<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let text = until_nul(cursor.rest());
    cursor.bytes(text.len() as u64 + 1).map(|_| text)
}

fn file<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let len = cursor.u64()?;
    cursor.bytes(len)
}

/// Adds the section's formats to `tracepoints`, and returns a cursor at the data that follows them.
fn decode<'a>(section: &'a [u8], tracepoints: &mut Vec<Tracepoint>) -> Option<Cursor<'a>> {
    let mut cursor = Cursor::new(section.strip_prefix(MAGIC)?);
    text(&mut cursor)?;
    let [big_endian, ..] = cursor.array::<6>()?;
    let mut cursor = Cursor::with_order(cursor.rest(), big_endian != 0);
    for _header in 0..2 {
        text(&mut cursor)?;
        file(&mut cursor)?;
    }
    let mut read_system = |cursor: &mut Cursor, system: &str| {
        for _ in 0..cursor.u32()? {
            tracepoints.extend(Tracepoint::parse(system, file(cursor)?, big_endian != 0));
        }
        Some(())
    };
    read_system(&mut cursor, "ftrace")?;
    for _ in 0..cursor.u32()? {
        let system = text(&mut cursor).filter(|name| name.len() <= 255)?;
        read_system(&mut cursor, &String::from_utf8_lossy(system))?;
    }
    Some(cursor)
}
