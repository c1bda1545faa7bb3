//! `--allocs` and `--heap`. Most tests record the workload `allocations`, which prints the right answers.

mod answers;
mod blind_spots;
mod harmlessness;
mod outputs;
mod running;
mod views;

use std::collections::BTreeMap;
use std::fs;

use recorder_tests::process::{Outcome, Running};
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

const MIB: u64 = 1 << 20;
/// At this interval every block is sampled, so the figures are exact.
const EXACT: &str = "--heap --alloc-interval 1";

/// For each function, the bytes that it allocated and those that are in use.
type Answers = BTreeMap<String, [u64; 2]>;

fn answers(output: &str) -> Answers {
    let answer = |line: &str| match Vec::from_iter(line.split(' '))[..] {
        [name, first, second] => Some((name.into(), [first.parse().ok()?, second.parse().ok()?])),
        _ => None,
    };
    output.lines().filter_map(answer).collect()
}

/// The weight of the stacks in folded text that have a frame of this function.
fn under(folded: &str, function: &str) -> u64 {
    let is_it = |frame: &str| frame.split(" (").next() == Some(function);
    let stacks = folded.lines().filter_map(|line| line.rsplit_once(' '));
    stacks.filter(|it| it.0.split(';').any(is_it)).map(|it| it.1.parse::<u64>().unwrap()).sum()
}

#[track_caller]
fn folded(sandbox: &Sandbox, flags: &str) -> String {
    sandbox.run(&format!("recorder export -f --format folded {flags}")).succeeds().stdout
}

#[track_caller]
fn stats(sandbox: &Sandbox, flags: &str) -> Value {
    let output = sandbox.run(&format!("recorder report -f --stats --json {flags}")).succeeds();
    serde_json::from_str(&output.stdout).unwrap()
}

/// Allows five standard deviations. Of nothing, no sample may be found.
#[track_caller]
fn assert_estimates(found: u64, expected: u64, interval: u64, what: &str) {
    let tolerance = if interval == 1 { 0 } else { 5 * (expected * interval).isqrt() };
    assert!(found.abs_diff(expected) <= tolerance, "{what}: {found} for {expected}");
}

/// Checks the recording against what the workload has printed, and its ledger against itself.
#[track_caller]
fn assert_answers(sandbox: &Sandbox, output: &str, interval: u64, case: &str) {
    let views = ["alloc", "heap"].map(|event| (event, folded(sandbox, &format!("-e {event}"))));
    assert_ne!(answers(output), Answers::new(), "{case}");
    for (function, figures) in answers(output) {
        for ((event, stacks), expected) in views.iter().zip(figures) {
            let what = format!("{case}: {event} of {function}");
            assert_estimates(under(stacks, &function), expected, interval, &what);
        }
    }
    let stats = stats(sandbox, "");
    let number = |path: &str| stats.pointer(path).and_then(Value::as_u64).unwrap();
    let fates = ["/events/1/kept", "/heap/freed", "/heap/released"].map(number);
    assert_eq!(number("/events/0/kept"), fates.iter().sum::<u64>(), "{case}: {stats}");
    assert_eq!(number("/events/0/kept"), number("/events/0/count"), "{case}: {stats}");
    let mut warnings = stats["warnings"].as_array().unwrap().iter().filter_map(Value::as_str);
    let is_expected =
        |it: &str| it.contains("of a thread's time") || it.contains("its probes only after");
    assert!(warnings.all(is_expected), "{case}: {stats}");
}

/// Records a command, and checks its answers.
#[track_caller]
fn check_command(sandbox: &Sandbox, interval: u64, command: &str) -> Outcome {
    let line = format!("recorder record --heap --alloc-interval {interval} -- {command}");
    let outcome = sandbox.run(&line).succeeds();
    assert_answers(sandbox, &outcome.stdout, interval, command);
    outcome
}

/// Starts a workload, which works only once it is sent a line.
fn waiting(sandbox: &Sandbox, command: &str) -> Running {
    let mut process = sandbox.spawn(&format!("{command} wait"));
    process.read_line();
    process
}

/// Has a [`waiting`] workload work, and returns what it prints meanwhile.
fn work(process: &mut Running) -> String {
    process.send_line();
    let lines = std::iter::repeat_with(|| process.read_line());
    lines.take_while(|line| line != "done").map(|line| line + "\n").collect()
}

/// Compiles the source of `allocations` into `built`.
fn build(sandbox: &Sandbox, compiler: &str) {
    fs::write(sandbox.path("main.c"), include_str!("../../../workloads/allocations.c")).unwrap();
    sandbox.run(&format!("{compiler} -O2 -pthread -o built main.c")).succeeds();
}

/// The variable that replaces the C library's allocator, for each of the others that is installed.
fn other_allocators() -> impl Iterator<Item = String> {
    let names = ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"];
    let paths = names.map(|name| format!("/usr/lib/{}-linux-gnu/{name}", std::env::consts::ARCH));
    paths.into_iter().filter_map(|path| {
        let is_installed = fs::exists(&path).unwrap();
        if !is_installed {
            recorder_tests::host::skip(&format!("needs {path}: run `cargo xtask test`"));
        }
        is_installed.then(|| format!("LD_PRELOAD={path}"))
    })
}
