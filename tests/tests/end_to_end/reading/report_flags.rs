//! The flags of `report`, on a recording small enough to add up by eye.

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::json;

use super::builder::*;
use super::{json, lines};

fn save_recording(sandbox: &Sandbox) {
    let mut recording = Recording::default().with_names(sandbox);
    recording.fork(1, 200, 200);
    recording.comm(2, 200, b"helper");
    recording.sample(Sample { period: 60, ..Sample::at(SECOND, &[LEAF, WORK, MAIN]) });
    for time in [2 * SECOND, 3 * SECOND] {
        recording.sample(Sample { period: 15, cpu: 1, ..Sample::at(time, &[WORK, WORK, MAIN]) });
    }
    let stack = [KERNEL_FRAMES, KERNEL_TEXT + 0x100, USER_FRAMES, MAIN];
    recording.sample(Sample { pid: 200, tid: 200, period: 10, ..Sample::at(4 * SECOND, &stack) });
    recording.save(sandbox);
}

#[test]
fn rows_are_sorted_filtered_and_weighted_by_period() {
    let sandbox = sandbox!();
    save_recording(&sandbox);
    let cases: [(&str, &[&str]); 11] = [
        ("-s sym -n", &["60.00% 1 [.] leaf", "30.00% 2 [.] work", "10.00% 1 [k] handle_fault"]),
        ("-s comm", &["90.00% app", "10.00% helper"]),
        ("-s pid", &["90.00% 100:app", "10.00% 200:helper"]),
        ("-s tid", &["90.00% 100:app", "10.00% 200:helper"]),
        ("-s dso", &["90.00% [JIT] tid 100", "10.00% [kernel.kallsyms]"]),
        ("-s cpu", &["70.00% 000", "30.00% 001"]),
        ("-s sym --percent-limit 20", &["60.00% [.] leaf", "30.00% [.] work"]),
        ("-s sym --comms helper", &["10.00% [k] handle_fault"]),
        ("-s comm --dsos '[kernel.kallsyms]'", &["10.00% helper"]),
        ("-s comm --symbols work,handle_fault", &["30.00% app", "10.00% helper"]),
        ("-s sym --time 2.5,", &["60.00% [.] work", "40.00% [k] handle_fault"]),
    ];
    for (flags, expected) in cases {
        let printed = lines(&sandbox, &format!("report {NAMES} --no-children -g none {flags}"));
        assert_eq!(printed, expected, "{flags}");
    }
}

#[test]
fn the_coverage_says_when_it_is_of_one_column() {
    let sandbox = sandbox!();
    save_recording(&sandbox);
    for (flags, line) in [
        ("", "# The table covers 100.00%"),
        ("-S main", "# The column Self covers 0.00%"),
        ("-S leaf --no-children", "# The table covers 60.00%"),
    ] {
        let report = sandbox.run(&format!("recorder report {NAMES} {flags}")).succeeds().stdout;
        assert!(report.contains(line), "{report}");
    }
}

#[test]
fn callers_are_charged_once_and_graphs_run_either_way() {
    let sandbox = sandbox!();
    save_recording(&sandbox);
    let report = |flags: &str| lines(&sandbox, &format!("report {NAMES} -s sym {flags}"));
    assert_eq!(
        report("-g none --percent-limit 20"),
        ["100.00% 0.00% [.] main", "90.00% 30.00% [.] work", "60.00% 60.00% [.] leaf"]
    );
    assert_eq!(report("--no-children -S leaf -g folded,callee")[1], "60.00% leaf;work;main");
    assert_eq!(report("--no-children -S leaf -g folded,caller")[1], "60.00% main;work;leaf");
    let with_own_threshold = report("-S main -g graph,0.5 --percent-limit 50");
    assert_eq!(with_own_threshold, report("-S main"));
    let graph = ["|", "|--90.00%--work", "| |", "| |--60.00%--leaf", "| |", "| --30.00%--work"];
    assert_eq!(report("-S main")[1..], [&graph[..], &["|", "--10.00%--handle_fault"]].concat());
}

#[test]
fn rows_that_tie_put_callers_first() {
    let sandbox = sandbox!();
    let mut recording = Recording::default().with_names(&sandbox);
    recording.sample(Sample::at(1, &[LEAF, MAIN, WORK]));
    recording.save(&sandbox);
    assert_eq!(
        lines(&sandbox, &format!("report {NAMES} -s sym -g none")),
        ["100.00% 0.00% [.] work", "100.00% 0.00% [.] main", "100.00% 100.00% [.] leaf"]
    );
}

#[test]
fn json_has_the_rows_and_the_share_that_they_cover() {
    let sandbox = sandbox!();
    save_recording(&sandbox);
    let flags = format!("{NAMES} -s comm,sym -S work -g folded");
    let event = &json(&sandbox, &format!("report {flags}"))["events"][0];
    assert_eq!(event["coverage_percent"], 30.0);
    let stacks = json!([
        {"frames": ["work", "leaf"], "samples": 1, "period": 60},
        {"frames": ["main", "work", "work"], "samples": 2, "period": 30},
    ]);
    let row = json!({
        "samples": 2, "period": 30, "percent": 30.0,
        "children_samples": 3, "children_period": 90, "children_percent": 90.0,
        "comm": "app", "symbol": "work", "kernel": false, "inlined": false, "stacks": stacks,
    });
    assert_eq!(event["rows"], json!([row]));
    let text = sandbox.run(&format!("recorder report --header {flags}")).succeeds().stdout;
    assert!(text.contains("hostname : made-up") && text.contains("covers 30.00%"), "{text}");
}

#[test]
fn an_empty_report_says_why() {
    let sandbox = sandbox!();
    let report = |flags: &str| sandbox.run(&format!("recorder report {flags}")).succeeds().stdout;
    save_recording(&sandbox);
    assert!(report("--time 9,").contains("widen --time"));
    Recording::default().with_names(&sandbox).save(&sandbox);
    assert!(report("").contains("never reached its period"));
    sandbox.record("-e page-faults -c 1 --filter 'addr == 1' -- faults 10 10");
    assert!(report("").contains("its filter dropped them all"));
}

#[test]
fn another_users_file_needs_force() {
    let sandbox = sandbox!();
    save_recording(&sandbox);
    sandbox.run("chown 54321 perf.data").succeeds();
    for command in ["report", "script"] {
        sandbox.run(&format!("recorder {command}")).exits_with(1).says(&["another user", "-f"]);
        sandbox.run(&format!("recorder {command} --force")).succeeds();
    }
}
