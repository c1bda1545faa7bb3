//! `--call-graph dwarf`: file size, time to a report, the share of cut stacks, and memory.

use std::fs;
use std::process::Stdio;

use anyhow::Result;

use super::Case;
use super::harness::{Bench, Recording, Tool};
use super::table::{Row, Target};

pub const CASES: &[Case] = &[
    Case { name: "dwarf/size", measure: size },
    Case { name: "dwarf/record-and-report", measure: record_and_report },
    Case { name: "dwarf/cut-c", measure: |bench| cut_short(bench, "frames mixed 200000") },
    Case { name: "dwarf/cut-python", measure: python },
    Case { name: "dwarf/cut-g++", measure: compiler },
    Case { name: "dwarf/tenfold-memory", measure: tenfold_memory },
];

const BY_TIMER: &str = "-e cpu-clock:u -F 4000 -m 1024 --call-graph dwarf";

const FAULTS: Recording = Recording {
    flags: "-e page-faults -c 10 -m 1024 --call-graph dwarf",
    filter: None,
    workload: "frames mixed 200000",
    samples: 15_000..21_000,
};

fn size(bench: &Bench) -> Result<Row> {
    bench.compare("B", Target::MaxRatio(1.0 / 30.0), |tool| {
        bench.record(tool, &FAULTS)?;
        let bytes = fs::metadata(bench.scratch().join("perf.data"))?.len();
        Ok(bytes as f64 / bench.samples_recorded()? as f64)
    })
}

/// Measures only the profilers' own CPU time, since the workload's is the same under both.
fn record_and_report(bench: &Bench) -> Result<Row> {
    bench.compare("ms", Target::MaxRatio(0.33), |tool| {
        let record = bench.record(tool, &FAULTS)?;
        let report = ["report", "--stdio", "--no-inline", "-i", "perf.data"];
        Ok(record.own_cpu_ms + bench.run(tool, &report, Stdio::null())?.cpu_ms)
    })
}

/// The share of stacks that do not end at the entry point of the program or of its loader. Each
/// tool reads its own file.
fn cut_short(bench: &Bench, workload: &str) -> Result<Row> {
    let recording = Recording { flags: BY_TIMER, filter: None, workload, samples: 100..u64::MAX };
    bench.compare("%", Target::WithinOrNoWorse(1.0), |tool| {
        bench.record(tool, &recording)?;
        let script = bench.output(tool, "script --no-inline --max-stack 4096 -F ip,sym")?;
        let is_whole = |stack: &&str| {
            stack.lines().any(|frame| frame.ends_with(" _start") || frame.ends_with("_start_user"))
        };
        let whole = script.split("\n\n").filter(is_whole).count();
        Ok(100.0 - 100.0 * whole as f64 / bench.samples_recorded()? as f64)
    })
}

fn python(bench: &Bench) -> Result<Row> {
    let program = "import json, re\n\
        for n in range(60000): re.findall('[a-z]+', json.dumps(json.loads('{\"key\": [%d]}' % n)))\n";
    fs::write(bench.scratch().join("busy.py"), program)?;
    cut_short(bench, "/usr/bin/python3 busy.py")
}

fn compiler(bench: &Bench) -> Result<Row> {
    let program = "#include <map>\n#include <string>\n\
        int main() { std::map<std::string, int> map; return map[\"key\"]; }\n";
    fs::write(bench.scratch().join("busy.cc"), program)?;
    cut_short(bench, "g++ -O2 -S busy.cc")
}

/// Compares recorder with itself: the first column is a run ten times as long as the second.
fn tenfold_memory(bench: &Bench) -> Result<Row> {
    bench.compare("MiB", Target::MaxRatio(1.25), |column| {
        let faults = if matches!(column, Tool::Recorder) { 1_000_000 } else { 100_000 };
        let workload = &format!("frames mixed {faults}");
        let recording = Recording { workload, samples: faults / 20..faults, ..FAULTS };
        Ok(bench.record(Tool::Recorder, &recording)?.peak_mib)
    })
}
