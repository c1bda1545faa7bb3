//! Filters on names in running processes, on the whole host, in pid namespaces and in cgroups.

use recorder_tests::cgroup::Cgroup;
use recorder_tests::sandbox;

use super::play::{Case, PAGES, by_step, case, check, scenes, twins};

const STEPS: &str = "wait parse emit rest parse thread name=worker emit end load=bin/libalpha \
    exec=scenes_no_pie parse rest emit wait";

fn cases() -> [Case; 4] {
    [
        case("comm == worker", |s| s.comm == "worker"),
        case("dso == libalpha || dso == scenes", |s| s.dso != "scenes_no_pie"),
        case("sym == json_parse", |s| s.function == "json_parse"),
        case("stack == flush_log", |s| s.caller == "flush_log"),
    ]
}

#[test]
fn names_are_resolved_in_a_running_process() {
    let sandbox = sandbox!();
    let mut workload = sandbox.spawn(&format!("scenes {STEPS}"));
    let pid = workload.read_line();
    workload.wait_for_state('S');
    let recorder = sandbox.attach(&format!("{} -p {pid}", twins(&cases())));
    workload.send_line();
    while workload.read_line() != pid {}
    workload.wait_for_state('S');
    recorder.finish().succeeds();
    check(&sandbox, STEPS, &cases());
}

#[test]
fn names_are_resolved_on_the_whole_system() {
    let sandbox = sandbox!();
    for (filter, keeps) in cases() {
        let mut workload = sandbox.spawn(&format!("scenes {STEPS}"));
        let pid: u64 = workload.read_line().parse().unwrap();
        let recorder =
            sandbox.attach(&format!("-a -e page-faults -c 1 -d -m 8M --filter '{filter}'"));
        workload.finish().succeeds();
        recorder.finish().succeeds();
        let wanted = scenes(STEPS).into_iter().filter(keeps).map(|scene| (scene.step, PAGES));
        let kept = by_step(sandbox.recording().samples.iter().filter(|sample| sample.pid == pid));
        assert_eq!(kept, wanted.collect(), "{filter}");
    }
}

#[test]
fn names_are_resolved_on_either_side_of_a_pid_namespace() {
    let sandbox = sandbox!();
    let (unshare, flags) = ("unshare --pid --fork --mount-proc", twins(&cases()));
    for (before, after) in [(unshare, ""), ("", unshare)] {
        sandbox
            .run(&format!("{before} recorder record {flags} -- {after} scenes {STEPS}"))
            .succeeds();
        check(&sandbox, STEPS, &cases());
    }
}

#[test]
fn the_pid_of_a_contained_process_is_the_one_outside() {
    let sandbox = sandbox!();
    let cases = [case("pid == 1 || tid == 1", |_| false), case("pid > 1, sym ~ json_*", |_| true)];
    let steps = "parse rest emit";
    sandbox.record(&format!("{} -- unshare --pid --fork scenes {steps}", twins(&cases)));
    check(&sandbox, steps, &cases);
}

#[test]
fn a_subtree_includes_cgroups_that_are_created_later() {
    let sandbox = sandbox!();
    let Some(parent) = Cgroup::create("tree") else { return };
    // The path of `parent` is a prefix of this cgroup's path, but this cgroup is not below it.
    let Some(sibling) = Cgroup::create("tree2") else { return };
    let path = format!("\"/{}\"", parent.name);
    let cases = [
        case(&format!("cgroup under {path}"), |s| (3..=6).contains(&s.step)),
        case(&format!("cgroup == {path}"), |s| s.step == 3),
        case(&format!("!(cgroup under {path}) || sym == json_emit"), |s| ![3, 5].contains(&s.step)),
    ];
    let steps = "wait parse wait parse wait parse emit wait parse wait";
    let mut workload = sandbox.spawn(&format!("scenes {steps}"));
    let pid = workload.read_line().parse().unwrap();
    workload.wait_for_state('S');
    let recorder = sandbox.attach(&format!("{} --all-cgroups -p {pid}", twins(&cases)));
    let child = Cgroup::create("tree/later").unwrap();
    for cgroup in [None, Some(&parent), Some(&child), Some(&sibling)] {
        cgroup.inspect(|cgroup| cgroup.add(pid));
        workload.send_line();
        workload.read_line();
        workload.wait_for_state('S');
    }
    recorder.finish().succeeds();
    check(&sandbox, steps, &cases);
}
