//! `--hide`, `--root` and `--native`, in each view of stacks.

use std::fs;

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::super::builder::{LEAF, MAIN, NAMES, Recording, Sample, WORK};
use super::super::elf::{X86_64, map_program};
use super::super::{has_tools, json, lines, shell};
use super::{counts, folded, pprof_top, read, samples, threads};

fn save_recording(sandbox: &Sandbox) {
    let mut recording = Recording::default().with_names(sandbox);
    for (stack, count) in
        [(&[LEAF, WORK, WORK, MAIN][..], 4), (&[LEAF, MAIN], 2), (&[WORK, MAIN], 1)]
    {
        (0..count).for_each(|_| recording.sample(Sample::at(1, stack)));
    }
    recording.save(sandbox);
}

#[test]
fn a_hidden_leaf_gives_its_time_to_its_caller_and_stacks_begin_at_the_root() {
    let sandbox = sandbox!();
    save_recording(&sandbox);
    let stacks = |flags: &str| folded(&sandbox, &format!("{NAMES} {flags}"));
    assert_eq!(stacks("--hide 'w*'"), counts([("app;main;leaf", 6), ("app;main", 1)]));
    assert_eq!(stacks("--hide '*'"), counts([("app;[hidden]", 7)]));
    let flags = format!("{NAMES} --root work --hide leaf");
    assert_eq!(stacks("--root work --hide leaf"), counts([("app;work;work", 4), ("app;work", 1)]));

    assert_eq!(
        lines(&sandbox, &format!("report {flags} -g none --sort sym")),
        ["100.00% 100.00% [.] work"]
    );
    let event = &json(&sandbox, &format!("report {flags} --no-children"))["events"][0];
    assert_eq!([&event["kept"], &event["filtered"], &event["rows"][0]["samples"]], [5, 2, 5]);
    assert_eq!(lines(&sandbox, &format!("script {flags} -F ip,sym")), ["1100 work"; 9]);
    let line = sandbox.run(&format!("recorder script {flags} --json")).succeeds().stdout;
    assert!(!line.contains("main") && line.matches("\"work\"").count() == 10, "{line}");
    assert_eq!(
        json(&sandbox, &format!("diff perf.data perf.data {flags}"))["rows"][0]["after_samples"],
        5
    );
    for file in ["a.svg", "a.json", "a.pb.gz"] {
        sandbox.run(&format!("recorder export {flags} -o {file}")).succeeds();
    }
    assert_eq!(read(&sandbox, "a.svg").matches("<title>").count(), 4);
    assert_eq!(samples(&threads(&sandbox, "a.json")[0])[0].0, ["work", "work"]);
    if has_tools(&sandbox, &["go"]) {
        assert_eq!(pprof_top(&sandbox, "a.pb.gz"), counts([("work", 5)]));
    }
    sandbox
        .run(&format!("recorder report {NAMES} --hide leaf --hide wor"))
        .succeeds()
        .says(&["`wor` hides no function"]);
    sandbox
        .run(&format!("recorder export {NAMES} --root wrok -o a.svg"))
        .exits_with(1)
        .says(&["`work`"]);
}

#[test]
fn an_inlined_function_can_be_the_root_or_be_hidden_or_outlast_its_caller() {
    let sandbox = sandbox!();
    sandbox
        .record("-e page-faults -c 1 --call-graph dwarf --filter 'stack == poke' -- inlined 200");
    let whole = folded(&sandbox, "--inline");
    let (stack, &faults) = whole.iter().max_by_key(|it| it.1).unwrap();
    let all: u64 = whole.values().sum();
    assert_eq!(folded(&sandbox, "--root poke"), counts([("inlined;poke", all)]));
    assert_eq!(
        lines(&sandbox, "report --root poke -g none --sort sym"),
        ["100.00% 100.00% [.] poke (inlined)"]
    );
    assert_eq!(folded(&sandbox, "--inline --hide poke")[stack.trim_end_matches(";poke")], faults);
    let own = lines(&sandbox, "report --inline --hide main --no-children -g none --sort sym");
    assert!(!own.concat().contains("poke") && own[0].contains("libc"), "{own:?}");
    let script = lines(&sandbox, "script --inline -F ip,sym --hide '[!p]*'");
    assert!(
        script.len() as u64 == all && script.iter().all(|it| it.ends_with(" poke (inlined)")),
        "{script:?}"
    );
    if has_tools(&sandbox, &["go"]) {
        sandbox.run("recorder export --root poke -o a.pb.gz").succeeds();
        assert_eq!(pprof_top(&sandbox, "a.pb.gz"), counts([("poke", all)]));
    }
}

