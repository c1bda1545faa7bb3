//! Frames that are not read may be any function that a `stack` term names.

use recorder_tests::sandbox;

use super::*;

/// The shares of the samples that a filter keeps for certain, leaves undecided and drops.
fn verdicts(sandbox: &Sandbox, flags: &str, name: &str, pid: u32) -> [f64; 3] {
    sandbox.record(&format!("{flags} -F 999 --filter 'stack {name}' -p {pid} --duration 300ms"));
    let event = sandbox.stats().only_event();
    [event.kept - event.undecided, event.undecided, event.filtered]
        .map(|it| it as f64 / (event.kept + event.filtered) as f64)
}

#[test]
fn under_an_interpreter_only_a_native_name_is_a_certain_no() {
    let sandbox = sandbox!(Paired);
    write(&sandbox, "rounds.py", include_str!("../../../programs/rounds.py"));
    let perl = "perl -e '$| = 1; print qq(\\n); sub thirty { $x++ } thirty while 1'";
    for command in ["/usr/bin/python3 rounds.py", perl] {
        let process = start(&sandbox, command);
        for (name, expected) in [
            ("== thirty", [0.0, 1.0, 0.0]),
            ("~ thirt*", [0.0, 1.0, 0.0]),
            ("== getpwnam", [0.0, 0.0, 1.0]),
            ("== vfs_rename", [0.0, 0.0, 1.0]),
        ] {
            assert_near(
                verdicts(&sandbox, "", name, process.pid()),
                expected,
                0.02,
                &format!("{command} {name}"),
            );
        }
        // The kernel must not take "may hold" for true either.
        let negated = verdicts(&sandbox, "-g", "!= thirty", process.pid());
        assert_near(negated, [0.0, 1.0, 0.0], 0.02, command);
        sandbox.record(&format!("--call-graph dwarf -p {} --duration 100ms", process.pid()));
        sandbox.run("recorder filter 'stack == thirty' -i perf.data -o kept").succeeds();
        let event = crate::safety::stats_of(&sandbox, "kept").only_event();
        assert!(
            event.kept > 0 && event.undecided == event.kept && event.filtered == 0,
            "{event:?}"
        );
    }
}

#[test]
fn a_guess_through_a_jvm_that_is_not_read_is_no_whole_stack() {
    let sandbox = sandbox!(Paired);
    let Some(java) = super::java::javas(&sandbox).into_iter().next() else { return };
    let process = start(&sandbox, &format!("{java} -XX:-Inline Rounds"));
    for flags in ["", "-g"] {
        assert_near(
            verdicts(&sandbox, flags, "== Rounds.thirty", process.pid()),
            [0.0, 1.0, 0.0],
            0.05,
            flags,
        );
        let event = sandbox.stats().only_event();
        assert!(
            event.cut_stacks.iter().map(|it| it.1).sum::<u64>() * 10 > event.kept * 9,
            "{event:?}"
        );
    }
    sandbox.run("recorder report").succeeds().says(&["Java", "--runtimes"]);
}

#[test]
fn a_function_that_node_only_interprets_is_no_certain_no() {
    let sandbox = sandbox!(Paired);
    let source = "function hot() { for (let i = 0; i < 1e9; i++); }
        function outer() { require('fs').writeSync(1, '\\n'); for (;;) hot() } outer()";
    write(&sandbox, "outer.js", source);
    if sandbox.has_program("node") {
        let process = start(&sandbox, "node --perf-basic-prof outer.js");
        let found = verdicts(&sandbox, "", "== outer", process.pid());
        fs::remove_file(format!("/tmp/perf-{}.map", process.pid())).unwrap();
        assert_near(found, [0.0, 1.0, 0.0], 0.1, "node");
    }
}
