//! Tests of the filter language, from text to verdict.

use recorder_common::field::{Field, Values};
use recorder_common::program::Verdict;

use super::terms::TERMS;
use super::*;

struct OneCgroup;

impl FilterContext for OneCgroup {
    fn cgroup(&self, path: &str) -> Result<String, String> {
        (path == "/web").then(|| path.into()).ok_or_else(|| format!("no cgroup {path}"))
    }

    fn tracepoint(&self) -> Option<&Tracepoint> {
        None
    }
}

fn compile(text: &str) -> Result<Filter, Error> {
    Filter::new(&[text.to_owned()], &OneCgroup)
}

fn keeps(text: &str, fields: &[(Field, u64)]) -> bool {
    let mut values = Values::default();
    for &(field, value) in fields {
        values.set(field, value);
    }
    let verdict = compile(text).unwrap().program().evaluate(&values);
    assert_ne!(verdict, Verdict::Undecided, "{text}");
    verdict == Verdict::Keep
}

fn error(text: &str) -> String {
    compile(text).unwrap_err().to_string()
}

#[test]
fn the_comma_has_the_lowest_precedence_and_and_binds_tighter_than_or() {
    let fields = [(Field::Cpu, 1), (Field::Pid, 1), (Field::Tid, 0)];
    assert!(!keeps("cpu == 1 || pid == 1, tid == 1", &fields));
    assert!(keeps("cpu == 1 || pid == 1 && tid == 1", &fields));
    assert!(keeps("NOT cpu=0 And(pid>0||TID>0)", &fields));
}

#[test]
fn the_shortest_wait_that_may_be_kept() {
    let cases = [
        ("wait >= 5us, stack == f", 5000),
        ("wait > 5us, wait > 7us", 7001),
        ("wait > 5us || wait == 2us", 2000),
        ("wait not in 0..3000", 3000),
        ("wait > 5us || state == io", 0),
        ("wait < 5us", 0),
        ("wait & 8", 0),
        ("cpu == 1", 0),
        ("wait > 5us, wait < 2us", u64::MAX),
    ];
    for (text, least) in cases {
        assert_eq!(compile(text).unwrap().program().least_kept(Field::Wait), least, "{text}");
    }
}

#[test]
fn sets_and_ranges() {
    let cpu = |n| [(Field::Cpu, n)];
    let kept = |text| (0..8).filter(|&n| keeps(text, &cpu(n))).collect::<Vec<_>>();
    assert_eq!(kept("cpu in {1, 3..5, 7}"), [1, 3, 4, 7]);
    assert_eq!(kept("cpu in 2..=4"), [2, 3, 4]);
    assert_eq!(kept("cpu not in 1 .. 7"), [0, 7]);
}

#[test]
fn symbolic_values_belong_to_their_term() {
    let source = |bits: u64| [(Field::DataSource, bits)];
    assert!(keeps("mem_lvl == na", &source(15 << 33)));
    assert!(!keeps("mem_lvl == na", &source(1 << 33)));
    assert!(!keeps("mem_lvl & l1", &source(3 << 33)));
    assert!(keeps("mem_snoop == fwd", &source(1 << 38)));
    assert!(!keeps("mem_snoop & peer", &source(2 << 19)));
    assert!(keeps("mem_snoop > hitm", &source(1 << 38)));
    assert!(keeps("mem_dtlb & l1_hit", &source(26 << 26)));
    assert!(!keeps("mem_dtlb & l1_hit", &source(12 << 26)));
    assert!(error("mem_op == l1").contains("one of na, load, store"));
}

#[test]
fn constants_are_not_truncated_to_the_width_of_the_term() {
    let parts = [(Field::WeightParts, 5 << 32)];
    assert!(!keeps("ins_lat == 0x10005", &parts));
    assert!(keeps("ins_lat < 0x10000", &parts));
    assert!(keeps("ins_lat == 5", &parts));
}

