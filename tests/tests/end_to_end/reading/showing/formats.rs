//! Checks each export format against the tool that reads it, or another tool that writes it.

use recorder_tests::perf_data::kind;
use recorder_tests::sandbox;
use serde_json::json;

use super::super::builder::{LEAF, MAIN, NAMES, PID, Recording, SECOND, Sample, WORK};
use super::super::{Counts, has_tools, shell};
use super::{
    by_leaf, counts, folded, pprof_top, read, record_faults, samples, string, summed, threads,
};

/// Folds the output of `script -F comm,period,ip,sym,dso`.
fn collapse(script: &str) -> Counts {
    let frame = |line: &str| {
        let (name, path) = line.trim().split_once(' ').unwrap().1.rsplit_once(" (").unwrap();
        match name {
            "[unknown]" => {
                format!("[{}]", path.rsplit('/').next().unwrap().trim_matches(['[', ']', ')']))
            }
            _ => name.to_owned(),
        }
    };
    summed(script.split_terminator("\n\n").map(|sample| {
        let mut lines = sample.lines();
        let (comm, period) = lines.next().unwrap().trim().rsplit_once(' ').unwrap();
        let frames: Vec<_> = lines.rev().map(frame).collect();
        (format!("{};{}", comm.trim(), frames.join(";")), period.parse().unwrap())
    }))
}

#[test]
fn folded_stacks_equal_those_made_from_perf_script() {
    let sandbox = sandbox!();
    if !sandbox.has_perf("perf-6.12") {
        return;
    }
    // The second recording has periods that vary, and the third has kernel frames.
    for flags in ["-e page-faults -c 1", "-e page-faults -F 5000", "-e cpu-clock -F 5000"] {
        sandbox.record(&format!("{flags} -g -- stacks 20000"));
        let expected =
            collapse(&sandbox.perf("perf-6.12", "script --no-inline -F comm,period,ip,sym,dso"));
        assert!(expected.keys().any(|stack| stack.contains(";main;step_00;")), "{flags}");
        let ours = folded(&sandbox, "");
        let differing: Vec<_> = ours
            .iter()
            .filter(|(stack, weight)| expected.get(*stack) != Some(weight))
            .take(3)
            .collect();
        assert!(ours == expected, "{flags}: {differing:#?}");
    }
}

#[test]
fn a_filter_a_time_and_an_event_choose_what_is_exported() {
    let sandbox = sandbox!();
    let mut recording = Recording::default().with_names(&sandbox);
    recording.sample(Sample { period: 3, ..Sample::at(SECOND, &[WORK, MAIN]) });
    recording.sample(Sample { period: 5, ..Sample::at(3 * SECOND, &[LEAF, WORK, MAIN]) });
    recording.save(&sandbox);
    let (early, late) = (("app;main;work", 3), ("app;main;work;leaf", 5));
    assert_eq!(folded(&sandbox, NAMES), counts([early, late]));
    assert_eq!(folded(&sandbox, &format!("{NAMES} --time 2,4")), counts([late]));
    assert_eq!(folded(&sandbox, &format!("{NAMES} --filter 'period < 4'")), counts([early]));

    sandbox.record("-e page-faults/period=1/ -e minor-faults/period=1000000/ -- faults 100 300");
    assert_eq!(by_leaf(&folded(&sandbox, ""))["touch_other"], 300);
    sandbox
        .run("recorder export -o a.svg -e minor-faults/period=1000000/")
        .exits_with(1)
        .says(&["no sample", "page-faults"]);
    sandbox
        .run("recorder export -o a.svg -e cycles")
        .exits_with(1)
        .says(&["no event `cycles`", "minor-faults"]);
    sandbox.run("recorder export -o a.png").exits_with(1).says(&["--format"]);
    assert!(!sandbox.path("a.svg").exists());
}

