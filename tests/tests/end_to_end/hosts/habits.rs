//! perf's flags and subcommands either do what they do in perf, or get a line of advice.

use std::collections::BTreeSet;

use recorder_tests::process::Signal;
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

const PERF: &str = "perf-6.12";

/// Returns the lines that are neither blank nor comments, without trailing spaces.
fn body(text: &str) -> Vec<&str> {
    text.lines()
        .map(str::trim_end)
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect()
}

fn words(text: &str) -> Vec<Vec<&str>> {
    body(text).into_iter().map(|line| line.split_whitespace().collect()).collect()
}

#[track_caller]
fn both(sandbox: &Sandbox, arguments: &str) -> [String; 2] {
    ["recorder", PERF].map(|tool| sandbox.run(&format!("{tool} {arguments}")).succeeds().stdout)
}

#[test]
fn each_flag_and_subcommand_of_perf_is_taken_or_gets_one_line() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_perf(PERF) {
        return;
    }
    let assert_advised = |line: String| {
        let outcome = sandbox.run(&format!("recorder {line}")).exits_with(2);
        assert!(
            outcome.stderr.lines().count() == 1 && outcome.stderr.contains("is perf's"),
            "{outcome:?}"
        );
    };
    let names = |text: &str| -> BTreeSet<String> {
        let lines = text.lines().map(str::trim_start).filter(|line| line.starts_with('-'));
        let heads = lines.flat_map(|line| {
            line.split([' ', ',', '[', '=', '.']).filter(|it| !it.is_empty()).take(2)
        });
        heads.filter(|word| word.starts_with('-') && word.len() > 1).map(str::to_owned).collect()
    };
    let own_help = sandbox.run("recorder --help").succeeds().stdout;
    for verb in sandbox.perf(PERF, "--list-cmds").split_whitespace() {
        if !own_help.contains(&format!("\n  {verb} ")) {
            assert_advised(verb.into());
        } else if !["help", "archive"].contains(&verb) {
            let theirs = names(&sandbox.run(&format!("{PERF} {verb} -h")).stderr);
            let ours = names(&sandbox.run(&format!("recorder {verb} -h")).succeeds().stdout);
            assert!(theirs.len() > 5, "{verb}");
            theirs.difference(&ours).for_each(|flag| assert_advised(format!("{verb} {flag}")));
        }
    }
}

#[test]
fn levels_choose_the_samples_and_the_frames() {
    let sandbox = sandbox!(Paired);
    let record = |flags: &str| {
        sandbox.record(&format!("-e cpu-clock -g {flags} -- faults 100000 0")).samples
    };
    assert!(record("--all-user -z0 --aio=4").iter().all(|sample| !sample.in_kernel));
    for way in ["", "--filter 'ip > 0'", "--aggregate"] {
        for (flag, in_kernel) in [("--user-callchains", false), ("--kernel-callchains", true)] {
            let samples = record(&format!("{flag} {way} --all-kernel"));
            let frames =
                samples.iter().flat_map(|sample| &sample.callchain).filter(|&&it| it < !0xfff);
            let levels = BTreeSet::from_iter(frames.map(|address| address >> 63 == 1));
            assert!(samples.iter().all(|sample| sample.in_kernel), "{flag} {way}");
            assert_eq!(levels, BTreeSet::from([in_kernel]), "{flag} {way}");
        }
    }
    sandbox.run("recorder record -z3 --duration .2 -- sleep 9").succeeds();
    assert!(sandbox.run("recorder report --stats").succeeds().stdout.contains("COMPRESSED"));
}

