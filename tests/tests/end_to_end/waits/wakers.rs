//! `--wakers`: which thread or interrupt ended a wait.

use recorder_tests::sandbox;

use super::*;

#[test]
fn a_lock_names_its_holder_and_a_timer_names_no_thread() {
    let sandbox = sandbox!(Alone);
    for recorder in with_and_without_hook(&sandbox) {
        let flags = "--wakers --call-graph dwarf --filter 'wait > 5ms'";
        sandbox.run(&format!("{recorder} record {WAITS} {flags} -- waits locks")).succeeds();
        let stacks = Folded::of(&sandbox, "");
        let holder =
            [";take_lock;", "[sleeping];[woken by hold];", ";hold (waker);release (waker);"];
        assert!(stacks.time(&holder) > 200 * MILLISECOND, "{}", stacks.0);
        assert_close(stacks.time(&holder), stacks.time(&[";take_lock;", "[sleeping]"]), &stacks.0);
        let slept = [";hold;", "nanosleep;", "[woken by an interrupt]", "hrtimer_wakeup (waker)"];
        assert_close(stacks.time(&slept), stacks.time(&slept[..2]), &stacks.0);
        let report = sandbox.run("recorder report").succeeds().stdout;
        assert!(
            report.contains("release (waker)") && report.contains("'offcpu-waker'"),
            "{report}"
        );
        // Every wait is longer than the time quantum, so it is split, and each piece must have the
        // waker.
        let line = "recorder report --sort time --time-quantum 2ms --no-children -g folded,0";
        let steps = sandbox.run(line).succeeds().stdout;
        let in_lock =
            steps.lines().filter(|it| it.contains("take_lock") && it.contains("[sleeping]"));
        let has_waker = Vec::from_iter(in_lock.map(|stack| stack.contains("[woken by hold]")));
        assert!(has_waker.len() > 50 && !has_waker.contains(&false), "{steps}");
    }
}

#[test]
fn a_waker_shares_the_fate_of_its_wait() {
    let sandbox = sandbox!(Alone);
    sandbox
        .run(&format!("recorder record {WAITS} --wakers --call-graph dwarf -- waits locks"))
        .succeeds();
    sandbox
        .run("recorder filter -o perf.data.new 'stack == take_lock, state == sleeping'")
        .succeeds();
    sandbox.run("mv perf.data.new perf.data").succeeds();
    let samples = samples(&sandbox);
    assert_eq!(samples.len(), 20);
    for [waker, wait] in samples.as_chunks().0 {
        assert_eq!([&waker["woken"], &waker["period"]], [&wait["tid"], &wait["period"]]);
        assert_eq!([&waker["comm"], &wait["comm"]], ["hold", "contend"]);
    }
}

#[test]
fn a_waker_outside_the_target_has_its_names() {
    let sandbox = sandbox!(Alone);
    let (mut process, _) = stuck(&sandbox);
    let mut recorder =
        sandbox.spawn(&format!("recorder record {WAITS} --wakers -p {}", process.pid()));
    recorder_tests::process::wait_until("it records", || sandbox.path("perf.data").exists());
    sandbox.run(&format!("sh -c 'echo > /proc/{}/fd/0'", process.pid())).succeeds();
    process.send_line();
    process.finish().succeeds();
    recorder.send_line();
    recorder.wait().succeeds();
    let stacks = Folded::of(&sandbox, "");
    assert!(stacks.time(&["pipe_read", "[woken by sh];", "write (waker)"]) > 0, "{}", stacks.0);
}

#[test]
fn time_in_the_queue_for_a_lock_goes_to_the_thread_that_held_it_long() {
    let sandbox = sandbox!(Alone);
    // Its mappings must not put the target's samples in doubt.
    let _bystander = sandbox.spawn("sh -c 'while late_calls 0 storm; do sleep 0.02; done'");
    let flags = "--wakers --filter 'stack == hold, state == sleeping, comm == worker'";
    sandbox.run(&format!("recorder record {WAITS} {flags} -- queue lock")).succeeds();
    let stacks = Folded::of(&sandbox, "");
    let [all, of_janitor] = ["", "[woken by janitor];"].map(|part| stacks.time(&[part]));
    assert!(all > 1000 * MILLISECOND && of_janitor > all / 10 * 8, "{}", stacks.0);
    let ledger = balanced_ledger(&sandbox, "");
    assert_eq!([&ledger["undecided"], &ledger["kept_period"]], [0, all], "{ledger}");
}
