//! What cannot work is refused before the workload starts, and leaves earlier recordings intact.

use std::fs;
use std::os::unix::fs::{chown, symlink};

use recorder_tests::process::Outcome;
use recorder_tests::sandbox;
use recorder_tests::sandbox::{Sandbox, USER};

/// Runs a command line, and checks that it neither started its workload nor changed an earlier
/// recording. The workload, if there is one, must be `touch started`.
#[track_caller]
pub fn run_without_side_effects(sandbox: &Sandbox, line: &str) -> Outcome {
    let files = ["perf.data", "perf.data.old"];
    for name in files {
        fs::write(sandbox.path(name), name).unwrap();
        chown(sandbox.path(name), Some(USER), None).unwrap();
    }
    let outcome = sandbox.run(line);
    assert!(!sandbox.path("started").exists(), "the workload ran: {outcome:?}");
    for name in files {
        assert!(fs::read(sandbox.path(name)).unwrap() == name.as_bytes(), "{name}: {outcome:?}");
    }
    outcome
}

#[track_caller]
pub fn assert_refused(sandbox: &Sandbox, prefix: &str, flags: &str, phrases: &[&str]) -> Outcome {
    let line = format!("{prefix} recorder record {flags} -- touch started");
    run_without_side_effects(sandbox, &line).exits_with(1).says(&["recorder: "]).says(phrases)
}

#[test]
fn bad_events_are_named() {
    let sandbox = sandbox!(Paired);
    assert_refused(&sandbox, "", "-e page-fualts", &["page-fualts"]);
    assert_refused(&sandbox, "", "-e nopmu/event=1/", &["nopmu"]);
    assert_refused(&sandbox, "", "-e software/noterm=1/", &["noterm"]);
    assert_refused(&sandbox, "", "-e '{page-faults,cs'", &["{page-faults,cs"]);
    assert_refused(&sandbox, "", "-e mem:nowhere", &["nowhere"]);
}

#[test]
fn targets_that_do_not_exist_are_named() {
    let sandbox = sandbox!(Paired);
    // 4194305 is above the largest pid that Linux allows.
    assert_refused(&sandbox, "", "-p 4194305", &["4194305"]);
    assert_refused(&sandbox, "", "-t 4194305", &["4194305"]);
    assert_refused(&sandbox, "", "-C 8191", &["8191"]);
    assert_refused(&sandbox, "", "-e page-faults -G no-such-cgroup", &["no-such-cgroup"]);
}

#[test]
fn a_command_that_is_missing_or_cannot_run_is_refused() {
    let sandbox = sandbox!(Paired);
    fs::write(sandbox.path("not-executable"), "").unwrap();
    for command in ["no-such-command", "./not-executable"] {
        let outcome = run_without_side_effects(&sandbox, &format!("recorder record -- {command}"));
        outcome.exits_with(1).says(&["recorder: ", command]);
    }
    assert!(
        !run_without_side_effects(&sandbox, "recorder record").says(&["command"]).status.success()
    );
}

#[test]
fn unwritable_outputs_are_named() {
    let sandbox = sandbox!(Paired);
    assert_refused(&sandbox, "", "-o missing/out", &["missing"]);
    assert_refused(&sandbox, "", "-o bin", &["bin"]);
    symlink("perf.data", sandbox.path("link")).unwrap();
    assert_refused(&sandbox, "", "-o link", &["link"]);
}

#[test]
fn usage_errors_exit_with_2() {
    let sandbox = sandbox!(Paired);
    for flags in ["--no-such-flag", "-c many", "-m lots", "--duration soon", "-u no-such-user"] {
        run_without_side_effects(&sandbox, &format!("recorder record {flags} -- touch started"))
            .exits_with(2);
    }
}

#[test]
fn a_bad_filter_is_marked_with_a_caret() {
    let sandbox = sandbox!(Paired);
    let filters = [
        ("ip > 1, perod > 5", "perod"),
        ("addr > 0x10000000000000000", "0x1"),
        ("mem_op == l1_hit", "l1_hit"),
        ("ip > 1 || || ip > 2", "|| ip > 2"),
        ("ip > 1)", ")"),
    ];
    for (filter, culprit) in filters {
        let flags = format!("-e page-faults --filter '{filter}'");
        let stderr = assert_refused(&sandbox, "", &flags, &[filter, "^"]).stderr;
        let lines: Vec<_> = stderr.lines().collect();
        let caret = lines.iter().position(|line| line.contains('^')).unwrap();
        assert_eq!(lines[caret].find('^'), lines[caret - 1].find(culprit), "{stderr}");
    }
}

#[test]
fn filters_that_cannot_work_say_why() {
    let sandbox = sandbox!(Paired);
    assert_refused(&sandbox, "", "--filter 'perod > 5'", &["period"]);
    assert_refused(&sandbox, "", "--filter 'cgroup == /no-such-cgroup'", &["no-such-cgroup"]);
    let too_long: Vec<_> = (0..257).map(|n| format!("addr == {}", 2 * n)).collect();
    assert_refused(&sandbox, "", &format!("--filter '{}'", too_long.join(" || ")), &["256"]);
}
