//! The waits of a real PostgreSQL server, compared with what perf records.

use recorder_tests::sandbox;
use recorder_tests::servers::Postgres;

use super::*;

/// The shares of a backend's waits that are for locks and for the WAL, in percent.
fn split(time: impl Fn(&str) -> u64) -> [f64; 2] {
    let [locks, wal] = [time("epoll") + time("futex"), time("fdatasync")].map(|ns| ns as f64);
    [locks, wal].map(|part| 100.0 * part / (locks + wal))
}

#[test]
fn the_split_between_locks_and_the_wal_is_that_of_perf() {
    let sandbox = sandbox!(Alone);
    let Some(postgres) = Postgres::start(&sandbox).filter(|_| sandbox.has_perf("perf-6.12")) else {
        return;
    };
    let _load = sandbox.spawn(&postgres.load_one_row(60));
    let backends =
        || sandbox.run("pgrep -d, -u nobody -f 'postgres: nobody postgres .local. [^a]'").stdout;
    recorder_tests::process::wait_until("the clients are in", || {
        backends().split(',').count() == 4
    });
    let target = format!("-p {}", backends().trim());
    // perf and recorder record the same two seconds.
    let inner =
        format!("perf-6.12 record -N -B -o theirs --off-cpu -e dummy -g {target} -- sleep 2");
    let mut perf = sandbox.spawn(&inner);
    sandbox.run(&format!("recorder flamegraph --off-cpu {target} --duration 2")).succeeds();
    perf.send_line();
    perf.wait().succeeds();
    let stacks = Folded::of(&sandbox, "-e offcpu-time");
    let script = sandbox.perf("perf-6.12", "script -i theirs -G -F event,period,ip,sym");
    let theirs = split(|function| {
        let lines = script.lines().filter(|line| line.contains(function));
        lines.map(|line| line.split_whitespace().next().unwrap().parse::<u64>().unwrap()).sum()
    });
    let ours = split(|function| stacks.time(&[function]));
    assert!((ours[0] - theirs[0]).abs() < 3.0, "{ours:?} beside {theirs:?}");
    let by_callers = [stacks.time(&[";LockAcquire"]), stacks.time(&[";XLogFlush;"])];
    assert!(by_callers[0] > by_callers[1] && by_callers[1] > 0, "{}", stacks.0);
}

#[test]
fn the_wait_of_three_transactions_is_put_down_to_the_one_that_blocks_them() {
    let sandbox = sandbox!(Alone);
    let Some(postgres) = Postgres::start(&sandbox) else { return };
    let update = "UPDATE pgbench_branches SET bbalance = bbalance + 1 WHERE bid = 1;";
    let blocking = format!("BEGIN;\n{update}\n\\sleep 2 s\nCOMMIT;\n\\sleep 60 s");
    let _blocker = sandbox.spawn(&postgres.run_script(&blocking, 1, 60));
    let mut backend = String::new();
    recorder_tests::process::wait_until("it holds the lock", || {
        backend = sandbox.run("pgrep -u nobody -f 'postgres: .* idle in transactio[n]'").stdout;
        !backend.is_empty()
    });
    let _others = sandbox.spawn(&postgres.run_script(&format!("{update}\n\\sleep 60 s"), 3, 60));
    let target = format!("-p {} --descendants --duration 2.2", postgres.server.pid());
    let flags = "--wakers --filter 'stack == LockAcquireExtended, state == sleeping'";
    sandbox.run(&format!("recorder record {WAITS} {flags} {target}")).succeeds();
    let waited = Folded::of(&sandbox, "").time(&[]);
    let report = sandbox.run("recorder report --json --sort pid --no-children -g none").succeeds();
    let report: Value = serde_json::from_str(&report.stdout).unwrap();
    let wakers = report["events"][1]["rows"].as_array().unwrap();
    let of_blocker = wakers.iter().filter(|row| row["pid"].as_u64() == backend.trim().parse().ok());
    let blamed: u64 = of_blocker.map(|row| number(row, "period")).sum();
    // A timer wakes each of the three after a second, to look for deadlocks.
    assert!(waited > 1500 * MILLISECOND && blamed > waited / 10 * 9, "{backend} {report}");
}
