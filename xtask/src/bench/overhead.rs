//! The cost per sample of filtering before the stack walk, of draining, and of `--aggregate`.

use std::fs;

use anyhow::{Result, ensure};

use super::Case;
use super::harness::{Bench, Recording, Tool};
use super::table::{Row, Target};

pub const CASES: &[Case] = &[
    Case { name: "overhead/dropped-stacks", measure: dropped_stacks },
    Case { name: "overhead/dropped-ticks", measure: dropped_ticks },
    Case { name: "overhead/drain-cpu", measure: drain_cpu },
    Case { name: "overhead/drain-lost", measure: drain_lost },
    Case { name: "overhead/aggregate-cpu", measure: aggregate_cpu },
    Case { name: "overhead/aggregate-size", measure: aggregate_size },
];

const EVERY_FAULT: &str = "-e page-faults -c 1 -m 128";
const FLOOD: u64 = 2_000_000;

/// The number of faults in a short run. A fault costs many times more than sampling it, and that
/// cost drifts. So runs are short, and each is compared with an unrecorded run just before it.
const SHORT: u64 = 200_000;

fn per_sample(milliseconds: f64) -> f64 {
    milliseconds * 1e6 / SHORT as f64
}

fn dropped_stacks(bench: &Bench) -> Result<Row> {
    let recording = Recording {
        flags: &format!("{EVERY_FAULT} -d -g"),
        filter: Some("addr < 0x200000019000"),
        workload: &format!("frequent_faults {SHORT}"),
        samples: SHORT / 10..SHORT / 10 + 200,
    };
    bench.compare("ns", Target::MaxRatio(0.5), |tool| {
        let alone = bench.cpu_alone(recording.workload)?;
        Ok(per_sample(bench.record(tool, &recording)?.children_cpu_ms - alone))
    })
}

/// Measures how long a dropped sample interrupts the thread. The event is cpu-clock, the default on
/// hosts without hardware counters.
fn dropped_ticks(bench: &Bench) -> Result<Row> {
    let recording = Recording {
        flags: "-e cpu-clock -c 50000 -g",
        filter: Some("tid == 1"),
        workload: "interruptions",
        samples: 0..1,
    };
    bench.compare("ns", Target::NoWorse, |tool| {
        Ok(bench.record(tool, &recording)?.stdout.trim().parse()?)
    })
}

fn flood(bench: &Bench, tool: Tool) -> Result<f64> {
    let workload = &format!("frequent_faults {FLOOD}");
    let recording = Recording { flags: EVERY_FAULT, filter: None, workload, samples: 1..2 * FLOOD };
    Ok(bench.record(tool, &recording)?.own_cpu_ms)
}

fn drain_cpu(bench: &Bench) -> Result<Row> {
    bench.compare("ms", Target::MaxRatio(0.6), |tool| flood(bench, tool))
}

fn drain_lost(bench: &Bench) -> Result<Row> {
    bench.compare("lost", Target::NoWorse, |tool| {
        flood(bench, tool)?;
        Ok(FLOOD.saturating_sub(bench.samples_recorded()?) as f64)
    })
}

fn aggregate_cpu(bench: &Bench) -> Result<Row> {
    let workload = &format!("frequent_faults {SHORT}");
    bench.compare("ns", Target::MaxRatio(0.6), |tool| {
        let flags = match tool {
            Tool::Recorder => &format!("{EVERY_FAULT} --aggregate"),
            Tool::Perf => EVERY_FAULT,
        };
        let alone = bench.cpu_alone(workload)?;
        let run = bench
            .record(tool, &Recording { flags, filter: None, workload, samples: 1..2 * SHORT })?;
        Ok(per_sample(run.cpu_ms - alone))
    })
}

fn aggregate_size(bench: &Bench) -> Result<Row> {
    let flags = &format!("{EVERY_FAULT} --aggregate");
    let recording =
        Recording { flags, filter: None, workload: "faults 300000 700000", samples: 2..1000 };
    bench.record(Tool::Recorder, &recording)?;
    let script = bench.output(Tool::Perf, "script -F period,ip,sym")?;
    let weight = |function: &str| -> u64 {
        let lines = script.lines().filter(|line| line.ends_with(function));
        lines.filter_map(|line| line.split_whitespace().next()?.parse::<u64>().ok()).sum()
    };
    let weights = (weight(" touch_wanted"), weight(" touch_other"));
    ensure!(weights == (300_000, 700_000), "perf sees the weights {weights:?}");
    let bytes = fs::metadata(bench.scratch().join("perf.data"))?.len();
    Ok(Row::single("KB", Target::MaxValue(200.0), bytes as f64 / 1e3))
}
