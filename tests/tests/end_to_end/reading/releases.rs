//! Recordings of earlier releases must read as they did then. `tests/fixtures/make.sh` made them.

use recorder_tests::sandbox;

use super::*;

macro_rules! fixture {
    ($name:literal) => {
        assert_reads_as_it_did(
            include_bytes!(concat!("../../../fixtures/", $name, ".data")),
            include_str!(concat!("../../../fixtures/", $name, ".views")),
        )
    };
}

/// Checks the output of each command in `views`, which lists each one after `$ `, followed by its
/// expected output.
#[track_caller]
fn assert_reads_as_it_did(recording: &[u8], views: &str) {
    let sandbox = sandbox!();
    fs::write(sandbox.path("perf.data"), recording).unwrap();
    fs::create_dir(sandbox.path("empty")).unwrap();
    let views = Vec::from_iter(views.split("$ recorder ").skip(1));
    assert!(views.len() >= 4);
    for view in views {
        let (command, expected) = view.split_once('\n').unwrap();
        let outcome = sandbox.run(&format!("recorder {command} --symfs empty")).succeeds();
        assert_eq!(outcome.stdout, expected, "{command}");
    }
}

#[test]
fn waits() {
    fixture!("format-1-waits");
}

#[test]
fn wakers() {
    fixture!("format-1-wakers");
}

#[test]
fn calls() {
    fixture!("format-1-calls");
}

#[test]
fn python_frames() {
    fixture!("format-1-python");
}

#[test]
fn jit_names() {
    fixture!("format-1-jit");
}

#[test]
fn a_change_of_filter() {
    fixture!("format-1-filter-change");
}
