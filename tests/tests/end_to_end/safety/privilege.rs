//! What the workload inherits, and what root must not trust.

use std::fs;
use std::os::unix::fs::symlink;

use recorder_tests::faults::KEEP_WANTED;
use recorder_tests::sandbox;

use super::dated_files;

#[test]
fn the_workload_inherits_none_of_the_recorders_descriptors() {
    let sandbox = sandbox!();
    sandbox.run("mkfifo ctl ack").succeeds();
    let list = "ls /proc/self/fd 5< /dev/null";
    let expected = sandbox.run(list).succeeds().stdout;
    for flags in [
        "--filter 'sym == main' -e sched:sched_process_exit --control fifo:ctl,ack",
        "--overwrite --control fd:7,8 7<>ctl 8<>ack",
        "-z --switch-output",
    ] {
        let line = format!("recorder record -e page-faults {flags} -- {list}");
        assert_eq!(sandbox.run(&line).succeeds().stdout, expected, "{flags}");
    }
}

#[test]
fn the_workload_gets_no_capability_that_was_lent_to_the_recorder() {
    let sandbox = sandbox!();
    let user = sandbox.as_user(&["bpf", "perfmon", "sys_admin"]);
    let held = |prefix: &str| {
        let line = format!("{user} {prefix} grep -E '^Cap(Prm|Eff|Amb)' /proc/self/status");
        let sets = sandbox.run(&line).succeeds().stdout;
        assert_eq!(sets.lines().count(), 3);
        sets.lines().filter(|set| !set.ends_with("0000000000000000")).count()
    };
    assert_eq!(held(""), 3);
    assert_eq!(held(&format!("recorder record {KEEP_WANTED} --")), 0);
}

#[test]
fn nothing_is_written_through_a_symlink() {
    let sandbox = sandbox!();
    sandbox.record("-e page-faults -c 1 -- true");
    fs::write(sandbox.path("precious"), "precious").unwrap();
    symlink("precious", sandbox.path("link")).unwrap();
    symlink("absent", sandbox.path("dangling")).unwrap();
    for output in ["link", "dangling"] {
        for command in ["record true", "record --overwrite true", "repair", "filter pid!=0"] {
            let (verb, rest) = command.split_once(' ').unwrap_or((command, ""));
            let outcome = sandbox.run(&format!("recorder {verb} -o {output} {rest}"));
            outcome.exits_with(1).says(&["symbolic link"]);
        }
    }
    // Try a symlink in place of `perf.data.old`, and one that replaces `perf.data` while recording.
    symlink("precious", sandbox.path("perf.data.old")).unwrap();
    let swap = "sh -c 'while [ -L perf.data.old ] || ! rm perf.data; do :; done; \
                ln -s precious perf.data'";
    sandbox.run(&format!("recorder record -e page-faults --switch-output -- {swap}")).succeeds();
    assert!(dated_files(&sandbox).iter().all(|part| !sandbox.path(part).is_symlink()));
    assert_eq!(fs::read(sandbox.path("precious")).unwrap(), b"precious");
    assert!(!sandbox.path("absent").exists());
}

/// Commands that put a FIFO, or a link to an endless device, at the path that is appended to them.
const TRAPS: [&str; 2] = ["mkfifo", "ln -s /dev/zero"];

#[test]
fn a_fifo_or_a_device_in_place_of_a_binary_hangs_nothing() {
    let sandbox = sandbox!();
    for trap in TRAPS {
        sandbox.run("cp --remove-destination bin/faults victim").succeeds();
        sandbox.record(&format!("-N {KEEP_WANTED} -g -- ./victim 50 0"));
        let mut running = sandbox.spawn("./victim -g 50 0");
        running.read_line();
        // `victim (deleted)` is the path that /proc shows for the removed file.
        let script = format!("rm victim*; {trap} victim; {trap} \"victim (deleted)\"");
        sandbox.run(&format!("sh -c '{script}'")).succeeds();
        for command in ["report", "script", "filter -o filtered sym!=main"] {
            sandbox.run(&format!("recorder {command}")).succeeds();
        }
        assert!(sandbox.functions().iter().all(|(name, _)| name != "touch_wanted"));
        let flags = format!("-e page-faults --filter 'sym == main' -p {}", running.pid());
        sandbox.attach(&flags).finish().succeeds();
    }
}

#[test]
fn a_fifo_or_a_device_in_place_of_a_jit_map_hangs_nothing() {
    let sandbox = sandbox!();
    fs::create_dir_all(sandbox.path("root/tmp")).unwrap();
    let samples = sandbox.record("-e page-faults:u -c 1 -- generated_code").samples;
    let map = format!("root/tmp/perf-{}.map", samples[0].pid);
    let report = || sandbox.run("recorder report --symfs root --sort sym").succeeds().stdout;
    fs::write(sandbox.path(&map), "200000000000 1000 generated\n").unwrap();
    assert!(report().contains("generated"), "the map is not read at all");
    for trap in TRAPS {
        fs::remove_file(sandbox.path(&map)).unwrap();
        sandbox.run(&format!("{trap} {map}")).succeeds();
        assert!(!report().contains("generated"));
    }
}
