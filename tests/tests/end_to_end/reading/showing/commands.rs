//! `flamegraph`, `list`, the help, and standing in for perf under cargo-flamegraph.

use recorder_tests::faults::KEEP_WANTED;
use recorder_tests::sandbox;

use super::super::json;
use super::read;

#[test]
fn flamegraph_records_through_a_filter_and_draws() {
    let sandbox = sandbox!();
    sandbox
        .run(&format!("recorder flamegraph {KEEP_WANTED} -- faults 100 300"))
        .succeeds()
        .says(&["flamegraph.svg"]);
    let picture = read(&sandbox, "flamegraph.svg");
    for name in ["main", "sweep", "touch_wanted"] {
        assert!(
            picture.contains(&format!("<title>{name} (100 events, 100 samples, 100.00%)")),
            "{name}"
        );
    }
    assert!(!picture.contains("touch_other"));
    assert_eq!(sandbox.stats().only_event().kept, 100);
}

#[test]
fn flamegraph_draws_a_failing_command_and_passes_its_status_on() {
    let sandbox = sandbox!();
    sandbox.run("recorder flamegraph -g -e page-faults -c 1 -o hot.svg -- sh -c 'faults 100 300; exit 3'").exits_with(3);
    assert!(read(&sandbox, "hot.svg").contains("<title>touch_other (300 events"));
}

#[test]
fn flamegraph_refuses_a_bad_output_before_the_command_runs() {
    let sandbox = sandbox!();
    sandbox
        .run("recorder flamegraph -o absent/hot.svg -- touch ran")
        .exits_with(1)
        .says(&["absent"]);
    sandbox.run("recorder flamegraph -o - -- touch ran").exits_with(1).says(&["export"]);
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn the_command_lines_of_cargo_flamegraph_give_whole_stacks() {
    let sandbox = sandbox!();
    sandbox
        .run("recorder record -F 997 --call-graph dwarf,64000 -g -o out.data spin 100")
        .succeeds();
    for flags in ["", "--no-inline"] {
        let script =
            sandbox.run(&format!("recorder script --force {flags} -i out.data")).succeeds().stdout;
        let is_whole = |sample: &str| {
            let names = sample
                .lines()
                .skip(1)
                .filter_map(|frame| frame.split_whitespace().nth(1)?.split('+').next());
            sample.starts_with("spin ") && names.take(3).eq(["burn", "burn_for", "main"])
        };
        assert!(script.split("\n\n").any(is_whole), "{script}");
    }
}

#[test]
fn listed_events_can_be_recorded_and_terms_are_listed() {
    let sandbox = sandbox!();
    let names = |pattern: &str| -> Vec<String> {
        let rows = json(&sandbox, &format!("list {pattern}"));
        rows.as_array()
            .unwrap()
            .iter()
            .map(|row| row["name"].as_str().unwrap().to_owned())
            .collect()
    };
    let faults = names("'m*-faults'");
    assert!(
        faults.contains(&"minor-faults".into()) && !faults.contains(&"page-faults".into()),
        "{faults:?}"
    );
    let software = names("software");
    assert!(software.contains(&"cpu-clock".into()), "{software:?}");
    for event in software {
        sandbox.run(&format!("recorder record -e {event} -- true")).succeeds();
    }
    let terms = names("term");
    assert!(
        ["comm", "addr", "period"].iter().all(|term| terms.contains(&term.to_string())),
        "{terms:?}"
    );
    assert!(sandbox.run("recorder list").succeeds().stdout.contains("[software event]"));
    sandbox.run("recorder list no-such-thing").exits_with(1).says(&["no-such-thing"]);
}

#[test]
fn the_help_has_examples() {
    let sandbox = sandbox!();
    for command in ["", "record", "report", "top", "flamegraph", "export", "diff", "list"] {
        let help = sandbox.run(&format!("recorder {command} --help")).succeeds().stdout;
        assert!(help.contains(&format!("Examples:\n  recorder {command}")), "{help}");
        assert!(!help.contains('\x1b'), "{help:?}");
    }
}
