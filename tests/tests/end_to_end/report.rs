//! `recorder report`, with perf as the oracle.

use std::fs;

use recorder_tests::faults::KEEP_WANTED;
use recorder_tests::sandbox;
use recorder_tests::stats::BY_FUNCTION;

#[test]
fn the_hottest_functions_follow_the_ledger() {
    let sandbox = sandbox!(Paired);
    let filter = "addr >= 0x200000000000, addr < 0x400000000000";
    sandbox.record(&format!("-e page-faults -c 1 --filter '{filter}' -- faults 100 300"));
    let report = sandbox.run(&format!("recorder report {BY_FUNCTION} -t,")).succeeds().stdout;
    let ledger: String = report.lines().take_while(|line| !line.contains("touch_")).collect();
    let filtered = sandbox.stats().only_event().filtered.to_string();
    assert!(["kept", "filtered", &filtered].iter().all(|word| ledger.contains(word)), "{report}");
    let rows = report.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let rows: Vec<_> = rows.map(|row| row.replace(' ', "")).collect();
    assert_eq!(rows, ["75.00%,300,[.]touch_other", "25.00%,100,[.]touch_wanted"]);
}

#[test]
fn stats_have_the_layout_of_perf_6_12() {
    let sandbox = sandbox!(Paired);
    if sandbox.has_perf("perf-6.12") {
        sandbox.record(&format!("{KEEP_WANTED} -e minor-faults -- faults 100 300"));
        let ours = sandbox.run("recorder report --stats").succeeds().stdout;
        assert_eq!(ours, sandbox.perf("perf-6.12", "report --stats"));
    }
}

#[test]
fn perfs_own_recordings_are_read() {
    let sandbox = sandbox!(Paired);
    for perf in sandbox.perfs() {
        let flags = "-N --no-bpf-event -o perf.data -e page-faults -c 1";
        sandbox.run(&format!("{perf} record {flags} -- faults -c 1 300 400")).succeeds();
        let expected = [("touch_other".to_owned(), 800), ("touch_wanted".to_owned(), 600)];
        assert_eq!(sandbox.functions()[..2], expected, "{perf}");
    }
}

#[test]
fn files_that_are_not_recordings_get_a_plain_error() {
    let sandbox = sandbox!(Paired);
    fs::write(sandbox.path("empty"), "").unwrap();
    fs::write(sandbox.path("prose"), "not a recording\n".repeat(20)).unwrap();
    for name in ["missing", "empty", "prose"] {
        sandbox
            .run(&format!("recorder report -i {name}"))
            .exits_with(1)
            .says(&["recorder: ", name]);
    }
}