#[test]
fn an_error_is_shown_with_carets_under_its_text() {
    assert_eq!(
        error("cpu == 1, peroid > 5"),
        "bad filter: unknown term `peroid`; did you mean `period`?\n    \
         cpu == 1, peroid > 5\n              ^^^^^^"
    );
    assert!(error("cgroup == /db").contains("no cgroup /db"));
    assert!(keeps("cgroup==/web||cgroup==7", &[(Field::Cgroup, 7)]));
    for bad in [
        "",
        "cpu",
        "cpu ==",
        "cpu => 1",
        "(cpu == 1",
        "cpu == 1)",
        "cpu == 1 | 2",
        "cpu == 1,",
        "cpu == '1",
        "cpu in 3..3",
        "addr == 1ms",
    ] {
        assert!(error(bad).contains('^'), "{bad}");
    }
}

#[test]
fn a_term_is_mentioned_however_it_is_spelled() {
    for text in ["uid == 1", "UID == 1", "cpu == 0 || !(sample.uid == 1)"] {
        assert!(mentions(&[text.into()], "uid"), "{text}");
    }
    assert!(!mentions(&["comm == uid".into()], "uid"));
}

#[test]
fn limits_can_be_reached_but_not_exceeded() {
    let tests = |n| (0..n).map(|n| format!("cpu == {n}")).collect::<Vec<_>>().join(" || ");
    assert!(keeps(&tests(256), &[(Field::Cpu, 255)]));
    assert!(error(&tests(257)).contains("at most 256 tests"));
    let nested = |n| format!("{}cpu == 3{}", "cpu == 0 || cpu > 1 && (".repeat(n), ")".repeat(n));
    assert!(keeps(&nested(64), &[(Field::Cpu, 3)]));
    assert!(keeps(&nested(64), &[(Field::Cpu, 0)]));
    assert!(!keeps(&nested(64), &[(Field::Cpu, 4)]));
    assert!(error(&nested(65)).contains("at most 64 deep"));
    assert!(error(&"!".repeat(50_000)).contains("expected a test"));
}

/// A random expression, and whether it is true for `fields`.
fn generate(rng: &mut fastrand::Rng, fields: &[(Field, u64)], depth: u32) -> (String, bool) {
    if depth > 0 && rng.u8(..4) > 0 {
        let ((a, x), (b, y)) = (generate(rng, fields, depth - 1), generate(rng, fields, depth - 1));
        return match rng.u8(..4) {
            0 => (format!("({a} && {b})"), x && y),
            1 => (format!("({a}||{b})"), x || y),
            2 => (format!("!({a},{b})"), !(x && y)),
            _ => (format!("not ({a} or {b})"), !(x || y)),
        };
    }
    let term = &TERMS[rng.usize(..TERMS.len())];
    let raw = fields.iter().find(|(field, _)| *field == term.field).unwrap().1;
    let positions = (0..64).rev().filter(|bit| term.mask >> bit & 1 != 0);
    let actual = positions.fold(0u64, |value, bit| value << 1 | raw >> bit & 1);
    let choices =
        [actual, actual.wrapping_add(1), actual.wrapping_sub(1), 0, u64::MAX, rng.u64(..)];
    let value = choices[rng.usize(..choices.len())];
    let (operator, truth) = [
        ("==", actual == value),
        ("!=", actual != value),
        ("<", actual < value),
        ("<=", actual <= value),
        (">", actual > value),
        (">=", actual >= value),
        ("&", actual & value != 0),
    ][rng.usize(..7)];
    (format!("{}{operator}{value:#x}", term.names[0]), truth)
}

#[test]
fn generated_expressions_agree_with_plain_arithmetic() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let fields: Vec<_> = TERMS.iter().rev().map(|term| (term.field, rng.u64(..))).collect();
        let (text, truth) = generate(&mut rng, &fields, 5);
        let first_wins: Vec<_> = fields.into_iter().rev().collect();
        assert_eq!(keeps(&text, &first_wins), truth, "{text}");
    }
}
