//! Recognizes signal trampolines and the code that starts threads and coroutines by their
//! instructions, which works in stripped binaries too.

use memchr::memmem;
use recorder_common::kernel::Architecture::{Aarch64, X86_64};

use super::rule::{Architecture, Formula, Kind, Recovery, Rule};

/// How far around a call to search for the `exit` system call. The functions that start a thread
/// are not much longer.
const NEARBY_BYTES: usize = 128;

/// The rule for the `rt_sigreturn` trampoline that a signal handler returns to. `next` is the
/// offset in `code` of the next instruction that the thread will run.
pub fn signal_return(architecture: &Architecture, code: &[u8], next: usize) -> Option<Rule> {
    // The trampoline's two instructions, the offset of the second, the stack offset of the saved
    // registers, and their DWARF numbers in the order saved. The instruction pointer follows them.
    let (instructions, second, first_slot, numbers): (&[u8], _, _, Vec<u8>) =
        match architecture.kind {
            X86_64 => {
                let numbers = vec![8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7];
                (b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", 7, 40, numbers)
            }
            Aarch64 => (b"\x68\x11\x80\xd2\x01\0\0\xd4", 4, 312, (0..32).collect()),
        };
    let starts_at = |back| {
        code.get(next.wrapping_sub(back)..).is_some_and(|rest| rest.starts_with(instructions))
    };
    [0, second, instructions.len()].into_iter().find(|&back| starts_at(back))?;
    let stack_pointer = architecture.stack_pointer;
    let slot = |index: usize| first_slot + 8 * index as i64;
    let saved_at = |index| Recovery::SavedAt(Formula::FromRegister(stack_pointer, slot(index)));
    // `DW_OP_breg` with an offset of two bytes, and `DW_OP_deref`.
    let offset = slot(numbers.len() - 1);
    let load = [0x70 + stack_pointer, offset as u8 | 0x80, (offset >> 7) as u8, 0x06];
    Some(Rule {
        frame: Formula::Expression(load.into()),
        saved: numbers
            .iter()
            .enumerate()
            .map(|(index, &number)| (number, saved_at(index)))
            .collect(),
        return_address: saved_at(numbers.len()),
        kind: Kind::Signal,
    })
}

/// Whether `next` is the code that `makecontext` makes a coroutine return to. No call precedes it.
pub fn ends_coroutine(code: &[u8], next: usize) -> bool {
    let rest = code.get(next..).unwrap_or_default();
    // On aarch64: perhaps a landing pad or a `nop`, then `mov x0, x19`, `cbnz x0` and `b`.
    let after_hint = if let [_, _, 0x03, 0xd5, after @ ..] = rest { after } else { rest };
    matches!(after_hint, [0xe0, 0x03, 0x13, 0xaa, _, _, _, 0xb5, _, _, _, 0x14..=0x17, ..])
        && !matches!(code[..next], [.., 0x94..=0x97] | [.., 0x3f, 0xd6])
        || rest.starts_with(b"\x48\x89\xdc\x48\x8b\x3c\x24")
}

/// Whether the code makes the system call `exit`, which ends one thread, in an endless loop.
pub fn has_thread_exit(architecture: &Architecture, code: &[u8]) -> bool {
    let (system_call, number): (&[u8], &[u8]) = match architecture.kind {
        X86_64 => (b"\x0f\x05\xeb", b"\x3c\0\0\0"),
        Aarch64 => (b"\x01\0\0\xd4", b"\xa8\x0b\x80\xd2"),
    };
    memmem::find_iter(code, system_call)
        .any(|at| memmem::find(&code[at.saturating_sub(24)..at], number).is_some())
}

/// Whether `next` follows musl's call of `main` or of a thread's function: an indirect call whose
/// result is passed straight to the function that exits. musl has no unwind tables.
pub fn is_in_musl_start(architecture: &Architecture, code: &[u8], next: usize) -> bool {
    let Some((before, after)) = code.split_at_checked(next) else { return false };
    let nearby = &code[next.saturating_sub(NEARBY_BYTES)..code.len().min(next + NEARBY_BYTES)];
    match (architecture.kind, before, after) {
        // `call *`, then a move of an int, of an int that is widened, or of a pointer, then `call`.
        (X86_64, [.., 0xff, 0x10..=0x17 | 0xd0..=0xd7], _) => match after {
            [0x89, 0xc7, 0xe8, ..] | [0x48, 0x63, 0xf8, 0xe8, ..] => true,
            [0x48, 0x89, 0xc7, 0xe8, ..] => has_thread_exit(architecture, nearby),
            _ => false,
        },
        // `blr`, then `bl`.
        (Aarch64, [.., 0x3f, 0xd6], [_, _, _, 0x94..=0x97, ..]) => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::super::memory::Memory;
    use super::super::rule::{AARCH64, Registers, X86_64};
    use super::*;

    #[test]
    fn a_signal_frame_gives_the_interrupted_registers() {
        let x86_64 = (&X86_64, &b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05"[..], [7, 8], [168, 160, 120]);
        let aarch64 = (&AARCH64, &b"\x68\x11\x80\xd2\x01\0\0\xd4"[..], [31, 32], [568, 560, 544]);
        for (architecture, code, [sp, ip], expected) in [x86_64, aarch64] {
            // Each word holds its own offset.
            let stack: Vec<u8> = (0..100u64).flat_map(|word| (8 * word).to_le_bytes()).collect();
            let memory = Memory::of_dump(0x7000, &stack, false);
            let (_, mut registers) =
                Registers::from_perf(architecture, [(sp, 0x7000), (ip, 1)].into_iter()).unwrap();
            let rule = signal_return(architecture, code, 0).unwrap();
            let (frame, resumed) =
                rule.caller(&registers, &memory, architecture, false).unwrap().unwrap();
            rule.restore(&mut registers, frame, &memory, architecture);
            let pointers = [architecture.stack_pointer, architecture.frame_pointer];
            let [stack_pointer, frame_pointer] = pointers.map(|number| registers.get(number));
            assert_eq!([Some(resumed), stack_pointer, frame_pointer], expected.map(Some));
            assert!(signal_return(architecture, code, 1).is_none());
        }
    }

    #[test]
    fn the_same_instructions_after_a_call_end_no_coroutine() {
        let start = b"\xe0\x03\x13\xaa\xc0\xf9\xff\xb5\x52\xf5\xff\x17";
        let (nop, call) = (b"\x1f\x20\x03\xd5", b"\x3e\x66\x01\x94");
        assert!(ends_coroutine(&[&nop[..], nop, start].concat(), 4));
        assert!(!ends_coroutine(&[&call[..], start].concat(), 4));
    }

    #[test]
    fn only_the_system_call_that_ends_a_thread_counts() {
        assert!(has_thread_exit(&X86_64, b"\xba\x3c\0\0\0\x31\xff\x89\xd0\x0f\x05\xeb\xf8"));
        assert!(!has_thread_exit(&X86_64, b"\xba\xca\0\0\0\x31\xff\x89\xd0\x0f\x05\xeb\xf8"));
        assert!(has_thread_exit(&AARCH64, b"\xa8\x0b\x80\xd2\x01\0\0\xd4"));
        assert!(!has_thread_exit(&AARCH64, b"\x48\x0c\x80\xd2\x01\0\0\xd4"));
    }
}
