//! What `--heap` costs a workload that does little but allocate. The second column is the workload alone.

use std::fs;
use std::process::Stdio;

use anyhow::Result;

use super::Case;
use super::harness::{Bench, Recording, Tool};
use super::table::{Row, Target};

/// Allocates and fills 50 million blocks of 16 to 516 bytes, and leaks one in fifty.
const FILLING: &str = "allocations fills 1000000";
/// The same without touching them, which leaves little but the allocator's fast path.
const BARE: &str = "allocations busy 1000000";

pub const CASES: &[Case] = &[
    Case {
        name: "heap/recorded",
        measure: |bench| recorded(bench, FILLING, Target::MaxRatio(1.3)),
    },
    Case { name: "heap/idle", measure: |bench| idle(bench, FILLING, Target::MaxRatio(1.05)) },
    Case { name: "heap/bare-recorded", measure: |bench| recorded(bench, BARE, Target::None) },
    Case { name: "heap/bare-idle", measure: |bench| idle(bench, BARE, Target::None) },
    Case { name: "heap/heaptrack", measure: heaptrack },
    Case { name: "heap/memory", measure: memory },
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

fn recorded(bench: &Bench, workload: &str, target: Target) -> Result<Row> {
    let cpu_ms = || Ok(bench.record_by_default(Tool::Recorder, &recording(workload))?.cpu_ms);
    beside_alone(bench, target, workload, cpu_ms)
}

fn idle(bench: &Bench, workload: &str, target: Target) -> Result<Row> {
    bench.run(Tool::Recorder, &["sampler"], Stdio::null())?;
    let command = format!("env LD_PRELOAD=./librecorder-sampler.so {workload}");
    beside_alone(bench, target, workload, || bench.cpu_alone(&command))
}

/// With a tenth of the work, since it is so much slower.
fn heaptrack(bench: &Bench) -> Result<Row> {
    const SHORT: &str = "allocations fills 100000";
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
