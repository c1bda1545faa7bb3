//! Finding a moment in a recording.

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

/// Records six processes that each take 100 faults, a fifth of a second apart. Returns the date and
/// time in the pause after each.
fn record(sandbox: &Sandbox) -> Vec<String> {
    let script = r#"for turn in 1 2 3 4 5 6; do faults 100 0 > /dev/null; sleep 0.1; date -u "+%F %T.%3N UTC"; sleep 0.1; done"#;
    let flags = "-e page-faults -c 1 --filter 'sym == touch_wanted'";
    let outcome = sandbox.run(&format!("recorder record {flags} -- sh -c '{script}'")).succeeds();
    outcome.stdout.lines().map(Into::into).collect()
}

fn count(sandbox: &Sandbox, prefix: &str, range: &str) -> usize {
    sandbox
        .run(&format!("env {prefix} recorder script -F time --time '{range}'"))
        .succeeds()
        .stdout
        .lines()
        .count()
}

#[test]
fn a_range_is_given_as_a_log_has_it() {
    let sandbox = sandbox!();
    let dates = record(&sandbox);
    assert_eq!(count(&sandbox, "", &format!("{},{}", dates[0], dates[2])), 200);
    let local = |date: &str| {
        sandbox.run(&format!("env TZ=XYZ-9:30 date -d '{date}' +%T.%3N")).succeeds().stdout
    };
    assert_eq!(
        count(
            &sandbox,
            "TZ=XYZ-9:30",
            &format!("{},{}", local(&dates[1]).trim(), local(&dates[4]).trim())
        ),
        300
    );
    assert_eq!(
        [",+100ms", "+0.1,", "0%-50%", "50%/2"].map(|range| count(&sandbox, "", range)),
        [100, 500, 300, 300]
    );
    sandbox.run("recorder report --time 1,2").succeeds().says(&[
        "selects no sample",
        &dates[0][..10],
        "+0 to +1.",
    ]);
    let piped = "sh -c 'recorder record -o - -- true | recorder report -i - --time 10%'";
    sandbox.run(piped).exits_with(1).says(&["save it to a file"]);
}

#[test]
fn times_of_day_and_steps_of_time_are_those_of_perf() {
    let sandbox = sandbox!();
    let dates = record(&sandbox);
    let header = sandbox.run("recorder report --header-only").succeeds().stdout;
    assert!(
        header.contains(&format!("date of first sample : {}", &dates[0][..10]))
            && header.contains("sample duration"),
        "{header}"
    );
    let rows = |text: &str| {
        let rows = text.lines().filter(|line| !line.starts_with('#') && !line.is_empty());
        Vec::from_iter(rows.map(|row| Vec::from_iter(row.split_whitespace()).join(" ")))
    };
    let commands = [
        "script -F tid,tod,time",
        "script --ns -F tod",
        "report --stdio --sort time,overhead,sym",
        "report --stdio --sort time,overhead --time-quantum 500ms",
        "report --stdio --sort time,sym",
    ];
    for (perf, command) in
        sandbox.perfs().into_iter().flat_map(|perf| commands.map(|it| (perf, it)))
    {
        let ours = sandbox.run(&format!("recorder {command}")).succeeds().stdout;
        assert_eq!(rows(&ours), rows(&sandbox.perf_on_filtered(perf, command)), "{perf} {command}");
    }
}

#[test]
fn a_wait_counts_in_each_step_that_it_covers() {
    let sandbox = sandbox!();
    sandbox.run("recorder record -e offcpu-time --filter 'wait > 500ms' -- sleep 1").succeeds();
    let report =
        sandbox.run("recorder report --json --no-children --sort time,overhead").succeeds().stdout;
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    let periods = Vec::from_iter(
        report["events"][0]["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["period"].as_u64().unwrap()),
    );
    assert_eq!(periods[1..10], [100_000_000; 9]);
    assert_eq!(periods.iter().sum::<u64>(), sandbox.stats().only_event().kept_period);
}
