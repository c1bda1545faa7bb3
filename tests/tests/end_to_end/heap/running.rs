//! Processes that run already, with a sampler or without.

use super::*;

/// Records the work of a workload that has started before, and checks its answers.
#[track_caller]
fn check_running(sandbox: &Sandbox, command: &str, flags: &str, interval: u64) -> Outcome {
    let mut process = waiting(sandbox, command);
    let recorder = sandbox.attach(&format!("{flags} -p {}", process.pid()));
    let output = work(&mut process);
    let outcome = recorder.finish().succeeds();
    // The probes on a library's allocator are for single processes, so a child gets its own late.
    let is_late = outcome.stderr.contains("no sampler");
    assert_eq!(outcome.stderr.contains("its probes only after"), is_late, "{outcome:?}");
    let known = Vec::from_iter(output.lines().filter(|line| !is_late || !line.contains("child")));
    assert_answers(sandbox, &known.join("\n"), interval, command);
    outcome
}

#[test]
fn one_that_preloads_the_sampler_needs_no_probe_on_its_allocator() {
    let sandbox = sandbox!();
    sandbox.run("recorder sampler").succeeds().says(&["LD_PRELOAD="]);
    let command =
        "env LD_PRELOAD=./librecorder-sampler.so RECORDER_ALLOC_INTERVAL=1 allocations all 4";
    let outcome = check_running(&sandbox, command, "--heap --probe-budget 100", 1);
    assert!(!outcome.stderr.contains("no sampler"), "{outcome:?}");
    let process = waiting(&sandbox, command);
    let line = format!("recorder record {EXACT} --duration 100ms -p {}", process.pid());
    let refusal = sandbox.run(&line).exits_with(1).says(&["RECORDER_ALLOC_INTERVAL"]);
    assert!(!refusal.stderr.contains("no sampler"), "{refusal:?}");
}

#[test]
fn anyones_sampler_will_do() {
    let sandbox = sandbox!();
    check_running(&sandbox, "own_sampler", "--heap", 1);
}

#[test]
fn without_a_sampler_its_allocator_is_probed() {
    let sandbox = sandbox!();
    let flags = format!("{EXACT} --probe-budget 100");
    check_running(&sandbox, "allocations all 4", &flags, 1).says(&["recorder sampler"]);
}

#[test]
fn any_allocator_can_be_probed_and_is_sampled_without_bias() {
    let sandbox = sandbox!();
    for allocator in other_allocators() {
        let flags = format!("{EXACT} --probe-budget 100");
        check_running(&sandbox, &format!("env {allocator} allocations all 4"), &flags, 1);
    }
    let flags = "--heap --alloc-interval 4K --probe-budget 100";
    check_running(&sandbox, "allocations all 500", flags, 4 << 10);
}

#[test]
fn probes_on_a_busy_allocator_are_within_the_budget() {
    let sandbox = sandbox!();
    let mut process = waiting(&sandbox, "allocations busy 1000000");
    let recorder = sandbox.attach(&format!("--heap -p {}", process.pid()));
    process.send_line();
    recorder.wait().exits_with(1).says(&["were removed", "--probe-budget", "recorder sampler"]);
    assert_eq!(stats(&sandbox, "")["finished"], true);
}

#[test]
fn a_process_in_a_container_has_its_frees_matched() {
    let sandbox = sandbox!();
    check_command(&sandbox, 1, "unshare --pid --fork allocations all 4");
}
