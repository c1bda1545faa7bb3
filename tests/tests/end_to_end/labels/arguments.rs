//! Expressions that start from an argument, and the labels of calls.

use super::*;

/// The number of calls with each value of a label.
fn calls(sandbox: &Sandbox, label: &str) -> Counts {
    add_up(
        &json(sandbox, "report --stats")["calls"]["subjects"][0]["labels"][label],
        "/value",
        "count",
    )
}

#[test]
fn each_kind_of_probe_event_has_arguments() {
    let sandbox = sandbox!();
    for (event, expression, values) in [
        ("uprobe:labelled:serve", "shape(arg2)", SHAPES),
        ("uprobe:labelled:serve", "str(arg0->customer->name)", ["ann", "bob", "cyrillus"]),
        ("sdt_shop:start", "shape(arg1)", SHAPES),
    ] {
        sandbox.record(&format!("-e {event} --label 'x={expression}' -- labelled"));
        assert_eq!(samples(&sandbox, "x"), counts(values, &[10; 3]), "{event} {expression}");
    }
    for flags in ["", "--call-graph dwarf", "-g", "--filter 'label.x == second'"] {
        let event = "-e task:task_rename --label 'x=str(arg2)'";
        let command = "sh -c 'printf first > /proc/self/comm; printf second > /proc/self/comm'";
        sandbox.run(&format!("recorder record {event} {flags} -- {command}")).succeeds();
        let names = samples(&sandbox, "x");
        assert_eq!(
            (names.get("second"), names.len() == 1),
            (Some(&1), flags.contains("filter")),
            "{flags}: {names:?}"
        );
    }
}

#[test]
fn the_arguments_of_a_call_hold_for_its_samples_and_divide_its_count() {
    let sandbox = sandbox!();
    for (subject, text) in [("serve", "arg2"), ("shop:start..shop:done", "arg1")] {
        let labels = format!("--label 'q=shape({text})' --label k=kind");
        sandbox.record(&format!("{KEEP_WANTED} --calls {subject} {labels} -- labelled"));
        assert_eq!(samples(&sandbox, "q"), faults(SHAPES), "{subject}");
        assert_eq!(calls(&sandbox, "q"), counts(SHAPES, &[10; 3]), "{subject}");
        assert_eq!(calls(&sandbox, "k"), counts(["1", "2", "3"], &[10; 3]), "{subject}");
    }
}

/// The kernel cannot read that page, so userspace finishes the value from the binary.
#[test]
fn calls_get_a_constant_text_that_is_not_mapped_in() {
    let sandbox = sandbox!();
    sandbox.record(&format!("{KEEP_WANTED} --calls serve --label 'c=str(constant)' -- labelled"));
    assert_eq!(calls(&sandbox, "c"), counts(["far"], &[30]));
}

#[test]
fn a_span_between_tracepoints_has_their_arguments_and_each_slow_call_its_labels() {
    let sandbox = sandbox!(Paired);
    let span = "syscalls:sys_enter_mknodat..syscalls:sys_exit_mknodat";
    let flags = format!("--calls {span} --slower-than 1ns --label 'path=str(arg1)'");
    sandbox.record(&format!("{flags} -- mkfifo first second"));
    let expected = counts(["first", "second"], &[1, 1]);
    assert_eq!(calls(&sandbox, "path"), expected);
    let slowest = &json(&sandbox, "report --stats")["calls"]["slowest"];
    assert!(add_up(slowest, "/labels/path", "pid").keys().eq(expected.keys()), "{slowest}");
}

#[test]
fn calls_beyond_the_limit_on_values_are_counted_together() {
    let sandbox = sandbox!();
    sandbox.record(&format!("{KEEP_WANTED} --calls serve --label n=arg1 -- labelled many"));
    let mut calls = calls(&sandbox, "n");
    assert_eq!(calls.remove(r#"{"other":true}"#), Some(100));
    assert!(calls.len() == 500 && calls.values().all(|&count| count == 1), "{calls:?}");
    assert_eq!(samples(&sandbox, "n").len(), 600);
    assert!(sandbox.run("recorder report").succeeds().stdout.contains("[other] is the values"));
}
