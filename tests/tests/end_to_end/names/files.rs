//! Filters on files that are already recorded.

use std::path::Path;
use std::{env, fs};

use recorder_tests::perf_data::PerfData;
use recorder_tests::stats::{BY_FUNCTION, Stats, parse_functions};
use recorder_tests::{host, sandbox};

use super::play::{PAGES, by_step, json_lines};

const RECORD: &str = "-e page-faults -c 1 -d -g --filter 'addr in 0x200000000000..0x300000000000' \
    -- scenes parse emit name=worker parse load=bin/libalpha";

#[test]
fn report_and_annotate_see_only_what_is_kept() {
    let sandbox = sandbox!(Paired);
    sandbox.record(RECORD);
    let output = |line: &str| sandbox.run(&format!("recorder {line}")).succeeds().stdout;
    let filter = "--filter 'comm == worker, dso == scenes'";
    let rows = parse_functions(&output(&format!("report {BY_FUNCTION} -g none {filter}")));
    assert_eq!(rows, [("json_parse".to_owned(), PAGES as u64)]);

    let before = sandbox.stats().only_event();
    let after = Stats::parse(&output(&format!("report --stats --json {filter}"))).only_event();
    assert_eq!((after.kept, after.filtered_in_kernel), (PAGES as u64, before.filtered_in_kernel));
    assert_eq!(after.filtered_in_userspace, before.filtered_in_userspace + 3 * PAGES as u64);

    assert!(output("annotate --stdio").contains("json_parse"));
    let listing = output("annotate --stdio --filter 'stack == flush_log'");
    assert!(listing.contains("json_emit") && !listing.contains("json_parse"), "{listing}");
}

#[test]
fn a_cut_recording_carries_its_ledger_forward() {
    let sandbox = sandbox!(Paired);
    sandbox.record(RECORD);
    let before = sandbox.stats().only_event();
    let expected = json_lines(&sandbox, "--filter 'stack == handle_request, comm == worker'");
    sandbox.run("recorder filter -i perf.data -o half.data 'stack == handle_request'").succeeds();
    sandbox.run("recorder filter -i half.data -o small.data 'comm == worker'").succeeds();
    assert_eq!(json_lines(&sandbox, "-i small.data"), expected);
    let small = PerfData::parse(&fs::read(sandbox.path("small.data")).unwrap());
    assert_eq!(by_step(&small.samples), [(3, PAGES), (4, PAGES)].into());

    let stats = sandbox.run("recorder report --stats --json -i small.data").succeeds().stdout;
    let after = Stats::parse(&stats).only_event();
    after.assert_balanced();
    assert_eq!(after.filtered, before.filtered + 2 * PAGES as u64);
    assert_eq!(after.filtered_period, before.filtered_period + 2 * PAGES as u64);
    assert_eq!(after.filtered_in_kernel, before.filtered_in_kernel);
    let history = after.filter.unwrap();
    assert!(["addr", "handle_request", "worker"].iter().all(|part| history.contains(part)));
    for perf in sandbox.perfs() {
        let script = sandbox.run(&format!("{perf} script -i small.data -G -F ip,sym")).succeeds();
        // perf 6.1 takes filtered samples for lost ones, and warns.
        assert!(script.stderr.is_empty() || perf == "perf-6.1", "{script:?}");
        let names = script.stdout;
        assert_eq!(names.matches("alpha_touch").count(), PAGES, "{perf}");
        assert_eq!(names.lines().count(), 2 * PAGES, "{perf}");
    }
}

#[test]
fn a_term_that_the_file_lacks_names_the_flag() {
    let sandbox = sandbox!(Paired);
    sandbox.record("-e page-faults -c 1 -- scenes parse");
    for (filter, flag) in [
        ("addr > 0", "-d"),
        ("cpu == 0", "--sample-cpu"),
        ("weight > 0", "-W"),
        ("stack == main", "-g"),
        ("cgroup under /", "--all-cgroups"),
    ] {
        for command in ["report --filter", "script --filter", "annotate --filter", "filter -o cut"]
        {
            sandbox.run(&format!("recorder {command} '{filter}'")).exits_with(1).says(&[flag]);
        }
        assert!(!sandbox.path("cut").exists());
    }
}

