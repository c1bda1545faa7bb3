//! Each cause of an undecided sample, how it is shown, and how it is resolved.

use recorder_tests::cgroup::Cgroup;
use recorder_tests::sandbox::Sandbox;
use recorder_tests::stats::{EventStats, Stats};
use recorder_tests::{host, sandbox};

use super::{EVERY_FAULT, Shell, write_build};
use crate::safety::{perf_output, stats_of};

/// Records 10 samples in `side_a` and 20 in `side_b` from each of two binaries, one of which is
/// deleted before recorder can read it. Returns recorder's stderr.
fn record_with_a_lost_binary(sandbox: &Sandbox, flags: &str) -> String {
    write_build(sandbox, "gone", false, 1);
    let mut shell = Shell::record(sandbox, &format!("{EVERY_FAULT} {flags}"));
    shell.run_while_stopped("two_sides 0 10 20; ./gone 1 10 20 vanish");
    shell.finish().stderr
}

/// Returns the numbers of kept samples, undecided samples, and undecided samples that were dropped.
#[track_caller]
fn figures(event: &EventStats) -> [u64; 3] {
    event.assert_balanced();
    [event.kept, event.undecided, event.undecided_dropped]
}

#[test]
fn the_summary_and_every_view_show_the_count_and_the_remedy() {
    let sandbox = sandbox!(Paired);
    let summary = record_with_a_lost_binary(&sandbox, "-q --filter 'sym == side_a'");
    let event = sandbox.stats().only_event();
    assert_eq!(
        (figures(&event), &event.undecided_by_cause["unreadable_binary"]),
        ([40, 30, 0], &30.into())
    );
    let views = [
        "report",
        "report --stats",
        "report --json",
        "script",
        "annotate side_a",
        "export --format folded",
        "diff perf.data perf.data",
    ];
    let shown = views
        .map(|view| sandbox.run(&format!("recorder {view}")).succeeds())
        .map(|it| it.stdout + &it.stderr);
    for text in shown.iter().chain([&summary]) {
        assert!(
            text.contains("30 undecided samples were kept") && text.contains("--symfs"),
            "{text}"
        );
    }
    let picture = sandbox.run("recorder export --format svg").succeeds().stdout;
    assert!(picture.contains("30 of the kept undecided"));
    let lines = sandbox.run("recorder script --json").succeeds().stdout;
    assert_eq!(lines.matches(r#""undecided":"unreadable_binary""#).count(), 30);
    for perf in sandbox.perfs() {
        assert_eq!(perf_output(&sandbox, perf, "script -F tid").lines().count(), 40);
    }
}

#[test]
fn they_can_be_dropped_and_are_still_counted() {
    let sandbox = sandbox!(Paired);
    let summary = record_with_a_lost_binary(&sandbox, "--filter 'sym == side_a' --undecided drop");
    assert_eq!(figures(&sandbox.stats().only_event()), [10, 30, 30]);
    assert!(summary.contains("30 undecided samples were left out"), "{summary}");
}

#[test]
fn a_copy_keeps_them_and_a_view_leaves_them_out() {
    let sandbox = sandbox!(Paired);
    record_with_a_lost_binary(&sandbox, "");
    let copy = |from: &str, to: &str, arguments: &str| {
        sandbox.run(&format!("recorder filter -i {from} -o {to} {arguments}")).succeeds();
        figures(&stats_of(&sandbox, to).only_event())
    };
    assert_eq!(copy("perf.data", "kept", "sym==side_a"), [40, 30, 0]);
    assert_eq!(copy("perf.data", "dropped", "--undecided drop sym==side_a"), [10, 30, 30]);
    // A sample counts as undecided only once, however many filters cannot decide it. It stops
    // counting when a filter drops it.
    assert_eq!(copy("kept", "again", "sym!=side_b"), [40, 30, 0]);
    assert_eq!(copy("kept", "settled", "dso!=gone"), [10, 0, 0]);

    let view = sandbox.run("recorder report --stats --json --filter sym==side_a").succeeds();
    assert_eq!(figures(&Stats::parse(&view.stdout).only_event()), [10, 30, 30]);
    let script = sandbox.run("recorder script --filter sym==side_a").succeeds();
    assert_eq!(script.says(&["30 undecided samples were left out"]).stdout.lines().count(), 10);
}

#[test]
fn a_binary_that_was_out_of_reach_once_is_read_when_it_is_back() {
    let sandbox = sandbox!(Paired);
    for build_id in [1, 0] {
        write_build(&sandbox, "build", false, build_id);
        let hidden = |arguments| {
            format!(
                "unshare -m sh -c 'mount -t tmpfs none m; cp build m/app; exec m/app {arguments}'"
            )
        };
        let mut shell = Shell::record(&sandbox, &format!("{EVERY_FAULT} --filter 'sym == side_a'"));
        shell.run_while_stopped(&format!("mkdir -p m; {}", hidden("0 1 1")));
        shell.run("sleep 0.2");
        shell.run(&hidden("1 100 100 vanish rest stay"));
        shell.finish();
        assert_eq!(figures(&sandbox.stats().only_event()), [102, 2, 0]);
    }
}

#[test]
fn a_recording_without_build_ids_does_not_take_names_from_a_rebuilt_binary() {
    let sandbox = sandbox!(Paired);
    write_build(&sandbox, "app", false, 0);
    sandbox.record(&format!("-N {EVERY_FAULT} -- ./app 0 10 0 rest"));
    assert_eq!(sandbox.functions(), [("side_a".to_owned(), 10)]);
    write_build(&sandbox, "app", true, 0);
    let names = sandbox
        .run("recorder script -F ip,sym")
        .succeeds()
        .says(&["has changed since", "--symfs /"]);
    assert!(!names.stdout.contains("side_"), "{}", names.stdout);
    assert!(
        sandbox.run("recorder script -F ip,sym --symfs /").succeeds().stdout.contains("side_b")
    );
}

#[test]
fn after_an_overflow_of_the_side_band_processes_are_read_again() {
    let sandbox = sandbox!();
    let pin = format!("taskset -c {}", host::cpus()[0]);
    let rests = "rest ".repeat(25);
    // recorder finds an orphan only through its samples, so the `warm` step gives it some first.
    let (child, orphan) = (
        format!("two_sides 0 100 100 {rests}"),
        format!("two_sides 1 100 100 {rests} warm {rests}"),
    );
    let line =
        format!("{pin} sh -c 'two_sides 0 0 0 storm; ({orphan} &); {child}' | cat & sleep 0.3");
    for (filter, kept) in [("sym == side_a", 200), ("comm == two_sides", 400), ("dso == other", 0)]
    {
        let mut shell = Shell::record(
            &sandbox,
            &format!("-e page-faults/period=1/ --filter '{filter}' -d -m 1024"),
        );
        shell.run_while_stopped(&line);
        shell.run("wait");
        shell.finish().says(&["undecided samples were kept", "--side-band-pages"]);
        let samples = sandbox.recording().samples;
        let own: Vec<_> = samples.iter().filter(|sample| sample.addr >> 44 == 2).collect();
        assert_eq!(
            (own.len(), own.iter().any(|sample| sample.is_undecided)),
            (kept, false),
            "{filter}"
        );
        assert_ne!(sandbox.stats().only_event().undecided_by_cause["lost_records"], 0);
    }
    // Without a filter on names, reading the processes again still gives the samples their symbols,
    // in perf too.
    let mut shell = Shell::record(&sandbox, EVERY_FAULT);
    shell.run_while_stopped(&line);
    shell.run("wait");
    shell.finish();
    assert!(sandbox.functions().contains(&("side_a".to_owned(), 100)));
    for perf in sandbox.perfs() {
        let names = sandbox.run(&format!("{perf} script -F comm,ip,sym")).succeeds();
        let named = names
            .stdout
            .lines()
            .filter(|line| line.contains("two_sides") && line.ends_with(" side_a"));
        assert!(named.count() >= 100 && !names.stderr.contains("order"), "{}", names.stderr);
    }
}

#[test]
fn a_stack_that_ends_before_the_answer_is_undecided() {
    let sandbox = sandbox!(Paired);
    for (flags, depth, cut) in [
        ("-g", 50, 0),
        ("-g", 200, 100),
        ("--call-graph dwarf", 20, 0),
        ("--call-graph dwarf,1024", 200, 100),
    ] {
        // The filter can drop a sample only if its stack reaches as far as `main`.
        let filters = "--filter 'stack != main'";
        sandbox.record(&format!(
            "{EVERY_FAULT} {filters} {flags} -- two_sides 0 100 0 warm rest deep={depth}"
        ));
        let event = sandbox.stats().only_event();
        assert_eq!(
            (figures(&event), &event.undecided_by_cause["cut_stack"]),
            ([cut, cut, 0], &cut.into()),
            "{flags} {depth}"
        );
    }
}

#[test]
fn a_cgroups_path_means_the_cgroup_that_has_it_now() {
    let sandbox = sandbox!(Paired);
    let Some(cgroup) = Cgroup::create("again") else { return };
    let path = format!("/{}", cgroup.name);
    let cases = [
        (format!("cgroup == {path}"), "", 200),
        (format!("cgroup under {path}"), "", 200),
        (format!("cgroup != {path}"), "", 60),
        (format!("cgroup == {path}"), "--aggregate", 200),
        (format!("uid == 7 || cgroup == {path}"), "", 200),
        (format!("uid == 0 || cgroup == {path}"), "", 260),
    ];
    for (filter, flags, kept) in cases {
        let mut shell =
            Shell::record(&sandbox, &format!("{EVERY_FAULT} --filter '{filter}' {flags}"));
        for _ in 0..2 {
            let procs = cgroup.dir.join("cgroup.procs");
            shell.run(&format!(
                "(echo 0 > {}; exec two_sides 0 100 0); two_sides 1 30 0; sleep 0.3",
                procs.display()
            ));
            cgroup.recreate();
        }
        shell.finish();
        let [all, undecided, _] = figures(&sandbox.stats().only_event());
        assert_eq!((all, undecided), (kept, 0), "{filter} {flags}");
    }
}

#[test]
fn a_target_cgroup_is_followed_when_it_is_made_again() {
    let sandbox = sandbox!(Paired);
    let Some(cgroup) = Cgroup::create("followed") else { return };
    let events = "-e '{page-faults:u,context-switches}' -c 1 -d";
    let mut shell = Shell::record(&sandbox, &format!("{events} -G {}", cgroup.name));
    let procs = cgroup.dir.join("cgroup.procs");
    for run in 0..3 {
        shell.run(&format!(
            "(echo 0 > {}; exec two_sides {run} 100 0 rest); two_sides 9 30 0",
            procs.display()
        ));
        cgroup.recreate();
        shell.run("sleep 1");
    }
    shell.finish().says(&["was made again"]);
    sandbox.stats().events.iter().for_each(EventStats::assert_balanced);
    let recording = sandbox.recording();
    assert_eq!(recording.samples_of(0).filter(|sample| sample.addr >> 44 == 2).count(), 300);
    assert!(recording.samples_of(1).count() >= 3);
    for perf in sandbox.perfs() {
        assert_eq!(
            perf_output(&sandbox, perf, "script -F tid").lines().count(),
            recording.samples.len()
        );
    }
}
