//! Exactly the slow calls' samples and waits are kept, and the workload behaves as usual.

use super::*;

#[track_caller]
fn assert_exact(sandbox: &Sandbox, function: &str, command: &str) -> Value {
    let alone = sandbox.run(command).succeeds().stdout;
    let flags = format!("{FAULTS} --off-cpu --call-graph dwarf --calls '{function}' {SLOW}");
    assert_eq!(
        sandbox.run(&format!("recorder record {flags} -- {command}")).succeeds().stdout,
        alone
    );
    let calls = assert_only_slow_calls(sandbox);
    let sleeps = "recorder script --json --filter 'state == sleeping, wait >= 250ms'";
    let sleeps = sandbox.run(sleeps).succeeds().stdout;
    assert_eq!(sleeps.lines().filter(|it| it.contains("slow_path")).count() as u64, SLOW_CALLS);
    let (waits, inside) =
        (folded(sandbox, "-e offcpu-time"), function.rsplit("::").next().unwrap());
    assert!(share_of(&waits, inside) > 0.99, "{waits:?}");
    assert_eq!(share_of(&waits, "between_requests"), 0.0, "{waits:?}");
    calls
}

#[test]
fn in_c_as_the_tests_build_it() {
    avoid_stalls();
    let calls = assert_exact(&sandbox!(Alone), "handle", "requests handle");
    assert_eq!([&calls["endings"]["returned"], &calls["hits"]], [CALLS, 2 * CALLS], "{calls}");
}

#[test]
fn in_optimised_c_with_and_without_branch_protection() {
    let sandbox = sandbox!(Alone);
    for compiler in ["cc -fcf-protection=none", "cc -fcf-protection -no-pie", "musl-gcc -static"] {
        build(&sandbox, compiler);
        assert_exact(&sandbox, "handle", "./built handle");
    }
}

#[test]
fn in_cpp_with_exceptions_thrown_through_the_function() {
    let sandbox = sandbox!(Alone);
    if sandbox.has_program("g++") {
        build(&sandbox, "g++");
        let calls =
            assert_exact(&sandbox, "shop::handle_throwing", "./built shop::handle_throwing");
        // If a fault or a context switch comes between the landing pad and the catch, it finds that
        // the call has already ended, and the ending counts as unseen.
        let [thrown, unseen] =
            ["thrown", "unseen"].map(|it| calls["endings"][it].as_u64().unwrap());
        assert!(thrown + unseen == CALLS && unseen < CALLS / 10, "{calls}");
    }
}

#[test]
fn in_rust() {
    let sandbox = sandbox!(Alone);
    let Some(program) = std::env::var_os("RECORDER_RUST_REQUESTS") else {
        return recorder_tests::host::skip("needs its workload: run `cargo xtask test`");
    };
    assert_exact(&sandbox, "requests::Shop::handle", program.to_str().unwrap());
}

#[test]
fn without_a_threshold_every_call_is_kept_and_the_kernel_drops_the_rest() {
    let sandbox = sandbox!(Alone);
    sandbox.record(&format!("{FAULTS} --calls handle -- requests handle"));
    assert_eq!(faults(&sandbox), [2 * SLOW_CALLS, 2 * (CALLS - SLOW_CALLS)]);
    let event = sandbox.stats().only_event();
    // A new thread's first samples go to userspace.
    assert!(event.filtered_in_kernel >= CALLS / 4, "{event:?}");
    event.assert_balanced();

    sandbox
        .run("recorder record -e page-faults -c 1 -g --aggregate --calls handle -- requests handle")
        .succeeds();
    let stacks = folded(&sandbox, "");
    assert!(
        sandbox.stats().only_event().kept >= 2 * CALLS
            && share_of(&stacks, "between_requests") == 0.0,
        "{stacks:?}"
    );
}

#[test]
fn a_filter_applies_within_the_calls() {
    let sandbox = sandbox!(Alone);
    sandbox.record(&format!("{FAULTS} --filter 'addr < 0x2000000a0000, sym == handle' --calls handle {SLOW} -- requests handle"));
    // The address range holds only the first thread's pages.
    assert_eq!(faults(&sandbox), [4, 0]);
    sandbox.stats().only_event().assert_balanced();
}

#[test]
fn between_two_usdt_probes() {
    avoid_stalls();
    let sandbox = sandbox!(Alone);
    sandbox.record(&format!(
        "{FAULTS} --calls order-start..sdt_shop:order__done {SLOW} -- requests handle_marked"
    ));
    assert_only_slow_calls(&sandbox);
}

#[test]
fn between_two_tracepoints_of_the_target_alone() {
    avoid_stalls();
    let sandbox = sandbox!(Alone);
    let _stranger = sandbox.spawn("sh -c 'while sleep 0.3; do :; done'");
    let bounds = "syscalls:sys_enter_clock_nanosleep..syscalls:sys_exit_clock_nanosleep";
    sandbox
        .run(&format!("recorder record -e offcpu-time --calls {bounds} {SLOW} -- requests handle"))
        .succeeds();
    let calls = &stats(&sandbox)["calls"];
    assert_eq!([&calls["count"], &calls["slow"]], [CALLS + SLOW_CALLS, SLOW_CALLS], "{calls}");
    let waits = folded(&sandbox, "");
    assert_eq!(share_of(&waits, "nanosleep"), 1.0, "{waits:?}");
    assert_eq!(share_of(&waits, "between_requests"), 0.0, "{waits:?}");
}
