//! What a recording adds to a context switch between a recorded process and another.

use std::process::Stdio;

use anyhow::{Result, ensure};

use super::Case;
use super::harness::Bench;
use super::table::{Row, Target};

pub const CASES: &[Case] = &[
    Case { name: "switches/cpu", measure: |bench| added(bench, ["-e cpu-clock -g"; 2], 0.25) },
    Case {
        name: "switches/wall",
        measure: |bench| added(bench, ["--wall", "-e cpu-clock --off-cpu -g"], 0.5),
    },
];

/// `profiler` is the start of a command line that runs the other process.
fn switch_ns(bench: &Bench, profiler: &[&str]) -> Result<f64> {
    let arguments = [&["400"], profiler, &["two_processes", "answer"]].concat();
    let run = bench.measure(&bench.workload("two_processes"), &arguments, Stdio::piped())?;
    Ok(run.stdout.trim().parse()?)
}

/// `flags` are recorder's and perf's.
fn added(bench: &Bench, flags: [&str; 2], max_ratio: f64) -> Result<Row> {
    bench.compare("ns", Target::MaxRatio(max_ratio), |tool| {
        let program = bench.program(tool).to_string_lossy();
        let mut profiler = vec![&*program, "record", "-q", "-o", "perf.data"];
        profiler.extend(flags[tool as usize].split(' ').chain(["--"]));
        let added = switch_ns(bench, &profiler)? - switch_ns(bench, &[])?;
        ensure!(bench.samples_recorded()? > 1000, "too few samples");
        Ok(added)
    })
}
