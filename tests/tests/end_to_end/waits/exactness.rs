//! Compares recorded waits with the times that the workload measures itself.

use std::thread::sleep;
use std::time::Duration;

use recorder_tests::process::Signal;
use recorder_tests::{host, sandbox};
use rustix::time::ClockId;

use super::*;

/// The most time that sending a stack takes. Without the resume hook, a wait's stack is sent as the
/// wait begins. That time counts both in the wait and in the task clock by which the workload
/// measures its time on a CPU.
const SENDING_NS: u64 = 12_000;

#[test]
fn each_function_has_its_time_and_its_state() {
    avoid_stalls();
    let sandbox = sandbox!(Alone);
    for (recorder, lacks_hook) in with_and_without_hook(&sandbox).into_iter().zip([false, true]) {
        let line = format!("{recorder} record {WAITS} --call-graph dwarf -- waits known");
        let outcome = sandbox.run(&line).succeeds();
        // Some kernels fire no tracepoint at a switch away from certain tasks, even for perf. Only
        // the resume hook sees a wait that ends with such a switch. Without the hook, the wait must
        // count as lost.
        let mut lost_ns = number(&balanced_ledger(&sandbox, ""), "lost_period");
        assert!(lacks_hook || lost_ns == 0, "{outcome:?}");
        assert_eq!(outcome.stderr.contains("costs more"), lacks_hook, "{outcome:?}");
        let (expected, stacks) = (measured_times(&outcome), Folded::of(&sandbox, ""));
        let samples = samples(&sandbox);
        let states = [
            ("nap", "[sleeping]"),
            ("doze", "[sleeping]"),
            ("hold", "[sleeping]"),
            ("contend", "[sleeping]"),
            ("write_to_disk", ""),
            ("await_child", "[io]"),
            ("compete", "[preempted]"),
        ];
        for (function, state) in states {
            // The child of `await_child` runs on its parent's stack, so only the kernel functions
            // tell the parent's waits from the child's.
            let calls: &[_] =
                if function == "await_child" { &["kernel_clone", "wait4"] } else { &[""] };
            let callers = format!(";run;measure;{function};");
            let time = calls.iter().map(|call| stacks.time(&[&callers, call])).sum::<u64>();
            let missing = expected[function].saturating_sub(time + tolerance(expected[function]));
            let lost = missing.min(lost_ns);
            lost_ns -= lost;
            let waits = samples.iter().filter(|wait| wait["comm"] == function).count() as u64;
            let least = expected[function];
            let most = least + if lacks_hook { waits * SENDING_NS } else { 0 };
            let what = format!("{function} in {}", stacks.0);
            assert_close(time + lost, (time + lost).clamp(least, most), &what);
            assert!(stacks.time(&[&callers, state]) >= time / 4 * 3, "{function}: {}", stacks.0);
        }
        assert_eq!(stacks.time(&[";write_to_disk;", "[sleeping]"]), 0, "{}", stacks.0);
    }
}

#[test]
fn every_switch_that_the_scheduler_counts_is_a_wait_in_the_ledger() {
    let sandbox = sandbox!(Alone);
    for recorder in with_and_without_hook(&sandbox) {
        let line = format!("{recorder} record {WAITS} -- waits count");
        let switches: u64 = sandbox.run(&line).succeeds().stdout.trim().parse().unwrap();
        let ledger = balanced_ledger(&sandbox, "");
        let waits = number(&ledger, "kept") + number(&ledger, "lost");
        // The extra waits are from the workload's start-up and exit, where it does not count.
        assert!((switches..switches + 50).contains(&waits), "{switches}: {ledger}");
    }
}

