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
    sandbox.run("recorder diff before after --json -o -").exits_with(1).says(&["give -o a file"]);
}

#[test]
fn a_build_that_is_twice_as_slow_shows_in_time_and_small_changes_are_marked_as_noise() {
    let sandbox = sandbox!();
    for (file, counts) in [("before", [500, 500, 3]), ("after", [1020, 980, 6])] {
        let mut recording = Recording::default().with_names(&sandbox);
        for (function, count) in [WORK, LEAF, MAIN].into_iter().zip(counts) {
            (0..count).for_each(|_| {
                recording.sample(Sample { period: 1_000_000, ..Sample::at(1, &[function]) });
            });
        }
        fs::write(sandbox.path(file), recording.as_file()).unwrap();
    }
    let text = sandbox.run(&format!("recorder diff before after {NAMES}")).succeeds().stdout;
    assert!(text.contains("# change: +1.00s in all (+100.0%)\n"), "{text}");
    let rows = squeezed(&text).join("\n");
    assert!(rows.contains("+1.00%~ +520.0ms ") && rows.contains(" +3.0ms~ "), "{rows}");
    let diff = json(&sandbox, &format!("diff before after {NAMES}"));
    assert_eq!(diff["total"]["delta_period"], 1_003_000_000);
    let keys = ["delta_percent_is_noise", "delta_period_is_noise"];
    assert_eq!(keys.map(|key| diff["rows"][0][key].as_bool().unwrap()), [true, false]);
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
