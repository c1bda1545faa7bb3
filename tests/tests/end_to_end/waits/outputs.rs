//! Waits in aggregated samples, parts and snapshots, and as perf reads them.

use std::thread::sleep;
use std::time::Duration;

use recorder_tests::process::{Signal, wait_until};
use recorder_tests::sandbox;

use super::*;
use crate::safety::{dated_files, perf_output};

#[test]
fn merged_waits_keep_their_time_and_long_ones_stay_apart() {
    let sandbox = sandbox!(Alone);
    let [hooked, unhooked] = with_and_without_hook(&sandbox);
    for (recorder, flags) in [(hooked, ""), (hooked, "--call-graph dwarf"), (unhooked, "")] {
        let flags = format!("{WAITS} {flags} --aggregate --off-cpu-thresh 40");
        let outcome = sandbox.run(&format!("{recorder} record {flags} -- waits naps")).succeeds();
        let (expected, samples) = (measured_times(&outcome), samples(&sandbox));
        let time = Folded::of(&sandbox, "").time(&["nanosleep", "[sleeping]"]);
        assert_close(time, expected["nap"] + expected["doze"], &flags);
        let counts = Vec::from_iter(samples.iter().map(|sample| number(sample, "count")));
        assert!(counts.iter().filter(|&&count| count == 1).count() >= 10, "{flags}: {counts:?}");
        assert!(counts.iter().any(|&count| count > 10), "{flags}: {counts:?}");
        balanced_ledger(&sandbox, "");
    }
}

#[test]
fn each_part_has_its_piece_of_a_long_wait() {
    let sandbox = sandbox!(Alone);
    let (_process, tid) = stuck(&sandbox);
    let mut recorder = sandbox.attach(&format!("{WAITS} --switch-output -t {tid}"));
    for parts in 1..3 {
        sleep(Duration::from_millis(200));
        recorder.signal(Signal::USR2);
        wait_until("the part is written", || dated_files(&sandbox).len() == parts);
    }
    recorder.send_line();
    recorder.finish().succeeds();
    let piece = |file: &String| {
        let line = sandbox.run(&format!("recorder script --json -i {file}")).succeeds().stdout;
        let sample: Value = serde_json::from_str(&line).unwrap();
        assert!(line.contains("never_wake"), "{line}");
        assert_eq!(balanced_ledger(&sandbox, &format!("-i {file}"))["count"], sample["period"]);
        ["time", "period", "wait"].map(|key| number(&sample, key))
    };
    let pieces = Vec::from_iter(dated_files(&sandbox).iter().map(piece));
    assert_eq!(pieces.len(), 3);
    for [[time, _, length], [next_time, period, next_length]] in pieces.array_windows() {
        assert_eq!([time + period, length + period], [*next_time, *next_length]);
    }
}

#[test]
fn a_flight_recorder_counts_the_time_that_it_overwrites() {
    let sandbox = sandbox!(Alone);
    sandbox.run(&format!("recorder record {WAITS} --overwrite=64K -- ping_pong 3")).succeeds();
    let ledger = balanced_ledger(&sandbox, "");
    assert!(number(&ledger, "overwritten") > 1000 && number(&ledger, "kept") > 0, "{ledger}");
}

#[test]
fn only_the_time_in_which_sampling_is_on_counts() {
    let sandbox = sandbox!(Alone);
    let (_process, tid) = stuck(&sandbox);
    for recorder in with_and_without_hook(&sandbox) {
        let flags = format!("{WAITS} -t {tid} -D 100-400,900-1200 -- sleep 1.5");
        sandbox.run(&format!("{recorder} record {flags}")).succeeds();
        let periods =
            Vec::from_iter(samples(&sandbox).iter().map(|it| number(it, "period") / MILLISECOND));
        assert!(
            periods.len() == 2 && periods.iter().all(|ms| (200..400).contains(ms)),
            "{periods:?}"
        );
    }
}

#[test]
fn perf_reads_the_same_waits() {
    let sandbox = sandbox!(Alone);
    for flags in ["--off-cpu -g", "--wall --wakers --call-graph dwarf", "--off-cpu --aggregate"] {
        sandbox.run(&format!("recorder record {flags} -- waits locks")).succeeds();
        let arguments = "script -G -F tid,time,event,period,ip,sym";
        let of_waits = |script: String| {
            let lines = script.lines().filter(|line| line.contains("offcpu-time"));
            Vec::from_iter(
                lines.map(|line| Vec::from_iter(line.split_whitespace().take(4)).join(" ")),
            )
        };
        let ours = of_waits(sandbox.run(&format!("recorder {arguments}")).succeeds().stdout);
        assert!(!ours.is_empty());
        for perf in sandbox.perfs() {
            assert_eq!(of_waits(perf_output(&sandbox, perf, arguments)), ours, "{perf} {flags}");
            let report = perf_output(&sandbox, perf, "report --stdio");
            assert!(
                report.contains("offcpu-time") && report.contains("futex"),
                "{perf} {flags}: {report}"
            );
        }
    }
}
