use super::fake::{ENTRY_RETURN, HEAP, MAP, STACK, walk};
use crate::interpreter::fake::{FakeMemory, START, describe, read_as_each_runtime};

const BLOB: u64 = HEAP + 128 + 8;
const CODE: u64 = BLOB + 112;
/// `push rbp; sub rsp, 16; call; nop; add rsp, 16; pop rbp; cmp rsp, [r15 + 0]; ja; ret`.
const INSTRUCTIONS: &[u8] =
    b"\x55\x48\x83\xec\x10\xe8\0\0\0\0\x90\x48\x83\xc4\x10\x5d\x49\x3b\x67\0\x0f\x87\0\0\0\0\xc3";
const AFTER_CALL: u64 = 10;

/// Adds the method `void A.NAME()`, whose bytecodes from the third on are in line 8. Returns it, and them.
fn add_method(memory: &mut FakeMemory, name: &str) -> (u64, u64) {
    let [class, name, signature, file] = ["A", name, "()V", "A.java"]
        .map(|text| memory.add_bytes(&[&[text.len() as u8, 0], text.as_bytes()].concat(), 0));
    let holder = memory.add(&[(0, class)]);
    let pool = memory.add(&[(0, holder), (8, 2), (16, name), (24, signature), (32, file)]);
    let constant =
        memory.add(&[(0, 8), (8, 1), (16, pool), (24, 8), (40, 1), (56, 7 | (2 << 3 | 1) << 8)]);
    (memory.add(&[(0, constant)]), constant + 48)
}

/// A thread at an offset in the compiled `outer`, whose call is in the inlined `inner`. It has that many words
/// of its frame on the stack, and its caller is the interpreted `main`.
fn process(offset: u64, words: u64) -> FakeMemory {
    let mut memory = FakeMemory::default();
    memory.add_bytes(&[], 384);
    let [(main, bytecodes), (outer, _), (inner, _)] =
        ["main", "outer", "inner"].map(|it| add_method(&mut memory, it));
    let name = memory.add_bytes(b"nmethod", 8);
    let (metadata, scopes, places) = (CODE + 32, CODE + 48, CODE + 56);
    let header = [
        name,
        256,
        4,
        5,
        outer,
        1,
        0,
        places - BLOB,
        CODE,
        CODE + 27,
        metadata - BLOB,
        scopes,
        places + 16 - BLOB,
    ];
    let tables = [outer, inner, u64::from_le_bytes([0, 0, 1, 1, 1, 2, 4, 0]), AFTER_CALL | 4 << 32];
    let (top, frame_pointer) = (STACK + 8 * words, STACK + 200);
    let frame =
        [bytecodes + 3, 0, 0, 0, 0, main, 0, frame_pointer + 16, frame_pointer + 100, ENTRY_RETURN];
    // The register is free for other uses once it is saved.
    let registers = [CODE + offset, if words > 1 { 7 } else { frame_pointer }];
    let map = [u64::from_le_bytes([0, 0, 0, 1, 2, 3, 4, 0xff])];
    let links = [frame_pointer, HEAP + 8];
    for (start, values) in [
        (top - 16, &links[..]),
        (START, &registers),
        (MAP, &map),
        (BLOB - 8, &[1]),
        (BLOB, &header),
        (metadata, &tables),
        (frame_pointer - 64, &frame),
    ] {
        (start..).step_by(8).zip(values).for_each(|(address, &value)| memory.set(address, value));
    }
    memory.0[(CODE - START) as usize..][..INSTRUCTIONS.len()].copy_from_slice(INSTRUCTIONS);
    memory
}

#[test]
fn a_compiled_method_has_its_caller_at_each_instruction() {
    let (outer, main) = ("void A.outer() A.java:7, |", "void A.main() A.java:8, |");
    for (offset, words) in
        [(0, 1), (1, 2), (5, 4), (10, 4), (11, 4), (15, 2), (16, 1), (20, 1), (26, 1)]
    {
        let inner =
            if (5..=AFTER_CALL).contains(&offset) { "void A.inner() A.java:8, " } else { "" };
        let (links, is_whole) = walk(&process(offset, words));
        assert_eq!(
            (describe(&links), is_whole),
            (format!("{inner}{outer}, {main}"), true),
            "at {offset}"
        );
    }
}

#[test]
fn a_caller_that_is_not_confirmed_is_missing() {
    let (links, is_whole) = walk(&process(11, 6));
    assert_eq!((&describe(&links)[..], is_whole), ("void A.outer() A.java:7, ? ?:0, |", false));
}

#[test]
fn any_memory_gives_a_bounded_stack() {
    let (mut random, mut whole) = (fastrand::Rng::with_seed(28), 0);
    for _ in 0..3000 {
        let memory = process(5, 4).damaged(&mut random);
        read_as_each_runtime(&memory);
        whole += usize::from(walk(&memory).1);
    }
    assert!((100..2900).contains(&whole), "{whole}");
}
