//! `--call-graph dwarf`, on a program without frame pointers.

use std::collections::BTreeMap;
use std::fs;

use recorder_tests::faults::Gated;
use recorder_tests::perf_data::field;
use recorder_tests::process::wait_until;
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::{WANTED, json_samples, read, record_stopped, tally, while_stopped};

const DWARF: &str = "-e page-faults -c 1 --call-graph dwarf";
const STACK_USER: u64 = 1 << 13;
const PLAIN: &str = "leaf plain play main _start";
/// The workload's own functions. libc's frames vary with its version and its debug files.
const OWN: &str = "leaf plain other handler signalled vdso large bare misled play main _start";

fn record(sandbox: &Sandbox, flags: &str, workload: &str) {
    sandbox.run(&format!("recorder record {DWARF} {WANTED} {flags} -- {workload}")).succeeds();
}

fn own_frames<'a>(names: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(names.filter(|name| OWN.split(' ').any(|own| own == *name))).join(" ")
}

fn stacks(sandbox: &Sandbox) -> BTreeMap<String, u64> {
    tally(json_samples(sandbox).iter().map(|sample| {
        let frames = sample["stack"].as_array().unwrap().iter();
        (own_frames(frames.filter_map(|frame| frame["symbol"].as_str())), 1)
    }))
}

fn perf_stacks(sandbox: &Sandbox, perf: &str) -> BTreeMap<String, u64> {
    let script = read(sandbox, perf, "script --no-inline -F ip,sym");
    let samples = script.split("\n\n").filter(|sample| !sample.trim().is_empty());
    tally(samples.map(|sample| (own_frames(sample.split_whitespace()), 1)))
}

fn cuts(sandbox: &Sandbox) -> Vec<(String, u64)> {
    sandbox.stats().only_event().cut_stacks
}

#[track_caller]
fn assert_whole(sandbox: &Sandbox, stack: &str) {
    assert_eq!(stacks(sandbox), tally([(stack.to_owned(), 50)]));
    assert_eq!(cuts(sandbox), []);
}

#[test]
fn the_file_holds_small_plain_chains_that_perf_reads() {
    let sandbox = sandbox!(Paired);
    let size = |faults| {
        record(&sandbox, "", &format!("frames plain {faults}"));
        fs::metadata(sandbox.path("perf.data")).unwrap().len()
    };
    let (more, fewer) = (size(100), size(50));
    assert!(more < fewer + 50 * 200, "{fewer} bytes grew to {more}");
    assert!(!sandbox.recording().events[0].has(STACK_USER | field::REGS_USER));
    assert_whole(&sandbox, PLAIN);
    for perf in sandbox.perfs() {
        assert_eq!(perf_stacks(&sandbox, perf), stacks(&sandbox));
    }
}

#[test]
fn every_linker_layout_unwinds() {
    let sandbox = sandbox!(Paired);
    fs::write(sandbox.path("frames.c"), include_str!("../../../workloads/frames.c")).unwrap();
    let layouts = [
        ("ld.bfd", "-fuse-ld=bfd -no-pie"),
        ("ld.bfd", "-static"),
        ("ld.bfd", "-static-pie"),
        ("ld.bfd", "-g -fno-asynchronous-unwind-tables -Wl,--no-eh-frame-hdr"),
        ("ld.lld", "-fuse-ld=lld"),
        ("ld.lld", "-fuse-ld=lld -static"),
    ];
    for (index, (linker, flags)) in layouts.into_iter().enumerate() {
        if !sandbox.has_program(linker) {
            continue;
        }
        sandbox.run(&format!("cc -O2 -pthread {flags} frames.c -o built{index}")).succeeds();
        record(&sandbox, "", &format!("./built{index} plain 50"));
        assert_whole(&sandbox, PLAIN);
    }
}

#[test]
fn signal_frames_threads_and_the_vdso_unwind() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("{DWARF},32768 {WANTED} -- frames signal 50"));
    assert_whole(&sandbox, "leaf handler signalled play main _start");
    record(&sandbox, "", "frames thread 50");
    assert_whole(&sandbox, "leaf plain play");
    record(&sandbox, "", "frames vdso 50");
    assert_whole(&sandbox, "vdso play main _start");
    assert!(json_samples(&sandbox).iter().all(|sample| sample["stack"][0]["dso"] == "[vdso]"));
}

