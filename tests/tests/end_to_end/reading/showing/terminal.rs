//! The browser of `report` and `top`, and the live line of `record`, driven in tmux.

use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::sandbox;

use super::super::builder::{LEAF, MAIN, NAMES, PID, Recording, Sample, WORK};
use super::super::has_tools;
use super::tmux::Terminal;
use super::{hostile, record_faults};

const WANTED: &str = "[.] touch_wanted";
const OTHER: &str = "[.] touch_other";

/// Creates a sandbox, or skips the test if tmux is missing.
macro_rules! sandbox_with_tmux {
    () => {{
        let sandbox = sandbox!();
        if !has_tools(&sandbox, &["tmux"]) {
            return;
        }
        sandbox
    }};
}

#[test]
fn report_leads_from_functions_to_callers_to_instructions_and_back() {
    let sandbox = sandbox_with_tmux!();
    record_faults(&sandbox);
    let terminal = Terminal::run(&sandbox, "recorder report");
    terminal.shows(
        &["75.00% 75.00% faults [.] touch_other 25.00% 25.00% faults [.] touch_wanted", "800 kept"],
        &[],
    );
    terminal.press("Down Enter").shows(
        &["Callers and callees of touch_wanted", "Called by 25.00% 100.00%", "800 kept"],
        &[OTHER],
    );
    terminal
        .press("Enter")
        .shows(&["Instructions of touch_wanted", "100.00%", "faults.c:", "800 kept"], &[]);
    terminal.press("Escape").shows(&["Callers and callees of touch_wanted"], &[]);
    terminal.press("Left").shows(&["Functions, by their own", OTHER], &[]);
    terminal.press("?").shows(&["Edit the filter"], &[]);
    terminal
        .press("x s")
        .shows(&["with their callees", "Function 0.00% 100.00%"], &["Edit the filter"]);
    terminal.press("q").ends_restored();
}

#[test]
fn a_recursive_function_counts_once_in_a_stack() {
    let sandbox = sandbox_with_tmux!();
    let mut recording = Recording::default().with_names(&sandbox);
    recording.sample(Sample { period: 3, ..Sample::at(1, &[LEAF, WORK, LEAF, WORK, MAIN]) });
    recording.sample(Sample::at(2, &[MAIN]));
    recording.save(&sandbox);
    let terminal = Terminal::run(&sandbox, &format!("recorder report {NAMES}"));
    terminal.shows(&["Function 75.00% 75.00%", "25.00% 100.00%", "0.00% 75.00%"], &[]);
    terminal
        .press("Enter")
        .shows(&["of leaf", "Called by 75.00% 100.00%", "Calls 75.00% 100.00%"], &[]);
}

#[test]
fn report_has_a_call_tree_and_a_view_by_thread() {
    let sandbox = sandbox_with_tmux!();
    let mut recording = Recording::default().with_names(&sandbox);
    let long = format!("start{}end", "-".repeat(300));
    std::fs::write(
        sandbox.path(&format!("tmp/perf-{PID}.map")),
        format!("1000 100 main\n1100 100 work\n1200 100 {long}\n"),
    )
    .unwrap();
    recording.fork(1, PID, PID + 1);
    recording.sample(Sample { period: 3, tid: PID + 1, ..Sample::at(2, &[LEAF, WORK, MAIN]) });
    recording.sample(Sample::at(3, &[MAIN]));
    recording.save(&sandbox);
    let terminal = Terminal::run(&sandbox, &format!("recorder report {NAMES}"));
    terminal.shows(&["[.] start---", "-…-", "---end", "t tree"], &[]);
    terminal.press("t").shows(&["100.00% 25.00% - main 75.00% - work 75.00% 75.00% start-"], &[]);
    terminal.press("Down Enter").shows(&["75.00% + work"], &["start-"]);
    terminal.press("T").shows(&["75.00% 101 app 25.00% 100 app"], &[]);
    terminal
        .press("Down Enter")
        .shows(&["Functions of thread 100", "25.00% 100.00%", "main"], &["start-"]);
}

