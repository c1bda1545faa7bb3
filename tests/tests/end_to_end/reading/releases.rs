//! Recordings of earlier releases must read as they did then. `tests/fixtures/make.sh` made them.

use recorder_tests::sandbox;
use serde_json::Value;

use super::*;

macro_rules! fixture {
    ($name:literal) => {
        assert_reads_as_it_did(
            include_bytes!(concat!("../../../fixtures/", $name, ".data")),
            include_str!(concat!("../../../fixtures/", $name, ".views")),
        )
    };
}

/// Removes from a JSON value the keys that `earlier` lacks, since later releases may add keys.
fn remove_new_keys(value: &mut Value, earlier: &Value) {
    match (value, earlier) {
        (Value::Object(members), Value::Object(earlier)) => {
            members.retain(|key, _| earlier.contains_key(key));
            members.iter_mut().for_each(|(key, member)| remove_new_keys(member, &earlier[key]));
        }
        (Value::Array(items), Value::Array(earlier)) => {
            items
                .iter_mut()
                .zip(earlier)
                .for_each(|(item, earlier)| remove_new_keys(item, earlier));
        }
        _ => {}
    }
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
        if command == "report --stats --json" {
            let [mut actual, expected]: [Value; 2] =
                [&outcome.stdout, expected].map(|text| serde_json::from_str(text).unwrap());
            remove_new_keys(&mut actual, &expected);
            assert_eq!(actual, expected);
        } else {
            assert_eq!(outcome.stdout, expected, "{command}");
        }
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
fn labels() {
    fixture!("format-1-labels");
}

#[test]
fn heap() {
    fixture!("format-1-heap");
}

#[test]
fn sampled_waits() {
    fixture!("format-1-sampled-waits");
}

#[test]
fn java_frames() {
    fixture!("format-1-java");
}

#[test]
fn a_change_of_filter() {
    fixture!("format-1-filter-change");
}
