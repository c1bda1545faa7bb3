//! Filters as people type them, what is refused, and what recorder says about a filter.

use recorder_tests::perf_data::field;
use recorder_tests::sandbox;

use super::play::{PAGES, by_step, case, perform};
use crate::refusals::{assert_refused, run_without_side_effects};

#[test]
fn spellings_of_one_filter_agree() {
    let sandbox = sandbox!(Paired);
    let steps = "parse emit name=worker-1 parse emit read";
    let spellings = [
        r#"sym ~ "json_*" && comm == "worker-1""#,
        r"sym~json_*,comm=worker-1",
        "sym =~ «json_*» && comm == „worker-1“",
        r"SYM ~ '\''json_*'\'' AND Comm = '\''worker-1'\''",
        "sym ~ “json_*” and\n\tnot comm != ‘worker-1’\r\n",
        "sym in {json_parse, json_emit} and comm not in {scenes}",
        "mode = USER, comm == worker-1, period in 1..4K",
        // `&&` binds tighter than `||`, and the comma binds loosest.
        "sym == json_parse || sym == json_emit && mode == user, comm == worker-1",
    ];
    perform(&sandbox, steps, &spellings.map(|text| case(text, |s| [3, 4].contains(&s.step))));
}

#[test]
fn limits_are_named_when_they_are_passed() {
    let sandbox = sandbox!(Paired);
    let wide = vec!["sym == main"; 257].join(" || ");
    let deep = format!("{}sym == main{}", "(".repeat(65), ")".repeat(65));
    assert_refused(&sandbox, "", &format!("--filter '{wide}'"), &["256"]);
    assert_refused(&sandbox, "", &format!("--filter '{deep}'"), &["64"]);
}

#[test]
fn tests_without_a_meaning_are_refused() {
    let sandbox = sandbox!(Paired);
    for (filter, phrase) in [
        ("comm < 3", "=="),
        ("sym in a..b", "=="),
        ("mode == hypervisor", "kernel"),
        ("stak == main", "stack"),
        ("sym == a | sym == b", "join tests"),
        ("sym == main()", "parentheses"),
        ("sym in (a, b)", "braces"),
        ("comm under /a", "under"),
        ("cgroup under /no/such/group", "/no/such/group"),
    ] {
        assert_refused(&sandbox, "", &format!("--filter '{filter}'"), &[phrase]);
    }
}

#[test]
fn uid_and_gid_are_refused_where_userspace_would_decide() {
    let sandbox = sandbox!(Paired);
    assert_refused(&sandbox, "", "--filter 'uid == 0 || sym == main'", &["uid", "sample"]);
    assert_refused(&sandbox, "", "-e sched:sched_switch --filter 'gid == 0'", &["gid", "sample"]);
    let flags = "-e page-faults -c 1 -d --filter 'uid == 0, sym == json_emit'";
    let recording = sandbox.record(&format!("{flags} -- scenes parse emit"));
    assert_eq!(by_step(&recording.samples), [(1, PAGES)].into());
    sandbox.run("recorder script --filter 'uid == 0'").exits_with(1).says(&["uid", "sample"]);
}

#[test]
fn a_name_that_matched_nothing_gets_near_misses() {
    let sandbox = sandbox!(Paired);
    let workload = "scenes name=worker-1 parse load=bin/libalpha";
    let record = |filter: &str| {
        let flags = format!("-e page-faults -c 1 -g --filter '{filter}'");
        sandbox.run(&format!("recorder record {flags} -- {workload}")).succeeds()
    };
    let slips = [
        ("comm", "wroker-1", "worker-1"),
        ("dso", "libalpah", "libalpha"),
        ("sym", "json_prase", "json_parse"),
        ("stack", "handle_requets", "handle_request"),
    ];
    for (term, typed, meant) in slips {
        record(&format!("{term} == {typed}")).says(&["warning", "matched nothing", typed, meant]);
        let quiet = record(&format!("{term} == {meant}")).stderr;
        assert!(!quiet.contains("matched nothing"), "{quiet}");
    }
    record("comm == worker-*").says(&["matched nothing", "use `~`"]);
    record("sym ~ \"json_.*\"").says(&["matched nothing", "with a glob"]);
    record("pid > 0");
    for (term, typed, meant) in slips {
        let line = format!("recorder script --filter '{term} == {typed}'");
        sandbox.run(&line).says(&["matched nothing", meant]);
    }
}

#[test]
fn a_stack_test_records_stacks() {
    let recording =
        sandbox!(Paired).record("-e page-faults -c 1 --filter 'stack == main' -- scenes parse");
    assert!(recording.events[0].has(field::CALLCHAIN) && recording.samples.len() >= PAGES);
}

#[test]
fn a_dry_run_shows_that_userspace_tests_the_stacks_of_a_precise_event() {
    let sandbox = sandbox!(Paired);
    for (event, place) in
        [("cpu-clock", "runs in the kernel"), ("cpu-clock:p", "runs in userspace")]
    {
        let line = format!("recorder record --dry-run -e {event} --filter 'stack == main'");
        let plan = sandbox.run(&line).succeeds().stdout;
        assert!(plan.contains(place), "{plan}");
    }
}

#[test]
fn an_empty_range_of_a_tracepoints_field_is_refused() {
    let flags = "-e syscalls:sys_enter_write --filter 'fd in 3..3'";
    crate::refusals::assert_refused(&sandbox!(Paired), "", flags, &["this range is empty"]);
}

#[test]
fn a_dry_run_explains_and_does_nothing() {
    let sandbox = sandbox!(Paired);
    let flags = "-e page-faults --filter 'addr>4K and stack=main' \
        -e syscalls:sys_enter_write --filter 'count == 7, comm ~ work*'";
    for command in ["", "-- touch started"] {
        let line = format!("recorder record --dry-run {flags} {command}");
        let text = run_without_side_effects(&sandbox, &line).succeeds().stdout;
        for phrase in [
            "page-faults",
            "main",
            "count == 7",
            "work*",
            "kernel",
            "userspace",
            "filter: addr, callchain",
        ] {
            assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
        }
    }
}