#[test]
fn inlined_frames_are_marked_unless_they_are_declined() {
    let sandbox = sandbox!();
    sandbox.record("-e page-faults -c 1 -g -- inlined");
    shell(&sandbox, "recorder export -o with.svg; recorder export --no-inline -o without.svg");
    assert!(read(&sandbox, "with.svg").contains("<title>poke (200 events"));
    assert!(!read(&sandbox, "without.svg").contains("<title>poke"));
}

#[test]
fn pprof_gives_the_totals_of_report() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["go", "readelf"]) {
        return;
    }
    record_faults(&sandbox);
    sandbox.run("recorder export -o faults.pb.gz").succeeds();
    let top = pprof_top(&sandbox, "faults.pb.gz");
    assert_eq!(top, counts([("touch_other", 600), ("touch_wanted", 200)]));
    assert_eq!(top, summed(sandbox.functions()));

    let notes = sandbox.run("readelf -n bin/faults").succeeds().stdout;
    let build_id = notes.split_once("Build ID: ").unwrap().1.lines().next().unwrap();
    let raw = sandbox.run("go tool pprof -raw -symbolize=none faults.pb.gz").succeeds().stdout;
    let source = include_str!("../../../../workloads/faults.c");
    let line = source.lines().position(|line| line.contains("void touch_wanted")).unwrap() + 1;
    for expected in [build_id, &format!("faults.c:{line}"), "thread:[faults]"] {
        assert!(raw.contains(expected), "no {expected}:\n{raw}");
    }
}

#[test]
fn samply_and_the_firefox_export_agree_with_report_thread_by_thread() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["samply"]) {
        return;
    }
    let recorded = sandbox.record("-e cpu-clock -F 5000 -g -- faults -t 2 -c 1 5000 5000");
    shell(
        &sandbox,
        "samply import perf.data --save-only -o samply.json\nrecorder export -o ours.json.gz; gunzip ours.json.gz",
    );
    let expected = summed(recorded.samples.iter().map(|sample| (sample.tid.to_string(), 1)));
    assert_eq!(expected.len(), 4);
    assert_eq!(expected.values().sum::<u64>(), sandbox.stats().only_event().kept);
    for file in ["samply.json", "ours.json"] {
        let threads = threads(&sandbox, file);
        // samply adds another suffix to a thread's id after each exec.
        let weights = threads.iter().flat_map(|thread| {
            let tid = thread["tid"].as_str().unwrap().split('.').next().unwrap();
            samples(thread).into_iter().map(|(_, weight)| (tid.to_owned(), weight))
        });
        assert_eq!(summed(weights), expected, "{file}");
    }
}

#[test]
fn the_firefox_export_has_a_timeline_for_each_thread_and_marks_losses() {
    let sandbox = sandbox!();
    let mut recording = Recording::default().with_names(&sandbox);
    recording.fork(1, PID, PID + 1);
    recording.sample(Sample::at(SECOND, &[WORK, MAIN]));
    recording.sample(Sample { tid: PID + 1, ..Sample::at(2 * SECOND, &[LEAF, MAIN]) });
    recording.side_band(kind::LOST, 0, 3 * SECOND, PID, recording.bytes().words(&[1, 17]));
    recording.sample(Sample::at(4 * SECOND, &[MAIN]));
    recording.save(&sandbox);
    sandbox.run(&format!("recorder export {NAMES} -o profile.json")).succeeds();
    let [main, worker] = &threads(&sandbox, "profile.json")[..] else { panic!("not two threads") };
    assert_eq!(
        [&main["name"], &main["tid"], &worker["tid"], &worker["pid"]],
        ["app", "100", "101", "100"]
    );
    assert_eq!(samples(main), [(vec!["main", "work"], 1), (vec!["main"], 1)]);
    assert_eq!(samples(worker), [(vec!["main", "leaf"], 1)]);
    assert_eq!(main["samples"]["timeDeltas"], json!([0.0, 3000.0]));
    let markers = &main["markers"];
    assert_eq!(markers["startTime"], json!([2000.0]));
    assert_eq!(string(main, &markers["name"][0]), "Lost records");
    assert_eq!(markers["data"][0]["count"], 17.0);
}
