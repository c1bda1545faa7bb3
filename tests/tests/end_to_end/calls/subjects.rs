//! Which calls count: those of several functions, and the innermost.

use super::*;

#[test]
fn each_of_two_functions_has_its_own_figures() {
    let sandbox = sandbox!();
    sandbox.record(&format!("{FAULTS} --calls handle --calls between_requests -- requests handle"));
    assert_eq!(faults(&sandbox), [2 * SLOW_CALLS, 2 * (CALLS - SLOW_CALLS) + CALLS]);
    let calls = &stats(&sandbox)["calls"];
    for (index, name) in ["handle", "between_requests"].into_iter().enumerate() {
        let subject = &calls["subjects"][index];
        let lengths = subject["lengths"].as_array().unwrap().iter();
        assert_eq!(lengths.map(|it| it["calls"].as_u64().unwrap()).sum::<u64>(), CALLS);
        assert_eq!(subject["subject"], name);
    }
    assert_eq!(calls["count"], 2 * CALLS);
    let report = sandbox.run("recorder report").succeeds().stdout;
    assert_eq!(report.matches("all calls").count(), 2, "{report}");
}

#[test]
fn with_innermost_only_calls_without_another_inside_count() {
    let sandbox = sandbox!();
    let flags = format!("{FAULTS} --calls handle_recursively --innermost {SLOW}");
    sandbox.record(&format!("{flags} -- requests handle_recursively"));
    let calls = &stats(&sandbox)["calls"];
    let figures = [&calls["count"], &calls["slow"], &calls["nested"]];
    assert_eq!(figures, [CALLS, SLOW_CALLS, 3 * CALLS], "{calls}");
    // Only the outermost calls take these faults.
    assert_eq!(faults(&sandbox), [0, 0]);
}

#[test]
fn the_task_that_blocks_tokio_is_found() {
    let sandbox = sandbox!();
    if !sandbox.has_program("tokio-callers") {
        return;
    }
    let line =
        "recorder flamegraph --wall --calls tokio::runtime::task::raw::poll --slower-than 50ms";
    let command = "tokio-callers blocking 5";
    sandbox.run(&format!("{line} -- {command}")).succeeds().says(&["--innermost times them"]);
    sandbox.run(&format!("{line} --innermost -- {command}")).succeeds();
    let (stacks, calls) = (folded(&sandbox, ""), &stats(&sandbox)["calls"]);
    assert!(share_of(&stacks, "block_executor") > 0.9 && calls["slow"] == 5, "{stacks:?} {calls}");
}

#[test]
fn a_function_of_python_or_java_is_refused_with_what_works() {
    let sandbox = sandbox!(Paired);
    for (runtime, command) in [("Python", "/usr/bin/python3 -c pass"), ("Java", "java -version")] {
        if sandbox.has_program(command.split(' ').next().unwrap()) {
            let outcome = sandbox.run(&format!("recorder record --calls serve_order -- {command}"));
            outcome.exits_with(1).says(&[runtime, "not supported", "stack == serve_order"]);
        }
    }
}
