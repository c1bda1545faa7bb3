//! Tests of decoding functions for probes, on short pieces of machine code.

use std::collections::BTreeSet;

use recorder_common::kernel::Architecture::{Aarch64, X86_64};
use recorder_common::probes::Condition;

use super::SpanCode;
use super::emulated::{Exit, Graph, prologue};
use super::flow::{Body, Flow};
use super::go::stack_check_len;

const START: u64 = 0x100;

fn bytes(hex: &str) -> Vec<u8> {
    hex.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect()
}

fn x86_64(hex: &str) -> Option<Body> {
    Body::decode(X86_64, &bytes(hex), START)
}

fn aarch64(words: &[u32]) -> Option<Body> {
    Body::decode(Aarch64, &Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())), START)
}

/// The offset and flow of each instruction that jumps or returns.
fn jumps_and_returns(body: Option<Body>) -> Vec<(u64, Flow)> {
    let instructions =
        body.unwrap().instructions.into_iter().filter(|decoded| decoded.flow != Flow::Continue);
    instructions.map(|decoded| (decoded.offset - START, decoded.flow)).collect()
}

#[test]
fn a_return_opcode_inside_another_instruction_is_not_a_return() {
    // mov $0xc3,%eax; je +1; ret; call .; jmp away
    let found = jumps_and_returns(x86_64("b8 c3 00 00 00 74 01 c3 e8 00 00 00 00 e9 00 01 00 00"));
    assert_eq!(found, [(5, Flow::Branch(0x108)), (7, Flow::Return), (13, Flow::Jump(0x212))]);
}

#[test]
fn a_jump_through_a_table_is_distinguished_from_a_tail_call() {
    // add %rdx,%rax; jmp *%rax
    assert_eq!(jumps_and_returns(x86_64("48 01 d0 ff e0")), [(3, Flow::Table)]);
    // jmp *0x1000(,%rdi,8)
    assert_eq!(jumps_and_returns(x86_64("ff 24 fd 00 10 00 00")), [(0, Flow::Table)]);
    // mov (%rdi),%rax; jmp *%rax; jmp *0x10(%rip)
    let calls = jumps_and_returns(x86_64("48 8b 07 ff e0 ff 25 10 00 00 00"));
    assert_eq!(calls, [(3, Flow::Indirect), (5, Flow::Indirect)]);
    // add x0, x1, w0, sxtb #2; br x0; br x16
    assert_eq!(
        jumps_and_returns(aarch64(&[0x8b20_8820, 0xd61f_0000, 0xd61f_0200])),
        [(4, Flow::Table), (8, Flow::Indirect)]
    );
}

#[test]
fn code_with_data_in_it_is_not_probed() {
    // A truncated instruction, an invalid one, and a jump into the middle of an instruction.
    for code in ["90 b8 c3", "06 c3", "eb 01 b8 c3 00 00 00 c3"] {
        assert!(x86_64(code).is_none(), "{code}");
    }
    // je +1; lock incl (%rdi); ret
    assert!(x86_64("74 01 f0 ff 07 c3").is_some());
    // ldr w0, .+8; ret; a constant that reads as a return
    assert!(aarch64(&[0x1800_0040, 0xd65f_03c0, 0xd65f_03c0]).is_none());
}

#[test]
fn the_entry_probe_skips_instructions_that_are_slow_or_unsafe_to_probe() {
    let entry = |code| x86_64(code).unwrap().entry().map(|it| it.offset - START);
    // endbr64; push %rbp; ret
    assert_eq!(entry("f3 0f 1e fa 55 c3"), Some(4));
    // endbr64; a loop
    assert_eq!(entry("f3 0f 1e fa ff cf 75 fc c3"), Some(0));
    // vpor %xmm0,%xmm0,%xmm0, and then a return or a loop
    assert_eq!([entry("c5 f9 eb c0 c3"), entry("c5 f9 eb c0 ff cf 75 fc c3")], [Some(4), None]);
}

#[test]
fn each_kind_of_branch_on_aarch64_has_its_target() {
    // cbz x0, .+8; tbnz w0, #0, .-4; b.ne .+8; bl .; b .-0x20; ret
    let words = [0xb400_0040, 0x3707_ffe0, 0x5400_0041, 0x9400_0000, 0x17ff_fff8, 0xd65f_03c0];
    let expected = [
        (0, Flow::Branch(0x108)),
        (4, Flow::Branch(0x100)),
        (8, Flow::Branch(0x110)),
        (16, Flow::Jump(0xf0)),
        (20, Flow::Return),
    ];
    assert_eq!(jumps_and_returns(aarch64(&words)), expected);
}

