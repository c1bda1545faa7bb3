//! Each kind of output embeds the symbols that its own samples need.

use std::thread::sleep;
use std::time::Duration;

use recorder_tests::process::{Signal, wait_until};
use recorder_tests::sandbox;

use super::{FAULTS, RUN, away, embedded_samples_of, shell};
use crate::safety::dated_files;

#[test]
fn compressed_aggregated_and_filtered_files() {
    let sandbox = sandbox!(Paired);
    for flags in ["-z", "--aggregate -g", "--aggregate --call-graph dwarf", "--overwrite"] {
        sandbox.record(&format!("{FAULTS} {flags} -- faults 100 300"));
        assert_eq!(embedded_samples_of(&sandbox, "perf.data", "touch_wanted"), 100, "{flags}");
    }
    for flags in ["", "-N"] {
        sandbox.record(&format!("{FAULTS} {flags} -- faults 100 300"));
        sandbox.run("recorder filter -o some.data 'sym == touch_wanted'").succeeds();
        assert_eq!(embedded_samples_of(&sandbox, "some.data", "touch_wanted"), 100, "{flags}");
        let bytes = std::fs::read(sandbox.path("some.data")).unwrap();
        assert!(!bytes.windows(11).any(|text| text == b"touch_other"));
    }
}

#[test]
fn a_pipe() {
    let sandbox = sandbox!(Paired);
    let record = format!(
        "recorder record {FAULTS} -g -o - -- sh -c 'faults 100 300; jit \"name=200000000000 8 compiled\" run=0 wait forget'"
    );
    let line = format!("(sleep 0.5; echo) | {record} | {} script -i - -F ip,sym", away(&sandbox));
    let script = shell(&sandbox, &line);
    assert_eq!([" touch_wanted", " compiled"].map(|name| script.matches(name).count()), [100; 2]);
}

#[test]
fn each_part_and_each_snapshot() {
    for (flag, expected) in [("--switch-output", [100, 100]), ("--overwrite=4M", [100, 200])] {
        let sandbox = sandbox!(Paired);
        let rounds =
            format!("for round in 1 2; do cp bin/faults app; {RUN}; rm app; echo; read line; done");
        let mut recorder =
            sandbox.spawn(&format!("recorder record {FAULTS} -m 1024 {flag} -- sh -c '{rounds}'"));
        for files in 1..=2 {
            recorder.read_line();
            recorder.signal(Signal::USR2);
            wait_until("the file is there", || dated_files(&sandbox).len() == files);
            recorder.send_line();
        }
        recorder.finish().succeeds();
        let files = dated_files(&sandbox);
        assert_eq!(
            [0, 1].map(|it| embedded_samples_of(&sandbox, &files[it], "touch_wanted")),
            expected
        );
    }
}

#[test]
fn a_recording_that_is_killed() {
    let sandbox = sandbox!(Paired);
    let command = "faults 100 300; exec jit run=0 \"name=200000000000 8 compiled\" wait forget";
    let mut recorder = sandbox.spawn(&format!("recorder record {FAULTS} -- sh -c '{command}'"));
    let map = recorder.read_line();
    recorder.read_line();
    sleep(Duration::from_secs(2));
    recorder.signal(Signal::KILL);
    drop(recorder);
    let _ = std::fs::remove_file(map);
    let named =
        ["touch_wanted", "compiled"].map(|name| embedded_samples_of(&sandbox, "perf.data", name));
    assert_eq!(named, [100; 2]);
}

#[test]
fn an_idle_recording_does_not_grow() {
    let sandbox = sandbox!(Paired);
    let mut recorder =
        sandbox.spawn(&format!("recorder record {FAULTS} -- sh -c 'echo; read line; true'"));
    recorder.read_line();
    let size_after = |milliseconds| {
        sleep(Duration::from_millis(milliseconds));
        sandbox.path("perf.data").metadata().unwrap().len()
    };
    assert_eq!(size_after(1000), size_after(600));
    recorder.finish().succeeds();
}
