//! Clocks that move between the target's tasks and whole CPUs.

use recorder_tests::agent::Agent;
use recorder_tests::host::{self, is_emulated};
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use crate::refusals::assert_refused;

const MILLISECOND: u64 = 1_000_000;

#[track_caller]
fn assert_near(actual: u64, expected: u64, what: &str) {
    // An emulated CPU spends far more of a thread's time in the kernel.
    let percents = if is_emulated() { 70..=130 } else { 90..=110 };
    assert!(percents.contains(&(100 * actual / expected)), "{what}: {actual} for {expected}");
}

fn samples_in(sandbox: &Sandbox, function: &str) -> u64 {
    sandbox.functions().iter().filter(|it| it.0 == function).map(|it| it.1).sum()
}

#[test]
fn on_cpus_the_file_and_the_ledger_have_only_the_target() {
    let sandbox = sandbox!(Alone);
    // The bystander has events too, of another recorder.
    let mut other = sandbox.spawn(
        "recorder record -o other --events-on cpus -e cpu-clock -F 10 -- \
             sh -c 'echo; exec busy_callers 600000'",
    );
    other.read_line();
    for flags in ["-e cpu-clock", "-e cpu-clock:u --call-graph dwarf --filter 'sym != main'"] {
        // Under emulation, just starting the programs takes a good part of a second.
        // And at a high rate, taking the samples leaves the program little time in user mode.
        // The rate is prime: a CPU's timer that keeps step with the scheduler's slices favours one task.
        let (each, rate) = if is_emulated() { (4000, 113) } else { (300, 500) };
        let target = format!("sh -c 'spin {each}; spin {each}'");
        sandbox.record(&format!("--events-on cpus -F {rate} {flags} -- {target}"));
        let event = sandbox.stats().only_event();
        assert_near(event.count.unwrap(), 2 * each * MILLISECOND, flags);
        let (ticks, in_burn) = (each * rate / 500, samples_in(&sandbox, "burn"));
        if !is_emulated() {
            assert_near(in_burn + event.missed_ticks, ticks, flags);
        } else if flags.contains(":u") {
            // Up to half of an emulated thread's ticks find it in the kernel, so its share is unknown.
            assert!(
                2 * in_burn > event.kept && event.kept < ticks * 13 / 10,
                "{in_burn}: {event:?}"
            );
        } else {
            assert_near(event.kept + event.missed_ticks, ticks, flags);
        }
        assert!(event.filtered < 10 && event.lost + event.throttled == 0, "{event:?}");
        let names = sandbox.run("recorder script -F comm -G").succeeds().stdout;
        assert!(names.lines().all(|name| ["sh", "spin"].contains(&name.trim())), "{names}");
    }
    for perf in sandbox.perfs() {
        let script = sandbox.perf_on_filtered(perf, "script -F comm -G");
        assert_eq!(script.lines().count() as u64, sandbox.stats().only_event().kept, "{perf}");
    }
}

#[test]
fn on_cpus_a_child_is_recorded_only_if_it_is_new() {
    let sandbox = sandbox!();
    let mut target =
        sandbox.spawn("sh -c 'busy_callers 600000 & echo; read _; spin 200; echo; cat'");
    target.read_line();
    let recorder =
        sandbox.attach(&format!("--events-on cpus -e cpu-clock -F 1000 -p {}", target.pid()));
    target.send_line();
    target.read_line();
    recorder.finish().succeeds();
    assert_near(samples_in(&sandbox, "burn"), 200, "the new child");
    assert_eq!(samples_in(&sandbox, "turn"), 0);
}

#[test]
fn they_follow_the_rate_of_switches_without_a_gap_or_an_overlap() {
    let sandbox = sandbox!(Alone);
    // It switches while it spins, and then only spins.
    let target = "sh -c 'spin 4500 & two_processes 200 two_processes answer; wait'";
    let line = format!("recorder record -v -e cpu-clock -F 1000 -- {target}");
    let said = sandbox.run(&line).succeeds().stderr;
    let moves =
        said.lines().filter_map(|line| line.split_once("the events move to ")?.1.split(':').next());
    assert_eq!(Vec::from_iter(moves), ["whole CPUs", "the target's tasks"], "{said}");
    assert!(samples_in(&sandbox, "burn").abs_diff(4500) < 150, "{said}");

    let line = "recorder record -v --events-on tasks -- two_processes 150 two_processes answer";
    assert!(!sandbox.run(line).succeeds().stderr.contains("move to"));
}

#[test]
fn threads_that_are_shorter_than_a_period_are_sampled_or_warned_of() {
    let sandbox = sandbox!(Paired);
    let flags = "-e cpu-clock -F 50 -- short_threads 100 5000";
    let said = sandbox.run(&format!("recorder record {flags}")).succeeds().stderr;
    assert!(!said.contains("warning"), "{said}");
    assert!((15..35).contains(&sandbox.stats().only_event().kept), "{said}");
    let on_tasks = sandbox.run(&format!("recorder record --events-on tasks {flags}")).succeeds();
    on_tasks.says(&["has no samples for 100% of the time that it counted", "--events-on cpus"]);
}

#[test]
fn serve_sees_short_threads_or_says_that_it_does_not() {
    let sandbox = sandbox!(Paired);
    let target = sandbox.spawn("short_threads 1000000 5000");
    let [on_cpus, on_tasks] = ["", "--events-on tasks -F 100"]
        .map(|flags| Agent::start(&sandbox, &format!("{flags} -p {}", target.pid())));
    let asked = on_cpus.client.ask("/debug/pprof/profile?seconds=1");
    let text = on_tasks.client.get("/debug/pprof/profile?seconds=1").decompressed_text();
    let earlier = on_tasks.client.get("/debug/pprof/profile?last=1s").decompressed_text();
    for text in [text, earlier] {
        assert!(text.contains("% of the time that it counted"), "{text}");
    }
    let [kept, filtered, _] = recorder_tests::agent::Response::read(asked).ledger();
    assert!((8..=21).contains(&kept) && filtered == 0, "{kept} kept, {filtered} filtered");
}

#[test]
fn a_place_that_is_not_possible_is_refused() {
    let sandbox = sandbox!();
    let refusals = [
        ("--events-on tasks -a", "whole CPUs"),
        ("--events-on cpus -e page-faults", "only clocks and hardware counters"),
        ("--events-on cpus -e '{cpu-clock,page-faults}'", "in a group"),
        ("--events-on cpus -t 1", "use -p"),
    ];
    for (flags, cause) in refusals {
        assert_refused(&sandbox, "", flags, &[cause]);
    }
    if host::can_have_default_paranoia() {
        assert_refused(&sandbox, &sandbox.as_user(&[]), "--events-on cpus", &["CAP_PERFMON"]);
    }
}
