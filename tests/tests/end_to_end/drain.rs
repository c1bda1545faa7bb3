//! recorder's work grows with the bytes that it moves, not with the number of samples.

use std::os::unix::fs::MetadataExt;

use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::sandbox;

const SAMPLES: u64 = 200_000;

#[test]
fn it_sleeps_between_watermarks() {
    let sandbox = sandbox!();
    let line = format!("recorder record {KEEP_WANTED} -- faults -g {SAMPLES} 0");
    // If recorder polled its rings, this would never find it asleep.
    let mut recorder = Gated::new(sandbox.spawn(&line));
    let sleeps = |recorder: &Gated| -> u64 {
        let per_thread = recorder.process.thread_status("voluntary_ctxt_switches");
        per_thread.iter().map(|count| count.parse::<u64>().unwrap()).sum()
    };
    let before = sleeps(&recorder);
    recorder.work();
    let wakeups = sleeps(&recorder) - before;
    recorder.process.finish().succeeds();
    assert!((1..SAMPLES / 200).contains(&wakeups), "woke {wakeups} times");
    // This is more than a ring holds, so the ring was drained while the workload ran.
    assert!(sandbox.stats().only_event().kept > SAMPLES / 4);
}

#[test]
fn a_finished_file_keeps_no_blocks_in_reserve() {
    let sandbox = sandbox!();
    let recording = sandbox.record("-e page-faults -c 1 -m 1024 -- frequent_faults 60000");
    assert_eq!(sandbox.stats().only_event().kept, recording.samples.len() as u64);
    let file = sandbox.path("perf.data").metadata().unwrap();
    assert!(file.len() > 2 << 20 && file.blocks() * 512 < file.len() + (256 << 10), "{file:?}");
}

#[test]
fn it_allocates_nothing_per_sample() {
    let sandbox = sandbox!();
    let preload = format!("env LD_PRELOAD={}", sandbox.path("bin/libcount_allocations").display());
    let allocations = |samples: u64| -> u64 {
        let line = format!("{preload} recorder record -e page-faults -c 1 -- faults {samples} 0");
        sandbox.run(&line).succeeds().stdout.trim().parse().unwrap()
    };
    let (few, many) = (allocations(100), allocations(SAMPLES));
    assert!(sandbox.stats().only_event().kept > SAMPLES / 4);
    assert!(many < few + SAMPLES / 200, "{few} allocations grew to {many}");
}