#[test]
fn layouts_of_the_report_are_perfs() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_perf(PERF) {
        return;
    }
    let script = "callers leaf 100; faults 700 0";
    sandbox.record(&format!("-e page-faults:u -c 1 -g --filter 'addr >= 0x200000000000, addr < 0x400000000000' -- sh -c '{script}'"));
    let layouts = [
        "--hierarchy -g none",
        "--hierarchy -g none -n -s comm,sym --percent-limit 50",
        "--no-children -g flat",
        "--no-children -g fractal",
        "--no-children -G",
    ];
    for flags in layouts {
        let [ours, theirs] = both(&sandbox, &format!("report --stdio {flags}"));
        assert_eq!(body(&ours), body(&theirs), "{flags}");
    }
    sandbox.record(
        "-e page-faults:u -c 1 --call-graph dwarf --filter 'sym == leaf' -- callers leaf 100",
    );
    let fractal = sandbox.run("recorder report -g fractal,50 -S main").succeeds().stdout;
    assert!(
        fractal.contains("--75.00%--other") && fractal.contains("--25.00%--[...]"),
        "{fractal}"
    );
    sandbox.run("recorder report --tui").exits_with(1).says(&["terminal"]);
}

#[test]
fn tasks_and_nameless_code_are_left_out_as_in_perf() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_perf(PERF) {
        return;
    }
    sandbox.run("strip bin/callers -o stripped").succeeds();
    let filter = "--filter 'addr >= 0x200000000000, addr < 0x400000000000'";
    let script = "./stripped leaf 7; faults -t 1 -c 1 30 10";
    let samples =
        sandbox.record(&format!("-e page-faults:u -c 1 {filter} -- sh -c '{script}'")).samples;
    let thread = samples.iter().find(|sample| sample.pid != sample.tid).unwrap();
    for (choice, count) in [
        (format!("--pid {}", thread.pid), 80),
        (format!("--tid {},1", thread.tid), 40),
        ("-c stripped".into(), 28),
    ] {
        let [ours, theirs] = both(&sandbox, &format!("script -F comm,tid {choice}"));
        assert!(
            words(&ours) == words(&theirs) && ours.lines().count() == count,
            "{choice}: {ours}"
        );
        let report =
            sandbox.run(&format!("recorder report -n -s comm,pid {choice}")).succeeds().stdout;
        assert_eq!(
            words(&report).iter().map(|row| row[1].parse::<usize>().unwrap()).sum::<usize>(),
            count
        );
    }
    let [ours, theirs] = both(&sandbox, "report --stdio -U -n");
    assert!(words(&ours) == words(&theirs) && !ours.contains("stripped"), "{ours}\n{theirs}");
}

#[test]
fn events_and_build_ids_are_listed_as_in_perf() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_perf(PERF) {
        return;
    }
    sandbox.record("-e '{page-faults,cs}' -e cpu-clock/period=1000000/ -- faults 3000 0");
    for arguments in
        ["evlist", "evlist -F", "evlist -g", "buildid-list -k", "buildid-list -i bin/faults"]
    {
        let [ours, theirs] = both(&sandbox, arguments);
        assert_eq!(body(&ours), body(&theirs), "{arguments}");
    }
    for arguments in ["buildid-list", "buildid-list -H"] {
        let [ours, theirs] = both(&sandbox, arguments).map(|text| {
            BTreeSet::from_iter(
                text.lines().filter(|line| !line.contains("vdso")).map(str::to_owned),
            )
        });
        assert!(ours.len() >= 2 && ours == theirs, "{arguments}: {ours:?} {theirs:?}");
    }
    let piped =
        sandbox.run("sh -c 'recorder record -e cs -o - -- true | recorder evlist -i -'").succeeds();
    assert_eq!(piped.stdout, "cs\ndummy:u\n");
}

#[test]
fn top_prints_tables_without_a_terminal() {
    let sandbox = sandbox!(Paired);
    let workload = sandbox.spawn("busy_callers 60000");
    let line = format!("recorder top --stdio -E 1 -d .2 -m 1M -p {}", workload.pid());
    let mut top = sandbox.spawn(&line);
    while !top.read_line().ends_with("[.] turn") {}
    assert_eq!(top.read_line(), "");
    let maps = std::fs::read_to_string(format!("/proc/{}/smaps", top.pid())).unwrap();
    let rings = maps.split("[perf_event]").skip(1);
    let mut sizes = rings.map(|it| it.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap());
    // In KiB, with the page for the ring's header.
    assert!(sizes.any(|size| (1025..=1088).contains(&size)), "{maps}");
    workload.signal(Signal::TERM);
    top.wait().succeeds();
}
