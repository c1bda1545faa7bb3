//! The recipes of docs/filters.md, on a real server.

use std::net::TcpListener;

use recorder_tests::process::wait_until;
use recorder_tests::{host, sandbox};

use super::play::json_lines;

#[test]
fn a_thread_a_library_and_a_function_are_each_isolated() {
    let sandbox = sandbox!();
    if !sandbox.run("sh -c 'command -v redis-server'").status.success() {
        return host::skip("needs redis-server: run `cargo xtask test`");
    }
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut server =
        sandbox.spawn(&format!("redis-server --bind 127.0.0.1 --port {port} --save ''"));
    while !server.read_line().contains("Ready to accept connections") {}

    let recipes = [
        ("comm == bio_lazy_free", "comm", "bio_lazy_free"),
        ("dso ~ \"libjemalloc*\"", "dso", "/libjemalloc.so"),
        ("sym == dictFind", "symbol", "dictFind"),
    ];
    let events =
        recipes.map(|(filter, key, _)| format!("-e cpu-clock/name={key}/ --filter '{filter}'"));
    let recorder = sandbox.attach(&format!("{} -F 4000 -p {}", events.join(" "), server.pid()));
    let client = |program: &str, arguments: &str| {
        sandbox.run(&format!("{program} -h 127.0.0.1 -p {port} {arguments}")).succeeds().stdout
    };
    client("redis-benchmark", "-q -t set,get -n 200000 -r 1000000 -P 32");
    client("redis-cli", "flushall async");
    wait_until("the keys are freed", || {
        client("redis-cli", "info memory").contains("lazyfree_pending_objects:0")
    });
    recorder.finish().succeeds();

    let (samples, stats) = (json_lines(&sandbox, ""), sandbox.stats());
    for ((filter, key, name), event) in recipes.into_iter().zip(&stats.events) {
        assert!(event.kept > 0 && event.filtered > event.kept, "{event:?}");
        for sample in samples.iter().filter(|sample| sample["event"] == key) {
            assert!(sample[key].as_str().unwrap().contains(name), "{filter} kept {sample}");
        }
    }
}
