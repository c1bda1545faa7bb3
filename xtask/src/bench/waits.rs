//! The overhead of recording waits, on a context switch and on a server's throughput.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::Case;
use super::harness::{Bench, Recording, Tool};
use super::hosts::BackgroundCommand;
use super::servers::Server;
use super::table::{Quartiles, Row, Target};
use crate::shell::Run;

pub const CASES: &[Case] = &[
    Case {
        name: "waits/dropped",
        measure: |bench| added(bench, Some("wait >= 1ms"), Target::MaxRatio(1.0 / 3.0)),
    },
    Case { name: "waits/kept", measure: |bench| added(bench, None, Target::None) },
    Case { name: "waits/sampled-error", measure: sampled_error },
    Case { name: "waits/bystander", measure: bystander },
    Case { name: "waits/pgbench", measure: throughput },
];

const ROUNDS: &str = "1000";

fn switch_ns(bench: &Bench) -> Result<f64> {
    Ok(Command::new(bench.workload("ping_pong")).arg(ROUNDS).read()?.parse()?)
}

/// The flags that record only waits. Without `-e dummy`, perf would sample the CPU too.
fn flags(tool: Tool) -> &'static str {
    match tool {
        Tool::Recorder => "-e offcpu-time -g",
        Tool::Perf => "--off-cpu -e dummy -g",
    }
}

/// Measures the time added to a context switch, relative to an unrecorded run just before. `filter`
/// applies only to recorder, since perf cannot filter waits.
fn added(bench: &Bench, filter: Option<&str>, target: Target) -> Result<Row> {
    bench.compare("ns", target, |tool| {
        let recording = Recording {
            flags: flags(tool),
            filter: filter.filter(|_| matches!(tool, Tool::Recorder)),
            workload: &format!("ping_pong {ROUNDS}"),
            samples: 0..u64::MAX,
        };
        let alone = switch_ns(bench)?;
        Ok(bench.record(tool, &recording)?.stdout.trim().parse::<f64>()? - alone)
    })
}

/// The largest error in the time of any function of `known_waits` when its waits are sampled, beside
/// a recording of every wait of the same run.
fn sampled_error(bench: &Bench) -> Result<Row> {
    let error = |_| {
        let recorder = bench.program(Tool::Recorder).to_string_lossy();
        let exact = ["record", "-e", "offcpu-time", "-o", "exact", "--", &recorder];
        let both = [&exact[..], &["record", "--off-cpu", "--", "known_waits"]].concat();
        let functions = bench.run(Tool::Recorder, &both, Stdio::piped())?.stdout;
        let stats = bench.output(Tool::Recorder, "report --stats")?;
        ensure!(stats.contains("SAMPLED_OUT"), "no wait was sampled out");
        let folded = |file| {
            let export = ["export", "--format", "folded", "--event", "offcpu-time", "-i", file];
            bench.run(Tool::Recorder, &export, Stdio::piped()).map(|run| run.stdout)
        };
        let profiles = [folded("perf.data")?, folded("exact")?];
        let error_of = |function: &str| {
            let [sampled, exact] = profiles.each_ref().map(|profile| {
                let stacks = profile.lines().filter(|it| it.contains(&format!(";{function};")));
                stacks.filter_map(|it| it.rsplit(' ').next()?.parse::<f64>().ok()).sum::<f64>()
            });
            100.0 * (sampled - exact).abs() / exact.max(1.0)
        };
        functions.lines().map(error_of).reduce(f64::max).context("the workload printed nothing")
    };
    let recorder = Quartiles::of((0..bench.runs.min(7)).map(error).collect::<Result<_>>()?);
    Ok(Row { unit: "%", target: Target::MaxValue(3.0), recorder, perf: None })
}

/// Measures the time added to a process's context switches while another process is recorded.
fn bystander(bench: &Bench) -> Result<Row> {
    let added = |_| {
        let (alone, mut recorder) = (switch_ns(bench)?, bench.recorder());
        recorder.args(["record", "-q", "-o", "/dev/null", "-e", "offcpu-time"]);
        let _recorder = BackgroundCommand::start(recorder.args(["--", "sh", "-c", "echo; cat"]))?;
        Ok(switch_ns(bench)? - alone)
    };
    let figures = (0..bench.runs).map(added).collect::<Result<_>>()?;
    Ok(Row {
        unit: "ns",
        target: Target::MaxValue(100.0),
        recorder: Quartiles::of(figures),
        perf: None,
    })
}

/// Measures pgbench's throughput as eight clients update one row and the whole host is recorded.
fn throughput(bench: &Bench) -> Result<Row> {
    let (server, script) = (Server::postgresql()?, tempfile::NamedTempFile::new()?);
    fs::write(&script, "UPDATE pgbench_branches SET bbalance = bbalance + 1 WHERE bid = 1;")?;
    Command::new("chmod").arg("a+r").arg(script.path()).run()?;
    bench.compare("k/s", Target::None, |tool| {
        let recording = Recording {
            flags: &format!("{} -a", flags(tool)),
            filter: matches!(tool, Tool::Recorder).then_some("wait >= 1ms"),
            workload: &format!("{} -n -c 8 -T 2 -f {}", server.client, script.path().display()),
            samples: 1..u64::MAX,
        };
        let output = bench.record(tool, &recording)?.stdout;
        let rate = output.split("tps = ").nth(1).and_then(|rest| rest.split(' ').next());
        Ok(rate.context("pgbench printed no rate")?.parse::<f64>()? / 1e3)
    })
}
