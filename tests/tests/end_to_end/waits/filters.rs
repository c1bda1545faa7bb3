//! Filters on waits, in the kernel and on files.

use recorder_tests::sandbox;

use super::*;
use crate::refusals::assert_refused;

#[test]
fn short_waits_are_dropped_in_the_kernel_and_the_ledger_has_their_time() {
    let sandbox = sandbox!(Alone);
    for (recorder, is_hooked) in with_and_without_hook(&sandbox).into_iter().zip([true, false]) {
        let flags = "--call-graph dwarf --filter 'wait >= 25ms, state == sleeping'";
        let outcome =
            sandbox.run(&format!("{recorder} record {WAITS} {flags} -- waits naps")).succeeds();
        let (expected, ledger) = (measured_times(&outcome), balanced_ledger(&sandbox, ""));
        let naps = Folded::of(&sandbox, "").time(&[";nap;"]);
        assert_close(naps, expected["nap"], "nap");
        assert!(samples(&sandbox).iter().all(|it| number(it, "wait") >= 25 * MILLISECOND));
        let others = number(&ledger, "count") - naps;
        assert!(others >= expected["doze"] - tolerance(expected["doze"]), "{ledger}");
        assert!(number(&ledger, "filtered") >= 95, "{ledger}");
        assert_eq!(ledger["filtered_in_userspace"] == 0, is_hooked, "{ledger}");
        let lengths = ledger["lengths"].as_array().unwrap().iter();
        let long = lengths.filter(|bucket| number(bucket, "from") >= 25 * MILLISECOND);
        assert!(long.map(|bucket| number(bucket, "waits")).sum::<u64>() >= 10, "{ledger}");
        outcome.says(&["all waits", " 1ms ", " 10ms "]);
    }
}

#[test]
fn a_filter_keeps_the_same_while_recording_and_on_a_file() {
    let sandbox = sandbox!(Alone);
    let cases = [
        ("state == io, comm == await_child", ";await_child;"),
        ("state == preempted && comm == compete", ";compete;"),
        ("wait > 5ms, stack == take_lock", ";take_lock;"),
        ("stack == nap, dso ~ \"libc*\", mode == user", ";nap;"),
    ];
    for (filter, part) in cases {
        for (live, later) in [(filter, "period > 0"), ("period > 0", filter)] {
            let line = format!(
                "recorder record {WAITS} --call-graph dwarf --undecided drop --filter '{live}' \
                 -- waits known"
            );
            sandbox.run(&line).succeeds();
            let stacks = Folded::of(&sandbox, &format!("--filter '{later}'"));
            assert!(stacks.time(&[part]) > 100 * MILLISECOND, "{filter}: {}", stacks.0);
            assert_close(stacks.time(&[part]), stacks.time(&[]), filter);
            let ledger = balanced_ledger(&sandbox, &format!("--filter '{later}'"));
            assert!(live != filter || number(&ledger, "filtered_in_kernel") > 50, "{ledger}");
        }
    }
}

#[test]
fn a_stack_term_alone_drops_waits_in_the_kernel() {
    let sandbox = sandbox!(Alone);
    // The kernel can decide only once recorder has read the binaries, which is slow under
    // emulation.
    let rounds = if is_emulated() { 8 } else { 2 };
    for recorder in with_and_without_hook(&sandbox) {
        let line =
            format!("{recorder} record {WAITS} --filter 'stack == nap' -- waits naps {rounds}");
        let expected = measured_times(&sandbox.run(&line).succeeds());
        assert_close(Folded::of(&sandbox, "").time(&[]), expected["nap"], "nap");
        let ledger = balanced_ledger(&sandbox, "");
        assert!(number(&ledger, "filtered_in_kernel") > 80, "{ledger}");
    }
}

#[test]
fn a_range_of_time_has_its_part_of_a_wait() {
    let sandbox = sandbox!(Alone);
    let (_process, tid) = stuck(&sandbox);
    sandbox.run(&format!("recorder record {WAITS} -t {tid} --duration 0.3")).succeeds();
    let end = number(&samples(&sandbox)[0], "time");
    let seconds = |ns: u64| format!("{}.{:09}", ns / 1_000_000_000, ns % 1_000_000_000);
    let range = [200, 50].map(|before| seconds(end - before * MILLISECOND)).join(",");
    assert_eq!(Folded::of(&sandbox, &format!("--time {range}")).time(&[]), 150 * MILLISECOND);
}

#[test]
fn what_waits_cannot_do_is_refused() {
    let sandbox = sandbox!(Alone);
    let cases: [(&str, &[&str]); 9] = [
        ("-e offcpu-time --filter 'addr > 0'", &["a wait has no `addr`"]),
        ("-e offcpu-time -F 99", &["-F", "wait >= 1ms"]),
        ("-e offcpu-time:u", &["modifiers"]),
        ("-e offcpu-time --off-cpu", &["twice"]),
        ("-e '{cpu-clock,offcpu-time}'", &["no group"]),
        ("--off-cpu -k realtime", &["monotonic"]),
        ("--wakers", &["--off-cpu"]),
        ("--off-cpu --wakers --aggregate", &["--aggregate", "wakers"]),
        ("--off-cpu --wakers --user-callchains", &["kernel frames"]),
    ];
    for (flags, phrases) in cases {
        assert_refused(&sandbox, "", flags, phrases);
    }
    assert_refused(&sandbox, &sandbox.as_user(&["perfmon"]), WAITS, &["offcpu-time", "CAP_BPF"]);
    let line = "recorder record --wall --filter 'wait > 1ms' -- true";
    sandbox.run(line).succeeds().says(&["drops every sample of cpu-clock", "state == running"]);
}
