//! Probes that would stall a running process are removed, and their cost is told truly.

use super::harmlessness::patched_bytes;
use recorder_tests::host;

use super::*;

const HOT: &str = "guarded_calls stall 600000";

#[test]
fn probes_that_stall_a_running_process_end_the_recording() {
    let sandbox = sandbox!();
    let target = sandbox.spawn(HOT);
    // A guest's CPUs take turns, so a thread there runs for at most half of the time while recorder does.
    let (budget, share) = if host::is_emulated() { ("--probe-budget 15", 0.15) } else { ("", 0.5) };
    // Under emulation, a fast clock would take more of the thread's time than the probes.
    for probes in ["--calls unguarded -e cpu-clock/freq=20/", "-e uprobe:guarded_calls:unguarded"] {
        let _ = fs::remove_file(sandbox.path("flamegraph.svg"));
        let line = format!("recorder flamegraph {probes} {budget} -p {}", target.pid());
        let thread = format!("of thread {} (guarded_calls)", target.pid());
        let outcome =
            sandbox.run(&line).exits_with(1).says(&[&thread, "were removed", "--probe-budget"]);
        let is_drawn = sandbox.path("flamegraph.svg").exists();
        assert_eq!(outcome.stderr.contains("no picture was drawn"), !is_drawn, "{outcome:?}");
        let stats = stats(&sandbox);
        assert!(stats["finished"] == true && stats["probe_peak"].as_f64() > Some(share), "{stats}");
        assert_eq!((&stats["over_budget"], patched_bytes(&target)), (&true.into(), 0));
        assert!(stats["warnings"].to_string().contains("ended early"), "{stats}");
        if probes.starts_with("-e") {
            // Probes are charged from when they are attached. A guest can take longer to start
            // sampling than they last.
            let has_samples = stats["events"][0]["kept"] != 0;
            assert!(has_samples || host::is_emulated(), "{stats}");
            assert_eq!(is_drawn, has_samples, "{stats}");
        }
    }
}

#[test]
fn the_budget_can_be_lifted_and_applies_to_a_command_only_if_given() {
    let sandbox = sandbox!();
    let flags = "recorder record --calls unguarded --duration 400ms";
    let warning = ["% of a thread's time", "called less often"];
    sandbox.run(&format!("{flags} -- {HOT}")).succeeds().says(&warning);
    sandbox.run(&format!("{flags} --probe-budget 30 -- {HOT}")).exits_with(1).says(&["from 30"]);
    let target = sandbox.spawn(HOT);
    sandbox
        .run(&format!("{flags} --probe-budget 100 -p {}", target.pid()))
        .succeeds()
        .says(&warning);
    sandbox.run("recorder record --probe-budget 10 -- true").exits_with(1).says(&["add --calls"]);
}

#[test]
fn a_thread_that_mostly_sleeps_is_within_the_budget() {
    let sandbox = sandbox!();
    let target =
        sandbox.spawn("perl -e 'while (1) { getppid; select undef, undef, undef, 0.0005 }'");
    sandbox.record(&format!("--calls getppid --duration 500ms -p {}", target.pid()));
    assert!(stats(&sandbox)["calls"]["count"].as_u64() > Some(100));
}

/// The function does next to nothing, so nearly all of the workload's time goes to the probes.
#[test]
fn the_cost_is_that_of_the_sites_in_use() {
    let sandbox = sandbox!(Alone);
    for function in ["guarded", "unguarded"] {
        let line =
            format!("recorder record -F 99 --calls {function} -- guarded_calls time {function}");
        let call_ns: f64 = sandbox.run(&line).succeeds().stdout.trim().parse().unwrap();
        let calls = &stats(&sandbox)["calls"];
        let told_ns = calls["cost"].as_f64().unwrap() / calls["count"].as_f64().unwrap();
        assert!(
            (0.5..2.0).contains(&(told_ns / call_ns)),
            "{function}: {told_ns} ns for {call_ns}"
        );
    }
}

#[test]
fn samples_in_the_probes_programs_have_names() {
    let sandbox = sandbox!();
    let target = sandbox.spawn(HOT);
    let flags = "-e cpu-clock -F 4000 --calls unguarded --probe-budget 100 --duration 500ms";
    for target in [format!("-p {}", target.pid()), format!("-- {HOT}")] {
        sandbox.record(&format!("{flags} {target}"));
        let functions = sandbox.functions();
        assert!(functions.iter().any(|it| it.0.starts_with("bpf_prog_recorder_")), "{functions:?}");
    }
}

/// Here the time goes to the program that reads the stack, and hardly any to the trap.
#[test]
fn a_probe_on_a_deep_stack_is_charged_for_reading_it() {
    let sandbox = sandbox!(Alone);
    let target = sandbox.spawn("guarded_calls deep 600000");
    let flags = "-e uprobe:guarded_calls:unguarded --call-graph dwarf --duration 5";
    let line = format!("recorder record {flags} --probe-budget 70 -p {}", target.pid());
    sandbox.run(&line).exits_with(1).says(&["were removed"]);
}
