use super::*;
use crate::interpreter::fake::{FakeMemory, START, assert_survives_damage, describe};

/// In `usleep`, which a method has called at its line 4, which a script has called at no known line.
fn process() -> FakeMemory {
    let mut memory = FakeMemory::default();
    let globals = memory.add_bytes(&[], 64);
    let [file, class, method, usleep] = ["a.php", "Cart", "add", "usleep"].map(|text| {
        let header = [0, 0, text.len() as u64].map(u64::to_le_bytes).concat();
        memory.add_bytes(&[&header, text.as_bytes()].concat(), 0)
    });
    let (class, instruction) = (memory.add(&[(8, class)]), memory.add(&[(24, 4)]));
    let script = memory.add(&[(0, 2), (152, file), (160, 9 << 32 | 6)]);
    let method = memory.add(&[(0, 2), (8, method), (16, class), (152, file), (160, 5 << 32 | 3)]);
    let usleep = memory.add(&[(0, 1), (8, usleep)]);
    let innermost = [(script, 1 << 17), (method, 0), (usleep, 0)].into_iter().fold(
        0,
        |caller, (function, flags)| {
            memory.add(&[(0, instruction), (24, function), (40, flags), (48, caller)])
        },
    );
    memory.set(globals + 488, innermost);
    memory
}

fn stack_of(memory: &FakeMemory, is_main: bool) -> InterpretedStack {
    let interpreter = Interpreter {
        key: 1,
        runtime: 3,
        state: START,
        layout: zerocopy::transmute!(LAYOUTS[1].1),
    };
    Php.read_frames(memory, &interpreter, Thread { pointer: 0, is_main })
}

#[test]
fn the_frames_are_the_main_threads() {
    let expected = "usleep built-in:0, Cart::add a.php:4, {main} a.php:0, |";
    assert_eq!(
        [true, false].map(|is_main| describe(&stack_of(&process(), is_main).links)),
        [expected, ""]
    );
}

#[test]
fn any_memory_gives_a_bounded_stack() {
    assert_survives_damage(&process(), |memory| stack_of(memory, true));
}
