//! What a recording of the heap cannot know, it says.

use recorder_tests::process::Signal;

use super::*;

#[test]
fn a_lost_free_is_no_silent_leak() {
    const BLOCKS: u64 = 80_000;
    let sandbox = sandbox!();
    let flags = format!("{EXACT} --call-graph fp -m 4096");
    let mut recorder =
        sandbox.spawn(&format!("recorder record {flags} -- allocations flood {BLOCKS} wait"));
    recorder.read_line();
    recorder.send_line();
    recorder.read_line();
    recorder.signal(Signal::STOP);
    recorder.wait_for_state('T');
    work(&mut recorder);
    recorder.signal(Signal::CONT);
    let warning = ["frees were lost", "may show blocks as in use that were freed"];
    recorder.finish().succeeds().says(&warning);
    let stats = stats(&sandbox, "");
    let (lost, leaks) = (stats["heap"]["lost_frees"].as_u64(), stats["events"][1]["kept"].as_u64());
    assert!(leaks > Some(0) && leaks <= lost, "{stats}");
    assert!(sandbox.run("recorder report").succeeds().stdout.contains(warning[1]));
    for view in ["export -o heap.svg", "export --format pprof -o heap.pprof"] {
        sandbox.run(&format!("recorder {view}")).succeeds().says(&warning);
    }
    assert!(fs::read_to_string(sandbox.path("heap.svg")).unwrap().contains("some frees"));
}

#[test]
fn every_part_warns_of_frees_through_an_allocators_own_interface() {
    const SOURCE: &str = "#include <stdlib.h>\n#include <stdio.h>\n\
        __attribute__((weak)) void sdallocx(void *, size_t, int);\n\
        int main(void) { if (sdallocx) sdallocx(malloc(1 << 20), 1 << 20, 0); puts(\"\"); fflush(0); getchar(); }";
    let sandbox = sandbox!();
    let Some(jemalloc) = other_allocators().next().filter(|_| sandbox.has_program("cc")) else {
        return;
    };
    fs::write(sandbox.path("main.c"), SOURCE).unwrap();
    sandbox.run_script("sh -e", "cc -o built main.c; recorder sampler").succeeds();
    for (preloaded, warns) in [(&jemalloc[..], true), ("LD_PRELOAD=", false)] {
        let process = waiting(
            &sandbox,
            &format!("env {} ./built", preloaded.replace('=', "=./librecorder-sampler.so:")),
        );
        let flags = "--heap --switch-output=200ms --switch-max-files 1 --duration 700ms";
        let script = format!(
            "rm -f perf.data*; recorder record {flags} -p {}; mv perf.data.* perf.data",
            process.pid()
        );
        sandbox.run_script("sh -e", &script).succeeds();
        assert_eq!(stats(&sandbox, "")["warnings"].to_string().contains("sdallocx"), warns);
    }
}

#[test]
fn runtimes_with_heaps_of_their_own_are_sent_to_their_own_tools() {
    let sandbox = sandbox!(Paired);
    for (program, command, tool) in [
        ("go", "go version", "runtime/pprof"),
        ("java", "java -version", "JFR.start"),
        ("node", "node -e 0", "--heap-prof"),
        ("ruby3.1", "ruby3.1 -e 0", "ObjectSpace"),
    ] {
        if sandbox.has_program(program) {
            sandbox.run(&format!("recorder record --heap -- {command}")).succeeds().says(&[tool]);
            assert!(stats(&sandbox, "")["warnings"].to_string().contains(tool), "{program}");
        }
    }
}

