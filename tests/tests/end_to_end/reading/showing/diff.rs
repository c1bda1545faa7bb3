//! `recorder diff`

use std::fs;

use recorder_tests::sandbox;

use super::super::builder::{LEAF, MAIN, NAMES, Recording, Sample, WORK};
use super::super::{json, squeezed};
use super::{read, record_faults, record_wanted_faults};

#[test]
fn shares_are_normalised_by_weight() {
    let sandbox = sandbox!();
    for (file, periods) in [("before", [1, 1, 2]), ("after", [60, 0, 40])] {
        let mut recording = Recording::default().with_names(&sandbox);
        let stacks = [&[WORK, MAIN][..], &[LEAF, MAIN], &[MAIN]].into_iter().zip(periods);
        for (stack, period) in stacks.filter(|(_, period)| *period > 0) {
            recording.sample(Sample { period, ..Sample::at(1, stack) });
        }
        fs::write(sandbox.path(file), recording.as_file()).unwrap();
    }
    let outcome =
        sandbox.run(&format!("recorder diff before after {NAMES} -o change.svg")).succeeds();
    assert!(!outcome.stderr.contains("different"), "{}", outcome.stderr);
    let rows = squeezed(&outcome.stdout);
    let expected = [
        ("25.00% 60.00% +35.00%", "work"),
        ("25.00% 0.00% -25.00%", "leaf"),
        ("50.00% 40.00% -10.00%", "main"),
    ];
    assert_eq!(rows.len(), expected.len(), "{rows:?}");
    for (row, (shares, name)) in rows.iter().zip(expected) {
        assert!(row.starts_with(shares) && row.ends_with(name), "{rows:?}");
    }
    assert!(read(&sandbox, "change.svg").contains("<title>work (60 ns, 60.00%; +35.00%)"));
    let large = json(&sandbox, &format!("diff before after {NAMES} --percent-limit 30"));
    assert_eq!(large["rows"].as_array().unwrap().len(), 1);
    assert_eq!(large["rows"][0]["delta_percent"], 35.0);
}

#[test]
fn different_filters_and_events_get_a_warning() {
    let sandbox = sandbox!();
    record_faults(&sandbox);
    record_wanted_faults(&sandbox);
    let outcome = sandbox.run("recorder diff").succeeds().says(&[
        "different filters",
        "0x400000000000",
        "0x300000000000",
    ]);
    assert!(!outcome.stderr.contains("different events"), "{}", outcome.stderr);
    sandbox.record("-e minor-faults -c 1 -- faults 100 300");
    sandbox
        .run("recorder diff")
        .succeeds()
        .says(&["different events, page-faults and minor-faults"]);
}
