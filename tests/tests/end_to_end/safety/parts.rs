//! `--switch-output`, `--switch-max-files` and `--max-size`.

use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::process::{Signal, wait_until};
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::control::Controlled;
use super::{assert_all_readers_count, dated_files, stats_of};

/// Checks that the parts account for every occurrence of the event. Returns the sum of their kept
/// and lost samples.
#[track_caller]
fn add_up(sandbox: &Sandbox) -> u64 {
    assert!(!sandbox.path("perf.data").exists() && !sandbox.path("perf.data.old").exists());
    let (mut passed, mut filtered, mut count) = (0, 0, 0);
    for part in dated_files(sandbox) {
        let stats = stats_of(sandbox, &part);
        assert!(stats.finished, "{part}");
        let event = stats.only_event();
        passed += event.kept + event.lost;
        filtered += event.filtered;
        count += event.count.unwrap_or(0);
    }
    assert_eq!(passed + filtered, count);
    passed
}

#[test]
fn each_part_stands_alone_and_the_counts_add_up() {
    for flags in [KEEP_WANTED, "-z -e page-faults -c 1 --filter 'sym == touch_wanted'"] {
        let sandbox = sandbox!();
        let mut run = Controlled::start(&sandbox, &format!("{flags} --switch-output"), 30);
        for parts in 1..=2 {
            run.recorder.work();
            run.send("snapshot");
            assert_eq!(dated_files(&sandbox).len(), parts);
        }
        run.recorder.work();
        run.finish();
        assert_eq!(add_up(&sandbox), 90);
        dated_files(&sandbox).iter().for_each(|part| assert_all_readers_count(&sandbox, part, 30));
    }
}

#[test]
fn a_signal_or_a_time_cuts_a_part() {
    for when in ["signal", "50ms"] {
        let sandbox = sandbox!();
        let line = format!("recorder record {KEEP_WANTED} --switch-output={when} -- bursts 30");
        let mut recorder = Gated::new(sandbox.spawn(&line));
        for parts in 1..=3 {
            recorder.work();
            if when == "signal" {
                recorder.process.signal(Signal::USR2);
            }
            wait_until("a part is cut", || dated_files(&sandbox).len() >= parts);
        }
        recorder.process.finish().succeeds();
        assert_eq!(add_up(&sandbox), 90);
    }
}

#[test]
fn parts_cut_by_size_under_load_add_up() {
    let sandbox = sandbox!();
    let flags = format!("{KEEP_WANTED} -m 16 --switch-output=100K");
    sandbox.run(&format!("recorder record {flags} -- faults -t 1 40000 5000")).succeeds();
    assert!(dated_files(&sandbox).len() > 2);
    assert_eq!(add_up(&sandbox), 80_000);
}

#[test]
fn only_the_latest_parts_are_kept() {
    let sandbox = sandbox!();
    let flags = format!("{KEEP_WANTED} --switch-output --switch-max-files 2");
    let mut run = Controlled::start(&sandbox, &flags, 10);
    for bursts in 1..=4 {
        (0..bursts).for_each(|_| run.recorder.work());
        run.send("snapshot");
    }
    run.recorder.work();
    run.finish();
    let kept = |part: &String| stats_of(&sandbox, part).only_event().kept;
    assert_eq!(Vec::from_iter(dated_files(&sandbox).iter().map(kept)), [40, 10]);
}

#[test]
fn a_size_limit_ends_the_recording() {
    let sandbox = sandbox!();
    let flags = "-e page-faults:u -c 1 -m 16 --max-size 300K";
    sandbox.run(&format!("recorder record {flags} -- faults 100000000 0")).succeeds();
    // The file can exceed the limit: what is in the rings and the queue by then is still written.
    let size = sandbox.path("perf.data").metadata().unwrap().len();
    assert!((300_000..40_000_000).contains(&size), "{size}");
    assert!(sandbox.stats().finished);
}
