//! Frame pointers and cut stacks. Each cut stack is counted, and no filter takes it for a mismatch.

use recorder_tests::sandbox;
use recorder_tests::stats::Stats;

use super::{CALLERS_FAULTS, build_callers, faults_by_caller, json_samples};

const IN_LEAF: &str = "--filter 'addr >= 0x200000000000, addr < 0x400000000000'";

#[test]
fn with_g_a_leafs_caller_is_recovered_and_the_walk_is_whole() {
    let sandbox = sandbox!(Paired);
    for compiler in ["cc", "musl-gcc"].into_iter().filter(|name| sandbox.has_program(name)) {
        build_callers(&sandbox, &format!("{compiler} -fno-omit-frame-pointer"));
        for thread in ["", "thread"] {
            sandbox.record(&format!("{CALLERS_FAULTS} -g {IN_LEAF} --filter 'stack == wanted' -- ./built leaf 50 {thread}"));
            let event = sandbox.stats().only_event();
            assert_eq!(
                (faults_by_caller(&sandbox), event.undecided),
                ([50, 0], 0),
                "{compiler} {thread}"
            );
            assert_eq!(event.cut_stacks, []);
            for sample in json_samples(&sandbox) {
                let callers =
                    [0, 1, 2].map(|depth| sample["stack"][depth]["symbol"].as_str().unwrap());
                assert_eq!(callers, ["leaf", "wanted", "work"]);
            }
        }
    }
}

#[test]
fn a_threads_start_is_known_without_the_c_librarys_symbols() {
    let sandbox = sandbox!(Paired);
    build_callers(&sandbox, "cc -fno-omit-frame-pointer -static");
    sandbox.run("strip -K wanted built").succeeds();
    for thread in ["", "thread"] {
        sandbox.record(&format!(
            "{CALLERS_FAULTS} -g {IN_LEAF} --filter 'stack == wanted' -- ./built leaf 50 {thread}"
        ));
        assert_eq!(
            (faults_by_caller(&sandbox), sandbox.stats().only_event().cut_stacks),
            ([50, 0], vec![])
        );
    }
}

#[test]
fn a_walk_that_breaks_off_is_undecided_and_its_binary_is_named() {
    let sandbox = sandbox!(Paired);
    build_callers(&sandbox, "cc -fomit-frame-pointer");
    let advice = ["undecided", "in built", "--call-graph dwarf"];
    let line = format!(
        "recorder record {CALLERS_FAULTS} -g {IN_LEAF} --filter 'stack == work' -- ./built leaf 50"
    );
    sandbox.run(&line).succeeds().says(&advice);
    let event = sandbox.stats().only_event();
    assert_eq!((event.kept, event.undecided, event.cut("no_frame_pointer")), (200, 200, 200));

    // With plain `-g`, stacks stay as the kernel walked them, and count as cut only once a filter
    // tests them.
    sandbox.record(&format!("{CALLERS_FAULTS} -g {IN_LEAF} -- ./built leaf 50"));
    assert_eq!(sandbox.stats().only_event().cut_stacks, []);
    sandbox.run("recorder script --filter 'stack == work'").succeeds().says(&advice);
}

#[test]
fn a_cut_stack_is_a_no_where_nothing_could_match() {
    let sandbox = sandbox!(Paired);
    build_callers(&sandbox, "cc -fomit-frame-pointer");
    let script = "./built deep 50; faults 30 0";
    for flags in ["-g", "--call-graph dwarf,64"] {
        let filter = format!("{IN_LEAF} --filter 'stack == touch_wanted'");
        sandbox.record(&format!("{CALLERS_FAULTS} {flags} {filter} -- sh -c '{script}'"));
        let event = sandbox.stats().only_event();
        assert_eq!((event.kept, event.undecided), (30, 0), "{flags}");
    }
}

#[test]
fn the_kernels_depth_limit_is_counted_on_every_path() {
    let sandbox = sandbox!(Paired);
    for flags in ["", "--aggregate", "--overwrite=8M", "--filter 'sym == leaf'"] {
        let line = format!(
            "recorder record -e page-faults:u -c 1 -m 4096 -g {IN_LEAF} {flags} -- callers deep 50"
        );
        sandbox.run(&line).succeeds().says(&["200 stacks were cut short", "perf_event_max_stack"]);
        assert_eq!(
            sandbox.stats().only_event().cut_stacks,
            [("depth_limit".to_owned(), 200)],
            "{flags}"
        );
    }
    assert!(
        sandbox
            .run("recorder export --format svg")
            .succeeds()
            .stdout
            .contains("[stack cut short] (200")
    );
    let none = sandbox.run("recorder report --stats --json --filter 'pid == 0'").succeeds().stdout;
    assert_eq!(Stats::parse(&none).only_event().cut_stacks, []);
}

#[test]
fn beyond_recorders_own_limits_a_stack_is_counted_as_cut() {
    let sandbox = sandbox!(Paired);
    let record = |scene| {
        sandbox.record(&format!(
            "{CALLERS_FAULTS} {IN_LEAF} --filter 'stack == wanted' -- callers {scene} 5"
        ));
        let event = sandbox.stats().only_event();
        (faults_by_caller(&sandbox), event.undecided, event.cut("too_deep"))
    };
    // The filter sees more frames than a record holds.
    assert_eq!(record("deeper"), ([5, 0], 0, 5));
    assert_eq!(record("bottomless"), ([5, 15], 20, 20));
}
