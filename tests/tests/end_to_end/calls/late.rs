//! Calls that begin before their probes can be in place.

use std::time::Duration;

use recorder_tests::host;

use super::*;

const FLAGS: &str = "-e page-faults -c 1 -d --filter 'addr in 0x200000000000..0x300000000000' \
    --calls handle --slower-than 100ms";
/// The faults in one slow call of `late_calls`.
const FAULTS_IN_CALL: u64 = 10;

/// Counts the faults of `late_calls`: those in slow calls, and the others that are not undecided.
fn faults_by_kind(sandbox: &Sandbox) -> [u64; 2] {
    let samples = sandbox.recording().samples;
    let (slow, others): (Vec<_>, Vec<_>) = samples.iter().partition(|it| it.addr >> 28 & 15 == 2);
    [slow.len() as u64, others.iter().filter(|it| !it.is_undecided).count() as u64]
}

#[test]
fn a_call_that_is_running_is_found_and_its_length_is_a_lower_bound() {
    let sandbox = sandbox!();
    // An emulated CPU can stall for long enough to make the fast call slow.
    let threshold = Duration::from_millis(if host::is_emulated() { 1000 } else { 100 });
    let flags = FLAGS.replace("100ms", &format!("{}ms", threshold.as_millis()));
    for step in ["stuck", "busy"] {
        let mut process = sandbox.spawn(&format!("late_calls 0 {step}"));
        process.read_line();
        let recorder = sandbox.attach(&format!("{flags} -p {}", process.pid()));
        std::thread::sleep(threshold);
        process.send_line();
        process.wait().succeeds();
        recorder
            .finish()
            .succeeds()
            .says(&["1 already running", "of the 1 seen from start to end"]);
        assert_eq!(faults_by_kind(&sandbox), [FAULTS_IN_CALL / 2, 0], "{step}");
        assert_eq!(sandbox.stats().only_event().undecided, 0, "{step}");
        let calls = &stats(&sandbox)["calls"];
        assert_eq!([&calls["count"], &calls["endings"]["returned"], &calls["slow"]], [2, 2, 1]);
        assert_eq!(calls["slowest"][0]["at_least"], true, "{calls}");
        assert!(sandbox.run("recorder report").succeeds().stdout.contains(" >= "));
    }
}

#[test]
fn of_threads_that_never_wake_only_those_in_a_call_are_kept() {
    let sandbox = sandbox!();
    let mut process = waiting(&sandbox, "requests handle_for_ever");
    process.send_line();
    (0..8).for_each(|_| drop(process.read_line()));
    process.wait_for_state('S');
    let pause = if cfg!(target_arch = "aarch64") { "ppoll" } else { "pause" };
    let system_call = format!("syscalls:sys_enter_{pause}..syscalls:sys_exit_{pause}");
    for subject in ["handle_for_ever", &system_call] {
        let flags = format!("-e offcpu-time --calls {subject} --slower-than 100ms");
        sandbox
            .run(&format!("recorder record {flags} --duration 0.3 -p {}", process.pid()))
            .succeeds();
        let (calls, waits) = (&stats(&sandbox)["calls"], sandbox.stats().only_event());
        assert_eq!([&calls["already_running"], &calls["slow"]], [8, 8], "{calls}");
        assert_eq!((waits.kept, waits.undecided, waits.filtered), (8, 0, 1), "{waits:?}");
    }
}

#[test]
fn a_span_that_is_running_is_found() {
    let sandbox = sandbox!();
    let mut process = waiting(&sandbox, "requests handle_marked_and_wait");
    process.send_line();
    (0..8).for_each(|_| drop(process.read_line()));
    process.wait_for_state('S');
    let flags = "-e offcpu-time --calls order__start..order__done --slower-than 100ms";
    sandbox.run(&format!("recorder record {flags} --duration 0.3 -p {}", process.pid())).succeeds();
    let waits = sandbox.stats().only_event();
    assert_eq!(share_of(&folded(&sandbox, ""), "handle_marked_and_wait"), 1.0);
    assert_eq!((waits.kept, waits.filtered), (8, 1), "{waits:?}");
}

#[test]
fn a_child_has_its_probes_from_its_first_instruction() {
    let sandbox = sandbox!();
    sandbox.run("cp bin/late_calls .").succeeds();
    sandbox.record(&format!("{FLAGS} -- ./late_calls 0 fork fork fork"));
    assert_eq!(faults_by_kind(&sandbox), [9 * FAULTS_IN_CALL, 0]);
    let stats = stats(&sandbox);
    let figures = [&stats["calls"]["count"], &stats["calls"]["slow"], &stats["probed_late"]];
    assert_eq!(figures, [18, 9, 0], "{stats}");
    assert_eq!(stats["events"][0]["undecided"], 0, "{stats}");
}

#[test]
fn a_child_loses_no_sample_if_its_binary_cannot_be_probed_for_all() {
    let sandbox = sandbox!();
    let mut bystander = sandbox.spawn("late_calls 1 wait");
    bystander.read_line();
    sandbox.record(&format!("{FLAGS} -- late_calls 0 fork fork fork"));
    assert_eq!(faults_by_kind(&sandbox), [9 * FAULTS_IN_CALL, 0]);
    assert_eq!(stats(&sandbox)["probed_late"], 9);
}

#[test]
fn a_plug_in_that_is_overwritten_and_loaded_again_is_probed_again() {
    let sandbox = sandbox!();
    let source = include_str!("../../../workloads/late_calls.h");
    fs::write(sandbox.path("first.c"), source).unwrap();
    let padding = "int shift(int it) { return it * it + 7; }";
    fs::write(sandbox.path("second.c"), format!("{padding}\n{source}")).unwrap();
    for name in ["first", "second"] {
        sandbox.run(&format!("cc -O1 -shared -fPIC {name}.c -o {name}.so")).succeeds();
    }
    sandbox.run("cp first.so plug-in.so").succeeds();
    let steps = "load=./plug-in.so wait load=./plug-in.so load=./plug-in.so";
    let mut recorder = sandbox.spawn(&format!("recorder record {FLAGS} -- late_calls 0 {steps}"));
    recorder.read_line();
    std::thread::sleep(Duration::from_millis(100));
    sandbox.run("cp second.so plug-in.so").succeeds();
    recorder.send_line();
    recorder.wait().succeeds();
    assert_eq!(faults_by_kind(&sandbox), [3 * FAULTS_IN_CALL, 0]);
    let stats = stats(&sandbox);
    // Each library that is probed late may have made its first, short call by then.
    let calls = stats["calls"]["count"].as_u64().unwrap();
    assert!((4..=6).contains(&calls) && stats["probed_late"] == 2, "{stats}");
}
