//! The views of the scene `phases`: a cache of 4 MiB, a spike of 10 that is freed, and a leak of 2.

use recorder_tests::browser::Browser;
use recorder_tests::pprof::Profile;

use super::*;

pub const FUNCTIONS: [&str; 3] = ["fills_cache", "spikes", "leaks"];
/// The blocks are of 1 MiB, so they are all sampled. The filter drops those of the C library.
pub const FLAGS: &str = "--heap --filter 'size == 1M'";

pub fn mebibytes(folded: &str) -> [u64; 3] {
    FUNCTIONS.map(|function| under(folded, function) / MIB)
}

/// Returns the times before each phase and after the last, as `--time` takes them.
fn record(sandbox: &Sandbox) -> Vec<String> {
    let line = format!("recorder record {FLAGS} -- allocations phases 1");
    let output = sandbox.run(&line).succeeds().stdout;
    let time = |line| format!("{}.{:09}", answers(line)["time"][0], answers(line)["time"][1]);
    output.lines().map(time).collect()
}

#[test]
fn a_range_of_time_tells_a_leak_from_a_cache() {
    let sandbox = sandbox!(Paired);
    let times = record(&sandbox);
    assert_eq!(mebibytes(&folded(&sandbox, "")), [4, 0, 2]);
    assert_eq!(mebibytes(&folded(&sandbox, "--event alloc")), [4, 10, 2]);
    for (from, to, expected) in [(0, 2, [4, 10, 0]), (1, 2, [0, 10, 0]), (1, 3, [0, 0, 2])] {
        let flags = format!("--event heap --time {},{}", times[from], times[to]);
        assert_eq!(mebibytes(&folded(&sandbox, &flags)), expected, "{from} to {to}");
    }
}

#[test]
fn the_report_has_bytes_and_the_peak_with_its_holders() {
    let sandbox = sandbox!(Paired);
    let times = record(&sandbox);
    let report = sandbox.run("recorder report --stdio --no-children -g none").succeeds().stdout;
    let has_line =
        |parts: &[&str]| report.lines().any(|it| parts.iter().all(|part| it.contains(part)));
    assert!(has_line(&["the peak was 14"]) && has_line(&["71.4%", "spikes <"]), "{report}");
    assert!(has_line(&["66.67%", "MiB", "fills_cache"]) && has_line(&["resident"]), "{report}");
    let later = sandbox.run(&format!("recorder report --time {},", times[1])).succeeds().stdout;
    for (report, peak) in [(&report, [4, 10, 0]), (&later, [0, 10, 0])] {
        let flag = report.split_once("which --time ").unwrap().1.split(' ').next().unwrap();
        assert_eq!(mebibytes(&folded(&sandbox, &format!("--time {flag}"))), peak);
    }
    let json = sandbox.run("recorder report --json").succeeds().stdout;
    let peak = &serde_json::from_str::<Value>(&json).unwrap()["heap"]["peak"];
    assert_eq!(
        (&peak["bytes"], &peak["holders"][0]["bytes"]),
        (&(14 * MIB).into(), &(10 * MIB).into()),
        "{json}"
    );
    let script = sandbox.run("recorder script --event heap").succeeds().stdout;
    assert_eq!(
        FUNCTIONS.map(|it| script.matches(&format!(" {it}+")).count()),
        [4, 0, 2],
        "{script}"
    );
}

#[test]
fn perf_shows_both_events() {
    let sandbox = sandbox!(Paired);
    record(&sandbox);
    for perf in sandbox.perfs() {
        let script = sandbox.perf_on_filtered(perf, "script -G -F event,period,ip,sym");
        let count = |event, function| {
            script.lines().filter(|it| it.contains(event) && it.ends_with(function)).count()
        };
        assert_eq!(FUNCTIONS.map(|it| count(" alloc:", it)), [4, 10, 2], "{script}");
        assert_eq!(FUNCTIONS.map(|it| count(" heap:", it)), [4, 0, 2], "{script}");
    }
}

#[test]
fn pprof_gets_the_four_usual_types() {
    let sandbox = sandbox!(Paired);
    record(&sandbox);
    sandbox.run("recorder export --format pprof -o heap.pprof").succeeds();
    let profile = Profile::parse(&fs::read(sandbox.path("heap.pprof")).unwrap());
    let types = Vec::from_iter(profile.types().iter().map(|it| it.join("/"))).join(" ");
    let usual =
        "alloc_objects/count alloc_space/bytes inuse_objects/count inuse_space/bytes space/bytes";
    assert_eq!(types, usual);
    if sandbox.has_program("go") {
        for (flag, total) in
            [("", "6MB total"), ("-alloc_space", "16MB total"), ("-inuse_objects", "of 6 total")]
        {
            let top =
                sandbox.run(&format!("go tool pprof -top {flag} heap.pprof")).succeeds().stdout;
            assert!(top.contains(total), "{top}");
        }
    }
}

#[test]
fn pictures_and_diff_are_in_bytes() {
    let sandbox = sandbox!(Paired);
    for (flag, title) in [("--heap", "leaks (2.0 MiB"), ("--allocs", "spikes (10.0 MiB")] {
        sandbox.run(&format!("recorder flamegraph {flag} -- allocations phases 1")).succeeds();
        let svg = fs::read_to_string(sandbox.path("flamegraph.svg")).unwrap();
        assert!(svg.contains(title) && svg.contains("spikes") == (flag == "--allocs"), "{flag}");
    }
    for scale in [1, 3] {
        sandbox
            .run(&format!("recorder record {FLAGS} -o {scale}.data -- allocations phases {scale}"))
            .succeeds();
    }
    let diff = sandbox.run("recorder diff 1.data 3.data").succeeds().stdout;
    let row = diff.lines().find(|it| it.ends_with("fills_cache")).unwrap_or_default();
    assert!(row.contains("+8.0MiB ") && !diff.contains("spikes"), "{diff}");
}

#[test]
fn the_page_shows_the_heap_over_time() {
    let sandbox = sandbox!();
    record(&sandbox);
    sandbox.run("recorder export -o heap.html").succeeds();
    let Some(page) = Browser::open(&sandbox, "heap.html") else { return };
    let drawn = || {
        let names = page.text("flame.placed.map(it => labelOf(it.box)).join(' ')");
        FUNCTIONS.map(|function| names.split(' ').any(|name| name == function))
    };
    let on_chart = |cell: &str| {
        page.point_in(
            "byId('usage')",
            &format!("HEAT.left + ({cell} + 0.5) * cellWidth() / rows"),
            "60",
        )
    };
    assert_eq!(drawn(), [true, false, true]);
    let peak = format!("(map.usage.indexOf({0}) + map.usage.lastIndexOf({0})) / 2", 14 * MIB);
    page.hover(on_chart(&peak));
    let tip = page.text("byId('tip').textContent");
    assert!(tip.contains("14 MiB in use then") && tip.contains("resident"), "{tip}");
    page.drag(
        on_chart(&format!("(map.usage.indexOf({0}) + map.usage.lastIndexOf({0})) / 2", 4 * MIB)),
        on_chart(&peak),
    );
    assert_eq!(drawn(), [false, true, false]);
    page.click(on_chart(&peak));
    assert_eq!(drawn(), [true, true, false]);
}