#[test]
fn phps_pools_get_a_warning_whose_advice_works() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_program("php8.2") {
        return;
    }
    let script = "<?php function fill() { for ($i = 0; $i < 40; $i++) $all[] = str_repeat('x', 1 << 20); \
                  return $all; } $kept = fill(); usleep(300000);";
    let line = "recorder record --heap -- php8.2";
    sandbox.run_script(line, script).succeeds().says(&["USE_ZEND_ALLOC=0", "USE_TRACKED_ALLOC=1"]);
    let advised = format!("env USE_ZEND_ALLOC=0 USE_TRACKED_ALLOC=1 {line}");
    let outcome = sandbox.run_script(&advised, script).succeeds();
    assert!(!outcome.stderr.contains("pools"), "{outcome:?}");
    assert_estimates(under(&folded(&sandbox, "-e alloc"), "fill"), 40 * MIB, 512 << 10, "fill");
}

#[test]
fn memory_that_a_program_maps_shows_as_a_gap_to_the_resident_size() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_program("python3") {
        return;
    }
    let script = "import mmap, os, time\nm = mmap.mmap(-1, 200 << 20)\nm[::4096] = bytes(51200)\n\
                  time.sleep(0.2)\nos._exit(0)";
    // The second run's memory takes the place of the first's.
    let twice = "recorder record --heap -- sh -c '/usr/bin/python3 $0; /usr/bin/python3 $0'";
    sandbox.run_script(twice, script).succeeds().says(&["resident"]);
    let heap = &stats(&sandbox, "")["heap"];
    assert!(heap["bytes"].as_u64() < Some(20 * MIB), "{heap}");
    assert!(
        heap["resident_bytes"].as_u64().is_some_and(|it| it.abs_diff(210 * MIB) < 20 * MIB),
        "{heap}"
    );
}

#[test]
fn a_python_that_frees_all_as_it_ends_or_has_its_own_pools_gets_a_warning() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_program("python3") {
        return;
    }
    let script = "import time\ndef fill(): return [bytes(400) for _ in range(200000)]\n\
                  time.sleep(0.3)\nkept = fill()";
    let outcome = sandbox.run_script("recorder record --heap -- /usr/bin/python3", script);
    let said = outcome.succeeds().says(&["as it ended"]).stderr;
    let flag = said.split_once("`export` ").unwrap().1.lines().next().unwrap();
    assert_estimates(under(&folded(&sandbox, flag), "fill"), 84 * MIB, 512 << 10, flag);
    let report = sandbox.run(&format!("recorder report {flag}")).succeeds().stdout;
    assert!(!said.contains("pools") && !report.contains("as it ended"), "{said}{report}");
    for python in ["python3 -I", "env PYTHONMALLOC= /usr/bin/python3"] {
        let line = format!("recorder record --heap -- /usr/bin/{python}");
        sandbox.run_script(&line, script).succeeds().says(&["pools of its own"]);
    }
}

#[test]
fn a_stripped_static_program_is_refused() {
    let sandbox = sandbox!(Paired);
    if sandbox.has_program("cc") {
        build(&sandbox, "cc -static -s");
        let line = "recorder record --heap -- ./built all 1";
        sandbox.run(line).exits_with(1).says(&["malloc cannot be found", "keep its symbols"]);
    }
}

#[test]
fn flags_that_cannot_apply_are_refused() {
    let sandbox = sandbox!(Paired);
    for (flags, cause) in [
        ("--alloc-interval 1M", "add --allocs or --heap"),
        ("--heap -F 99", "use --alloc-interval"),
        ("--heap --aggregate", "cannot keep their blocks"),
        ("--heap -k realtime", "drop -k"),
        ("--allocs --all-kernel", "user space"),
        ("-e cpu-clock --filter 'size > 1'", "size"),
    ] {
        sandbox.run(&format!("recorder record {flags} -- true")).exits_with(1).says(&[cause]);
    }
    for interval in ["0", "2G", "lots"] {
        let line = format!("recorder record --heap --alloc-interval {interval} -- true");
        sandbox.run(&line).exits_with(2).says(&["--alloc-interval"]);
    }
    sandbox.record("--allocs -- allocations phases 1");
    sandbox.run("recorder report -e heap").exits_with(1).says(&["--heap"]);
}
