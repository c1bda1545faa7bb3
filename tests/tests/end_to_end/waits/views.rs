//! `--wall` as one profile in seconds.

use std::fs;

use recorder_tests::sandbox;

use super::*;

#[test]
fn every_view_adds_running_and_waiting_together() {
    let sandbox = sandbox!(Alone);
    sandbox.run("recorder flamegraph --wall -F 1000 -- waits known").succeeds();
    let (samples, stacks) = (samples(&sandbox), Folded::of(&sandbox, ""));
    let whole = samples.iter().map(|sample| number(sample, "period")).sum::<u64>();
    let (nap, seconds) = (stacks.time(&[";nap"]), |ns: u64| format!("{:.3}", ns as f64 / 1e9));
    assert_eq!(stacks.time(&[]), whole);
    assert!(stacks.time(&[";compete"]) > stacks.time(&[";compete;", "[preempted]"]));

    let svg = fs::read_to_string(sandbox.path("flamegraph.svg")).unwrap();
    let fill = |title: &str| {
        let rest =
            svg.split_once(&format!("<title>{title}")).unwrap_or_else(|| panic!("no {title}")).1;
        let colour = rest.split_once("rgb(").unwrap().1.split_once(')').unwrap().0;
        Vec::from_iter(colour.split(',').map(|part| part.parse::<u8>().unwrap()))
    };
    fill(&format!("all ({} s, ", seconds(whole)));
    let waiting = fill(&format!("nap ({} s, ", seconds(nap)));
    assert!(waiting[2] > waiting[0] && waiting[0] > waiting[1], "{waiting:?} is not purple");

    let report = sandbox.run("recorder report --sort sym -g none").succeeds().stdout;
    assert!(
        report.contains("'wall-clock'") && report.contains(&format!("{}  [.] nap", seconds(nap))),
        "{report}"
    );
    let json: Value =
        serde_json::from_str(&sandbox.run("recorder report --json").succeeds().stdout).unwrap();
    assert_eq!(json["wall"]["period"], whole);

    sandbox.run("recorder export -o profile.json").succeeds();
    let profile: Value =
        serde_json::from_slice(&fs::read(sandbox.path("profile.json")).unwrap()).unwrap();
    let thread =
        profile["threads"].as_array().unwrap().iter().find(|it| it["name"] == "nap").unwrap();
    let numbers = |table: &str, key: &str| {
        thread[table][key].as_array().unwrap().iter().map(|it| it.as_f64().unwrap())
    };
    let intervals = numbers("markers", "startTime").zip(numbers("markers", "endTime"));
    assert_eq!(intervals.filter(|(start, end)| end - start >= 40.0).count(), 10);
    assert_close(
        numbers("samples", "weight").sum::<f64>() as u64 * MILLISECOND,
        stacks.time(&["nap;"]),
        "weights",
    );
}

#[test]
fn top_shows_a_thread_that_is_stuck() {
    let sandbox = sandbox!(Alone);
    let (_process, tid) = stuck(&sandbox);
    let mut top = sandbox.spawn(&format!("recorder top --stdio --wall -d 0.3 -t {tid}"));
    let line =
        std::iter::repeat_with(|| top.read_line()).take(200).find(|line| line.contains("[w]"));
    assert!(
        line.as_ref()
            .is_some_and(|it| it.starts_with(" 100.00%") && it.ends_with("syscall [sleeping]")),
        "{line:?}"
    );
}

#[test]
fn the_time_spent_in_timing_waits_has_a_name() {
    let sandbox = sandbox!(Alone);
    let flags = "--wall -F 10000 --filter 'state == running'";
    sandbox.run(&format!("recorder record {flags} -- ping_pong 100")).succeeds();
    let stacks = Folded::of(&sandbox, "");
    assert!(stacks.time(&["bpf_prog_recorder_resume"]) > 0, "{}", stacks.0);
}

#[test]
fn without_other_flags_waits_have_their_callers() {
    let sandbox = sandbox!(Paired);
    sandbox.run("recorder record --wall -- waits naps").succeeds();
    let stacks = Folded::of(&sandbox, "");
    assert!(stacks.time(&[";main;measure;nap;"]) >= 400 * MILLISECOND, "{}", stacks.0);
    // A new thread's first wait has no caller, and its stack is whole all the same.
    sandbox.run(&format!("recorder record {WAITS} -- queue many 8")).succeeds();
    assert_eq!(sandbox.stats().only_event().cut_stacks, []);
}
