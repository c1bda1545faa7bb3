//! `--overwrite`.

use std::fs;

use recorder_tests::faults::{KEEP_WANTED, sorted_addresses, wanted_addresses};
use recorder_tests::perf_data::PerfData;
use recorder_tests::process::{Signal, wait_until};
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::control::Controlled;
use super::{assert_all_readers_count, dated_files, stats_of};

const BURST: u64 = 2000;

/// Checks that `file` has the latest samples, with symbols, and counts the others as overwritten.
#[track_caller]
fn assert_holds_the_latest(sandbox: &Sandbox, file: &str, bursts: u64) {
    let stats = stats_of(sandbox, file);
    assert!(stats.finished);
    let event = stats.only_event();
    assert_eq!(event.kept + event.overwritten, bursts * BURST, "{event:?}");
    assert!((500..BURST).contains(&event.kept), "{event:?}");
    let recording = PerfData::parse(&fs::read(sandbox.path(file)).unwrap());
    let all = wanted_addresses(0..1, bursts * BURST);
    assert_eq!(sorted_addresses(&recording.samples), all[event.overwritten as usize..]);
    assert_all_readers_count(sandbox, file, event.kept);
}

#[test]
fn snapshots_and_the_last_file_hold_the_latest_samples() {
    let sandbox = sandbox!();
    // The workload is pinned to one CPU, so that its samples are queued in time order.
    let flags = format!("{KEEP_WANTED} --overwrite=64K");
    let mut run = Controlled::start(&sandbox, &flags, BURST);
    let cpu = recorder_tests::host::cpus()[0];
    sandbox.run(&format!("taskset -pc {cpu} {}", run.recorder.tids[0])).succeeds();
    run.recorder.work();
    run.send("snapshot");
    assert_holds_the_latest(&sandbox, &dated_files(&sandbox)[0], 1);
    run.recorder.work();
    run.recorder.process.signal(Signal::USR2);
    wait_until("the snapshot is written", || dated_files(&sandbox).len() == 2);
    assert_holds_the_latest(&sandbox, &dated_files(&sandbox)[1], 2);
    run.recorder.work();
    run.finish();
    assert_holds_the_latest(&sandbox, "perf.data", 3);
    sandbox.stats().only_event().assert_balanced();
}

#[test]
fn samples_that_the_filter_drops_push_nothing_out() {
    let sandbox = sandbox!();
    let flags = "-e page-faults -c 1 --filter 'sym == touch_wanted' --overwrite=64K";
    sandbox.record(&format!("{flags} -- faults 100 20000"));
    sandbox.stats().only_event().assert_balanced();
    assert_all_readers_count(&sandbox, "perf.data", 100);
}

#[test]
fn a_process_is_named_long_after_its_mappings_left_the_queue() {
    let sandbox = sandbox!();
    let workload = "sh -c 'for turn in 1 2 3; do faults 2000 0; done; faults -c 2 2000 0'";
    sandbox.record(&format!("{KEEP_WANTED} --overwrite=16K -- {workload}"));
    let event = sandbox.stats().only_event();
    event.assert_balanced();
    assert!(event.overwritten > 6000, "{event:?}");
    assert_all_readers_count(&sandbox, "perf.data", event.kept);
    let names = sandbox.run("recorder script -F comm").succeeds().stdout;
    assert!(names.lines().all(|name| name.trim() == "faults"), "{names}");
}

#[test]
fn a_snapshot_straight_after_an_overflow_has_the_losses_and_the_drops() {
    for filter in ["", "--filter mode==user", "--filter sym==touch_wanted", "--filter sym==main"] {
        let sandbox = sandbox!();
        let flags = format!("-e page-faults -c 1 -m 2 --overwrite {filter}");
        let mut run = Controlled::start(&sandbox, &flags, BURST);
        run.recorder.process.signal(Signal::STOP);
        run.recorder.process.wait_for_state('T');
        run.recorder.process.send_line();
        assert_eq!(run.recorder.process.read_line(), "done");
        run.recorder.process.signal(Signal::USR2);
        run.recorder.process.signal(Signal::CONT);
        wait_until("the snapshot is written", || !dated_files(&sandbox).is_empty());
        let event = stats_of(&sandbox, &dated_files(&sandbox)[0]).only_event();
        event.assert_balanced();
        assert!(event.lost + event.filtered > BURST / 2, "{event:?}");
    }
}
