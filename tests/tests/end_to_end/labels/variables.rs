//! Expressions that start from a variable, and the labels that need no expression.

use super::*;

/// Each expression with its values, as for [`faults`].
type Expected = [(&'static str, [&'static str; 5])];

const KINDS: [&str; 5] = ["1", "2", "3", "0", "0"];

const WITHOUT_TYPES: &Expected = &[
    ("kind", KINDS),
    ("own_kind", KINDS),
    ("hex(prices[1])", ["0x64", "0xc8", "0x12c", "0x0", "0x0"]),
    ("shape(query)", [SHAPES[0], SHAPES[1], SHAPES[2], NONE, UNKNOWN]),
    ("str(query, 3)", ["SEL", "UPD", "<b>", NONE, UNKNOWN]),
    ("i16(*(current + 8))", ["0", "-1", "-2", NONE, UNKNOWN]),
    ("str(*(current + 24), *(current + 32))", ["tea", "jam", "ham", NONE, UNKNOWN]),
    ("str(constant)", ["far"; 5]),
];

const WITH_TYPES: &Expected = &[
    ("current->change", ["0", "-1", "-2", NONE, UNKNOWN]),
    ("current->customer->rank", ["5", "6", "7", NONE, UNKNOWN]),
    ("str(current->customer->name)", ["ann", "bob", "cyrillus", NONE, UNKNOWN]),
    ("str(current->item)", ["tea", "jam", "ham", NONE, UNKNOWN]),
    ("str(constant, 64)", ["far"; 5]),
    ("(*current).item.start[1]", ["101", "97", "97", NONE, UNKNOWN]),
    ("((struct view *)(current + 24))->length", ["3", "3", "3", NONE, UNKNOWN]),
];

const IN_LIBRARY: &Expected = &[
    ("library_kind", KINDS),
    ("library_own_kind", KINDS),
    ("shape(library_own_query)", [SHAPES[0], SHAPES[1], SHAPES[2], NONE, UNKNOWN]),
];

#[track_caller]
fn assert_values(sandbox: &Sandbox, expected: &Expected, case: &str) {
    for (index, (expression, values)) in expected.iter().enumerate() {
        assert_eq!(samples(sandbox, &format!("l{index}")), faults(*values), "{expression}: {case}");
    }
    sandbox.stats().only_event().assert_balanced();
}

#[test]
fn each_form_of_expression_gives_exact_counts() {
    let sandbox = sandbox!(Paired);
    for (expected, command) in [(WITHOUT_TYPES, "labelled"), (WITH_TYPES, "labelled fork")] {
        sandbox.record(&format!("{KEEP_WANTED} {} -- {command}", flags_for(expected)));
        assert_values(&sandbox, expected, command);
    }
    let process = waiting(&sandbox, "labelled fork library bin/liblabelled");
    record_running(&sandbox, process, &format!("{KEEP_WANTED} {}", flags_for(IN_LIBRARY)));
    assert_values(&sandbox, IN_LIBRARY, "a library");
}

#[test]
fn variables_are_found_however_the_program_was_built() {
    let sandbox = sandbox!(Paired);
    fs::write(sandbox.path("main.c"), include_str!("../../../workloads/labelled.c")).unwrap();
    fs::write(sandbox.path("lib.c"), include_str!("../../../workloads/liblabelled.c")).unwrap();
    for flags in ["-s -rdynamic", "-no-pie -fno-pie", "-static", "-fuse-ld=lld", "-fuse-ld=mold"] {
        sandbox.run(&format!("cc -O1 {flags} main.c -o built")).succeeds();
        sandbox.record(&format!("{KEEP_WANTED} {} -- ./built fork", flags_for(WITHOUT_TYPES)));
        assert_values(&sandbox, WITHOUT_TYPES, flags);
    }
    let descriptors = if cfg!(target_arch = "aarch64") { "desc" } else { "gnu2" };
    for flags in ["-ftls-model=initial-exec".into(), format!("-mtls-dialect={descriptors}")] {
        sandbox.run(&format!("cc -O2 -shared -fPIC {flags} lib.c -o built.so")).succeeds();
        let process = waiting(&sandbox, "labelled fork library ./built.so");
        record_running(&sandbox, process, &format!("{KEEP_WANTED} {}", flags_for(IN_LIBRARY)));
        assert_values(&sandbox, IN_LIBRARY, &flags);
    }
}

