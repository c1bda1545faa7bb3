//! Code that has no symbols: how it is grouped, and what recorder says about it.

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

use super::{FAULTS, read_elsewhere, shell};

/// Records a stripped copy of `faults`. Returns the labels of `touch_wanted` and `touch_other`.
fn record_stripped(sandbox: &Sandbox, wanted: u32) -> [String; 2] {
    shell(sandbox, "strip -o app bin/faults");
    sandbox.record(&format!("{FAULTS} --call-graph dwarf -- ./app {wanted} 300"));
    ["touch_wanted", "touch_other"].map(|name| {
        let address = shell(sandbox, &format!("nm bin/faults | sed -n 's/ . {name}$//p'"));
        format!("[app+{:#x}]", u64::from_str_radix(address.trim(), 16).unwrap())
    })
}

fn diff_rows(sandbox: &Sandbox) -> Vec<(String, i64)> {
    let diff: Value = serde_json::from_str(&read_elsewhere(sandbox, "diff --json").stdout).unwrap();
    let row = |row: &Value| {
        (row["symbol"].as_str().unwrap().into(), row["delta_period"].as_i64().unwrap())
    };
    diff["rows"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn it_is_grouped_by_function_and_each_group_can_be_filtered() {
    let sandbox = sandbox!(Paired);
    let [wanted, other] = record_stripped(&sandbox, 100);
    let svg = read_elsewhere(&sandbox, "export --format svg").stdout;
    for (label, samples) in [(&wanted, 100), (&other, 300)] {
        assert!(svg.contains(&format!("<title>{label} ({samples} events")), "{label}");
        let filter = format!("--filter 'stack == \"{label}\"'");
        assert_eq!(
            read_elsewhere(&sandbox, &format!("script -G {filter}")).stdout.lines().count(),
            samples
        );
        sandbox
            .run(&format!("recorder record {FAULTS} {filter} -o some -- ./app 100 300"))
            .succeeds();
        assert_eq!(
            sandbox.run("recorder script -G -i some").succeeds().stdout.lines().count(),
            samples
        );
    }
    record_stripped(&sandbox, 700);
    let rows = diff_rows(&sandbox);
    assert!(rows.contains(&(wanted, 600)) && rows.contains(&(other, 0)), "{rows:?}");

    // In another build the same offset belongs to another function, so `diff` must not match by it.
    shell(&sandbox, "strip -o app bin/inlined");
    sandbox.record(&format!("{FAULTS} -- ./app"));
    assert!(diff_rows(&sandbox).iter().all(|(name, _)| !name.starts_with("[app+")));
}

#[test]
fn one_note_says_where_why_and_what_helps() {
    let sandbox = sandbox!(Paired);
    record_stripped(&sandbox, 100);
    for view in ["report", "script", "export --format svg", "export --format firefox"] {
        let said = sandbox
            .run(&format!("recorder {view}"))
            .succeeds()
            .says(&["in app, which is stripped", "-dbgsym"]);
        assert_eq!(said.stderr.matches("have no name").count(), 1, "{view}");
    }
    shell(&sandbox, "cp bin/faults app");
    sandbox.record(&format!("{FAULTS} -N -- ./app 100 30000"));
    assert_eq!(sandbox.run("recorder report").succeeds().stderr, "");
    shell(&sandbox, "rm app");
    sandbox.run("recorder report").succeeds().says(&["/app, which is missing", "--symfs"]);

    sandbox.record("-e cpu-clock:u -- sh -c 'seq 2000000 | gzip > /dev/null'");
    sandbox
        .run("recorder report")
        .succeeds()
        .says(&["in gzip, which is stripped; install gzip-dbgsym"]);
}