#[test]
fn report_searches_filters_and_switches_events() {
    let sandbox = sandbox_with_tmux!();
    sandbox.record("-e page-faults,minor-faults -c 1 -d -- faults 100 300");
    let terminal = Terminal::run(&sandbox, "recorder report");
    terminal.shows(&[WANTED, OTHER, "page-faults:"], &[]);
    terminal.press("/ WANT Enter").shows(&[WANTED, "Esc clears it"], &[OTHER]);
    terminal.press("Escape").shows(&[WANTED, OTHER], &[]);
    terminal.press("Tab").shows(&["minor-faults:", OTHER], &["page-faults:"]);
    terminal.press("f 'adr > 1' Enter").shows(&["`addr`", "filter: adr > 1", OTHER], &[]);
    terminal.press("C-u 'addr >= 0x200000000000, addr < 0x300000000000' Enter");
    terminal
        .shows(&["100.00% 100.00% faults [.] touch_wanted", "minor-faults: 100 kept"], &[OTHER]);
    terminal.press("f C-u Enter").shows(&[WANTED, OTHER], &[]);
    terminal.signal("TERM").ends_restored();
}

#[test]
fn report_opens_the_values_of_labels() {
    let sandbox = sandbox_with_tmux!();
    sandbox.record(
        "-e page-faults -c 1 --filter 'sym == take_faults, label.k > 0' --label k=kind -- labelled",
    );
    let terminal = Terminal::run(&sandbox, "recorder report");
    terminal.shows(&["take_faults"], &[]);
    terminal.press("L").shows(&["k:", "50.00% 3", "33.33% 2", "16.67% 1"], &[]);
    terminal.press("Down Enter").shows(&["Functions under", "take_faults"], &[]);
}

#[test]
fn nameless_code_has_a_row_for_each_function() {
    let sandbox = sandbox_with_tmux!();
    sandbox.run("strip -o app bin/faults").succeeds();
    sandbox.record("-e page-faults -c 1 -d --filter 'addr >= 0x200000000000, addr < 0x400000000000' -- ./app 100 300");
    Terminal::run(&sandbox, "recorder report").shows(
        &["75.00% 75.00% app [.] [app+0x", "25.00% 25.00% app [.] [app+0x", "have no name"],
        &[],
    );
}

#[test]
fn top_follows_a_jit_map_as_it_grows() {
    let sandbox = sandbox_with_tmux!();
    let names = ["first", "second"].map(|name| format!("'name=200000000000 8 {name}' spin=0"));
    let mut jit = sandbox.spawn(&format!("jit spin=0 {} forget", names.join(" ")));
    let terminal =
        Terminal::run(&sandbox, &format!("recorder top -e page-faults -c 1 -p {}", jit.pid()));
    for name in ["[.] [[JIT]", "[.] first", "[.] second"] {
        terminal.shows(&[name], &[]);
        jit.send_line();
    }
    jit.finish().succeeds();
}

#[test]
fn report_ends_when_its_terminal_hangs_up() {
    let sandbox = sandbox_with_tmux!();
    record_faults(&sandbox);
    // If the browser spins instead of exiting, the CPU limit kills it after the test has failed.
    let terminal = Terminal::run(&sandbox, "prlimit --cpu=150 recorder report");
    terminal.shows(&[OTHER], &[]);
    terminal.hang_up();
}

#[test]
fn report_prints_text_when_asked_or_piped() {
    let sandbox = sandbox_with_tmux!();
    record_faults(&sandbox);
    for command in ["recorder report --stdio -g none", "sh -c 'recorder report | grep touch_'"] {
        Terminal::run(&sandbox, command).shows(&[OTHER], &["q quit"]).ends_restored();
    }
}

