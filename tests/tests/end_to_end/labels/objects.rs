//! `--label object` and `--label syscall`, on the workload `objects`.

use recorder_tests::host;

use super::*;

const WAITS: &str = "-e offcpu-time --label object --label syscall --label 'phase=str(phase)'";
const OF_WAITER: &str = "--filter 'comm == waiter && state == sleeping'";

#[test]
fn each_wait_has_its_file_its_peer_or_its_lock() {
    let sandbox = sandbox!(Paired);
    let printed =
        sandbox.run(&format!("recorder record {WAITS} {OF_WAITER} -- objects")).succeeds();
    let [pipe, peer, on_heap] = Vec::from_iter(printed.stdout.lines())[..] else {
        panic!("{printed:?}")
    };
    // A path starts at the root of the mount namespace, and a guest runs the tests in a chroot.
    let root = if host::is_emulated() { "/guest" } else { "" };
    let [first, second] =
        ["first", "second"].map(|name| format!("{root}{}", sandbox.path(name).display()));
    let objects = ["table_lock", on_heap, &first, &second, pipe, peer, "unix:door"];
    assert_eq!(samples(&sandbox, "object"), counts(objects, &[1, 2, 3, 4, 5, 6, 7]));
    assert_eq!(samples(&sandbox, "phase"), counts(["waiting"], &[28]));
    let poll = if cfg!(target_arch = "aarch64") { "ppoll" } else { "poll" };
    assert_eq!(samples(&sandbox, "syscall"), counts(["futex", poll, "read"], &[3, 4, 21]));
}

#[test]
fn a_wait_that_outlasts_the_recording_has_its_labels() {
    let sandbox = sandbox!(Paired);
    let mut process = sandbox.spawn("objects stuck");
    process.read_line();
    sandbox.attach(&format!("{WAITS} {OF_WAITER} -p {}", process.pid())).finish().succeeds();
    for (label, value) in [("object", "table_lock"), ("syscall", "futex"), ("phase", "waiting")] {
        assert!(samples(&sandbox, label).keys().eq([value]), "{:?}", samples(&sandbox, label));
    }
}