#[test]
fn on_aarch64_the_entry_probe_skips_what_the_kernel_refuses() {
    const RET: u32 = 0xd65f_03c0;
    let entry = |words: &[u32]| aarch64(words).unwrap().entry().map(|it| it.offset - START);
    // ldr x0, .+64; svc #0; msr fpcr, x0; cpyfp [x0]!, [x1]!, x2!; yield
    for refused in [0x5800_0200, 0xd400_0001, 0xd51b_4400, 0x1901_0440, 0xd503_203f] {
        assert_eq!(entry(&[refused, RET]), Some(4), "{refused:x}");
    }
    // bti c; paciasp; mrs x0, tpidr_el0; ldar w0, [x0]; nop
    for accepted in [0xd503_245f, 0xd503_233f, 0xd53b_d040, 0x88df_fc00, 0xd503_201f] {
        assert_eq!(entry(&[accepted, RET]), Some(0), "{accepted:x}");
    }
    // ldxr w1, [x0]; add w1, w1, #1; stxr w2, w1, [x0], and then a return or a retry
    let exclusive = [0x885f_7c01, 0x1100_0421, 0x8802_7c01];
    assert_eq!(entry(&[&exclusive[..], &[RET]].concat()), Some(12));
    assert_eq!(entry(&[&exclusive[..], &[0x35ff_ffa2, RET]].concat()), Some(12));
    // retaa
    assert!(!aarch64(&[0xd65f_0bff]).unwrap().instructions[0].can_be_probed);
}

#[test]
fn a_go_function_is_probed_after_its_stack_check() {
    let on_x86_64 = |hex| stack_check_len(X86_64, &bytes(hex));
    // cmp 0x10(%r14),%rsp; jbe; push %rbp
    assert_eq!(on_x86_64("49 3b 66 10 76 20 55"), 6);
    // mov %rsp,%r12; sub $0xea00,%r12; jb; cmp 0x10(%r14),%r12; jbe
    assert_eq!(on_x86_64("49 89 e4 49 81 ec 00 ea 00 00 72 40 4d 3b 66 10 76 3a 55"), 18);
    // A function without a check: cmp 0x10(%rbx),%rax; jbe; ret
    assert_eq!(on_x86_64("48 3b 43 10 76 01 c3"), 0);
    let on_aarch64 = |words: &[u32]| {
        stack_check_len(Aarch64, &Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())))
    };
    // ldr x16, [x28, #16]; cmp sp, x16; b.ls
    assert_eq!(on_aarch64(&[0xf940_0b90, 0xeb30_63ff, 0x5400_0129]), 12);
    assert_eq!(on_aarch64(&[0xeb01_001f, 0x5400_0129]), 0);
}

#[test]
fn a_frame_is_inside_a_span_if_its_end_comes_next() {
    // In a loop: call; START; call; END; call
    let call = "e8 00 10 00 00";
    let body = x86_64(&format!("{call} 90 {call} 90 {call} eb ed")).unwrap();
    let span = SpanCode { bodies: vec![body], starts: vec![START + 5], ends: vec![START + 11] };
    let inside = [4, 10, 16].map(|offset| span.is_inside(START + offset));
    assert_eq!(inside, [Some(false), Some(true), Some(false)]);
    // call; je past the END; END; START
    let body = x86_64(&format!("{call} 74 01 90 90 c3")).unwrap();
    let span = SpanCode { bodies: vec![body], starts: vec![START + 8], ends: vec![START + 7] };
    assert_eq!(span.is_inside(START + 4), None);
}

/// The exits that stand for each return of a function.
fn whole_exits(hex: &str) -> Vec<Vec<Exit>> {
    let bodies = [x86_64(hex).unwrap()];
    let returns = bodies[0].instructions.iter().filter(|it| it.flow == Flow::Return);
    let returns = Vec::from_iter(returns.map(|it| it.offset));
    Graph::new(&bodies, &[START], |it| it.flow == Flow::Table).exits(&returns, &|_| true)
}

