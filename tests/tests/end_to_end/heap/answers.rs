//! Known answers for commands, which get the sampler.

use recorder_tests::host;
use recorder_tests::pprof::Profile;

use super::*;

const INTERVAL: u64 = 16 << 10;

/// Compares the bytes that each function has left in use with heaptrack's exact figures. heaptrack does
/// not follow a fork.
#[track_caller]
fn assert_heaptrack_agrees(sandbox: &Sandbox, command: &str) {
    if !sandbox.has_program("heaptrack") {
        return;
    }
    let output = sandbox.run(&format!("heaptrack -o peer {command}")).succeeds().stdout;
    let print = "heaptrack_print --flamegraph-cost-type leaked -F leaked peer.*";
    sandbox.run(print).succeeds();
    let (theirs, ours) = (fs::read_to_string(sandbox.path("leaked")).unwrap(), folded(sandbox, ""));
    // heaptrack leaves the hash on a Rust function's name.
    let theirs = theirs.replace("::h", " (");
    for function in answers(&output).keys().filter(|name| !name.contains("child")) {
        assert_estimates(under(&ours, function), under(&theirs, function), INTERVAL, function);
    }
}

#[test]
fn every_block_is_accounted_for_at_the_smallest_interval() {
    let sandbox = sandbox!();
    check_command(&sandbox, 1, "allocations all 4").says(&["LD_PRELOAD="]);
}

#[test]
fn by_default_the_estimates_are_within_their_error() {
    let sandbox = sandbox!(Paired);
    let output = sandbox.run("recorder record --heap -- allocations all 100000").succeeds().stdout;
    assert_answers(&sandbox, &output, 512 << 10, "default");
    sandbox.run("recorder export --format pprof -o heap.pprof").succeeds();
    let profile = Profile::parse(&fs::read(sandbox.path("heap.pprof")).unwrap());
    // Its first value is `alloc_objects`. Small blocks are sampled rarely and count for many.
    assert!(profile.under(&["churns"]).abs_diff(5_000_000) < 750_000);
    assert_eq!(profile.under(&["keeps_a_large_one"]), 1);
}

#[test]
fn in_c_as_heaptrack_has_it() {
    let sandbox = sandbox!();
    check_command(&sandbox, INTERVAL, "allocations all 4000");
    assert_heaptrack_agrees(&sandbox, "allocations all 4000");
}

#[test]
fn in_cpp_in_front_of_each_allocator() {
    let sandbox = sandbox!();
    if !sandbox.has_program("g++") {
        return;
    }
    fs::write(sandbox.path("main.cpp"), include_str!("../../../programs/containers.cpp")).unwrap();
    sandbox.run("g++ -O2 -std=c++17 -pthread -o built main.cpp").succeeds();
    check_command(&sandbox, INTERVAL, "./built 4000");
    assert_heaptrack_agrees(&sandbox, "./built 4000");
    for allocator in other_allocators() {
        let throws = if allocator.contains("mimalloc") { "NEVER_THROWS=1" } else { "" };
        for command in ["./built 10", "allocations all 4"] {
            let line = format!("env {allocator} {throws} recorder record {EXACT} -- {command}");
            assert_answers(&sandbox, &sandbox.run(&line).succeeds().stdout, 1, &line);
        }
    }
}

#[test]
fn in_a_library_that_binds_to_its_own_dependencies_first() {
    check_command(&sandbox!(), 1, "deep_binding");
}

#[test]
fn in_rust() {
    let sandbox = sandbox!();
    let Ok(program) = std::env::var("RECORDER_RUST_ALLOCATIONS") else {
        return host::skip("needs the Rust workload: run `cargo xtask test`");
    };
    check_command(&sandbox, INTERVAL, &format!("{program} 4000"));
    assert_heaptrack_agrees(&sandbox, &format!("{program} 4000"));
}

#[test]
fn in_python_by_its_own_functions() {
    let sandbox = sandbox!();
    if !sandbox.has_program("python3") {
        return;
    }
    fs::write(sandbox.path("main.py"), include_str!("../../../programs/allocations.py")).unwrap();
    check_command(&sandbox, 8 * INTERVAL, "/usr/bin/python3 main.py 20000")
        .says(&["PYTHONMALLOC=malloc"]);
}

#[test]
fn with_musl_and_in_static_programs() {
    let sandbox = sandbox!();
    if !sandbox.has_program("musl-gcc") {
        return;
    }
    for compiler in ["musl-gcc", "musl-gcc -static", "cc -static"] {
        build(&sandbox, compiler);
        let line = format!("recorder record {EXACT} --call-graph dwarf -- ./built all 4");
        let output = sandbox.run(&line).succeeds().stdout;
        assert_answers(&sandbox, &output, 1, compiler);
    }
}

#[test]
fn the_kernel_filters_by_size_and_labels_follow_their_blocks() {
    let sandbox = sandbox!();
    let flags = format!("{EXACT} --filter 'size == 600 || size > 1M' --label 'p=str(phase)'");
    sandbox.record(&format!("{flags} -- allocations all 4"));
    let alloc = sandbox.stats().events.remove(0);
    assert_eq!((alloc.kept, alloc.filtered_in_userspace), (5, 0));
    alloc.assert_balanced();
    let heap = folded(&sandbox, "");
    assert_eq!([under(&heap, "alone"), under(&heap, "together")], [3 * MIB, 2400], "{heap}");
}

#[test]
fn with_calls_only_their_blocks_count_wherever_they_are_freed() {
    let sandbox = sandbox!();
    for (function, in_use) in [("grows", 1600), ("hands_over", 0)] {
        // If another test is running this program, the child is probed late, and its blocks are undecided.
        sandbox
            .record(&format!("{EXACT} --calls {function} --undecided drop -- allocations all 4"));
        let bytes = Vec::from_iter(sandbox.stats().events.iter().map(|it| it.kept_period));
        assert_eq!(bytes[..2], [if in_use > 0 { 4000 } else { 2000 }, in_use], "{function}");
    }
}
