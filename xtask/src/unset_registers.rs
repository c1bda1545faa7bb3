//! Finds eBPF instructions that read a register which some path has not set.
//!
//! The compiler emits such reads for values that it knows are unused. The verifier rejects them,
//! but it checks only the paths that a recording's settings leave reachable, so tests on a real
//! kernel may never hit them.

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

/// A bit for each register.
type Registers = u16;

const ARGUMENTS: Registers = 0b11_1110;
const FRAME_POINTER: Registers = 1 << 10;

/// Returns the registers that an instruction reads, the registers that are set after it, and the
/// offsets of its successors.
fn step(
    [code, operands, low, high, ..]: [u8; 8],
    set: Registers,
) -> (Registers, Registers, Vec<isize>) {
    const MOVE: u8 = 11;
    const SWAP_BYTES: u8 = 13;
    let (target, source): (Registers, Registers) = (1 << (operands & 15), 1 << (operands >> 4));
    let (operand, jump) =
        (if code & 8 != 0 { source } else { 0 }, 1 + isize::from(i16::from_le_bytes([low, high])));
    match (code & 7, code >> 4) {
        // A wide constant, a load, and two kinds of store.
        (0, _) => (0, set | target, vec![2]),
        (1, _) => (source, set | target, vec![1]),
        (2, _) => (target, set, vec![1]),
        (3, _) => (target | source, set, vec![1]),
        (4 | 7, MOVE) => (operand, set | target, vec![1]),
        (4 | 7, SWAP_BYTES) => (target, set, vec![1]),
        (4 | 7, _) => (target | operand, set, vec![1]),
        // A jump, a call, an exit and a branch.
        (_, 0) => (0, set, vec![jump]),
        (_, 8) => (0, set & !ARGUMENTS | 1, vec![1]),
        (_, 9) => (0, set, Vec::new()),
        _ => (target | operand, set, vec![1, jump]),
    }
}

/// Returns the index of an instruction that may read an unset register, if the function has one.
fn first_unset_read(function: &[[u8; 8]]) -> Option<usize> {
    let (mut always_set, mut pending) =
        (vec![None; function.len()], vec![(0, ARGUMENTS | FRAME_POINTER)]);
    while let Some((at, set)) = pending.pop() {
        let Some(known) = always_set.get_mut(at) else { continue };
        let set = set & known.unwrap_or(set);
        if known.replace(set) != Some(set) {
            let (read, after, onward) = step(function[at], set);
            if read & !set != 0 {
                return Some(at);
            }
            pending.extend(
                onward.into_iter().map(|distance| (at.wrapping_add_signed(distance), after)),
            );
        }
    }
    None
}

pub fn check(object: &[u8]) -> Result<()> {
    let file = object::File::parse(object)?;
    for symbol in file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let section =
            file.section_by_index(symbol.section_index().context("a function is missing")?)?;
        let code = &section.data()?[symbol.address() as usize..][..symbol.size() as usize];
        let found = first_unset_read(code.as_chunks().0);
        ensure!(
            found.is_none(),
            "instruction {} of {} reads an unset register: look for an enum with data in only some variants",
            found.unwrap_or(0),
            symbol.name()?
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_argument_is_unset_after_a_call_on_any_path() {
        let [skip_one, call, copy_r3, exit] =
            [[0x15, 1, 1], [0x85, 0, 0], [0xbf, 0x37, 0], [0x95, 0, 0]]
                .map(|[code, operands, jump]| [code, operands, jump, 0, 0, 0, 0, 0]);
        assert_eq!(first_unset_read(&[copy_r3, call, exit]), None);
        assert_eq!(first_unset_read(&[skip_one, call, copy_r3, exit]), Some(2));
    }
}
