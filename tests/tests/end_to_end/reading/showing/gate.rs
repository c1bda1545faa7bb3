//! `recorder diff --fail-above`

use std::fs;

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::{Value, json};

use super::super::builder::{LEAF, MAIN, NAMES, Recording, Sample, WORK};

/// Saves a recording with this many samples in `work`, `leaf` and `main`.
fn save(sandbox: &Sandbox, file: &str, counts: [u64; 3]) {
    let mut recording = Recording::default().with_names(sandbox);
    for (function, count) in [WORK, LEAF, MAIN].into_iter().zip(counts) {
        (0..count).for_each(|_| {
            recording.sample(Sample { period: 250_000, ..Sample::at(1, &[function]) });
        });
    }
    fs::write(sandbox.path(file), recording.as_file()).unwrap();
}

#[test]
fn growth_beyond_the_limit_and_beyond_noise_exits_with_3() {
    let sandbox = sandbox!();
    let diff = |counts, flags: &str| {
        save(&sandbox, "after", counts);
        sandbox.run(&format!("recorder diff before after {NAMES} {flags}"))
    };
    save(&sandbox, "before", [12_000, 3000, 30]);
    diff([12_000, 3600, 30], "").succeeds();
    diff([12_000, 3600, 30], "--fail-above 10% --percent-limit 50").exits_with(3).says(&[
        "failed",
        "leaf in",
        "+20.0% (+150.0ms)",
    ]);
    diff([12_000, 3600, 30], "--fail-above 25").succeeds().says(&["passed"]);
    diff([12_000, 3600, 30], "--fail-above 10% --min-share 30%").succeeds();
    diff([9000, 3000, 30], "--fail-above 10%").succeeds();
    diff([12_000, 3000, 120], "--fail-above 10%").succeeds();
    diff([12_000, 3000, 300], "--fail-above 150%").exits_with(3).says(&["main in"]);
    diff([12_000, 3000, 40], "--fail-above 10% --min-share 0")
        .succeeds()
        .says(&["may be noise", "main in"]);
    let gate =
        diff([14_400, 3000, 30], "--fail-above 10% --min-share 100 --json").exits_with(3).stdout;
    let expected = json!({ "failed": true, "regressions": ["the total: +16.0% (+600.0ms)"], "within_noise": [] });
    assert_eq!(serde_json::from_str::<Value>(&gate).unwrap()["gate"], expected);

    let closed = format!(
        "exec 3> >(true); wait $!; recorder diff before after {NAMES} --fail-above 10% >&3"
    );
    sandbox.run_script("bash", &closed).exits_with(3);
    for flags in
        ["--min-share 2%", "--fail-above -1", "--fail-above NaN", "--before before --after after"]
    {
        diff([1; 3], flags).exits_with(2);
    }
}

#[test]
fn with_several_recordings_the_noise_between_runs_counts() {
    let sandbox = sandbox!();
    let gate = |before: [u64; 3], after: [u64; 3]| {
        for (side, counts) in [("b", before), ("a", after)] {
            (0..)
                .zip(counts)
                .for_each(|(run, count)| save(&sandbox, &format!("{side}{run}"), [count, 5000, 0]));
        }
        sandbox.run(&format!("recorder diff --before b0 b1 b2 --after a0 a1 a2 {NAMES} --fail-above 10% -o change.svg"))
    };
    let steady =
        gate([4950, 5000, 5050], [5950, 6000, 6050]).exits_with(3).says(&["work in", "+20.0%"]);
    assert!(steady.stdout.contains("# change: +250.0ms in all (+10.0%)\n"), "{}", steady.stdout);
    gate([4000, 5000, 6000], [5000, 6000, 7000]).succeeds().says(&["may be noise", "work in"]);
}

#[test]
fn recordings_that_cannot_tell_do_not_pass() {
    let sandbox = sandbox!();
    sandbox.record("-e page-faults -c 1 -- faults 100 300");
    sandbox.record("-e minor-faults -c 1 -- faults 100 300");
    sandbox.run("recorder diff --fail-above 10%").exits_with(1).says(&["count different things"]);
    // The workload stops recorder, so its ring overflows.
    let stalled = "sh -c 'kill -STOP $PPID; faults 10000 0; kill -CONT $PPID'";
    sandbox.run(&format!("recorder record -e minor-faults -c 1 -m 2 -- {stalled}")).succeeds();
    sandbox
        .run("recorder diff --fail-above 10%")
        .exits_with(1)
        .says(&["cannot judge", "a larger -m"]);
}

#[test]
fn one_long_wait_has_no_sampling_noise_and_a_script_may_move() {
    let sandbox = sandbox!();
    sandbox.record("-e offcpu-time -- sleep 0.1");
    sandbox.record("-e offcpu-time -- sleep 0.5");
    sandbox.run("recorder diff --fail-above 50%").exits_with(3).says(&["nanosleep"]);

    for folder in ["old", "new"] {
        fs::create_dir(sandbox.path(folder)).unwrap();
        fs::write(
            sandbox.path(&format!("{folder}/bench.py")),
            "def work():\n  for _ in range(5000000): pass\nwork()\n",
        )
        .unwrap();
        sandbox.record(&format!("--runtimes -- /usr/bin/python3 {folder}/bench.py"));
    }
    let rows = sandbox.run("recorder diff --children").succeeds().stdout;
    let row = Vec::from_iter(rows.lines().filter(|row| row.contains(" work (")));
    assert!(
        row.len() == 1 && row[0].ends_with("(new/bench.py)") && !row[0].contains(" new "),
        "{rows}"
    );

    sandbox.record("-- /usr/bin/python3 new/bench.py");
    sandbox
        .run("recorder diff --fail-above 10%")
        .exits_with(1)
        .says(&["cannot judge", "--runtimes"]);
    for flags in ["--children", "--hide work"] {
        sandbox.run(&format!("recorder diff {flags}")).exits_with(1).says(&["needs stacks"]);
    }
}
