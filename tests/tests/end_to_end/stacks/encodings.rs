//! `-z` and `-o -`.

use std::fs;

use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::process::wait_until;
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::read;

#[track_caller]
fn assert_all_read(sandbox: &Sandbox, input: &str, samples: usize) {
    for tool in sandbox.perfs().into_iter().chain(["recorder"]) {
        let script = read(sandbox, tool, &format!("script -F ip,sym {input}"));
        let named = script.lines().filter(|line| line.ends_with(" touch_wanted"));
        assert_eq!(named.count(), samples, "{tool}");
    }
}

#[test]
fn compressed_files_are_smaller_and_read_by_all() {
    let sandbox = sandbox!(Paired);
    let size = |flags: &str| {
        let line =
            format!("recorder record {KEEP_WANTED} -g -m 1024 {flags} -- faults -t 1 5000 10");
        sandbox.run(&line).succeeds();
        assert_all_read(&sandbox, "", 10_000);
        sandbox.stats().only_event().assert_balanced();
        fs::metadata(sandbox.path("perf.data")).unwrap().len()
    };
    let plain = size("");
    assert!(size("-z") < plain / 4 && size("-z=9") < plain / 4);
}

#[test]
fn a_pipe_is_read_by_all_and_holds_nothing_of_the_commands_output() {
    let sandbox = sandbox!(Paired);
    for flags in ["", "-z", "--call-graph dwarf -m 2048"] {
        let record = format!("recorder record {KEEP_WANTED} {flags} -o - -- faults -e -t 1 300 10");
        sandbox.run(&format!("bash -o pipefail -c \"{record} | cat > piped\"")).succeeds();
        assert_all_read(&sandbox, "-i - < piped", 600);
    }
}

#[test]
fn a_stalled_reader_costs_counted_samples_and_bounded_memory() {
    const SAMPLES: u64 = 30_000;
    let sandbox = sandbox!(Paired);
    sandbox.run("mkfifo pipe").succeeds();
    let mut reader = sandbox.spawn("sh -c 'exec 3< pipe; read line; exec cat <&3 > perf.data'");
    let mut workload = Gated::new(sandbox.spawn(&format!("faults -g {SAMPLES} 0")));
    // The samples and their stacks add up to 250 MB.
    let flags = format!("{KEEP_WANTED} --call-graph dwarf --keep-stacks -p {}", workload.tids[0]);
    let command = "sh -c 'touch started; cat'";
    let recorder = sandbox.spawn(&format!("recorder record {flags} -o - -- {command} > pipe"));
    wait_until("it records", || sandbox.path("started").exists());
    workload.work();
    let peak = recorder.thread_status("VmHWM").remove(0);
    assert!(peak.trim_end_matches(" kB").parse::<u64>().unwrap() < 100 << 10, "{peak}");
    reader.send_line();
    recorder.finish().succeeds().says(&["samples were lost"]);
    reader.finish().succeeds();
    let event = sandbox.stats().only_event();
    event.assert_balanced();
    assert!(event.kept > 0 && event.lost > SAMPLES / 2, "{event:?}");
    assert_eq!(event.kept + event.lost, SAMPLES);
}
