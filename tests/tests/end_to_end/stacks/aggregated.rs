//! `--aggregate` merges samples in the kernel, and their weights must come out exact.

use std::collections::BTreeMap;

use recorder_tests::perf_data::Sample;
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::{WANTED, read, tally};

const EVERY_FAULT: &str = "--aggregate -e page-faults -c 1";

/// The summed periods of each command and function, according to perf.
fn weights(sandbox: &Sandbox, perf: &str) -> BTreeMap<String, u64> {
    tally(read(sandbox, perf, "script -G -F comm,period,ip,sym").lines().map(|line| {
        let words: Vec<_> = line.split_whitespace().collect();
        (format!("{} {}", words[0], words[3]), words[1].parse().unwrap())
    }))
}

#[test]
fn perf_sees_exact_weights_and_we_see_true_counts() {
    let sandbox = sandbox!();
    let recording = sandbox.record(&format!("{EVERY_FAULT} -- faults -t 1 -c 1 3000 7000"));
    assert!(recording.samples.len() < 500, "{} records", recording.samples.len());
    let expected = [("touch_other".to_owned(), 21_000), ("touch_wanted".to_owned(), 9000)];
    assert_eq!(sandbox.functions()[..2], expected);
    sandbox.stats().only_event().assert_balanced();
    for perf in sandbox.perfs() {
        let weights = weights(&sandbox, perf);
        assert_eq!((weights["faults touch_wanted"], weights["faults touch_other"]), (9000, 21_000));
    }
}

#[test]
fn a_count_is_not_a_period() {
    let sandbox = sandbox!();
    sandbox.record(&format!("--aggregate -e page-faults -c 7 {WANTED} -- faults 700 700"));
    assert_eq!(sandbox.functions(), [("touch_wanted".to_owned(), 100)]);
    for perf in sandbox.perfs() {
        assert_eq!(weights(&sandbox, perf), tally([("faults touch_wanted".to_owned(), 700)]));
    }
}

#[test]
fn each_stack_is_counted_apart() {
    let sandbox = sandbox!();
    let flags = format!("{EVERY_FAULT} -g --filter 'sym ~ \"step_*\", addr > 0x700000000000'");
    // Use a large ring, since samples are not merged until the kernel has the facts about symbols.
    let flags = flags + " -m 4096";
    let recording = sandbox.record(&format!("{flags} -- setarch -R stacks 30000 20"));
    let plain = flags.replace("--aggregate", "");
    let expected = sandbox.record(&format!("{plain} -- setarch -R stacks 30000 20"));
    // Compare only the workload's own frames, which have the same addresses in both runs.
    let stack = |sample: &Sample| sample.callchain[..sample.callchain.len().min(14)].to_vec();
    let expected = tally(expected.samples.iter().map(|sample| (stack(sample), 1)));
    assert!(expected.len() >= 20 && recording.samples.len() < 15_000);
    assert_eq!(tally(recording.samples.iter().map(|it| (stack(it), it.period))), expected);
}

#[test]
fn a_full_table_spills_and_neither_loses_nor_mixes() {
    let sandbox = sandbox!();
    let flags = "-e page-faults -c 1 -g -m 2048 -- taskset -c 0 setarch -R stacks 20000 6000";
    let deep_stacks = |samples: &[Sample]| {
        let deep = samples.iter().filter(|sample| sample.callchain.len() > 15 && !sample.in_kernel);
        let own = deep.filter(|sample| sample.ip >> 32 == 0x5555);
        tally(own.map(|sample| (sample.callchain[..14].to_vec(), sample.period.max(1))))
    };
    let expected = deep_stacks(&sandbox.record(flags).samples);
    let recording = sandbox.record(&format!("--aggregate=1000s {flags}"));
    assert!(deep_stacks(&recording.samples) == expected, "the stacks differ");
    assert!(expected.values().sum::<u64>() >= 20_000);
    // Some samples were merged, and some stacks were written more than once as the table was full.
    assert!((expected.len() + 1000..19_000).contains(&recording.samples.len()));
    let event = sandbox.stats().only_event();
    event.assert_balanced();
    assert_eq!(event.lost, 0);
}

#[test]
fn exec_and_short_lives_keep_their_names() {
    let sandbox = sandbox!();
    sandbox.run("cp -L bin/faults bin/frames .").succeeds();
    let script = "for i in $(seq 30); do ./faults 10 10; done; exec ./frames plain 70";
    for interval in ["1000s", "10ms"] {
        let flags = format!("--aggregate={interval} -e page-faults -c 1 {WANTED}");
        sandbox.record(&format!("{flags} -- sh -c '{script}'"));
        assert_eq!(
            sandbox.functions(),
            [("touch_wanted".to_owned(), 300), ("leaf".to_owned(), 70)]
        );
        for perf in sandbox.perfs() {
            let expected =
                [("faults touch_wanted".to_owned(), 300), ("frames leaf".to_owned(), 70)];
            assert_eq!(weights(&sandbox, perf), tally(expected));
        }
    }
}

#[test]
fn no_sample_is_lost_between_flushes() {
    let sandbox = sandbox!();
    let flags = format!("--aggregate=10ms -e page-faults -c 1 -g {WANTED}");
    let recording = sandbox.record(&format!("{flags} -- faults -t 1 100000 1000"));
    assert!(recording.samples.len() > 4, "it flushed only at the end");
    assert_eq!(sandbox.functions(), [("touch_wanted".to_owned(), 200_000)]);
    sandbox.stats().only_event().assert_balanced();
}

#[test]
fn filters_on_names_count_samples_and_not_records() {
    let sandbox = sandbox!();
    sandbox.record(&format!("{EVERY_FAULT} --filter 'sym == touch_other' -- faults -c 2 500 900"));
    assert_eq!(sandbox.functions(), [("touch_other".to_owned(), 2700)]);
    sandbox.stats().only_event().assert_balanced();
}

#[test]
fn what_cannot_be_merged_is_refused() {
    let sandbox = sandbox!();
    for (flags, phrase) in [
        ("-d", "`addr`"),
        ("--call-graph dwarf --keep-stacks", "--keep-stacks"),
        ("-k realtime", "-k"),
    ] {
        let line = format!("recorder record {EVERY_FAULT} {flags} -- true");
        sandbox.run(&line).exits_with(1).says(&["--aggregate", phrase]);
    }
}
