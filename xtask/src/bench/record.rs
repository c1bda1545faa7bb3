//! The cost of `record`: starting up, memory, and slowing the workload.

use anyhow::{Context, Result};

use super::Case;
use super::harness::{Bench, Recording};
use super::table::{Row, Target};

pub const CASES: &[Case] = &[
    Case { name: "record/start-with-filter", measure: start_with_filter },
    Case { name: "record/memory", measure: memory },
    Case { name: "record/dropping-workload", measure: workload_time_while_dropping },
    Case { name: "record/dropping-total-cpu", measure: total_cpu_while_dropping },
];

const EVERY_FAULT: &str = "-e page-faults -c 1 -d";

const TRUE: Recording =
    Recording { flags: EVERY_FAULT, filter: None, workload: "true", samples: 1..1000 };

const NINE_IN_TEN_DROPPED: Recording = Recording {
    flags: EVERY_FAULT,
    filter: Some("addr < 0x300000000000"),
    workload: "faults -e 40000 360000",
    samples: 40_000..40_100,
};

fn start_with_filter(bench: &Bench) -> Result<Row> {
    let recording = Recording { filter: Some("addr >= 0x700000000000"), ..TRUE };
    bench.compare("ms", Target::MaxRatio(0.4), |tool| Ok(bench.record(tool, &recording)?.wall_ms))
}

fn memory(bench: &Bench) -> Result<Row> {
    bench.compare("MiB", Target::MaxRatio(0.6), |tool| Ok(bench.record(tool, &TRUE)?.peak_mib))
}

/// Uses the time that the workload itself measures, so that neither tool's start-up counts.
fn workload_time_while_dropping(bench: &Bench) -> Result<Row> {
    bench.compare("ms", Target::NoWorse, |tool| {
        let printed = bench.record(tool, &NINE_IN_TEN_DROPPED)?.stdout;
        printed.trim().parse().context("the workload did not print its time")
    })
}

fn total_cpu_while_dropping(bench: &Bench) -> Result<Row> {
    bench.compare("ms", Target::None, |tool| Ok(bench.record(tool, &NINE_IN_TEN_DROPPED)?.cpu_ms))
}
