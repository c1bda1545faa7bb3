//! The recipes of docs/filters.md, on a real server.

use recorder_tests::process::wait_until;
use recorder_tests::sandbox;
use recorder_tests::servers::Redis;

use super::play::json_lines;

#[test]
fn a_thread_a_library_and_a_function_are_each_isolated() {
    let sandbox = sandbox!();
    let Some(redis) = Redis::start(&sandbox) else { return };

    let recipes = [
        ("comm == bio_lazy_free", "comm", "bio_lazy_free"),
        ("dso ~ \"libjemalloc*\"", "dso", "/libjemalloc.so"),
        ("sym == dictFind", "symbol", "dictFind"),
    ];
    let events =
        recipes.map(|(filter, key, _)| format!("-e cpu-clock/name={key}/ --filter '{filter}'"));
    let recorder =
        sandbox.attach(&format!("{} -F 4000 -p {}", events.join(" "), redis.server.pid()));
    let client = |program: &str, arguments: &str| {
        sandbox.run(&redis.client(program, arguments)).succeeds().stdout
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
