//! `--calls`, and probes as events.

mod budget;
mod endings;
mod events;
mod exactness;
mod harmlessness;
mod late;
mod servers;
mod sites;
mod subjects;
mod targets;
mod views;

use std::fs;

use recorder_tests::host::avoid_stalls;
use recorder_tests::process::Running;
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

const FAULTS: &str = "-e page-faults -c 1 -d";
const SLOW: &str = "--slower-than 250ms";
/// The number of calls that the `requests` workload makes to its handler.
const CALLS: u64 = 320;
const SLOW_CALLS: u64 = 16;

#[track_caller]
fn stats(sandbox: &Sandbox) -> Value {
    serde_json::from_str(&sandbox.run("recorder report --stats --json").succeeds().stdout).unwrap()
}

/// Counts the recorded faults of `requests`: those in slow calls, and all others.
fn faults(sandbox: &Sandbox) -> [u64; 2] {
    let samples = sandbox.recording().samples;
    [0x2000, 0x3000].map(|range| samples.iter().filter(|it| it.addr >> 32 == range).count() as u64)
}

/// Checks that only the slow calls' faults were kept, and returns the call statistics. The
/// recording must be of `requests`, with [`SLOW`], and with [`FAULTS`] as its first event.
#[track_caller]
fn assert_only_slow_calls(sandbox: &Sandbox) -> Value {
    let calls = stats(sandbox)["calls"].take();
    assert_eq!([&calls["count"], &calls["slow"]], [CALLS, SLOW_CALLS], "{calls}");
    assert_eq!(faults(sandbox), [2 * SLOW_CALLS, 0], "{calls}");
    let event = sandbox.stats().events.remove(0);
    assert_eq!((event.undecided, event.lost), (0, 0), "{event:?}");
    event.assert_balanced();
    calls
}

/// Builds `requests.c` as `built`.
fn build(sandbox: &Sandbox, compiler: &str) {
    fs::write(sandbox.path("requests.c"), include_str!("../../../workloads/requests.c")).unwrap();
    sandbox.run(&format!("{compiler} -O2 -pthread requests.c -o built")).succeeds();
}

/// Starts a `requests` command, which handles its requests only once it is sent a line.
fn waiting(sandbox: &Sandbox, command: &str) -> Running {
    let mut process = sandbox.spawn(&format!("{command} wait"));
    process.read_line();
    process
}

#[track_caller]
fn folded(sandbox: &Sandbox, flags: &str) -> Vec<(String, u64)> {
    let text = sandbox.run(&format!("recorder export --format folded {flags}")).succeeds().stdout;
    let lines = text.lines().filter_map(|line| line.rsplit_once(' '));
    lines.map(|(stack, weight)| (stack.into(), weight.parse().unwrap())).collect()
}

fn share_of(stacks: &[(String, u64)], part: &str) -> f64 {
    let weight = |part| stacks.iter().filter(|it| it.0.contains(part)).map(|it| it.1).sum::<u64>();
    weight(part) as f64 / weight("") as f64
}
