//! Finding the function of `--calls` in each kind of target.

use recorder_tests::cgroup::Cgroup;

use super::*;

#[test]
fn in_a_running_process_whose_binary_is_deleted_and_in_no_other() {
    let sandbox = sandbox!();
    sandbox.run("cp bin/requests server").succeeds();
    let [mut ours, mut other] = [(); 2].map(|()| waiting(&sandbox, "./server handle"));
    sandbox.run("rm server").succeeds();
    let recorder = sandbox.attach(&format!("{FAULTS} --calls handle {SLOW} -p {}", ours.pid()));
    other.send_line();
    ours.send_line();
    assert_eq!(ours.read_line(), other.read_line());
    recorder.finish().succeeds();
    assert_only_slow_calls(&sandbox);
}

#[test]
fn in_a_container() {
    let sandbox = sandbox!();
    let inside =
        "mount -t tmpfs none /mnt; cp bin/requests /mnt/server; exec /mnt/server handle $0";
    let mut holder = waiting(&sandbox, &format!("unshare --mount --pid --fork sh -c '{inside}'"));
    let recorder = sandbox
        .attach(&format!("{FAULTS} --calls handle {SLOW} -p {} --descendants", holder.pid()));
    holder.send_line();
    holder.read_line();
    recorder.finish().succeeds();
    assert_only_slow_calls(&sandbox);
}

#[test]
fn in_a_library_that_is_loaded_later() {
    let sandbox = sandbox!(Paired);
    build(&sandbox, "cc -shared -fPIC");
    let loader =
        "import ctypes, time; built = ctypes.CDLL('./built'); time.sleep(1); built.serve_all()";
    let command = format!("/usr/bin/python3 -c \"{loader}\"");
    let line = format!("recorder record {FAULTS} --calls handle {SLOW} -- {command}");
    sandbox.run(&line).succeeds().says(&["only after it had started"]);
    let stats = stats(&sandbox);
    assert_eq!([&stats["calls"]["count"], &stats["probed_late"]], [CALLS, 1], "{stats}");
    assert_eq!(faults(&sandbox), [2 * SLOW_CALLS, 0]);
}

#[test]
fn in_a_child_whose_fork_record_was_lost() {
    let sandbox = sandbox!();
    for flags in ["", "-e offcpu-time --wakers"] {
        let recorded = format!("-e uprobe:libc:getpgrp {flags} -- lost_fork");
        sandbox.run(&format!("recorder record --side-band-pages 1 {recorded}")).succeeds();
        let stats = stats(&sandbox);
        assert!(stats["side_band_lost"].as_u64().unwrap() > 0, "{stats}");
        assert_eq!([&stats["events"][0]["kept"], &stats["probed_late"]], [1000, 1], "{stats}");
    }
}

#[test]
fn in_a_cgroup_and_on_the_whole_machine() {
    let sandbox = sandbox!();
    let Some(cgroup) = Cgroup::create("calls") else { return };
    for (target, processes) in [(format!("-G {}", cgroup.name), 1), ("-a".into(), 2)] {
        let mut both = [(); 2].map(|()| waiting(&sandbox, "requests handle_by_jump"));
        cgroup.add(both[0].pid().into());
        let recorder = sandbox.attach(&format!("{FAULTS} --calls handle_by_jump {SLOW} {target}"));
        both.iter_mut().for_each(Running::send_line);
        both.into_iter().for_each(|process| drop(process.wait()));
        recorder.finish().succeeds();
        assert_eq!(stats(&sandbox)["calls"]["count"], processes * CALLS, "{target}");
        assert_eq!(faults(&sandbox), [processes * 2 * SLOW_CALLS, 0], "{target}");
    }
}

#[test]
fn what_cannot_be_followed_is_refused_with_a_remedy() {
    let sandbox = sandbox!();
    let refusals: [(&str, &[&str]); 8] = [
        (
            "--calls handel -- requests handle",
            &["no binary with the function `handel`", "`handle`"],
        ),
        ("--calls order__start..order__don -- requests handle", &["`order__don`", "`order__done`"]),
        ("--calls memcpy -- true", &["chooses one of several versions"]),
        ("--calls handle --slower-than 20 -- true", &["with its unit"]),
        ("--calls handle --slower-than 1s --aggregate -- true", &["--aggregate"]),
        ("--calls handle -e sched:sched_switch -- true", &["record it apart"]),
        ("--calls handle -k realtime -- true", &["drop -k"]),
        ("--calls handle --slower-than 1s --snapshot-on-slow -- true", &["--overwrite"]),
    ];
    for (flags, phrases) in refusals {
        assert!(
            !sandbox.run(&format!("recorder record {flags}")).says(phrases).status.success(),
            "{flags}"
        );
    }
    let user = sandbox.as_user(&[]);
    sandbox
        .run(&format!("{user} recorder record -o mine --calls main -- true"))
        .exits_with(1)
        .says(&["--calls", "CAP_BPF"]);
}

#[test]
fn go_is_refused_before_it_runs() {
    let sandbox = sandbox!(Paired);
    if sandbox.has_program("go") {
        fs::write(sandbox.path("callers.go"), include_str!("../../../programs/callers.go"))
            .unwrap();
        sandbox.run("go build -o built callers.go").succeeds();
        let line = "recorder record --calls main.wanted -- ./built leaf 1";
        sandbox.run(line).exits_with(1).says(&["Go moves its stacks", "stack == main.wanted"]);
        assert!(!sandbox.path("perf.data").exists());
    }
}

#[test]
fn a_long_threshold_lowers_the_default_rate() {
    let sandbox = sandbox!();
    for (flags, rate) in [("20ms", 4000), ("100ms", 1001), ("5s", 101), ("5s -F 3000", 3000)] {
        let line =
            format!("recorder record --dry-run --calls handle --slower-than {flags} -- requests");
        let plan = sandbox.run(&line).succeeds().stdout;
        assert!(plan.contains(&format!(": {rate} samples a second")), "{flags}: {plan}");
    }
    for (flags, is_lowered) in [("20ms", false), ("100ms", true), ("100ms -F 1001", false)] {
        let line =
            format!("recorder record --calls handle --slower-than {flags} -- requests handle");
        let said = sandbox.run(&line).succeeds().stderr;
        assert_eq!(said.contains("sampling at 1001 Hz"), is_lowered, "{flags}: {said}");
    }
}
