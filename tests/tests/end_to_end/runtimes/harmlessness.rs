//! `--runtimes` leaves none of Node's files behind, and shows nothing to other users.

use std::os::unix::fs::MetadataExt;

use recorder_tests::process::wait_until;
use recorder_tests::sandbox::AS_USER;
use recorder_tests::{host, sandbox};

use super::node::{Leftovers, has_node};
use super::*;

const BUSY_SCRIPT: &str = "function handler() { for (let turn = 0; turn < 1e6; turn++); }
    for (const end = Date.now() + 400; Date.now() < end;) handler();";

#[test]
fn nodes_files_are_removed_however_it_is_started() {
    let sandbox = sandbox!();
    if !has_node(&sandbox) {
        return;
    }
    write(&sandbox, "busy.js", BUSY_SCRIPT);
    let worker = "process.chdir('elsewhere'); new (require('worker_threads').Worker)('../busy.js')";
    write(&sandbox, "worker.js", worker);
    sandbox.open_to_all(&[]);
    let prepare = "cp -L $(command -v node) shop; mkdir -m 777 elsewhere private";
    sandbox.run(&format!("sh -c '{prepare}'")).succeeds();
    let leftovers = Leftovers::from_now_on(&sandbox);
    for command in [
        "./shop busy.js".into(),
        "env ./shop busy.js".into(),
        "unshare --pid --fork --mount-proc node busy.js".into(),
        "unshare --mount sh -c 'mount --bind private /tmp; exec node - < busy.js'".into(),
        format!("env -C elsewhere {AS_USER} ../shop ../busy.js"),
        "node worker.js".into(),
    ] {
        // With this option every version of Node starts a log.
        let recorder = "env NODE_OPTIONS=--perf-basic-prof recorder";
        sandbox.run(&format!("{recorder} record --runtimes -- {command}")).succeeds();
        assert_eq!(leftovers.files(), [""; 0], "{command}");
        assert_eq!(sandbox.run("find elsewhere private -type f").stdout, "", "{command}");
        let stacks = Stacks::of(&sandbox, "");
        assert!(stacks.under(&["handler "]) > 0.0 && stacks.under(&["JS:"]) == 0.0, "{command}");
    }
}

#[test]
fn node_is_not_started_where_its_map_would_abort_it() {
    let sandbox = sandbox!();
    if has_node(&sandbox) {
        let script = "mount -o ro -t tmpfs none /tmp; exec ./recorder record --runtimes -o /dev/null node -p 1";
        sandbox.run("cp -L bin/recorder .").succeeds();
        let outcome = sandbox.run(&format!("unshare --mount sh -c '{script}'")).exits_with(1);
        assert_eq!(outcome.says(&["Node would abort"]).stdout, "");
    }
}

#[test]
fn a_recent_node_keeps_its_log_off_standard_output_where_it_cannot_write() {
    let sandbox = sandbox!();
    let Some(node) = std::env::var_os("RECORDER_RECENT_NODE") else {
        return host::skip("needs Node 24: run `cargo xtask test`");
    };
    let record = |command: &str| {
        let script = "mkdir -p fixed; mount -o ro -t tmpfs none fixed; cd fixed; exec \"$@\"";
        let recorder = "recorder record --runtimes -o ../perf.data";
        let command = command.replace("NODE", node.to_str().unwrap());
        sandbox
            .run(&format!("unshare --mount sh -c '{script}' sh {recorder} -- {command}"))
            .succeeds()
    };
    assert_eq!(record("NODE -p 6*7").stdout, "42\n");
    // When another program starts Node, recorder cannot add arguments, so it tells the user which
    // to add.
    let said = record("env NODE -e 'setTimeout(() => {}, 300)'")
        .says(&["cannot write to its working"])
        .stderr;
    let arguments = said.split_once("give it ").unwrap().1.lines().next().unwrap();
    let outcome = record(&format!("env NODE {arguments} -p 6*7"));
    assert!(outcome.stdout == "42\n" && !outcome.stderr.contains("warning"), "{outcome:?}");
}

#[test]
fn the_files_that_the_user_asked_node_for_stay() {
    let sandbox = sandbox!();
    if has_node(&sandbox) {
        write(&sandbox, "busy.js", BUSY_SCRIPT);
        let leftovers = Leftovers::from_now_on(&sandbox);
        sandbox.record("--runtimes -- env node --prof --perf-basic-prof busy.js");
        let new = leftovers.files();
        assert!(matches!(&new[..], [map, log] if map.ends_with(".map") && log.ends_with(".log")));
        fs::remove_file(&new[0]).unwrap();
    }
}

#[test]
fn only_its_own_user_can_read_a_runtimes_map() {
    let sandbox = sandbox!();
    if !has_node(&sandbox) {
        return;
    }
    sandbox.open_to_all(&[]);
    // The script prints its pid, the mode that its JIT map has when it starts, and its umask.
    let script = "console.log(process.pid, (require('fs').statSync(`/tmp/perf-${process.pid}.map`)
        .mode & 0o777).toString(8), process.umask().toString(8)); process.stdin.resume();";
    write(&sandbox, "wait.js", script);
    let is_private = |pid: &str| {
        let map = fs::metadata(format!("/tmp/perf-{pid}.map"));
        map.is_ok_and(|map| map.len() > 0 && map.mode() & 0o777 == 0o600)
    };
    for prefix in ["", AS_USER] {
        let line =
            format!("sh -c 'umask 22; exec recorder record --runtimes -- {prefix} node wait.js'");
        let mut recorder = sandbox.spawn(&line);
        let said = recorder.read_line();
        let [pid, mode, umask] = Vec::from_iter(said.split(' '))[..] else { panic!("{said}") };
        assert!(umask == "22" && (mode == "600" || prefix == AS_USER), "{said}");
        wait_until("the map is private", || is_private(pid));
        // `AS_USER` cannot write to the working directory, and V8 must not print its log to stdout
        // instead.
        assert_eq!(recorder.finish().succeeds().stdout, "");
    }
}
