//! How a recording starts and ends, and the file that it leaves.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;

use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::process::{Signal, wait_until};
use recorder_tests::sandbox;
use recorder_tests::sandbox::{GROUP, Sandbox, USER};

#[track_caller]
fn assert_finished_with(sandbox: &Sandbox, kept: u64) {
    let stats = sandbox.stats();
    assert!(stats.finished);
    assert_eq!(stats.only_event().kept, kept);
}

#[test]
fn the_workloads_exit_status_is_passed_on_and_the_file_written() {
    let sandbox = sandbox!();
    for (ending, status) in [("exit 7", 7), ("kill -KILL $$", 128 + 9)] {
        let line = format!("recorder record {KEEP_WANTED} -- sh -c 'faults {status} 0; {ending}'");
        sandbox.run(&line).exits_with(status);
        assert_finished_with(&sandbox, status as u64);
    }
}

#[test]
fn ctrl_c_finishes_the_file_and_ends_the_recorder_like_its_workload() {
    let sandbox = sandbox!();
    let line = format!("recorder record {KEEP_WANTED} -- faults -g 60 60");
    for (signal, from_terminal) in
        [(Signal::INT, true), (Signal::INT, false), (Signal::TERM, false)]
    {
        let mut recorder = Gated::new(sandbox.spawn(&line));
        recorder.work();
        if from_terminal {
            recorder.process.signal_group(signal);
        } else {
            recorder.process.signal(signal);
        }
        let outcome = recorder.process.wait();
        assert_eq!(outcome.status.signal(), Some(signal.as_raw()), "{from_terminal}: {outcome:?}");
        assert_finished_with(&sandbox, 60);
        fs::remove_file(sandbox.path("perf.data")).unwrap();
    }
}

#[test]
fn an_attached_recording_ends_on_ctrl_c_or_with_its_target() {
    let sandbox = sandbox!();
    for interrupted in [true, false] {
        let mut workload = Gated::new(sandbox.spawn("faults -g 60 60"));
        let line = format!("recorder record {KEEP_WANTED} -p {}", workload.tids[0]);
        let recorder = sandbox.spawn(&line);
        wait_until("the file appears", || {
            sandbox.path("perf.data").exists() || recorder.has_exited()
        });
        recorder.wait_for_state('S');
        workload.work();
        if interrupted {
            recorder.signal(Signal::INT);
            recorder.wait().succeeds();
            workload.process.finish().succeeds();
        } else {
            workload.process.finish().succeeds();
            recorder.wait().succeeds();
        }
        assert_finished_with(&sandbox, 60);
        fs::remove_file(sandbox.path("perf.data")).unwrap();
    }
}

#[test]
fn a_duration_ends_a_workload_that_would_run_forever() {
    let sandbox = sandbox!();
    for duration in ["0.2", "200ms"] {
        let line = format!("recorder record -e page-faults --duration {duration} -- cat");
        sandbox.spawn(&line).wait().succeeds();
        assert!(sandbox.stats().finished);
    }
}

#[test]
fn a_delay_leaves_out_the_start_but_not_its_mappings() {
    let sandbox = sandbox!();
    assert!(sandbox.record("-e page-faults -c 1 -D 600000 -- faults 50 0").samples.is_empty());
    sandbox.record("-e cpu-clock:u -D 50 -- spin 400");
    assert_eq!(sandbox.functions()[0].0, "burn");
}

#[test]
fn the_ledger_is_printed_unless_quiet() {
    let sandbox = sandbox!();
    let run = |flag: &str| {
        sandbox.run(&format!("recorder record {flag} {KEEP_WANTED} -- faults 123 456")).succeeds()
    };
    let normal = run("");
    let filtered = sandbox.stats().only_event().filtered.to_string();
    let normal = normal.says(&["page-faults", "kept", "123", "filtered", &filtered, "lost"]);
    assert_eq!(normal.stdout, "");
    assert_eq!(run("-q").stderr, "");
    assert!(run("-v").stderr.lines().count() > normal.stderr.lines().count());
}

#[test]
fn the_previous_recording_becomes_old() {
    let sandbox = sandbox!();
    fs::write(sandbox.path("out"), "previous").unwrap();
    sandbox.run("recorder record -e page-faults -o out -- true").succeeds();
    assert_eq!(fs::read(sandbox.path("out.old")).unwrap(), b"previous");
    sandbox.run("recorder report -i out --stats").succeeds();
    assert!(!sandbox.path("perf.data").exists());
}

#[test]
fn recordings_are_private_and_belong_to_whoever_ran_sudo() {
    let sandbox = sandbox!();
    let sudo = format!("SUDO_UID={USER} SUDO_GID={GROUP}");
    for (environment, owner) in [("", (0, 0)), (&sudo, (USER, GROUP))] {
        let record = "recorder record -e page-faults -- true";
        sandbox.run(&format!("env {environment} sh -c 'umask 0; {record}'")).succeeds();
        let file = sandbox.path("perf.data").metadata().unwrap();
        assert_eq!((file.mode() & 0o7777, (file.uid(), file.gid())), (0o600, owner));
    }
}
