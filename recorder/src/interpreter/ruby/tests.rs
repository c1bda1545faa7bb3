use super::*;
use crate::interpreter::fake::{FakeMemory, START, assert_survives_damage, describe};

const THREAD: Thread = Thread { pointer: START + 128, is_main: true };

/// A thread in `f`, which a C function has called, which `<main>` has called. Each is at its third
/// instruction, where the second of its two lines starts.
fn process() -> FakeMemory {
    let mut memory = FakeMemory::default();
    memory.add(&[]);
    let path = memory.add(&[(0, 5), (16, 4), (24, u64::from_le_bytes(*b"a.rb\0\0\0\0"))]);
    let (lines, index) = (memory.add(&[(0, 7), (12, 8)]), memory.add(&[(0, 1 | 1 << 7 | 2 << 14)]));
    let stack = memory.add(&[]);
    for (frame, (name, flags)) in (0..).zip([("f", 0x20), ("each", 0x80), ("<main>", 0x20)]) {
        let characters = memory.add_bytes(name.as_bytes(), 0);
        let label = memory.add(&[(0, 5 | 1 << 13), (16, name.len() as u64), (24, characters)]);
        let members =
            [(0, 9 << 32), (8, 800), (64, path), (80, label), (112, lines), (128, 2), (136, index)];
        let body = memory.add(&members);
        let (sequence, environment) = (memory.add(&[(16, body)]), memory.add(&[(0, flags)]));
        for (offset, value) in [(0, 824), (16, sequence), (32, environment)] {
            memory.set(stack + 56 * frame + offset, value);
        }
    }
    let thread = memory.add(&[]);
    let context = memory.add(&[(0, stack), (8, 21), (16, stack), (48, thread)]);
    memory.set(thread + 48, context);
    // Another library's variable comes first.
    for (slot, value) in [(2, thread), (5, context)] {
        memory.set(THREAD.pointer.wrapping_add_signed(slot * RUBY_3_3.slot_step), value);
    }
    memory
}

fn stack_of(memory: &FakeMemory) -> InterpretedStack {
    let interpreter =
        Interpreter { key: 1, runtime: 2, state: 0, layout: zerocopy::transmute!(RUBY_3_3) };
    Ruby.read_frames(memory, &interpreter, THREAD)
}

#[test]
fn the_context_is_found_and_c_functions_are_left_out() {
    assert_eq!(describe(&stack_of(&process()).links), "f a.rb:8, |, <main> a.rb:8, |");
}

#[test]
fn any_memory_gives_a_bounded_stack() {
    assert_survives_damage(&process(), stack_of);
}
