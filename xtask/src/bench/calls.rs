//! What following a call costs, how many functions have cheap sites, and the time that probes take to
//! come and go.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::Case;
use super::harness::{Bench, Tool};
use super::hosts::BackgroundCommand;
use super::servers::postgresql_programs;
use super::table::{Quartiles, Row, Target};
use crate::shell::Run;

pub const CASES: &[Case] = &[
    Case { name: "calls/guarded", measure: guarded_beside_stepped },
    Case {
        name: "calls/unstepped-redis",
        measure: |bench| unstepped_share(bench, "/usr/bin/redis-server"),
    },
    Case {
        name: "calls/unstepped-postgresql",
        measure: |bench| {
            unstepped_share(bench, &format!("{}/postgres", postgresql_programs()?.display()))
        },
    },
    Case { name: "calls/stall", measure: stall },
    Case { name: "calls/end-on-200", measure: end_on_many_processes },
];

/// The time of a followed call of a function with the stack protector. The second column is for the
/// same function without it, whose return the kernel must step.
fn guarded_beside_stepped(bench: &Bench) -> Result<Row> {
    bench.compare("ns", Target::MaxRatio(1.0 / 3.0), |side| {
        let function = if matches!(side, Tool::Recorder) { "guarded" } else { "unguarded" };
        let arguments =
            ["record", "-q", "--calls", function, "--", "guarded_calls", "time", function];
        Ok(bench.run(Tool::Recorder, &arguments, Stdio::piped())?.stdout.trim().parse()?)
    })
}

/// The share of a binary's functions whose calls need no stepped site.
fn unstepped_share(bench: &Bench, binary: &str) -> Result<Row> {
    let listing = bench.run(Tool::Recorder, &["list", "--funcs", binary], Stdio::piped())?.stdout;
    let unstepped = listing.lines().filter(|line| line.ends_with(" 0 stepped]")).count();
    Ok(Row::single("%", Target::None, 100.0 * unstepped as f64 / listing.lines().count() as f64))
}

/// For how long a running process is stalled by a probe on its hottest function.
fn stall(bench: &Bench) -> Result<Row> {
    let stalled_ms = |_| {
        let mut target = Command::new(bench.workload("guarded_calls"));
        let target = target.args(["stall", "1500"]).stdout(Stdio::piped()).spawn()?;
        let mut recorder = bench.recorder();
        recorder.args(["record", "-o", "/dev/null", "--calls", "unguarded"]);
        let said = recorder.args(["-p", &target.id().to_string()]).output()?.stderr;
        let said = String::from_utf8_lossy(&said);
        ensure!(said.contains("they were removed"), "the probes stayed: {said}");
        let output = String::from_utf8(target.wait_with_output()?.stdout)?;
        output.trim().parse().context("the workload printed no time")
    };
    let recorder = Quartiles::of((0..bench.runs.min(7)).map(stalled_ms).collect::<Result<_>>()?);
    Ok(Row { unit: "ms", target: Target::MaxValue(300.0), recorder, perf: None })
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
