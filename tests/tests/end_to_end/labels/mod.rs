//! `--label`. Most tests record the page faults of the workload `labelled`.

mod arguments;
mod filters;
mod objects;
mod privacy;
mod recipes;
mod variables;
mod views;

use std::collections::BTreeMap;
use std::fs;

use recorder_tests::faults::KEEP_WANTED;
use recorder_tests::process::Running;
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

/// The shapes of the workload's three kinds of query, as recorder shows them.
const SHAPES: [&str; 3] = ["SELECT ?", "UPDATE t2 SET a = ?", "<b>\\x1b?;"];
const NONE: &str = "null";
const UNKNOWN: &str = r#"{"unknown":true}"#;
const QUERY: &str = "--label 'q=shape(query)'";

/// A number for each value of a label.
type Counts = BTreeMap<String, u64>;

#[track_caller]
fn json(sandbox: &Sandbox, command: &str) -> Value {
    let output = sandbox.run(&format!("recorder {command} --json")).succeeds();
    serde_json::from_str(&output.stdout).unwrap()
}

/// Adds up the `figure` of each row under its value. A value that is no text is given as JSON.
fn add_up(rows: &Value, value: &str, figure: &str) -> Counts {
    let mut counts = Counts::new();
    for row in rows.as_array().unwrap() {
        let value = row.pointer(value).unwrap();
        let value = value.as_str().map_or(value.to_string(), String::from);
        *counts.entry(value).or_default() += row[figure].as_u64().unwrap();
    }
    counts
}

/// The samples or the period of each value of a label, in the recording's last event.
#[track_caller]
fn totals(sandbox: &Sandbox, label: &str, flags: &str, figure: &str) -> Counts {
    let report =
        json(sandbox, &format!("report -f --no-children -g none --sort label.{label} {flags}"));
    let rows = &report["events"].as_array().unwrap().last().unwrap()["rows"];
    add_up(rows, &format!("/labels/{label}"), figure)
}

#[track_caller]
fn samples(sandbox: &Sandbox, label: &str) -> Counts {
    totals(sandbox, label, "", "samples")
}

fn counts<'a>(values: impl IntoIterator<Item = &'a str>, numbers: &[u64]) -> Counts {
    let mut counts = Counts::new();
    for (value, number) in values.into_iter().zip(numbers) {
        *counts.entry(value.into()).or_default() += number;
    }
    counts
}

/// The workload's faults, given a label's values in its three kinds of order, with null pointers, and
/// with pointers to nowhere.
fn faults<'a>(values: impl IntoIterator<Item = &'a str>) -> Counts {
    counts(values, &[10, 20, 30, 5, 7])
}

fn faults_by_query() -> Counts {
    faults(SHAPES.into_iter().chain([NONE, UNKNOWN]))
}

fn flags_for<T>(labels: &[(&str, T)]) -> String {
    let flag =
        |(index, (expression, _)): (usize, &(&str, T))| format!("--label 'l{index}={expression}' ");
    labels.iter().enumerate().map(flag).collect()
}

/// Starts a `labelled` command, which works only once it is sent a line.
fn waiting(sandbox: &Sandbox, command: &str) -> Running {
    let mut process = sandbox.spawn(&format!("{command} wait"));
    process.read_line();
    process
}

/// Records the work of a process that is [`waiting`].
#[track_caller]
fn record_running(sandbox: &Sandbox, mut process: Running, flags: &str) {
    let recorder = sandbox.attach(&format!("{flags} -p {}", process.pid()));
    process.send_line();
    process.read_line();
    recorder.finish().succeeds();
}
