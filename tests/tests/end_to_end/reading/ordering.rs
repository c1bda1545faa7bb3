//! Sorting records by time: its effect on threads and mappings, and its cost.

use std::fs;

use recorder_tests::sandbox;

use super::builder::*;
use super::{MAX_PEAK_KIB, has_tools, lines, peak_kib, shell};

#[test]
fn forks_renames_and_overlapping_maps_take_effect_in_time_order() {
    let sandbox = sandbox!();
    let mut recording = Recording::default();
    recording.comm(1, PID, b"parent");
    recording.map(2, PID, 0x1000..0x4000, b"/absent/old");
    recording.end_round();
    // One CPU's samples come in the file before another CPU's earlier side-band records.
    for (time, pid, tid, address) in [
        (11, PID, 101, 0x2000),
        (21, PID, 101, 0x2000),
        (22, PID, PID, 0x1fff),
        (23, PID, PID, 0x3000),
        (24, 200, 200, 0x2000),
        (31, 200, 200, 0x2000),
    ] {
        recording.sample(Sample { pid, tid, ..Sample::at(time, &[address]) });
    }
    recording.end_round();
    recording.fork(9, PID, 101);
    recording.fork(10, 200, 200);
    recording.map(20, PID, 0x2000..0x3000, b"/absent/new");
    recording.comm(29, 200, b"child");
    recording.map(30, 200, 0x2000..0x3000, b"/absent/own");
    recording.end_round();
    recording.save(&sandbox);
    let printed = lines(&sandbox, "script -F comm,tid,ip,dso");
    assert_eq!(
        printed.chunks(2).map(|sample| sample.join(" ")).collect::<Vec<_>>(),
        [
            "parent 101 2000 (/absent/old)",
            "parent 101 2000 (/absent/new)",
            "parent 100 1fff (/absent/old)",
            "parent 100 3000 (/absent/old)",
            "parent 200 2000 (/absent/old)",
            "child 200 2000 (/absent/own)",
        ]
    );
}

/// Builds a recording without FINISHED_ROUND records, in which four CPUs take turns to write long
/// runs of samples. Each sample's period is its rank in time.
fn without_round_marks(big_endian: bool, samples: u64) -> Recording {
    const RUN: u64 = 5000;
    let mut recording = Recording { big_endian, ..Recording::default() };
    for position in 0..samples {
        let (run, index) = (position / RUN, position % RUN);
        let rank = run / 4 * 4 * RUN + index * 4 + (3 - run % 4) + 1;
        recording.sample(Sample { period: rank, ..Sample::at(rank, &[MAIN; 16]) });
    }
    recording
}

#[test]
fn a_recording_without_round_marks_is_sorted_in_bounded_memory() {
    const SAMPLES: u64 = 260_000;
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["time"]) {
        return;
    }
    for big_endian in [false, true] {
        without_round_marks(big_endian, SAMPLES).save(&sandbox);
        assert!(fs::metadata(sandbox.path("perf.data")).unwrap().len() / 1024 > MAX_PEAK_KIB);
        let script = "command time -f %M -o peak recorder script -F period";
        for commands in [script.to_owned(), format!("cat pipe.data | {script} -i -")] {
            let printed = shell(&sandbox, &commands).stdout;
            let ranks = printed.split_whitespace().map(|rank| rank.parse::<u64>().unwrap());
            assert!(ranks.eq(1..=SAMPLES), "{commands}: out of order");
            assert!(peak_kib(&sandbox) < MAX_PEAK_KIB, "{commands}: {} KiB", peak_kib(&sandbox));
        }
    }
}

#[test]
fn reading_allocates_nothing_per_sample() {
    let sandbox = sandbox!();
    let preload = format!("env LD_PRELOAD={}", sandbox.path("bin/libcount_allocations").display());
    let commands = ["report --no-children -g none", "report", "script"];
    let allocations = |samples: u64| {
        let mut recording = Recording::default().with_names(&sandbox);
        for time in 1..=samples {
            let stack = [KERNEL_FRAMES, KERNEL_TEXT + 0x100, USER_FRAMES, LEAF + time % 64, MAIN];
            recording.sample(Sample::at(time, &stack));
            if time % 500 == 0 {
                recording.end_round();
            }
        }
        recording.save(&sandbox);
        commands.map(|command| {
            let line = format!("{preload} recorder {command} {NAMES} | tail -n 1");
            shell(&sandbox, &line).stdout.trim().parse::<u64>().unwrap()
        })
    };
    let (few, many) = (allocations(5000), allocations(100_000));
    for ((command, few), many) in commands.iter().zip(few).zip(many) {
        assert!(many < few + 50, "{command}: {few} allocations grew to {many}");
    }
}
