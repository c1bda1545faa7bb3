//! With no stack flag, a `stack` filter keeps exactly the wanted samples, however the program was
//! built.

use std::fs;

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::{CALLERS_FAULTS, build_callers, faults_by_caller};

const FAULTS: usize = 100;
const COMMON_SCENES: [&str; 4] = ["leaf", "inlined", "deep", "roomy"];
const C_SCENES: [&str; 4] = ["sparse", "signal", "signal-stack", "callback"];

/// Checks that a `stack` filter keeps exactly the wanted faults of a scene. `names` are the symbols
/// that this build has for the functions `wanted` and `tucked_in`.
#[track_caller]
fn assert_exact(sandbox: &Sandbox, command: &str, scene: &str, names: [&str; 2]) {
    let (name, command) = (
        names[usize::from(scene == "inlined")],
        command.replace("{}", &format!("{scene} {FAULTS}")),
    );
    sandbox
        .run(&format!("recorder record {CALLERS_FAULTS} --filter 'stack == {name}' -- {command}"))
        .succeeds();
    let event = sandbox.stats().only_event();
    assert_eq!(faults_by_caller(sandbox), [FAULTS, 0], "{command}: {event:?}");
    assert_eq!((event.undecided, event.lost, &event.cut_stacks[..]), (0, 0, &[][..]), "{command}");
    event.assert_balanced();
}

fn assert_exact_when_built_by(sandbox: &Sandbox, compiler: &str, wanted: &str) {
    build_callers(sandbox, &format!("{compiler} -g"));
    for scene in COMMON_SCENES.into_iter().chain(C_SCENES) {
        for command in ["./built {}", "./built {} thread"] {
            assert_exact(sandbox, command, scene, [wanted, "tucked_in"]);
        }
    }
}

#[test]
fn c_with_and_without_frame_pointers() {
    let sandbox = sandbox!(Paired);
    for flag in ["-fno-omit-frame-pointer", "-fomit-frame-pointer"] {
        assert_exact_when_built_by(&sandbox, &format!("cc {flag}"), "wanted");
    }
}

#[test]
fn cpp_with_and_without_frame_pointers() {
    let sandbox = sandbox!(Paired);
    for flag in ["-fno-omit-frame-pointer", "-fomit-frame-pointer"]
        .into_iter()
        .filter(|_| sandbox.has_program("g++"))
    {
        assert_exact_when_built_by(&sandbox, &format!("g++ {flag}"), "ns::wanted");
    }
}

#[test]
fn musl_static_and_shared() {
    let sandbox = sandbox!(Paired);
    for flag in ["-static", ""].into_iter().filter(|_| sandbox.has_program("musl-gcc")) {
        assert_exact_when_built_by(&sandbox, &format!("musl-gcc {flag}"), "wanted");
    }
}

#[test]
fn go() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_program("go") {
        return;
    }
    fs::write(sandbox.path("callers.go"), include_str!("../../../programs/callers.go")).unwrap();
    sandbox.run("go build -o built callers.go").succeeds();
    for scene in COMMON_SCENES {
        assert_exact(&sandbox, "./built {}", scene, ["main.wanted", "main.tuckedIn"]);
    }

    // Go's runtime does much of a goroutine's work on the system stack.
    let events = "-e cpu-clock/name=all/ -e cpu-clock/name=some/ --filter 'stack == main.wanted'";
    sandbox
        .run(&format!("recorder record --call-graph dwarf {events} -- ./built runtime 200"))
        .succeeds();
    super::distributions::assert_whole_and_in_proportion(&sandbox, "main.wanted[go.shape.uint8]");
    let folded = sandbox.run("recorder export --format folded -e some").succeeds().stdout;
    assert!(folded.contains(";runtime.systemstack"), "{folded}");
}

#[test]
fn c_that_go_calls() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_program("go") {
        return;
    }
    fs::write(sandbox.path("calls_c.go"), include_str!("../../../programs/calls_c.go")).unwrap();
    sandbox.run("env CGO_ENABLED=1 CC=cc go build -o built calls_c.go").succeeds();
    let filter = "sym == leaf, stack == in_c, stack == main.inGo";
    sandbox.record(&format!("-e page-faults:u -c 1 --filter '{filter}' -- ./built"));
    let event = sandbox.stats().only_event();
    assert_eq!((event.kept, event.undecided, &event.cut_stacks[..]), (100, 0, &[][..]));
}

#[test]
fn rust_with_tokio() {
    let sandbox = sandbox!(Paired);
    for scene in
        COMMON_SCENES.into_iter().chain(["signal"]).filter(|_| sandbox.has_program("tokio-callers"))
    {
        assert_exact(
            &sandbox,
            "tokio-callers {}",
            scene,
            ["tokio_callers::wanted", "tokio_callers::tucked_in"],
        );
    }
}