#[test]
fn pictures_leave_out_the_interpreter_between_two_interpreted_frames() {
    let sandbox = sandbox!();
    let program = "def key(v):\n  return sum(range(v % 500))\ndef outer():\n  sorted(range(100000), key=key)\nouter()\n";
    fs::write(sandbox.path("sort.py"), program).unwrap();
    sandbox.run("recorder flamegraph -- /usr/bin/python3 sort.py").succeeds();
    // How many rows lie from `outer` to the widest box of `key`.
    let distance = |file: &str| {
        let picture = read(&sandbox, file);
        let row_of_widest = |name: &str| {
            let number = |text: &str, key: &str| {
                text.split_once(key)
                    .unwrap()
                    .1
                    .split(['%', '"'])
                    .next()
                    .unwrap()
                    .parse::<f64>()
                    .unwrap()
            };
            let boxes = picture.split("<title>").filter(|it| it.starts_with(name));
            boxes
                .map(|it| {
                    ((1000.0 * number(it, " width=\"")) as u64, number(it, " y=\"") as u64 / 17)
                })
                .max()
                .unwrap()
                .1
        };
        row_of_widest("key (") - row_of_widest("outer (")
    };
    sandbox.run("recorder export --native -o native.svg").succeeds();
    assert!(distance("flamegraph.svg") == 1 && distance("native.svg") > 2);
    let is_direct = |flags| folded(&sandbox, flags).keys().any(|it| it.contains("sort.py);key ("));
    assert!(!is_direct("") && is_direct("--no-native"));
}

#[test]
fn report_has_one_row_for_a_function_without_a_name() {
    let sandbox = sandbox!();
    shell(&sandbox, "strip -o stripped $(which spin)");
    sandbox.record("-e cpu-clock:u -- ./stripped 200");
    let top = &json(&sandbox, "report --sort sym")["events"][0]["rows"][0];
    assert!(
        top["symbol"].as_str().unwrap().starts_with("[stripped+0x")
            && top["percent"].as_f64() > Some(90.0),
        "{top}"
    );
}

#[test]
fn go_gets_the_line_of_each_call_within_its_function() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["go"]) {
        return;
    }
    let program = "package main

var sink int

//go:noinline
func step(i int) int { return leaf(i) * i % 7 }

//go:noinline
func leaf(i int) int { return i }

func inlined(i int) {
	sink++
	sink += step(i)
}

func main() {
	sink = 1
	sink++
	for i := 0; i < 100000000; i++ { inlined(i) }
}
";
    fs::write(sandbox.path("main.go"), program).unwrap();
    shell(&sandbox, "go build -o whole main.go; go build -ldflags='-s -w' -o stripped main.go");
    for flags in ["--call-graph dwarf -- ./whole", "-g -- ./stripped"] {
        sandbox.record(flags);
        let edges =
            shell(&sandbox, "recorder export -o cpu.pb.gz; go tool preprofile -i cpu.pb.gz").stdout;
        for edge in ["main.inlined\nmain.step\n2 ", "main.main\nmain.inlined\n3 "] {
            assert!(edges.contains(edge), "{flags}: {edges}");
        }
    }
}

#[test]
fn a_pattern_goes_by_a_functions_name_and_not_by_its_types() {
    let sandbox = sandbox!();
    // The last is `std::allocator<int> app::make<int>()`.
    let names = [
        "main",
        "java.lang.String shop.Cart.name(int)",
        "int java.lang.String.length()",
        "_ZN3app4makeIiEESaIiEv",
    ];
    let mut recording = Recording::default();
    let addresses = map_program(
        &sandbox,
        &mut recording,
        X86_64,
        &names.map(|name| (name.as_bytes(), &[0x90; 16][..])),
    );
    recording
        .sample(Sample::at(1, &Vec::from_iter(addresses.iter().rev().map(|address| address + 4))));
    recording.save(&sandbox);
    let stacks = folded(&sandbox, "--hide 'java.*' --hide 'std::*' --hide '*int*'");
    let expected = ";main;java.lang.String shop.Cart.name(int)";
    assert!(stacks.keys().all(|it| it.ends_with(expected)), "{stacks:?}");
    assert!(folded(&sandbox, "--hide 'std::*'").keys().all(|it| it.contains("app::make")));
}
