//! The hardware event `cycles`, which the arm64 guest's emulated PMU provides.

use recorder_tests::sandbox::Sandbox;
use recorder_tests::stats::EventStats;
use recorder_tests::{host, sandbox};

/// Spends a quarter of its time in `turn` under `wanted`, and the rest in `turn` under `other`.
const WORKLOAD: &str = "busy_callers 1500";
/// The workload for filters. Under emulation recorder takes seconds to read the kernel's symbols,
/// and the eBPF program drops few samples until then.
const LONG_WORKLOAD: &str = "busy_callers 8000";

macro_rules! sandbox_with_counters {
    () => {{
        if !host::has_hardware_counters() {
            return host::not_applicable("needs hardware counters, as in `cargo xtask vm`");
        }
        sandbox!()
    }};
}

/// Records `workload`. Returns the event's tally, and each folded stack with its share of the total
/// period, kept and filtered.
#[track_caller]
fn record(sandbox: &Sandbox, flags: &str, workload: &str) -> (EventStats, Vec<(String, f64)>) {
    sandbox.run(&format!("recorder record -F 250 {flags} -- {workload}")).succeeds();
    let event = sandbox.stats().only_event();
    assert!(
        event.name.starts_with("cycles") && event.kept > 20 && event.lost == 0,
        "{flags}: {event:?}"
    );
    let whole = (event.kept_period + event.filtered_period) as f64;
    let folded = sandbox.run("recorder export --format folded").succeeds().stdout;
    let share = |line: &str| {
        let (stack, period) = line.rsplit_once(' ').unwrap();
        (stack.to_owned(), period.parse::<f64>().unwrap() / whole)
    };
    (event, folded.lines().map(share).collect())
}

fn share_of(stacks: &[(String, f64)], part: &str) -> f64 {
    stacks.iter().filter(|(stack, _)| stack.contains(part)).map(|(_, share)| share).sum()
}

#[test]
fn every_kind_of_stack_has_the_caller_of_a_leaf() {
    let sandbox = sandbox_with_counters!();
    // The default ring holds half a second of stack dumps, and an emulated host can stall for
    // longer.
    let kinds =
        ["--call-graph dwarf", "--call-graph dwarf,4096 -m 1024", "--aggregate --call-graph dwarf"];
    for flags in kinds.into_iter().chain(cfg!(target_arch = "aarch64").then_some("-g")) {
        let (_, stacks) = record(&sandbox, flags, WORKLOAD);
        let shares = [";main;wanted;turn", ";main;other;turn"].map(|part| share_of(&stacks, part));
        let in_leaf = share_of(&stacks, ";turn");
        assert!(in_leaf > 0.3 && shares[0] + shares[1] > 0.98 * in_leaf, "{flags}: {stacks:?}");
        assert!((shares[0] / in_leaf - 0.25).abs() < 0.15, "{flags}: {shares:?}");
    }
}

#[test]
fn filters_keep_their_share_and_drop_in_the_kernel() {
    let sandbox = sandbox_with_counters!();
    // Each precise sample has a stack dump of 32 KiB. At this rate the ring holds all of them,
    // however long it takes to read the kernel's symbols.
    let precise = "-m 4096 -e cycles/freq=40/up";
    for flags in ["", "-g", "--aggregate", precise] {
        // The kernel must drop no precise sample, since the registers that it has for one may be
        // from a later moment.
        let kernel_drops = if flags == precise { 0..1 } else { 100..u64::MAX };
        let (event, stacks) =
            record(&sandbox, &format!("{flags} --filter 'stack == wanted'"), LONG_WORKLOAD);
        assert!((share_of(&stacks, ";wanted") - 0.25).abs() < 0.12, "{flags}: {stacks:?}");
        assert_eq!(share_of(&stacks, ";other"), 0.0, "{flags}: {stacks:?}");
        assert!(kernel_drops.contains(&event.filtered_in_kernel), "{flags}: {event:?}");
    }
    for flags in ["", "--aggregate"] {
        // An emulated kernel takes a share that depends on the host's load.
        let flags = format!("{flags} -e cycles:u --filter 'sym == turn'");
        let (event, _) = record(&sandbox, &flags, LONG_WORKLOAD);
        assert_eq!(sandbox.functions(), [("turn".to_owned(), event.kept)], "{flags}");
        assert!(event.kept > 4 * event.filtered, "{flags}: {event:?}");
    }
    sandbox
        .run(&format!("recorder record -F 250 --filter 'sym == other' -- {LONG_WORKLOAD}"))
        .succeeds();
    let event = sandbox.stats().only_event();
    assert!(event.filtered_in_kernel > 10 * event.kept.max(5), "{event:?}");
}

#[test]
fn on_cpus_a_counter_has_only_the_targets_samples() {
    let sandbox = sandbox_with_counters!();
    let _bystander = sandbox.spawn("spin 600000");
    let (event, stacks) = record(&sandbox, "--events-on cpus --call-graph dwarf", WORKLOAD);
    assert!(share_of(&stacks, ";turn") > 0.3 && share_of(&stacks, "burn") == 0.0, "{stacks:?}");
    assert!(event.count.unwrap() < 2 * event.kept_period, "{event:?}");
}

#[test]
fn events_that_take_turns_at_the_counters_say_so() {
    let sandbox = sandbox_with_counters!();
    let alone = sandbox.run("recorder record -F 50 -e cycles -- busy_callers 400").succeeds();
    assert!(!alone.stderr.contains("hardware counter"), "{alone:?}");
    let events = " -e cycles".repeat(24);
    let line = format!("recorder record -F 10 {events} -- busy_callers 400");
    sandbox.run(&line).succeeds().says(&["had a hardware counter for only"]);
}