#[test]
fn a_binary_in_another_mount_namespace_unwinds() {
    let sandbox = sandbox!(Paired);
    fs::create_dir(sandbox.path("private")).unwrap();
    let script =
        "mount -t tmpfs none private; cp -L bin/faults private; exec private/faults -g 50 0";
    let line = format!("recorder record {DWARF} {WANTED} -- unshare -m sh -c '{script}'");
    let mut recorder = Gated::new(sandbox.spawn(&line));
    recorder.work();
    // recorder can reach the binary only while the process lives.
    wait_until("a stack is written", || sandbox.stats().only_event().kept > 0);
    recorder.process.finish().succeeds();
    assert_eq!((sandbox.stats().only_event().kept, cuts(&sandbox)), (50, vec![]));
    assert!(sandbox.recording().samples.iter().all(|sample| sample.callchain.len() >= 8));
}

#[test]
fn a_short_life_in_another_mount_namespace_unwinds_through_the_parent() {
    let sandbox = sandbox!(Paired);
    fs::create_dir(sandbox.path("private")).unwrap();
    let script = "mount -t tmpfs none private; cp -L bin/frames private; \
                  echo; read line; private/frames plain 50; echo; cat";
    let line = format!("recorder record {DWARF} {WANTED} -- unshare -m sh -c '{script}'");
    let mut recorder = sandbox.spawn(&line);
    while_stopped(&mut recorder);
    wait_until("the stacks are written", || sandbox.stats().only_event().kept == 50);
    assert_whole(&sandbox, PLAIN);
    recorder.finish().succeeds();
}

#[test]
fn cut_stacks_are_counted_by_cause_with_the_remedy() {
    let sandbox = sandbox!(Paired);
    let scenes = [
        ("large", "dump_too_small", "dwarf,65528"),
        ("bare", "no_unwind_info", "unwind tables"),
        ("misled", "bad_stack", "no caller"),
    ];
    for (scene, cause, remedy) in &scenes[..if cfg!(target_arch = "x86_64") { 3 } else { 1 }] {
        let line = format!("recorder record {DWARF},8192 {WANTED} -- frames {scene} 50");
        sandbox.run(&line).succeeds().says(&["50 stacks were cut short", remedy]);
        assert_eq!(cuts(&sandbox), [(cause.to_string(), 50)]);
        assert_eq!(stacks(&sandbox), tally([(format!("leaf {scene}"), 50)]));
        assert!(sandbox.run("recorder report").succeeds().stdout.contains(remedy));
        for perf in sandbox.perfs() {
            assert_eq!(perf_stacks(&sandbox, perf), stacks(&sandbox));
        }
    }
    sandbox.record(&format!("{DWARF},65528 {WANTED} -- frames large 50"));
    assert_whole(&sandbox, "leaf large play main _start");

    let vanishing = "cp -L bin/frames gone; ./gone plain 50; rm gone";
    record_stopped(&sandbox, &format!("{DWARF} {WANTED}"), vanishing);
    assert_eq!(cuts(&sandbox), [("no_binary".to_owned(), 50)]);
}

#[test]
fn kept_dumps_are_unwound_by_both_tools() {
    let sandbox = sandbox!(Paired);
    record(&sandbox, "--keep-stacks", "frames plain 50");
    assert!(fs::metadata(sandbox.path("perf.data")).unwrap().len() > 50 * 8192);
    assert_whole(&sandbox, PLAIN);
    for perf in sandbox.perfs() {
        assert_eq!(perf_stacks(&sandbox, perf), stacks(&sandbox));
    }
}

#[test]
fn perfs_own_dumps_unwind_as_they_do_in_perf() {
    let sandbox = sandbox!(Paired);
    for perf in sandbox.perfs() {
        sandbox
            .run(&format!("{perf} record -o perf.data -N {DWARF} -m 1024 -- frames mixed 100"))
            .succeeds();
        let (ours, theirs) = (stacks(&sandbox), perf_stacks(&sandbox, perf));
        for stack in [PLAIN, "leaf other play main _start"] {
            assert_eq!((ours[stack], theirs[stack]), (50, 50), "{perf}");
        }
    }
}

#[test]
fn stack_filters_see_the_unwound_frames() {
    let sandbox = sandbox!(Paired);
    for flags in ["", "--keep-stacks"] {
        record(&sandbox, &format!("--filter 'stack == other' {flags}"), "frames mixed 100");
        assert_whole(&sandbox, "leaf other play main _start");
        let event = sandbox.stats().only_event();
        event.assert_balanced();
    }
}

#[test]
fn a_later_g_does_not_cancel_it() {
    let sandbox = sandbox!(Paired);
    record(&sandbox, "-g", "frames plain 50");
    assert_whole(&sandbox, PLAIN);
}