#[test]
fn samples_that_read_counters_are_not_cut() {
    let sandbox = sandbox!(Paired);
    if sandbox.has_perf("perf-6.12") {
        let events = "-e '{page-faults,minor-faults}:S' -c 1";
        sandbox
            .run(&format!("perf-6.12 record -o perf.data -N {events} -- scenes parse"))
            .succeeds();
        sandbox
            .run("recorder filter -o cut 'sym == json_parse'")
            .exits_with(1)
            .says(&["running totals"]);
        assert!(!sandbox.path("cut").exists());
    }
}

/// A line of `perf script -F time,weight,data_src`.
struct Load {
    time: String,
    source: String,
    weight: u64,
}

#[test]
fn memory_terms_select_the_loads_that_perf_describes() {
    let sandbox = sandbox!(Paired);
    let Some(corpus) = env::var_os("RECORDER_CORPUS") else {
        return host::skip("needs the public recordings: set RECORDER_CORPUS to their folder");
    };
    if !sandbox.has_perf("perf-6.12") {
        return;
    }
    let file = Path::new(&corpus).join("google-perf_data_converter/perf.data.weight_struct");
    let script = format!("script -f -i {} --ns -F time", file.display());
    let described = sandbox.run(&format!("perf-6.12 {script},weight,data_src")).succeeds().stdout;
    let load = |line: &str| {
        let ((time, source), (_, weight)) = (line.split_once(':')?, line.rsplit_once(' ')?);
        Some(Load { time: time.trim().into(), source: source.into(), weight: weight.parse().ok()? })
    };
    let loads: Vec<_> = described.lines().filter_map(load).collect();
    assert_eq!(loads.len(), 14, "{described}");
    let says = |load: &Load, text| load.source.contains(text);
    type Keeps<'a> = &'a dyn Fn(&Load) -> bool;
    let cases: [(&str, Keeps); 12] = [
        ("weight > 100", &|load| load.weight > 100),
        ("weight in 70..80", &|load| (70..80).contains(&load.weight)),
        ("weight1 <= 71, ins_lat == 0", &|load| load.weight <= 71),
        ("mem_lvl == l1", &|load| says(load, "LVL L1 hit")),
        ("mem_lvl == lfb", &|load| says(load, "LVL LFB")),
        ("mem_lvl in {l2, l3}", &|load| says(load, "LVL L2") || says(load, "LVL L3")),
        ("mem_lock == locked", &|load| says(load, "LCK Yes")),
        ("mem_dtlb == l2_miss", &|load| says(load, "TLB L2 miss")),
        ("mem_dtlb & any_hit", &|load| says(load, "TLB L1 or L2 hit")),
        ("mem_op == load, weight >= 225", &|load| says(load, "OP LOAD") && load.weight >= 225),
        ("mem_op == store || mem_lvl == l2", &|load| says(load, "LVL L2")),
        ("mem_snoop == none, mem_blk == na, mem_lvl == l3", &|load| says(load, "L3 hit|SNP None")),
    ];
    for (filter, keeps) in cases {
        let kept = sandbox.run(&format!("recorder {script} --filter '{filter}'")).succeeds().stdout;
        let kept: Vec<_> = kept.lines().map(|line| line.trim().trim_end_matches(':')).collect();
        let wanted: Vec<_> =
            loads.iter().filter(|load| keeps(load)).map(|load| &load.time).collect();
        assert!(!wanted.is_empty() && wanted.len() < loads.len(), "{filter} tells nothing apart");
        assert_eq!(kept, wanted, "{filter}");
    }
}
