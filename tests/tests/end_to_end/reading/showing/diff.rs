//! `recorder diff`

use std::fs;

use recorder_tests::sandbox;

use super::super::builder::{LEAF, MAIN, NAMES, Recording, Sample, WORK};
use super::super::{json, lines, shell, squeezed};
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
    assert!(
        read(&sandbox, "change.svg")
            .contains("<title>work (60 ns, 60.00%; own +0us, +5900.0%, within noise)")
    );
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
    assert!(
        rows.contains("+1.00%~ +520.0ms +104.0% ") && rows.contains(" +3.0ms~ +100.0%~"),
        "{rows}"
    );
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

#[test]
fn the_picture_paints_only_what_the_table_has_beyond_noise_and_where_it_happened() {
    let sandbox = sandbox!();
    let stacks = [&[LEAF, WORK, MAIN][..], &[LEAF, MAIN], &[WORK, MAIN], &[MAIN]];
    for (file, counts) in [("before", [400, 400, 400, 400]), ("after", [900, 410, 430, 100])] {
        let mut recording = Recording::default().with_names(&sandbox);
        for (stack, count) in stacks.into_iter().zip(counts) {
            (0..count).for_each(|_| {
                recording.sample(Sample { period: 1_000_000, ..Sample::at(1, stack) });
            });
        }
        fs::write(sandbox.path(file), recording.as_file()).unwrap();
    }
    let painted = |flags: &str| {
        sandbox
            .run(&format!("recorder diff before after {NAMES} {flags} -o change.svg"))
            .succeeds();
        let picture = read(&sandbox, "change.svg");
        let boxes = picture.split("<title>").skip(1).map(|it| {
            let colour = it.split_once("rgb(").unwrap().1.split_once(')').unwrap().0;
            let mark = match (colour.starts_with("255,"), colour.ends_with(",255")) {
                (true, _) => "+",
                (_, true) => "-",
                _ => "",
            };
            format!("{}{mark}", it.split(' ').next().unwrap())
        });
        Vec::from_iter(boxes).join(" ")
    };
    assert_eq!(painted(""), "all app main- leaf work leaf+");
    assert_eq!(painted("--children"), "all app main+ leaf work+ leaf+");
}

#[test]
fn builds_with_different_file_names_are_matched_and_rows_go_by_any_keys() {
    let sandbox = sandbox!();
    for (name, wanted) in [("app-v1", 100), ("renamed", 130)] {
        shell(&sandbox, &format!("cp $(which faults) {name}"));
        let filter = "--filter 'addr >= 0x200000000000, addr < 0x400000000000'";
        sandbox.run(&format!("recorder record -e page-faults -c 1 -g {filter} -o {name}.data -- ./{name} {wanted} 300")).succeeds();
    }
    let diff = "diff app-v1.data renamed.data";
    let rows = |flags: &str| lines(&sandbox, &format!("{diff} {flags}")).join("\n");
    assert!(
        rows("").contains(" +30 +30.0% renamed touch_wanted") && rows("").lines().count() == 2,
        "{}",
        rows("")
    );
    assert_eq!(rows("--sort comm,dso"), "100.00% 100.00% +0.00% +30 +7.5% renamed renamed");
    sandbox.run(&format!("recorder {diff} -o change.svg")).succeeds();
    assert!(
        read(&sandbox, "change.svg")
            .contains("<title>touch_wanted (130 events, 30.23%; own +30, +30.0%)")
    );
    sandbox
        .run(&format!("recorder {diff} --sort pid"))
        .exits_with(2)
        .says(&["comm, dso, sym or label"]);
}
