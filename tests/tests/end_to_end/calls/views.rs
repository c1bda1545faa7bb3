//! How calls appear in files and views.

use super::*;

fn record(sandbox: &Sandbox, flags: &str) {
    sandbox
        .run(&format!("recorder record {FAULTS} --calls handle {SLOW} {flags} -- requests handle"))
        .succeeds();
}

#[test]
fn report_has_the_histogram_and_any_view_takes_one_call() {
    let sandbox = sandbox!();
    record(&sandbox, "");
    let calls = assert_only_slow_calls(&sandbox);
    let lengths = calls["lengths"].as_array().unwrap();
    let from = |least| {
        lengths
            .iter()
            .filter(move |it| it["from"].as_u64() >= Some(least))
            .map(|it| it["calls"].as_u64().unwrap())
    };
    assert_eq!([from(0).sum::<u64>(), from(250_000_000).sum()], [CALLS, SLOW_CALLS]);
    let below = |key: &str| calls["below"][key].as_u64().unwrap();
    assert!(below("p50") < 5_000_000 && below("p99") > 300_000_000, "{calls}");
    let (report, third) = (sandbox.run("recorder report").succeeds().stdout, &calls["slowest"][2]);
    let row =
        report.lines().find(|line| line.split_whitespace().take(2).eq(["#", "3"])).expect(&report);
    assert!(
        row.contains(&format!(" {}  ", third["tid"])) && report.contains("16 took 250ms or more"),
        "{report}"
    );

    let script = sandbox.run("recorder script --json --call 3").succeeds().stdout;
    let samples =
        Vec::from_iter(script.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert!(samples.len() >= 2 && samples.iter().all(|it| it["tid"] == third["tid"]), "{script}");
    assert_eq!(
        folded(&sandbox, "--call 3").iter().map(|it| it.1).sum::<u64>(),
        samples.len() as u64
    );
    sandbox.run("recorder report --call 17").exits_with(1).says(&["up to 16"]);
    for perf in sandbox.perfs() {
        assert_eq!(
            sandbox.perf_on_filtered(perf, "script -F tid").lines().count() as u64,
            sandbox.stats().only_event().kept
        );
    }
}

#[test]
fn exports_mark_them_and_a_filtered_copy_keeps_them() {
    let sandbox = sandbox!();
    record(&sandbox, "");
    let profile: Value =
        serde_json::from_str(&sandbox.run("recorder export --format firefox").succeeds().stdout)
            .unwrap();
    let markers = profile["threads"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["markers"]["data"].as_array().unwrap());
    assert_eq!(
        markers
            .filter(|it| it["type"] == "SlowCall" && it["length"].as_f64() > Some(300.0))
            .count(),
        16
    );
    let picture = sandbox.run("recorder export --format svg").succeeds().stdout;
    assert!(picture.contains("inside the 16 of 320 calls of handle that took 250ms or more"));

    let before = stats(&sandbox)["calls"].take();
    sandbox.run("recorder filter -o perf.data 'sym == handle'").succeeds();
    assert_eq!(stats(&sandbox)["calls"], before);
}

/// Returns the file name and the `report --stats` JSON of each part or snapshot.
fn excerpts(sandbox: &Sandbox) -> Vec<(String, Value)> {
    let names = sandbox.run("sh -c 'ls perf.data.2*'").succeeds().stdout;
    let read = |name: &str| {
        sandbox.run(&format!("recorder report --stats --json -i {name}")).succeeds().stdout
    };
    names.lines().map(|name| (name.into(), serde_json::from_str(&read(name)).unwrap())).collect()
}

#[test]
fn parts_add_up_to_the_whole() {
    let sandbox = sandbox!();
    record(&sandbox, "--switch-output=200ms");
    let parts = excerpts(&sandbox);
    let total =
        |key: &str| parts.iter().map(|it| it.1["calls"][key].as_u64().unwrap()).sum::<u64>();
    assert_eq!([total("count"), total("slow")], [CALLS, SLOW_CALLS]);
    assert!(
        parts.len() > 1 && parts.iter().all(|it| it.1["events"][0]["undecided"] == 0),
        "{parts:?}"
    );
}

#[test]
fn a_slow_call_leads_to_one_snapshot_of_everything() {
    let sandbox = sandbox!();
    for (gap, snapshots) in [("", 1), ("=200ms", 2)] {
        sandbox.run("sh -c 'rm -f perf.data*'").succeeds();
        let flags = format!("{FAULTS} --calls handle {SLOW} --overwrite --snapshot-on-slow{gap}");
        let mut process = waiting(&sandbox, "requests handle");
        let recorder = sandbox.attach(&format!("{flags} -p {}", process.pid()));
        process.send_line();
        process.read_line();
        std::thread::sleep(std::time::Duration::from_millis(300));
        recorder.finish().succeeds();
        let found = excerpts(&sandbox);
        assert_eq!(found.len(), snapshots, "{found:?}");
        let (name, ledger) = &found[0];
        assert_eq!(
            [&ledger["calls"]["slow"], &ledger["events"][0]["filtered"]],
            [8, 0],
            "{ledger}"
        );
        assert!(share_of(&folded(&sandbox, &format!("-i {name}")), "between_requests") > 0.1);
    }
}
