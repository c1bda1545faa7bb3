//! How samples and their stacks reach the file when they are relayed, unwound, aggregated or
//! compressed.

mod aggregated;
mod cut;
mod distributions;
mod dwarf;
mod encodings;
mod matrix;
mod relayed;
mod whole;

use std::collections::BTreeMap;
use std::fs;

use recorder_tests::process::{Running, Signal};
use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

const WANTED: &str = "--filter 'addr >= 0x200000000000, addr < 0x300000000000'";

/// Flags that sample every fault of `callers` with its data address, which identifies the caller.
const CALLERS_FAULTS: &str = "-e page-faults:u -c 1 -d -m 4096";

/// Compiles `callers` to `built`, optimised.
fn build_callers(sandbox: &Sandbox, compiler: &str) {
    fs::write(sandbox.path("callers.c"), include_str!("../../../workloads/callers.c")).unwrap();
    sandbox.run(&format!("{compiler} -O2 -pthread callers.c -o built")).succeeds();
}

/// Counts the recorded faults of `callers`: those under `wanted`, and those under `other`.
fn faults_by_caller(sandbox: &Sandbox) -> [usize; 2] {
    let samples = sandbox.recording().samples;
    [0x2000, 0x3000].map(|range| samples.iter().filter(|sample| sample.addr >> 32 == range).count())
}

/// Sums the weights of equal items.
fn tally<T: Ord>(weighted: impl IntoIterator<Item = (T, u64)>) -> BTreeMap<T, u64> {
    let mut sums = BTreeMap::new();
    weighted.into_iter().for_each(|(item, weight)| *sums.entry(item).or_default() += weight);
    sums
}

/// Runs a command of `tool` that reads a recording, and returns its output. The only warning
/// allowed is that of perf 6.1, which takes filtered samples for lost ones.
#[track_caller]
fn read(sandbox: &Sandbox, tool: &str, arguments: &str) -> String {
    let outcome = sandbox.run(&format!("sh -c '{tool} {arguments}'")).succeeds();
    let is_about_drops = |line: &str| {
        tool == "perf-6.1" && (line == "Warning:" || line.contains(" samples and lost "))
    };
    let is_clean = outcome.stderr.lines().all(|line| line.is_empty() || is_about_drops(line));
    assert!(is_clean, "{tool} {arguments}: {}", outcome.stderr);
    outcome.stdout
}

fn json_samples(sandbox: &Sandbox) -> Vec<Value> {
    let script = sandbox.run("recorder script --json").succeeds().stdout;
    script.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs a shell command while the recorder is stopped, so that nothing is drained meanwhile.
fn record_stopped(sandbox: &Sandbox, flags: &str, command: &str) {
    let script = format!("echo; read line; {command}; echo");
    let mut recorder = sandbox.spawn(&format!("recorder record {flags} -- sh -c '{script}'"));
    while_stopped(&mut recorder);
    recorder.finish().succeeds();
}

/// Waits for the recorded command to print a line, stops recorder, and sends the command a line.
/// Resumes recorder once the command has printed another.
pub fn while_stopped(recorder: &mut Running) {
    recorder.read_line();
    recorder.signal(Signal::STOP);
    recorder.wait_for_state('T');
    recorder.send_line();
    recorder.read_line();
    recorder.signal(Signal::CONT);
}
