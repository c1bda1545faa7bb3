//! Writes small ELF files, for any architecture and with any symbol names.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use recorder_tests::sandbox::Sandbox;

use super::builder::{Bytes, PID, Recording};

pub const X86_64: u64 = 62;
pub const AARCH64: u64 = 183;

const MAPPED_AT: u64 = 0x5000_0000;
const LINKED_AT: u64 = 0x40_0000;
const CODE_OFFSET: u64 = 120;

/// Writes the file `program`, maps it, and returns the address of each function.
pub fn map_program(
    sandbox: &Sandbox,
    recording: &mut Recording,
    machine: u64,
    functions: &[(&[u8], &[u8])],
) -> Vec<u64> {
    let mut names = b"\0.text\0.symtab\0.strtab\0".to_vec();
    let (mut code, mut symbols) = (Vec::new(), Bytes::default().words(&[0; 3]));
    let mut addresses = Vec::new();
    for (name, body) in functions {
        let offset = CODE_OFFSET + code.len() as u64;
        // A global function in section 1.
        symbols = symbols.number(4, names.len() as u64).number(2, 0x12).number(2, 1);
        symbols = symbols.words(&[LINKED_AT + offset, body.len() as u64]);
        names.extend([name, &b"\0"[..]].concat());
        code.extend_from_slice(body);
        addresses.push(MAPPED_AT + offset);
    }
    code.resize(code.len().next_multiple_of(8), 0);
    names.resize(names.len().next_multiple_of(8), 0);
    let [code_len, symbols_len, names_len] =
        [&code, &symbols.bytes, &names].map(|part| part.len() as u64);
    let symbols_at = CODE_OFFSET + code_len;
    let names_at = symbols_at + symbols_len;

    let header = Bytes::default().raw(b"\x7fELF\x02\x01\x01\0").words(&[0]);
    let header = header.number(2, 2).number(2, machine).number(4, 1);
    let header = header.words(&[0, 64, names_at + names_len]).number(4, 0);
    let header = [64, 56, 1, 64, 4, 3].iter().fold(header, |bytes, &size| bytes.number(2, size));
    let segment = header.pair(1, 5).words(&[0, LINKED_AT, LINKED_AT, symbols_at, symbols_at, 4096]);
    let file = segment.raw(&code).raw(&symbols.bytes).raw(&names).words(&[0; 8]);
    let file = file.pair(1, 1).words(&[6, LINKED_AT + CODE_OFFSET, CODE_OFFSET, code_len, 0, 4, 0]);
    let file = file.pair(7, 2).words(&[0, 0, symbols_at, symbols_len]).pair(3, 1).words(&[8, 24]);
    let file = file.pair(15, 3).words(&[0, 0, names_at, names_len, 0, 1, 0]);

    let path = sandbox.path("program");
    fs::write(&path, file.bytes).unwrap();
    recording.map(0, PID, MAPPED_AT..MAPPED_AT + symbols_at, path.as_os_str().as_bytes());
    addresses
}
