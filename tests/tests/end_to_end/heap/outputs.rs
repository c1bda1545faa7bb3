//! The heap in each way to keep a recording, and in `serve` and `top`.

use recorder_tests::agent::Agent;
use recorder_tests::process::{Signal, wait_until};

use super::views::{FLAGS, FUNCTIONS, mebibytes};
use super::*;

#[test]
fn it_lasts_through_compression_pipes_flight_recording_and_archives() {
    let sandbox = sandbox!(Paired);
    let (record, command) = (format!("recorder record {FLAGS}"), "-- allocations phases 1");
    for script in [
        format!("{record} -z {command}"),
        format!("{record} -e cpu-clock -g {command}"),
        format!("{record} -o - -- sh -c 'exec allocations phases 1 > /dev/null' > perf.data"),
        format!("{record} --overwrite {command}"),
        format!("{record} -o first.data {command}; recorder archive -i first.data -o perf.data"),
    ] {
        sandbox.run_script("sh -e", &format!("rm -f perf.data; {script}")).succeeds();
        assert_eq!(mebibytes(&folded(&sandbox, "-e heap")), [4, 0, 2], "{script}");
    }
    let script = format!(
        "{record} -o - -- sh -c 'exec allocations phases 1 > /dev/null' | recorder export -i - --format folded"
    );
    assert_eq!(mebibytes(&sandbox.run_script("sh -e", &script).succeeds().stdout), [4, 0, 2]);
}

#[test]
fn each_part_has_the_whole_heap_of_its_end() {
    let sandbox = sandbox!();
    let line =
        format!("recorder record {FLAGS} --switch-output=signal -o part -- allocations phases 1");
    let mut recorder = waiting(&sandbox, &line);
    let parts = || {
        let names = fs::read_dir(sandbox.path(""))
            .unwrap()
            .flatten()
            .map(|it| it.file_name().into_string().unwrap());
        let mut parts = Vec::from_iter(names.filter(|name| name.starts_with("part.2")));
        parts.sort();
        parts
    };
    work(&mut recorder);
    recorder.signal(Signal::USR2);
    wait_until("a part is written", || !parts().is_empty());
    recorder.finish().succeeds();
    assert_eq!(parts().len(), 2);
    for (part, earlier) in parts().iter().zip([0, 6 * MIB]) {
        assert_eq!(mebibytes(&folded(&sandbox, &format!("-i {part}"))), [4, 0, 2], "{part}");
        assert_eq!(stats(&sandbox, &format!("-i {part}"))["heap"]["earlier_bytes"], earlier);
    }
}

#[test]
fn a_recorder_that_is_killed_leaves_the_heap_so_far() {
    let sandbox = sandbox!();
    let mut recorder =
        waiting(&sandbox, &format!("recorder record {FLAGS} -- allocations phases 1"));
    work(&mut recorder);
    let heap = || mebibytes(&sandbox.run("recorder export -f --format folded").stdout);
    wait_until("the file has the leak", || heap()[2] == 2);
    recorder.signal(Signal::KILL);
    recorder.finish();
    assert_eq!(heap(), [4, 0, 2]);
}

#[test]
fn the_blocks_of_a_process_that_has_ended_are_no_leak() {
    let sandbox = sandbox!(Paired);
    let script = "allocations phases 3; sleep 1.5; allocations phases 1";
    sandbox.record(&format!("{FLAGS} -- sh -c '{script}'"));
    assert_eq!(mebibytes(&folded(&sandbox, "")), [4, 0, 2]);
    assert_eq!(stats(&sandbox, "")["heap"]["released_bytes"], 18 * MIB);
}

#[test]
fn nor_do_processes_add_up_that_never_ran_together() {
    let sandbox = sandbox!(Paired);
    sandbox.record(
        "--heap --filter 'size == 3M' -- sh -c 'for i in 1 2 3 4; do allocations all 1; done'",
    );
    assert_eq!(under(&folded(&sandbox, ""), "keeps_a_large_one"), 3 * MIB);
}

#[test]
fn serve_answers_for_the_heap_and_for_allocations() {
    let sandbox = sandbox!();
    sandbox.run("recorder sampler").succeeds();
    let mut process =
        waiting(&sandbox, "env LD_PRELOAD=./librecorder-sampler.so allocations phases 1");
    let agent = Agent::start(&sandbox, &format!("{FLAGS} -p {}", process.pid()));
    work(&mut process);
    let blocks = |path: &str, kind: usize| {
        let profile = agent.client.get(path).profile().with_value(kind);
        FUNCTIONS.map(|function| profile.under(&[function]))
    };
    for path in ["/debug/pprof/heap", "/debug/pprof/allocs"] {
        assert_eq!([blocks(path, 0), blocks(path, 2)], [[4, 10, 2], [4, 0, 2]], "{path}");
    }
    assert_eq!(blocks("/debug/pprof/heap?seconds=1", 2), [0; 3]);
    assert!(agent.client.metric("recorder_lost_frees_total") < 1.0);
    agent.client.get("/flamegraph").has_status(200);
    agent.client.get("/debug/pprof/profile").refuses(400, "only allocations");
    agent.stop();
}

#[test]
fn top_shows_what_is_in_use_now() {
    let sandbox = sandbox!();
    let mut process = waiting(&sandbox, "allocations phases 1");
    let mut top =
        sandbox.spawn(&format!("recorder top --stdio -d 0.2 {FLAGS} -p {}", process.pid()));
    top.read_line();
    work(&mut process);
    let mut rows = std::iter::repeat_with(|| top.read_line()).take(2000);
    assert!(rows.any(|it| it.ends_with("leaks") && it.contains("33.33%")));
}
