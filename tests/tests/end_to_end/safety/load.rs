//! Many tasks, and more samples than the output takes. The ledger balances throughout.

use std::fs::File;
use std::io;

use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::assert_all_name;

const BY_NAME: &str = "-e page-faults -c 1 --filter 'sym == touch_wanted'";
/// Enough for all that these tests record, so that a busy machine loses nothing.
const LARGE_RINGS: &str = "-m 8M --side-band-pages 4M";

#[track_caller]
fn assert_each_task_was_sampled(sandbox: &Sandbox, tasks: u64) {
    sandbox.stats().only_event().assert_balanced();
    assert_all_name(sandbox, "perf.data", tasks);
}

#[test]
fn two_thousand_threads_started_or_attached_to() {
    let sandbox = sandbox!();
    let line = format!("recorder record {BY_NAME} {LARGE_RINGS} -- crowd threads 2000");
    sandbox.run(&line).succeeds();
    assert_each_task_was_sampled(&sandbox, 2000);

    let mut crowd = Gated::new(sandbox.spawn("crowd threads 2000"));
    let recorder = sandbox.attach(&format!("{KEEP_WANTED} {LARGE_RINGS} -p {}", crowd.tids[0]));
    crowd.work();
    recorder.finish().succeeds();
    assert_each_task_was_sampled(&sandbox, 2000);
}

#[test]
fn ten_thousand_short_processes() {
    let sandbox = sandbox!();
    let line = format!("recorder record {BY_NAME} {LARGE_RINGS} -- crowd processes 10000");
    sandbox.run(&line).succeeds();
    assert_each_task_was_sampled(&sandbox, 10_000);
}

#[test]
fn a_stalled_output_costs_counted_samples_and_bounded_memory() {
    let sandbox = sandbox!();
    sandbox.run("mkfifo out").succeeds();
    // 8 KiB for each sample, 400 MiB in all.
    let flags = "-e page-faults:u -c 1 --call-graph dwarf --keep-stacks -o out";
    let process = sandbox.spawn(&format!("recorder record {flags} -- faults -g 50000 0"));
    let mut pipe = File::open(sandbox.path("out")).unwrap();
    let mut recorder = Gated::new(process);
    recorder.work();
    let peak = recorder.process.thread_status("VmHWM").remove(0);
    assert!(peak.trim_end_matches(" kB").parse::<u64>().unwrap() < 100 << 10, "{peak}");
    let mut file = File::create(sandbox.path("perf.data")).unwrap();
    let copier = std::thread::spawn(move || io::copy(&mut pipe, &mut file).unwrap());
    recorder.process.finish().succeeds().says(&["samples were lost"]);
    copier.join().unwrap();
    let event = sandbox.stats().only_event();
    event.assert_balanced();
    assert!(event.kept > 0 && event.lost > 40_000, "{event:?}");
}
