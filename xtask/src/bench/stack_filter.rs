//! A `stack` filter on programs without frame pointers: how many of the filtered samples the kernel
//! leaves for userspace to drop.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Case;
use super::harness::{Bench, Tool};
use super::servers::Server;
use super::table::{Quartiles, Row, Target};

pub const CASES: &[Case] = &[
    Case { name: "stack/left-to-userspace", measure: synthetic },
    Case { name: "stack/left-at-start", measure: at_start },
    Case { name: "stack/left-of-redis", measure: redis },
    Case { name: "stack/left-of-postgresql", measure: postgresql },
];

const FAULTS: &str = "-e page-faults -c 1 -m 4096";
const FAULTING: &str = "rare_calls 1000000 1500";

fn arguments<'a>(flags: &'a str, filter: &'a str, workload: &'a str) -> Vec<&'a str> {
    let flags = ["record"].into_iter().chain(flags.split(' '));
    flags.chain(["--filter", filter, "--"]).chain(workload.split(' ')).collect()
}

/// Returns the given figures from the latest recording's ledger.
fn ledger<const N: usize>(bench: &Bench, keys: [&str; N]) -> Result<[f64; N]> {
    let stats: Value =
        serde_json::from_str(&bench.output(Tool::Recorder, "report --stats --json")?)?;
    let figures = keys.into_iter().map(|key| stats["events"][0][key].as_f64());
    figures
        .collect::<Option<Vec<_>>>()
        .and_then(|all| all.try_into().ok())
        .context("the ledger lacks a figure")
}

/// Measures the share of filtered samples that were dropped in userspace, not in the kernel.
fn left_to_userspace(
    bench: &Bench,
    flags: &str,
    function: &str,
    workload: &str,
    target: Target,
) -> Result<Row> {
    let filter = format!("stack == {function}");
    let run = |_| {
        bench.run(Tool::Recorder, &arguments(flags, &filter, workload), Stdio::null())?;
        let [kept, filtered, in_userspace] =
            ledger(bench, ["kept", "filtered", "filtered_in_userspace"])?;
        ensure!(
            kept > 0.0 && filtered > 1000.0,
            "{kept} samples were kept and {filtered} filtered"
        );
        Ok(100.0 * in_userspace / filtered)
    };
    let shares = (0..bench.runs.min(5)).map(run).collect::<Result<_>>()?;
    Ok(Row { unit: "%", target, recorder: Quartiles::of(shares), perf: None })
}

fn synthetic(bench: &Bench) -> Result<Row> {
    left_to_userspace(bench, FAULTS, "wanted", FAULTING, Target::MaxValue(10.0))
}

/// The first half second of a program whose heap keeps growing, with a function of libc.
fn at_start(bench: &Bench) -> Result<Row> {
    let flags = "-e cpu-clock --duration 0.5";
    left_to_userspace(bench, flags, "malloc", "perl -e $h{$i++}=[]while(1)", Target::MaxValue(5.0))
}

fn redis(bench: &Bench) -> Result<Row> {
    let server = Server::redis(bench)?;
    let load = format!("{} -t set,get,incr,lpush,sadd -n 400000 -r 100000 -P 16", server.client);
    left_to_userspace(
        bench,
        &format!("-e cpu-clock -p {}", server.pid()),
        "setCommand",
        &load,
        Target::None,
    )
}

fn postgresql(bench: &Bench) -> Result<Row> {
    let server = Server::postgresql()?;
    let load = format!("{} -T 3", server.client);
    left_to_userspace(
        bench,
        &format!("-e cpu-clock -p {}", server.pid()),
        "standard_planner",
        &load,
        Target::None,
    )
}
