//! `recorder stacks`

use std::fs;

use recorder_tests::process::{Signal, wait_until};
use recorder_tests::sandbox;
use serde_json::Value;

/// Its threads: three that wait for a lock, one that reads a pipe, and the main one in zlib, where it does
/// not need the interpreter's lock.
const PROGRAM: &str = "
import os, threading, time, zlib
lock = threading.Lock()
lock.acquire()
def locked(): lock.acquire()
def reading(): os.read(os.pipe()[0], 1)
def busy():
    data = os.urandom(20 << 20)
    print(flush=True)
    while True: zlib.compress(data)
for target in [locked, locked, locked, reading]: threading.Thread(target=target).start()
time.sleep(0.3)
busy()
";

/// For each group, its threads' number, its state, its call, its innermost Python function and its object.
fn summary(json: &str) -> Vec<String> {
    let groups: Value = serde_json::from_str(json).unwrap();
    let describe = |group: &Value| {
        let mut frames = group["stack"].as_array().unwrap().iter();
        let python =
            frames.find(|frame| frame["dso"] == "[python]").unwrap_or_else(|| panic!("{group}"));
        let threads = group["threads"].as_array().unwrap();
        let object = threads[0]["object"].as_str().unwrap_or("").split(['[', 'x']).next().unwrap();
        let text = |value: &Value| value.as_str().unwrap_or("-").replace("preempted", "running");
        assert_eq!(group["cut"], false, "{group}");
        format!("{} {} {} {object}", threads.len(), text(&group["state"]), text(&python["srcline"]))
    };
    groups["groups"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn each_thread_has_its_state_its_object_and_its_functions_and_none_is_woken() {
    let sandbox = sandbox!(Paired);
    fs::write(sandbox.path("threads.py"), PROGRAM).unwrap();
    let mut target = sandbox.spawn("/usr/bin/python3 threads.py");
    target.read_line();
    wait_until("the threads wait", || {
        target.thread_status("State").iter().filter(|it| it.contains("sleeping")).count() == 4
    });
    let switches = || target.thread_status("voluntary_ctxt_switches")[1..].to_vec();
    let before = switches();
    let stacks = |flags: &str| {
        sandbox.run(&format!("recorder stacks -p {} {flags}", target.pid())).succeeds().stdout
    };
    let expected =
        ["1 running threads.py:10 ", "1 sleeping threads.py:6 pipe:", "3 sleeping threads.py:5 0"];
    assert_eq!(summary(&stacks("--json")), expected);
    assert_eq!(switches(), before);

    let text = stacks("--root locked");
    assert!(text.starts_with("3 threads, sleeping in futex\n") && !text.contains("[k]"), "{text}");
    assert!(
        text.trim_end().ends_with("threads.py)  threads.py:5") && !text.contains("reading"),
        "{text}"
    );
    assert!(stacks("--kernel").contains("[k] "));

    target.signal(Signal::STOP);
    target.wait_for_state('T');
    assert!(summary(&stacks("--json")).iter().all(|it| it.contains(" stopped threads.py:")));
}

#[test]
fn descendants_are_told_apart_and_a_missing_target_is_refused() {
    let sandbox = sandbox!();
    let mut target = sandbox.spawn("sh -c 'sleep 600 & sleep 600 & sleep 1; echo; wait'");
    target.read_line();
    let text = sandbox
        .run(&format!("recorder stacks -p {} --descendants", target.pid()))
        .succeeds()
        .stdout;
    assert!(text.contains(&format!("  {0}/{0} sh\n", target.pid())), "{text}");
    assert!(text.contains("2 threads, sleeping in clock_nanosleep\n"), "{text}");
    sandbox.run("recorder stacks").exits_with(2);
    sandbox.run("recorder stacks -p 4194000").exits_with(1).says(&["4194000"]);
}

#[test]
fn an_idle_target_gets_this_advice_and_a_busy_one_a_higher_rate() {
    let sandbox = sandbox!();
    let mut idle = sandbox.spawn("sh -c 'echo; read _'");
    idle.read_line();
    idle.wait_for_state('S');
    let said =
        sandbox.run(&format!("recorder flamegraph -p {} --duration 0.3", idle.pid())).exits_with(1);
    let said = said.says(&["was idle", "recorder stacks -p", "--wall"]).stderr;
    assert!(!said.contains("-F"), "{said}");
    sandbox
        .run("recorder flamegraph -e cpu-clock -F 1 --events-on tasks -- spin 100")
        .exits_with(1)
        .says(&["a higher -F"]);
}
