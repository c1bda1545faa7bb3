//! The ways in which a call can end.

use super::*;

/// Records the slow calls of `handler`, checks them, and returns the count of each kind of ending.
#[track_caller]
fn follow(sandbox: &Sandbox, handler: &str) -> Value {
    sandbox.record(&format!("{FAULTS} --calls {handler} {SLOW} -- requests {handler}"));
    assert_only_slow_calls(sandbox)["endings"].take()
}

#[test]
fn recursion_is_one_call_and_a_tail_call_is_part_of_its_own() {
    avoid_stalls();
    let sandbox = sandbox!();
    for handler in ["handle_recursively", "handle_by_jump"] {
        assert_eq!(follow(&sandbox, handler)["returned"], CALLS, "{handler}");
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_call_that_leaves_by_a_pointer_or_by_longjmp_lasts_as_long_as_its_frame() {
    avoid_stalls();
    let sandbox = sandbox!();
    for handler in ["handle_by_pointer", "handle_and_escape"] {
        assert_eq!(follow(&sandbox, handler)["unseen"], CALLS, "{handler}");
    }
}

#[test]
fn a_call_ends_with_its_thread() {
    avoid_stalls();
    let sandbox = sandbox!();
    sandbox.record(&format!("{FAULTS} --calls handle_and_exit {SLOW} -- requests handle_and_exit"));
    let calls = &stats(&sandbox)["calls"];
    let endings = ["thread_exited", "unseen"].map(|key| calls["endings"][key].as_u64().unwrap());
    // The C library unwinds the thread before it exits. If a sample or a context switch comes
    // after that unwinding, the call's ending counts as unseen.
    assert_eq!((&calls["slow"], endings[0] + endings[1]), (&8.into(), 8), "{calls}");
    assert_eq!(faults(&sandbox), [16, 0]);
}

#[test]
fn an_open_call_is_slow_if_it_has_lasted_and_otherwise_undecided() {
    let sandbox = sandbox!();
    for (threshold, slow, undecided) in [("300ms", 8, 0), ("1h", 0, 8)] {
        let mut process = waiting(&sandbox, "requests handle_for_ever");
        let flags = format!(
            "-e offcpu-time --filter 'wait > 400ms' --calls handle_for_ever --slower-than {threshold}"
        );
        let recorder = sandbox.attach(&format!("{flags} -p {}", process.pid()));
        process.send_line();
        (0..8).for_each(|_| drop(process.read_line()));
        std::thread::sleep(std::time::Duration::from_millis(700));
        recorder.finish().succeeds();
        let (calls, waits) = (&stats(&sandbox)["calls"], sandbox.stats().only_event());
        assert_eq!([&calls["endings"]["open"], &calls["slow"]], [8, slow], "{calls}");
        // The main thread waits too, outside any call.
        assert_eq!(
            (waits.kept, &waits.undecided_by_cause["open_call"]),
            (8, &undecided.into()),
            "{waits:?}"
        );
    }
}

#[test]
fn samples_beyond_the_bound_are_undecided_and_none_is_lost() {
    let sandbox = sandbox!();
    // 40 MB of samples, all in one call of `main`.
    let line = "recorder record -e page-faults -c 1 -g -m 16M --calls main --slower-than 1h -- stacks 200000";
    sandbox.run(line).succeeds().says(&["undecided samples were kept", "length was not known"]);
    let event = sandbox.stats().only_event();
    assert!(event.undecided == event.kept && event.kept > 20_000, "{event:?}");
    assert!(event.filtered_in_userspace > 20_000 && event.lost == 0, "{event:?}");
    event.assert_balanced();
}

#[test]
fn once_a_process_is_seen_to_switch_stacks_its_samples_are_undecided() {
    let sandbox = sandbox!();
    let filter = "--filter 'addr in 0x200000000000..0x300000000000'";
    let line = format!("recorder record {FAULTS} {filter} --calls handle -- late_calls 0 fibers");
    sandbox.run(&line).succeeds().says(&["as fibers do"]);
    // Of 95 faults, only those between the first switch and the first return can have been dropped.
    let event = sandbox.stats().only_event();
    assert!(event.kept >= 90 && event.undecided >= 75, "{event:?}");
}
