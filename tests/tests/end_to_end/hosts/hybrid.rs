//! Exports of a recording from a CPU with two types of core. Software events stand in for each core
//! type's copy of an event.

use recorder_tests::sandbox;

const COPIES: &str = "-c 1 -e page-faults/name=cpu_atom/cycles/P/ --filter 'sym == touch_wanted' \
    -e page-faults/name=cpu_core/cycles/P/ --filter 'sym == touch_other'";

#[test]
fn the_copies_of_an_event_are_one_unless_one_is_named() {
    let sandbox = sandbox!();
    sandbox.record(&format!("{COPIES} -- faults 10 30"));
    let export = |flags| sandbox.run(&format!("recorder export {flags}")).succeeds();
    for flags in ["--format folded", "--format folded -e cycles", "--format folded -e cycles:P"] {
        let outcome = export(flags);
        assert_eq!(
            (&*outcome.stdout, &*outcome.stderr),
            ("faults;touch_other 30\nfaults;touch_wanted 10\n", "")
        );
    }
    assert_eq!(export("--format folded -e cpu_atom/cycles/P").stdout, "faults;touch_wanted 10\n");
    assert!(export("--format svg").stdout.contains("cycles:P: 40 samples kept"));
}

#[test]
fn a_timeline_has_height_whatever_the_event() {
    let sandbox = sandbox!();
    sandbox.record("-e page-faults -F 500 -- faults 20000 0");
    let profile: serde_json::Value =
        sandbox.run("recorder export --format firefox").succeeds().stdout.parse().unwrap();
    let deltas = profile["threads"][0]["samples"]["threadCPUDelta"].as_array().unwrap();
    assert!(!deltas.is_empty() && deltas.iter().all(|delta| delta == 2000), "{deltas:?}");
    assert_eq!(profile["meta"]["interval"], 2.0);
}
