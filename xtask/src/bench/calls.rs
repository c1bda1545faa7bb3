//! A server's throughput under `--calls`, compared with its throughput when nothing is recorded, and
//! the time that many probes take to come and go.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};

use super::Case;
use super::harness::{Bench, Tool};
use super::hosts::BackgroundCommand;
use super::servers::Server;
use super::table::{Quartiles, Row, Target};
use crate::shell::Run;

pub const CASES: &[Case] = &[
    Case { name: "calls/redis", measure: redis },
    Case { name: "calls/postgresql", measure: postgresql },
    Case { name: "calls/end-on-200", measure: end_on_many_processes },
];

/// `rate` extracts the requests per second from the output of the `load` command.
fn throughput(
    bench: &Bench,
    flags: &str,
    load: &str,
    rate: fn(&str) -> Option<&str>,
) -> Result<Row> {
    bench.compare("k/s", Target::None, |turn| {
        let mut recorder = bench.recorder();
        recorder.args(["record", "-q", "-o", "/dev/null", "--call-graph", "dwarf"]);
        recorder.args(flags.split(' ')).args(["--", "sh", "-c", "echo; cat"]);
        let _recorder = matches!(turn, Tool::Recorder)
            .then(|| BackgroundCommand::start(&mut recorder))
            .transpose()?;
        let output = Command::new("env").args(load.split(' ')).read()?;
        Ok(rate(&output).context("the load printed no rate")?.parse::<f64>()? / 1e3)
    })
}

fn redis(bench: &Bench) -> Result<Row> {
    let server = Server::redis(bench)?;
    let flags = format!("-p {} --calls call --slower-than 20ms", server.pid());
    let load = format!("{} -t get -n 150000", server.client);
    throughput(bench, &flags, &load, |table| table.lines().last()?.split('"').nth(3))
}

fn postgresql(bench: &Bench) -> Result<Row> {
    let server = Server::postgresql()?;
    let flags = format!(
        "--wall -p {} --descendants --calls query__start..query__done --slower-than 100ms",
        server.pid()
    );
    let load = format!("{} -n -S -c 2 -T 2", server.client);
    throughput(bench, &flags, &load, |output| output.split("tps = ").nth(1)?.split(' ').next())
}

/// How long a recording of nothing takes, if 200 processes each have probes of their own.
fn end_on_many_processes(bench: &Bench) -> Result<Row> {
    let script = "for _ in $(seq 200); do sleep 600 & all=\"$all $!\"; done; echo; cat; kill $all";
    let shell = BackgroundCommand::start(Command::new("sh").args(["-c", script]))?;
    let time = |_| {
        let mut recorder = bench.recorder();
        recorder.args(["record", "-q", "-o", "/dev/null", "--calls", "usleep", "--descendants"]);
        let start = Instant::now();
        recorder.args(["-p", &shell.pid().to_string(), "--", "true"]).run()?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    let recorder = Quartiles::of((0..bench.runs.min(5)).map(time).collect::<Result<_>>()?);
    Ok(Row { unit: "ms", target: Target::MaxValue(2000.0), recorder, perf: None })
}
