//! `--runtimes` leaves nothing behind, shows nothing to other users, and signals only processes
//! that expect it.

use std::os::unix::fs::MetadataExt;

use recorder_tests::process::{Running, Signal, wait_until};
use recorder_tests::sandbox::AS_USER;
use recorder_tests::{host, sandbox};

use super::compiled::{Leftovers, has_java, has_node};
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
    if !has_node(&sandbox) || !has_java(&sandbox) {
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
    let jvm = start_java(&sandbox, AS_USER, "");
    let recorder = sandbox.attach(&format!("--runtimes -p {}", jvm.pid()));
    wait_until("the map is private", || is_private(&jvm.pid().to_string()));
    recorder.finish().succeeds();
    stop_java(jvm);
}

fn start_java(sandbox: &Sandbox, prefix: &str, flags: &str) -> Running {
    let mut jvm = sandbox.spawn(&format!("{prefix} java {flags} Split 1000"));
    jvm.read_line();
    jvm
}

/// Stops a JVM with SIGTERM, so that it removes its own files. Checks that it printed no thread
/// dump.
#[track_caller]
fn stop_java(jvm: Running) {
    assert!(!jvm.has_exited());
    jvm.signal(Signal::TERM);
    let output = jvm.wait().stdout;
    assert!(!output.contains("thread dump"), "{output}");
}

/// Records a process with `--runtimes`. Returns recorder's stderr, and how many SIGQUITs it sent.
fn record_counting_signals(sandbox: &Sandbox, pid: u32) -> (String, u64) {
    let inner = format!("recorder record --runtimes -F 1000 -p {pid} --duration 1");
    let count = "-o signals.data -e signal:signal_generate -c 1 --filter 'sig == 3'";
    let said = sandbox.run(&format!("recorder record {count} -- {inner}")).succeeds().stderr;
    (said, crate::safety::stats_of(sandbox, "signals.data").only_event().kept)
}

#[test]
fn a_jvm_is_signalled_once_also_another_users_with_a_private_tmp() {
    let sandbox = sandbox!();
    if !has_java(&sandbox) {
        return;
    }
    sandbox.open_to_all(&[]);
    sandbox.run("mkdir -m 777 private").succeeds();
    let script = "cp Split*.class private; mount --bind private /tmp; cd /tmp; exec \"$@\"";
    let jvm = start_java(&sandbox, &format!("unshare --mount sh -c '{script}' sh {AS_USER}"), "");
    for expected in [1, 0] {
        let (said, signals) = record_counting_signals(&sandbox, jvm.pid());
        assert_eq!(signals, expected, "{said}");
        assert!(Stacks::of(&sandbox, "").under(&["Split."]) > 0.0, "{said}");
    }
    stop_java(jvm);
    assert_eq!(sandbox.run("find private -type f ! -name '*.class'").stdout, "");
}

#[test]
fn nothing_is_signalled_that_might_take_it_otherwise() {
    let sandbox = sandbox!();
    let workload = sandbox.spawn("spin 1000000");
    assert_eq!(record_counting_signals(&sandbox, workload.pid()).1, 0);
    drop(workload);
    if !has_java(&sandbox) {
        return;
    }
    write(&sandbox, "embeds_jvm.c", include_str!("../../../programs/embeds_jvm.c"));
    let build = r#"home=$(dirname $(dirname $(realpath $(command -v javac))))
        cc="cc -I$home/include -I$home/include/linux embeds_jvm.c"
        $cc -L$home/lib/server -ljvm -Wl,-rpath,$home/lib/server -o host
        $cc -DAGENT -shared -fPIC -o libagent.so"#;
    write(&sandbox, "build", build);
    sandbox.run("sh -e build").succeeds();
    let assert_spared = |pid, cause: &str| {
        let (said, signals) = record_counting_signals(&sandbox, pid);
        assert!(signals == 0 && said.matches(cause).count() == 1, "{signals}: {said}");
    };
    let mut host = sandbox.spawn("./host");
    host.read_line();
    assert_spared(host.pid(), "embeds a JVM");
    host.finish().succeeds();
    for (flags, cause) in [
        ("-XX:+DisableAttachMechanism", "forbids attaching"),
        ("-XX:+DisableAttachMechanism -XX:-UsePerfData", "forbids attaching"),
        ("-agentpath:$PWD/libagent.so", "libagent.so may have taken SIGQUIT over"),
    ] {
        let jvm = start_java(&sandbox, "", flags);
        assert_spared(jvm.pid(), cause);
        stop_java(jvm);
    }
    let jvm = start_java(&sandbox, "", "");
    jvm.signal(Signal::STOP);
    jvm.wait_for_state('T');
    assert_spared(jvm.pid(), "it is stopped");
    jvm.signal(Signal::CONT);
    stop_java(jvm);
}