#[test]
fn running_and_waiting_add_up_to_each_threads_life() {
    avoid_stalls();
    let sandbox = sandbox!(Alone);
    let outcome = sandbox.run("recorder record --wall -F 1000 -- waits known").succeeds();
    // While a hypervisor has taken the CPU away, `cpu-clock` keeps counting but takes no samples.
    let clock = ledger_of(&sandbox, "cpu-clock", "");
    let mut without_ticks = number(&clock, "count").saturating_sub(number(&clock, "kept_period"));
    let (samples, mut threads) = (samples(&sandbox), 0);
    let expected = measured_times(&outcome);
    for (name, &end) in &expected {
        let Some(tid) = name.strip_prefix("last ").map(|tid| tid.parse::<u64>().unwrap()) else {
            continue;
        };
        // An emulated CPU can stall for 100 ms between the request for a thread and its creation,
        // so there a thread's life starts when it first reads the clock.
        let start = expected[&format!("{} {tid}", if is_emulated() { "first" } else { "born" })];
        let own = samples.iter().filter(|it| it["tid"] == tid);
        let within = own.filter(|it| (start..=end).contains(&number(it, "time")));
        let (sum, life) = (within.map(|it| number(it, "period")).sum::<u64>(), end - start);
        let stolen = life.saturating_sub(sum).min(without_ticks);
        without_ticks -= stolen;
        assert_close(sum + stolen, life, name);
        threads += 1;
    }
    assert_eq!(threads, 8);
}

#[test]
fn a_thread_that_never_wakes_has_the_whole_recording_and_its_stack() {
    let sandbox = sandbox!(Alone);
    let ((process, tid), [hooked, unhooked]) = (stuck(&sandbox), with_and_without_hook(&sandbox));
    let ways = [
        (hooked, "-g"),
        (hooked, "--call-graph dwarf"),
        (hooked, "--call-graph dwarf,65528"),
        (hooked, "--aggregate"),
        (hooked, "--filter 'stack == never_wake, wait > 1ms'"),
        (unhooked, "--call-graph dwarf"),
    ];
    for (recorder, flags) in ways {
        let line =
            format!("{recorder} record {WAITS} {flags} -p {} -- sh -c 'echo; cat'", process.pid());
        let mut recorder = sandbox.spawn(&line);
        recorder.read_line();
        let start = host::now(ClockId::Monotonic);
        // Sleep for much longer than recorder takes to start the command and to stop.
        sleep(Duration::from_millis(if is_emulated() { 5000 } else { 1500 }));
        let span = host::now(ClockId::Monotonic) - start;
        recorder.signal(Signal::TERM);
        recorder.wait();
        let (samples, stacks) = (samples(&sandbox), Folded::of(&sandbox, ""));
        assert_eq!(samples.iter().filter(|sample| sample["tid"] == tid).count(), 1, "{flags}");
        let time = stacks.time(&[
            ";get_stuck;never_wake;",
            ";syscall;",
            "ppoll",
            ";schedule;",
            "[sleeping]",
        ]);
        assert!(time >= span, "{flags}: {}", stacks.0);
        assert_close(time, span, flags);
        balanced_ledger(&sandbox, "");
    }
}

#[test]
fn a_wait_that_began_before_counts_from_the_start_of_the_recording() {
    let sandbox = sandbox!(Alone);
    for recorder in with_and_without_hook(&sandbox) {
        let (mut process, _) = stuck(&sandbox);
        let before = host::now(ClockId::Monotonic);
        let mut recorder = sandbox.spawn(&format!(
            "{recorder} record {WAITS} --call-graph dwarf -t {} -- sh -c 'echo; cat'",
            process.pid()
        ));
        recorder.read_line();
        let started = host::now(ClockId::Monotonic);
        process.send_line();
        process.finish().succeeds();
        recorder.finish().succeeds();
        let first = &samples(&sandbox)[0];
        let start = number(first, "time") - number(first, "period");
        assert!((before..started).contains(&start) && number(first, "time") > started, "{first}");
        assert!(
            first["stack"].as_array().unwrap().iter().any(|frame| frame["symbol"] == "main"),
            "{first}"
        );
    }
}

#[test]
fn the_time_of_lost_waits_is_counted() {
    let sandbox = sandbox!(Alone);
    for recorder in with_and_without_hook(&sandbox) {
        let command = "sh -c 'echo; read line; ping_pong 2'";
        let mut recorder = sandbox.spawn(&format!("{recorder} record {WAITS} -m 8 -- {command}"));
        crate::stacks::while_stopped(&mut recorder);
        recorder.finish().succeeds().says(&["samples were lost"]);
        let ledger = balanced_ledger(&sandbox, "");
        assert!(number(&ledger, "lost") > 1000 && number(&ledger, "lost_period") > 0, "{ledger}");
    }
}