/// The same, as offsets from the function's start.
fn exits(hex: &str) -> Vec<Vec<u64>> {
    let from_start = |exits: Vec<Exit>| {
        Vec::from_iter(BTreeSet::from_iter(exits.iter().map(|it| it.offset - START)))
    };
    whole_exits(hex).into_iter().map(from_start).collect()
}

const CALL: &str = "e8 00 10 00 00";
/// `sub %fs:0x28,%rdx`, of nine bytes.
const CHECK_CANARY: &str = "64 48 2b 14 25 28 00 00 00";

#[test]
fn a_return_is_probed_at_the_stack_protectors_jump() {
    // call; the check; jne; pop %rbx; ret; call
    assert_eq!(exits(&format!("{CALL} {CHECK_CANARY} 75 02 5b c3 {CALL}")), [[14]]);
    // call; the check; je; call; ret
    assert_eq!(exits(&format!("{CALL} {CHECK_CANARY} 74 05 {CALL} c3")), [[14]]);
}

#[test]
fn a_jump_with_one_way_to_a_return_is_an_exit_on_that_condition() {
    let [equal, unequal] = [4, 5].map(|code| Some(Condition(code)));
    let exit = |offset, condition| Exit { offset: START + offset, condition };
    // call; test; jne to the call; pop %rbx; ret; call; jmp back to the pop
    let found = whole_exits(&format!("{CALL} 85 c0 75 02 5b c3 {CALL} eb f7"));
    assert_eq!(found, [[exit(7, equal), exit(16, None)]]);
    // test; jne to the last ret; call; ret; ret
    let found = whole_exits(&format!("85 ff 75 06 {CALL} c3 c3"));
    assert_eq!(found, [[exit(9, None)], [exit(2, unequal)]]);
    // test; jne to another function; ret
    assert_eq!(exits("85 ff 75 40 c3"), [[4]]);
    // Each of several calls is followed by a jump to the return.
    let early_exits = |count: usize| {
        let step = |left| format!("{CALL} 74 {:02x} ", 7 * left + 7);
        exits(&format!("{}{CALL} eb 00 c3", String::from_iter((0..count).rev().map(step))))[0].len()
    };
    assert_eq!([early_exits(6), early_exits(7)], [7, 1]);
}

#[test]
fn a_return_keeps_its_probe_unless_every_way_to_it_has_a_jump() {
    // call; pop %rbx; ret
    assert_eq!(exits(&format!("{CALL} 5b c3")), [[6]]);
    // je over the rest; call; ret
    assert_eq!(exits(&format!("74 05 {CALL} c3")), [[7]]);
    // je; call; jmp; call; jmp; padding; ret
    assert_eq!(exits(&format!("74 07 {CALL} eb 09 {CALL} eb 02 66 90 c3")), [[7, 14]]);
    // call; jmp; a store through %rdi; ret
    assert_eq!(exits(&format!("{CALL} eb 00 89 07 c3")), [[9]]);
    // dec %edi; jne back; ret
    assert_eq!(exits("ff cf 75 fc c3"), [[4]]);
    // A jump table may lead straight to the return: add; jmp *%rax; call; jmp; ret
    assert_eq!(exits(&format!("48 01 d0 ff e0 {CALL} eb 00 c3")), [[12]]);
}

#[test]
fn no_call_passes_two_exits() {
    // call; je; xor %eax,%eax; jmp; inc %eax; ret
    assert_eq!(exits(&format!("{CALL} 74 04 31 c0 eb 02 ff c0 c3")), [[5]]);
    // js to the call; je to the second ret; ret; call; ret
    assert_eq!(exits(&format!("78 03 74 06 c3 {CALL} c3")), [[4], [10]]);
}

#[test]
fn a_prologue_ends_at_the_first_instruction_that_could_take_time() {
    let last = |hex: &str| {
        let body = x86_64(hex).unwrap();
        prologue(&body, &body.targets().collect()).last().map(|it| it.offset - START)
    };
    // sub $0x18,%rsp; mov %rax,8(%rsp); call
    assert_eq!(last(&format!("48 83 ec 18 48 89 44 24 08 {CALL} c3")), Some(9));
    // The same with a frame of 64 KiB, a load through %rdi, and a loop.
    assert_eq!(last(&format!("48 81 ec 00 00 01 00 {CALL} c3")), Some(0));
    assert_eq!(last(&format!("31 c0 8b 07 {CALL} c3")), Some(2));
    assert_eq!(last("31 c0 ff cf 75 fc c3"), Some(0));
}
