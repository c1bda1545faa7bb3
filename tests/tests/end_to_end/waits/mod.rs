//! Where threads wait.

mod exactness;
mod filters;
mod outputs;
mod pieces;
mod postgresql;
mod sampling;
mod targets;
mod views;
mod wakers;

use std::collections::BTreeMap;

use recorder_tests::host::{avoid_stalls, is_emulated};
use recorder_tests::process::{Outcome, Running};
use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

const WAITS: &str = "-e offcpu-time";
const MILLISECOND: u64 = 1_000_000;

/// Returns the error that is allowed in a measured time, in nanoseconds.
fn tolerance(expected: u64) -> u64 {
    expected.max(50 * MILLISECOND) / 100 * if is_emulated() { 15 } else { 2 }
}

#[track_caller]
fn assert_close(actual: u64, expected: u64, what: &str) {
    assert!(actual.abs_diff(expected) <= tolerance(expected), "{what}: {actual} ns for {expected}");
}

/// Returns two commands that run recorder: as it is, and as on a kernel without a resume hook.
fn with_and_without_hook(sandbox: &Sandbox) -> [&'static str; 2] {
    sandbox
        .run("grep -v -e finish_task_switch -e sched_exit_tp /proc/kallsyms > kallsyms")
        .succeeds();
    ["recorder", r#"unshare -m sh -c 'mount --bind kallsyms /proc/kallsyms; exec recorder "$@"' -"#]
}

/// Parses the output of `waits`: each function's time off the CPU, and each thread's timestamps
/// under keys such as `born TID`.
fn measured_times(outcome: &Outcome) -> BTreeMap<String, u64> {
    let mut times = BTreeMap::new();
    for (name, ns) in outcome.stdout.lines().filter_map(|line| line.rsplit_once(' ')) {
        *times.entry(name.to_owned()).or_default() += ns.parse::<u64>().unwrap();
    }
    times
}

/// Starts `waits stuck`. Returns the process, and the id of its thread that never wakes.
fn stuck(sandbox: &Sandbox) -> (Running, u64) {
    let mut process = sandbox.spawn("waits stuck");
    let tid = process.read_line().parse().unwrap();
    process.wait_for_state('S');
    (process, tid)
}

struct Folded(String);

impl Folded {
    #[track_caller]
    fn of(sandbox: &Sandbox, flags: &str) -> Self {
        Self(sandbox.run(&format!("recorder export --format folded {flags}")).succeeds().stdout)
    }

    /// Sums the time, in nanoseconds, of the stacks that contain all these substrings.
    fn time(&self, parts: &[&str]) -> u64 {
        let lines = self.0.lines().filter_map(|line| line.rsplit_once(' '));
        let chosen = lines.filter(|(stack, _)| parts.iter().all(|part| stack.contains(part)));
        chosen.map(|(_, ns)| ns.parse::<u64>().unwrap()).sum()
    }
}

fn samples(sandbox: &Sandbox) -> Vec<Value> {
    let script = sandbox.run("recorder script --json").succeeds().stdout;
    script.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn number(object: &Value, key: &str) -> u64 {
    object[key].as_u64().unwrap_or_else(|| panic!("no {key}: {object}"))
}

#[track_caller]
fn ledger_of(sandbox: &Sandbox, event: &str, flags: &str) -> Value {
    let stats = sandbox.run(&format!("recorder report --stats --json {flags}")).succeeds().stdout;
    let stats: Value = serde_json::from_str(&stats).unwrap();
    stats["events"].as_array().unwrap().iter().find(|it| it["name"] == event).unwrap().clone()
}

/// Returns the ledger of the waits, after checking that it accounts for every wait and every
/// nanosecond.
#[track_caller]
fn balanced_ledger(sandbox: &Sandbox, flags: &str) -> Value {
    let waits = ledger_of(sandbox, "offcpu-time", flags);
    let of_fates = |suffix| {
        let fates = ["kept", "filtered", "sampled_out", "lost", "overwritten"];
        let added = if suffix == "_period" { number(&waits, "added_period") } else { 0 };
        fates.iter().map(|fate| number(&waits, &format!("{fate}{suffix}"))).sum::<u64>() - added
    };
    let of_lengths =
        |key| waits["lengths"].as_array().unwrap().iter().map(|it| number(it, key)).sum::<u64>();
    assert_eq!(
        [of_fates(""), of_fates("_period")],
        [of_lengths("waits"), of_lengths("period")],
        "{waits}"
    );
    assert_eq!(number(&waits, "count"), of_fates("_period"), "{waits}");
    waits
}
