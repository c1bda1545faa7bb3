//! Tests of the unwinder, on synthetic binaries and stacks.

use super::rule::{AARCH64, X86_64};
use super::*;
use crate::format::side_band::FileIdentity;
use crate::symbols::{Description, SymbolSources};
use crate::synthetic::{FUNCTIONS, Tables, binary, binary_with};

const STACK: u64 = 0x7000;

/// One binary, mapped at address 0.
struct Program {
    symbols: Symbols,
    dso: DsoId,
    directory: tempfile::TempDir,
}

impl ProcessCode for Program {
    fn symbols(&self) -> &Symbols {
        &self.symbols
    }

    fn time(&self) -> u64 {
        0
    }

    fn locate(&self, offset: u64) -> Place {
        Place { dso: if offset < 0x1000 { self.dso } else { DsoId::UNKNOWN }, offset }
    }
}

impl Program {
    fn missing() -> Self {
        let (directory, mut symbols) =
            (tempfile::tempdir().unwrap(), Symbols::new(SymbolSources::default()));
        let path = directory.path().join("app").into_os_string().into_encoded_bytes();
        let description =
            Description { path, origin: Origin::File { inode: None }, build_id: None };
        Self { dso: symbols.register(description, None, 0), symbols, directory }
    }

    /// Writes the binary. Its first function is a leaf without a frame, and its second has a frame.
    fn install(&mut self, tables: Tables) {
        binary_with(
            &self.directory.path().join("app"),
            ["leaf", "main"],
            FileIdentity::UNKNOWN,
            tables,
        );
        self.symbols.retry();
    }
}

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn x86_frame(ip: u64, frame_pointer: u64) -> Frame {
    Frame::new(&X86_64, [(6, frame_pointer), (7, STACK), (8, ip)].into_iter()).unwrap()
}

#[test]
fn callers_are_found_once_the_binary_exists_and_each_cut_has_its_cause() {
    let (mut program, mut unwinder) = (Program::missing(), Unwinder::default());
    let stack = bytes(&[FUNCTIONS[0] + 9; 2]);
    let mut unwind = |program: &Program, is_full| {
        let (memory, mut found) = (Memory::of_dump(STACK, &stack, is_full), Vec::new());
        let outcome =
            unwinder.unwind(&mut x86_frame(FUNCTIONS[0], 0), &memory, program, &mut (), |at| {
                found.push(at.address - FUNCTIONS[0]);
            });
        (found, outcome.unwrap_err())
    };
    assert_eq!(unwind(&program, true), (vec![0], Cut::NoBinary));
    program.install(Tables::X86_64);
    assert_eq!(unwind(&program, true), (vec![0, 8, 8], Cut::DumpTooSmall));
    assert_eq!(unwind(&program, false), (vec![0, 8, 8], Cut::BadStack));

    assert_eq!((unwinder.cache.len(), unwinder.rules.0.len()), (2, 1));
    program.symbols.retain(|_| false);
    unwinder.evict(&program.symbols);
    assert!(unwinder.cache.is_empty() && unwinder.rules.0.is_empty());
}

#[test]
fn only_a_function_without_a_frame_has_its_caller_recovered() {
    let (caller, frame_pointer) = (FUNCTIONS[1] + 0x20, STACK + 0x100);
    let arm_frame = |ip, fp| {
        Frame::new(&AARCH64, [(29, fp), (30, caller), (31, STACK), (32, ip)].into_iter()).unwrap()
    };
    for tables in [Tables::X86_64, Tables::Aarch64] {
        let frame =
            |ip, fp| if tables == Tables::X86_64 { x86_frame(ip, fp) } else { arm_frame(ip, fp) };
        let (mut program, mut unwinder, stack) =
            (Program::missing(), Unwinder::default(), bytes(&[caller]));
        program.install(tables);
        let mut recover = |ip, stack: &[u8]| {
            let (memory, mut found) = (Memory::of_dump(STACK, stack, true), Vec::new());
            (
                unwinder.recover_callers(frame(ip, frame_pointer), &memory, &program, &mut found),
                found,
            )
        };
        assert_eq!(recover(FUNCTIONS[0], &stack), (Gap::Closed, vec![caller]));
        assert_eq!(recover(FUNCTIONS[1] + 0x10, &stack), (Gap::Closed, vec![]));
        if tables == Tables::X86_64 {
            assert_eq!(recover(FUNCTIONS[0], &[]), (Gap::Open(FUNCTIONS[0]), vec![]));
        }
    }
}

#[test]
fn main_is_an_entry_point_and_other_functions_are_not() {
    let (program, mut unwinder) = (Program::missing(), Unwinder::default());
    binary(&program.directory.path().join("app"), ["leaf", "main"], FileIdentity::UNKNOWN);
    assert_eq!(
        FUNCTIONS.map(|at| unwinder.is_entry(&X86_64, at + 8, false, &program)),
        [false, true]
    );
}
