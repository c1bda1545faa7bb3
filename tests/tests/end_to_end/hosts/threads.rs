//! `-p` on processes that have many threads, keep starting them, or have children.

use std::fs;

use recorder_tests::faults::{Gated, sorted_addresses, wanted_addresses};
use recorder_tests::process::Running;
use recorder_tests::sandbox::Sandbox;
use recorder_tests::{host, sandbox};

const FAULTS: &str = "-e page-faults:u -c 1 -d";
/// So many threads that recorder opens an event once for each thread, not for each thread and CPU.
const MANY_THREADS: u64 = 600;

fn wanted(sandbox: &Sandbox) -> Vec<u64> {
    sorted_addresses(sandbox.recording().samples.iter().filter(|it| it.addr >> 44 == 2))
}

fn attach(sandbox: &Sandbox, prefix: &str, flags: &str) -> Running {
    let mut recorder =
        sandbox.spawn(&format!("{prefix} recorder record {flags} -- sh -c 'echo; cat'"));
    recorder.read_line();
    recorder
}

/// Attaches to `churn`, and checks that each fault is recorded exactly once: no thread was missed,
/// and none was recorded twice.
#[track_caller]
fn assert_follows(sandbox: &Sandbox, user: &str, flags: &str, chains: u64, arguments: &str) {
    let mut workload = sandbox.spawn(&format!("{user} ./churn {chains} {arguments}"));
    let flags = format!("{FAULTS} {flags} -p {}", workload.read_line());
    let recorder = attach(sandbox, user, &flags);
    workload.send_line();
    workload.read_line();
    let outcome = recorder.finish().succeeds();
    assert!(!outcome.stderr.contains("may be missed"), "{arguments}: {outcome:?}");
    let (found, expected) = (wanted(sandbox), wanted_addresses(0..chains, 100));
    assert!(found == expected, "{flags} {arguments}: {} of {}", found.len(), expected.len());
    sandbox.stats().only_event().assert_balanced();
}

#[test]
fn threads_that_keep_replacing_themselves_are_all_followed() {
    let sandbox = sandbox!();
    sandbox.run("cp -L bin/churn .").succeeds();
    for flags in ["", "--filter 'sym == touch_wanted'"] {
        assert_follows(&sandbox, "", flags, 50, "0 sleep");
        assert_follows(&sandbox, "", flags, 2, "0 spin");
        assert_follows(&sandbox, "", flags, 50, &format!("{MANY_THREADS} sleep"));
    }
    if host::can_have_default_paranoia() {
        assert_follows(&sandbox, &sandbox.as_user(&[]), "", 20, "0 sleep");
    }
}

/// Only about one run in thirty has a thread that starts at that moment, so this makes many runs.
#[test]
fn a_thread_that_starts_just_as_the_events_are_enabled_is_recorded() {
    let sandbox = sandbox!(Paired);
    sandbox.run("cp -L bin/churn .").succeeds();
    for _ in 0..if host::is_emulated() { 1 } else { 80 } {
        assert_follows(&sandbox, "", "-N", 50, "0 sleep");
    }
}

#[test]
fn a_crowd_takes_a_descriptor_for_each_thread_and_nothing_is_told_of_others() {
    let sandbox = sandbox!();
    let mut workload = Gated::new(sandbox.spawn(&format!("faults -g -t {MANY_THREADS} -c 1 3 1")));
    let recorder = attach(&sandbox, "", &format!("{FAULTS} -g -m 1024 -p {}", workload.tids[0]));
    let descriptors = fs::read_dir(format!("/proc/{}/fd", recorder.pid())).unwrap().count();
    assert!(descriptors < MANY_THREADS as usize + 60 + 8 * host::cpus().len(), "{descriptors}");
    sandbox.run("callers leaf 1").succeeds();
    workload.work();
    recorder.finish().succeeds();
    assert!(wanted(&sandbox) == wanted_addresses(0..MANY_THREADS + 2, 3));
    sandbox.stats().only_event().assert_balanced();
    let script =
        sandbox.run("recorder script -G -F comm,ip,sym --show-task-events --show-mmap-events");
    let script = script.succeeds().stdout;
    assert_eq!(script.matches("touch_wanted").count() as u64, 3 * (MANY_THREADS + 2));
    assert!(script.contains("PERF_RECORD_FORK") && !script.contains("callers"), "{script}");
}

#[test]
fn the_recording_of_a_crowd_ends_with_it_and_says_what_it_cannot_count() {
    let sandbox = sandbox!();
    let mut workload = Gated::new(sandbox.spawn(&format!("faults -g -t {MANY_THREADS} 200 0")));
    let recorder = sandbox.spawn(&format!("recorder record -e cpu-clock -p {}", workload.tids[0]));
    recorder_tests::process::wait_until("it records", || sandbox.path("perf.data").exists());
    workload.work();
    workload.process.finish().succeeds();
    recorder.wait().succeeds().says(&["throttling is not counted"]);
    assert!(sandbox.functions().iter().any(|(name, _)| name == "touch_wanted"));
    for perf in sandbox.perfs() {
        assert!(sandbox.perf(perf, "script -F comm,ip,sym").contains("touch_wanted"), "{perf}");
    }
}

#[test]
fn children_are_said_to_be_left_out_unless_they_are_asked_for() {
    let sandbox = sandbox!(Paired);
    for flag in ["", "--descendants"] {
        let mut shell = sandbox.spawn("sh -c 'sh -c \"faults -g -t 1 50 0; :\"; :'");
        shell.read_line();
        let recorder = attach(&sandbox, "", &format!("{FAULTS} {flag} -p {}", shell.pid()));
        shell.send_line();
        shell.read_line();
        let outcome = recorder.finish().succeeds();
        assert_eq!(
            outcome.stderr.contains("the 2 child processes"),
            flag.is_empty(),
            "{outcome:?}"
        );
        let report = sandbox.run("recorder report").succeeds().stdout;
        if flag.is_empty() {
            assert!(report.contains("--descendants") && !report.contains("idle"), "{report}");
        } else {
            assert_eq!(sandbox.functions()[0], ("touch_wanted".to_owned(), 100));
        }
    }
}

#[test]
fn a_user_is_found_by_name() {
    let sandbox = sandbox!();
    let plan = sandbox.run("recorder record -u root --dry-run -e cpu-clock").succeeds();
    assert!(plan.stdout.contains("cpu-clock"));
    sandbox.run("recorder record -u no-such-user").exits_with(2).says(&["no such user"]);
}
