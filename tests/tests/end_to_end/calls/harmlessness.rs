//! What probes leave behind in a process.

use std::fs::File;
use std::os::unix::fs::FileExt;

use recorder_tests::process::wait_until;
use rustix::process::Signal;

use super::*;

/// How many bytes of a process's own code differ from its file.
pub fn patched_bytes(process: &Running) -> usize {
    let of_process = |name: &str| format!("/proc/{}/{name}", process.pid());
    let maps = fs::read_to_string(of_process("maps")).unwrap();
    let code = maps.lines().find(|line| line.contains(" r-xp ")).unwrap();
    let numbers =
        Vec::from_iter(code.split(['-', ' ']).filter_map(|it| u64::from_str_radix(it, 16).ok()));
    let read = |name, at| {
        let mut bytes = vec![0; (numbers[1] - numbers[0]) as usize];
        File::open(of_process(name)).unwrap().read_at(&mut bytes, at).map(|_| bytes).unwrap()
    };
    read("mem", numbers[0]).iter().zip(read("exe", numbers[2])).filter(|(a, b)| *a != b).count()
}

#[test]
fn only_the_target_is_patched_and_nothing_stays_after_a_kill() {
    let sandbox = sandbox!(Alone);
    let alone = sandbox.run("requests handle").succeeds().stdout;
    let [mut ours, other] = [(); 2].map(|()| waiting(&sandbox, "requests handle"));
    let recorder =
        sandbox.attach(&format!("-e sdt_shop:order__start --calls handle -p {}", ours.pid()));
    assert!(patched_bytes(&ours) >= 3);
    assert_eq!(patched_bytes(&other), 0);
    let listed = "unshare -m sh -c 'mkdir t && mount -t tracefs none t && cat t/uprobe_events'";
    assert!(!sandbox.run(listed).succeeds().stdout.contains("requests"));
    recorder.signal(Signal::KILL);
    wait_until("the probes are out", || patched_bytes(&ours) == 0);
    ours.send_line();
    assert_eq!(ours.read_line().trim(), alone.trim());
}

#[test]
fn probes_leave_a_file_that_is_overwritten() {
    let sandbox = sandbox!(Alone);
    sandbox.run("cp bin/requests server").succeeds();
    let first = waiting(&sandbox, "./server handle_by_jump");
    let recorder = sandbox.attach("-e cpu-clock -F 10 -a --calls handle_by_jump");
    assert!(patched_bytes(&first) > 0);
    first.finish().succeeds();
    sandbox.run("cp bin/waits server").succeeds();
    std::thread::sleep(std::time::Duration::from_secs(1));
    let mut second = sandbox.spawn("./server stuck");
    second.read_line();
    assert_eq!(patched_bytes(&second), 0);
    recorder.finish().succeeds();
}

#[test]
fn another_tools_breakpoints_are_not_read_as_code() {
    let sandbox = sandbox!(Alone);
    let listings = || {
        ["list --funcs bin/requests", "list ./bin/requests"]
            .map(|command| sandbox.run(&format!("recorder {command}")).succeeds().stdout)
    };
    let (expected, _running) = (listings(), waiting(&sandbox, "requests handle"));
    let other = sandbox.attach("-o other -a -e sdt_shop:order__start --calls handle");
    assert_eq!(listings(), expected);
    sandbox.record("-e sdt_shop:order__start -- requests handle_marked");
    assert_eq!(sandbox.stats().only_event().kept, CALLS);
    sandbox.record("--calls handle -- requests handle");
    assert_eq!(stats(&sandbox)["calls"]["endings"]["returned"], CALLS);
    other.finish().succeeds();
}

#[test]
fn a_high_cost_is_warned_of() {
    let sandbox = sandbox!(Alone);
    let line = "recorder record --calls step_00 -- stacks 100000";
    sandbox.run(line).succeeds().says(&["called less often", "% of a CPU", "a second"]);
    let quiet = sandbox.run("recorder record --calls main -- requests handle").succeeds();
    assert!(
        !quiet.stderr.contains("called less often") && quiet.stderr.contains("2 probe hits"),
        "{quiet:?}"
    );
}
