//! Whose waits are recorded.

use std::collections::BTreeSet;

use recorder_tests::cgroup::Cgroup;
use recorder_tests::sandbox::USER;
use recorder_tests::{host, sandbox};

use super::*;

/// Records briefly with `flags`, and returns the ids of the threads that have waits.
#[track_caller]
fn recorded(sandbox: &Sandbox, flags: &str) -> BTreeSet<u64> {
    sandbox.run(&format!("recorder record {WAITS} {flags} --duration 0.1")).succeeds();
    balanced_ledger(sandbox, "");
    samples(sandbox).iter().map(|sample| number(sample, "tid")).collect()
}

#[test]
fn each_target_has_its_threads_and_no_others() {
    let Some(cgroup) = Cgroup::create("waits") else { return };
    let sandbox = sandbox!(Alone);
    let ((process, tid), (_stranger, other)) = (stuck(&sandbox), stuck(&sandbox));
    let pid = process.pid().into();
    cgroup.add(pid);
    let targets = [
        format!("-p {pid}"),
        format!("-G {}", cgroup.name),
        format!("-a --filter 'pid == {pid}'"),
        format!("-a --filter 'cgroup == /{}'", cgroup.name),
    ];
    for target in targets {
        assert_eq!(recorded(&sandbox, &target), [pid, tid].into(), "{target}");
    }
    assert_eq!(recorded(&sandbox, &format!("-t {tid}")), [tid].into());
    assert!(recorded(&sandbox, "-a --filter 'comm == waits'").is_superset(&[tid, other].into()));
}

#[test]
fn a_wait_belongs_to_its_cpu_and_its_user() {
    let sandbox = sandbox!(Alone);
    let (user, cpus) = (sandbox.as_user(&[]), host::cpus());
    let mut process =
        sandbox.spawn(&format!("taskset -c {} {user} sh -c 'echo; read line'", cpus[0]));
    process.read_line();
    process.wait_for_state('S');
    let pid = u64::from(process.pid());
    assert_eq!(recorded(&sandbox, &format!("-u {USER}")), [pid].into());
    assert_eq!(recorded(&sandbox, &format!("-a --filter 'uid == {USER}'")), [pid].into());
    for &cpu in cpus.iter().take(2) {
        assert_eq!(recorded(&sandbox, &format!("-C {cpu}")).contains(&pid), cpu == cpus[0]);
    }
}

#[test]
fn children_are_followed_unless_that_is_turned_off_even_in_a_pid_namespace() {
    let sandbox = sandbox!(Alone);
    let ways = [("", "", true), ("", "-i", false), ("unshare -pf --mount-proc", "", true)];
    for (prefix, flag, has_child) in ways {
        let line = format!("{prefix} recorder record {WAITS} {flag} -- sh -c 'sleep 0.1; true'");
        sandbox.run(&line).succeeds();
        let stacks = Folded::of(&sandbox, "");
        assert!(stacks.time(&["sh;", "wait4"]) >= 50 * MILLISECOND, "{line}: {}", stacks.0);
        assert_eq!(
            stacks.time(&["sleep;", "nanosleep"]) >= 99 * MILLISECOND,
            has_child,
            "{line}: {}",
            stacks.0
        );
        assert!(stacks.time(&["recorder"]) < 50 * MILLISECOND, "{line}: {}", stacks.0);
    }
}

/// The threads outnumber the slots in the eBPF program's array of threads, so some go to its hash
/// map.
#[test]
fn each_of_thousands_of_threads_is_timed() {
    let sandbox = sandbox!(Alone);
    let script = "for round in 1 2; do echo | churn 0 5000 sleep; done";
    sandbox.run(&format!("recorder record {WAITS} -m 4096 -- sh -c '{script}'")).succeeds();
    assert_eq!(number(&balanced_ledger(&sandbox, ""), "untracked"), 0);
    let of_workload = samples(&sandbox).into_iter().filter(|it| it["comm"] == "churn");
    let threads: BTreeSet<_> = of_workload.map(|it| number(&it, "tid")).collect();
    assert!((10_000..=10_002).contains(&threads.len()), "{}", threads.len());
}

#[test]
fn the_capabilities_of_filters_are_enough() {
    let sandbox = sandbox!(Alone);
    let user = sandbox.as_user(&["bpf", "perfmon"]);
    sandbox.run(&format!("{user} recorder record --wall --wakers -- sleep 0.1")).succeeds();
    assert!(Folded::of(&sandbox, "-f").time(&["[sleeping]"]) >= 99 * MILLISECOND);
    let (process, _) = stuck(&sandbox);
    let line = format!("{user} recorder record {WAITS} -p {} --duration 0.1", process.pid());
    sandbox.run(&line).succeeds().says(&["CAP_SYS_PTRACE", "cut short"]);
}

#[test]
fn the_waits_of_very_many_threads_are_timed_or_every_view_says_that_they_are_not() {
    const THREADS: u64 = 17_000;
    let sandbox = sandbox!();
    let flags = format!("{WAITS} --call-graph fp --filter 'wait >= 500ms, state == sleeping'");
    sandbox.run(&format!("recorder record {flags} -- queue many {THREADS}")).succeeds();
    let waits = sandbox.stats().only_event();
    let picture = sandbox.run("recorder export --format svg").succeeds().stdout;
    let is_complete = waits.kept + waits.lost > THREADS;
    assert_ne!(is_complete, picture.contains("some threads"), "{waits:?}");
    assert!(is_complete || !recorder_tests::host::kernel_is_at_least(5, 17), "{waits:?}");
}

#[test]
fn of_a_go_program_it_says_that_parked_goroutines_are_missing() {
    let sandbox = sandbox!(Paired);
    if sandbox.has_program("go") {
        let source = include_str!("../../../programs/grows_stack.go");
        std::fs::write(sandbox.path("main.go"), source).unwrap();
        sandbox.run("go build -o built main.go").succeeds();
        sandbox.run("recorder record --wall -- ./built").succeeds().says(&["block profile"]);
        let picture = sandbox.run("recorder export --format svg").succeeds().stdout;
        assert!(picture.contains("parked goroutines"));
    }
}