#[test]
fn hostile_names_are_text_and_no_color_is_heeded() {
    let sandbox = sandbox_with_tmux!();
    hostile::save_recording(&sandbox);
    for (setting, is_coloured) in [("NO_COLOR=", true), ("NO_COLOR=1", false)] {
        let terminal = Terminal::run(&sandbox, &format!("env {setting} recorder report"));
        let screen = terminal.shows(&hostile::NAMES.map(|(_, shown)| shown), &[]).styled_screen();
        assert_eq!(
            screen.contains("\x1b[31m") || screen.contains("\x1b[38;5;1m"),
            is_coloured,
            "{screen:?}"
        );
        terminal.press("C-c").ends_restored();
    }
}

#[test]
fn top_counts_exactly_and_switches_events() {
    let sandbox = sandbox_with_tmux!();
    let mut workload = Gated::new(sandbox.spawn("faults -g 100 300"));
    let flags = "-e page-faults -c 1 --filter 'addr >= 0x200000000000, addr < 0x300000000000' -e minor-faults";
    let terminal =
        Terminal::run(&sandbox, &format!("recorder top -d 100ms {flags} -p {}", workload.tids[0]));
    terminal.shows(&["page-faults: 0 kept", "No samples"], &[]);
    workload.work();
    terminal.shows(&["100.00% 100.00% faults [.] touch_wanted", "page-faults: 100 kept"], &[OTHER]);
    terminal.press("Tab").shows(&["minor-faults:", WANTED, OTHER], &[]);
    terminal.press("q").ends_restored();
}

#[test]
fn top_follows_a_busy_program_through_a_new_filter() {
    let sandbox = sandbox_with_tmux!();
    let workload = sandbox.spawn("spin 1000000");
    let terminal = Terminal::run(
        &sandbox,
        &format!("recorder top -d 100ms -e cpu-clock -p {}", workload.pid()),
    );
    terminal.shows(&["[.] burn", "[.] main", " 0 filtered"], &[]);
    terminal
        .press("/ burn Enter Enter")
        .shows(&["Callers and callees of burn", "[.] burn_for"], &[]);
    terminal
        .press(r#"f 'comm == "absent"' Enter"#)
        .shows(&["No samples", ": 0 kept"], &[" 0 filtered"]);
    terminal.press("f C-u Enter").shows(&["[.] burn"], &[]);
    terminal.signal("TERM").ends_restored();
}

#[test]
fn top_unwinds_a_program_without_frame_pointers() {
    let sandbox = sandbox_with_tmux!();
    let workload = sandbox.spawn("rare_calls 1000000000000 0");
    let line =
        format!("recorder top -d 100ms -e cpu-clock:u --call-graph dwarf -p {}", workload.pid());
    let terminal = Terminal::run(&sandbox, &line);
    terminal.shows(&["[.] wanted", "[.] other", "[.] _start"], &[]);
    terminal.press("f 'stack == wanted' Enter").shows(&["[.] wanted"], &["[.] other"]);
    terminal.press("q").ends_restored();
}

#[test]
fn top_refuses_a_pipe() {
    sandbox!().run("recorder top -p $$").exits_with(1).says(&["needs a terminal", "--aggregate"]);
}

#[test]
fn record_shows_a_live_line_and_erases_it() {
    let sandbox = sandbox_with_tmux!();
    let mut workload = Gated::new(sandbox.spawn("faults -g 100 300"));
    let terminal =
        Terminal::run(&sandbox, &format!("recorder record {KEEP_WANTED} -p {}", workload.tids[0]));
    terminal.shows(&["recording: 0 kept"], &[]);
    workload.work();
    terminal.shows(&["recording: 100 kept", "0 lost"], &["recording: 0 kept"]);
    workload.process.finish().succeeds();
    terminal.shows(&["ended with", "perf.data"], &["recording:"]).ends_restored();
}

#[test]
fn record_leaves_the_terminal_to_its_command() {
    let sandbox = sandbox_with_tmux!();
    // A live line would erase the unfinished line of the command.
    let terminal =
        Terminal::run(&sandbox, "recorder record -- sh -c 'printf first; sleep 1.5; echo second'");
    terminal.ends_restored();
    terminal.shows(&["second"], &[]);
    assert!(terminal.styled_screen().contains("firstsecond"));
}