#[test]
fn a_process_too_brief_to_be_looked_at_has_its_command_line_and_no_wrong_value() {
    let sandbox = sandbox!(Paired);
    let script = "for word in a b c; do labelled library bin/liblabelled $word; done";
    let labels = "--label cmdline --label k=library_kind";
    sandbox.run(&format!("recorder record {KEEP_WANTED} {labels} -- sh -c '{script}'")).succeeds();
    let lines = ["a", "b", "c"].map(|word| format!("labelled library bin/liblabelled {word}"));
    assert_eq!(samples(&sandbox, "cmdline"), counts(lines.iter().map(|it| &it[..]), &[72; 3]));
    let (kinds, most) = (samples(&sandbox, "k"), faults(KINDS));
    assert!(
        kinds.iter().all(|(kind, &count)| kind == UNKNOWN || count <= 3 * most[kind]),
        "{kinds:?}"
    );
}

#[test]
fn a_long_text_is_cut_and_labels_beyond_a_samples_room_are_unknown() {
    let sandbox = sandbox!(Paired);
    sandbox
        .record(&format!("{KEEP_WANTED} {} -- labelled", flags_for(&[("str(long_text)", ()); 8])));
    assert_eq!(samples(&sandbox, "l3"), counts([&("x".repeat(1000) + "…")[..]], &[72]));
    assert_eq!(samples(&sandbox, "l7"), counts([UNKNOWN], &[72]));
}

#[test]
fn a_goroutines_labels_come_under_their_own_names() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_program("go") {
        return;
    }
    fs::write(sandbox.path("main.go"), include_str!("../../../programs/endpoints.go")).unwrap();
    for flags in ["", "-ldflags '-s -w'", "-buildmode pie"] {
        sandbox.run(&format!("go build {flags} -o built main.go")).succeeds();
        sandbox.record(&format!("{KEEP_WANTED} --label go -- ./built"));
        assert_eq!(
            samples(&sandbox, "endpoint"),
            faults(["/cart", "/login", "/search", NONE]),
            "{flags}"
        );
        assert_eq!(samples(&sandbox, "tenant"), counts(["shop", NONE], &[60, 5]), "{flags}");
    }
    sandbox.record(&format!(
        "{KEEP_WANTED} --label go --filter 'label.endpoint == /login' -- ./built"
    ));
    let event = sandbox.stats().only_event();
    assert_eq!((event.kept, event.filtered), (20, event.filtered_in_kernel), "{event:?}");
}

#[test]
fn a_label_that_cannot_work_is_refused() {
    let sandbox = sandbox!(Paired);
    let nine = flags_for(&[("kind", ()); 9]);
    for (flags, code, phrase) in [
        ("--label 'q=str(qeury)'", 1, "did you mean `query`"),
        ("--label 'q=current->custmer'", 1, "`customer`"),
        ("--label 'q=str(query'", 2, "expected `)`"),
        ("--label q=arg0", 1, "add --calls"),
        ("--label object", 1, "add --wall"),
        ("--label go", 1, "no Go program"),
        ("--label k=kind --label k=own_kind", 1, "given twice"),
        ("--label kind=kind --filter 'label.knid == 1'", 1, "`kind`"),
        (&nine, 1, "the limit is 8"),
    ] {
        sandbox
            .run(&format!("recorder record {flags} -- labelled"))
            .exits_with(code)
            .says(&[phrase]);
    }
}
