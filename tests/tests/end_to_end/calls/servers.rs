//! The docs' recipes for `--calls`, run on servers that Debian packages.

use recorder_tests::servers::{Postgres, Redis};

use super::*;

#[test]
fn a_rare_keys_among_the_fast_commands_of_redis() {
    let sandbox = sandbox!(Alone);
    let Some(redis) = Redis::start(&sandbox) else { return };
    sandbox
        .run(&redis.client("redis-benchmark", "-q -t set -n 400000 -r 400000 -P 100"))
        .succeeds();
    let _fast = sandbox.spawn(&redis.client("redis-benchmark", "-t get -l -c 4 --csv"));
    let _rare = sandbox
        .spawn(&format!("{} > /dev/null", redis.client("redis-cli", "-r -1 -i 0.5 keys '*'")));
    let flags = format!("-p {} --duration 2 --calls call --slower-than 20ms", redis.server.pid());
    sandbox.run(&format!("recorder flamegraph {flags}")).succeeds();
    // If recorder is kept from its CPU, a moment of the two seconds can stay undecided.
    let (undecided, stacks): (Vec<_>, Vec<_>) =
        folded(&sandbox, "").into_iter().partition(|it| it.0.contains("[undecided]"));
    let stats = stats(&sandbox);
    assert!(undecided.iter().map(|it| it.1).sum::<u64>() < 300_000_000, "{stats}");
    assert!(
        share_of(&stacks, ";keysCommand") > 0.9 && stats["calls"]["count"].as_u64() > Some(1000),
        "{stacks:?} {stats}"
    );
}

#[test]
fn a_rare_lock_wait_among_the_queries_of_postgresql() {
    let sandbox = sandbox!(Alone);
    let Some(postgres) = Postgres::start(&sandbox) else { return };
    let query = "SELECT abalance FROM pgbench_accounts WHERE aid = 1;";
    let holder = "BEGIN;\nLOCK pgbench_accounts;\n\\sleep 150 ms\nCOMMIT;\n\\sleep 400 ms";
    let _rare = sandbox.spawn(&postgres.run_script(holder, 1, 60));
    let target = format!("-p {} --descendants --duration 2", postgres.server.pid());
    for (protocol, calls) in [
        ("simple", "--calls query__start..query__done"),
        ("prepared", "--calls GetCachedPlan --calls query__execute__start..query__execute__done"),
    ] {
        // A backend that starts during the recording is undecided until it has its probes.
        let load = postgres.run_script(query, 2, 60);
        let mut fast = sandbox.spawn(&format!("{load} -M {protocol} -P 1 2>&1"));
        while !fast.read_line().starts_with("progress") {}
        sandbox
            .run(&format!("recorder flamegraph --wall {target} {calls} --slower-than 100ms"))
            .succeeds();
        let (stacks, calls) = (folded(&sandbox, ""), &stats(&sandbox)["calls"]);
        assert!(
            share_of(&stacks, ";LockRelationOid;") > 0.9 && calls["count"].as_u64() > Some(1000),
            "{protocol}: {stacks:?} {calls}"
        );
    }
}
