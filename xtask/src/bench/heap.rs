//! What `--heap` costs a workload that does little but allocate. No case runs perf.

use std::fs;
use std::process::Stdio;

use anyhow::Result;

use super::Case;
use super::harness::{Bench, Recording, Tool};
use super::table::{Row, Target};
use crate::shell::Run;

/// Allocates 50 million blocks of 16 to 516 bytes, and leaks one in fifty.
const BUSY: &str = "allocations busy 1000000";

pub const CASES: &[Case] = &[
    Case { name: "heap/recorded-to-alone", measure: recorded },
    Case { name: "heap/idle-to-alone", measure: idle },
    Case { name: "heap/heaptrack-to-alone", measure: heaptrack },
    Case { name: "heap/memory-long-to-short", measure: memory },
];

fn recording(workload: &str) -> Recording<'_> {
    Recording { flags: "--heap", filter: None, workload, samples: 2000..300_000 }
}

/// Compares the total CPU time that `measure` returns with that of the workload alone.
fn beside_alone(
    bench: &Bench,
    target: Target,
    workload: &str,
    measure: impl Fn() -> Result<f64>,
) -> Result<Row> {
    bench.compare("ms", target, |tool| match tool {
        Tool::Recorder => measure(),
        Tool::Perf => bench.cpu_alone(workload),
    })
}

fn recorded(bench: &Bench) -> Result<Row> {
    let cpu_ms = || Ok(bench.record_by_default(Tool::Recorder, &recording(BUSY))?.cpu_ms);
    beside_alone(bench, Target::MaxRatio(1.3), BUSY, cpu_ms)
}

fn idle(bench: &Bench) -> Result<Row> {
    bench.recorder().args(["-q", "sampler"]).current_dir(bench.scratch()).run()?;
    let command = format!("env LD_PRELOAD=./librecorder-sampler.so {BUSY}");
    beside_alone(bench, Target::MaxRatio(1.05), BUSY, || bench.cpu_alone(&command))
}

/// With a tenth of the work, since it is so much slower.
fn heaptrack(bench: &Bench) -> Result<Row> {
    const SHORT: &str = "allocations busy 100000";
    beside_alone(bench, Target::None, SHORT, || {
        let _ = fs::remove_file(bench.scratch().join("peer.zst"));
        let arguments = Vec::from_iter(["-o", "peer"].into_iter().chain(SHORT.split(' ')));
        Ok(bench.measure("heaptrack".as_ref(), &arguments, Stdio::null())?.cpu_ms)
    })
}

/// recorder's peak memory for five times as many samples, of which none stays in use.
fn memory(bench: &Bench) -> Result<Row> {
    bench.compare("MiB", Target::MaxRatio(1.1), |tool| {
        let workload = match tool {
            Tool::Recorder => "allocations churn 5000000",
            Tool::Perf => "allocations churn 1000000",
        };
        Ok(bench.record_by_default(Tool::Recorder, &recording(workload))?.peak_mib)
    })
}
