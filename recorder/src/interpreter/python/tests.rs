use recorder_common::interpreter::{Interpreter, Thread};

use super::Python;
use super::builds::PYTHON_3_12;
use crate::format::interpreted::{InterpretedStack, Link};
use crate::interpreter::Runtime;
use crate::interpreter::fake::{FakeMemory, START, assert_survives_damage, describe};

const THREAD_POINTER: u64 = 0x7000;

/// A process with one thread, which is in a function of each interpreter, the newest first. Their names
/// have one letter.
fn process(names: &[u8]) -> FakeMemory {
    let mut memory = FakeMemory::default();
    let (runtime, kind) = (memory.add(&[]), memory.add(&[(32, 192)]));
    let newest = names.iter().rev().fold(0, |older, &name| {
        let text = memory.add(&[(16, 1), (32, 0b110_0100), (40, name.into())]);
        let code = memory.add(&[(8, kind), (128, text)]);
        let shim = memory.add(&[(64, 3 << 48)]);
        let frame = memory.add(&[(0, code), (8, shim), (56, code + 192)]);
        let activation = memory.add(&[(0, frame)]);
        let thread = memory.add(&[(136, THREAD_POINTER), (56, activation)]);
        memory.add(&[(0, older), (72, thread)])
    });
    memory.set(runtime + 40, newest);
    memory
}

fn stack_of(memory: &FakeMemory) -> InterpretedStack {
    let interpreter =
        Interpreter { key: 1, runtime: 1, state: START, layout: zerocopy::transmute!(PYTHON_3_12) };
    Python.read_frames(memory, &interpreter, Thread { pointer: THREAD_POINTER, is_main: true })
}

#[test]
fn a_function_in_the_place_of_another_has_another_fingerprint() {
    let [f, g] = [b"f", b"g"].map(|name| match &stack_of(&process(name)).links[..] {
        [Link::Frame(code, _), Link::End(_)] => code.fingerprint(),
        other => panic!("{other:?}"),
    });
    assert_ne!(f, g);
}

#[test]
fn a_subinterpreter_has_its_callers() {
    assert_eq!(describe(&stack_of(&process(b"gf")).links), "g ?:0, |, f ?:0, |");
}

#[test]
fn any_memory_gives_a_bounded_stack() {
    assert_survives_damage(&process(b"gf"), stack_of);
}
