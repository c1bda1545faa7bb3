//! The time and memory that `report`, `script` and `annotate` take.

use std::cell::RefCell;
use std::collections::HashMap;
use std::process::Stdio;
use std::rc::Rc;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::Case;
use super::harness::{Bench, Measurement, Tool};
use super::table::{Quartiles, Row, Target};

pub const CASES: &[Case] = &[
    Case { name: "read/flat", measure: |bench| time(bench, &MILLION, FLAT, 6.0) },
    Case { name: "read/flat-memory", measure: |bench| memory(bench, &MILLION, FLAT) },
    Case { name: "read/report", measure: |bench| time(bench, &MILLION, REPORT, 20.0) },
    Case { name: "read/report-memory", measure: |bench| memory(bench, &MILLION, REPORT) },
    Case { name: "read/script", measure: |bench| time(bench, &MILLION, SCRIPT, 10.0) },
    Case { name: "read/script-memory", measure: |bench| memory(bench, &MILLION, SCRIPT) },
    Case { name: "read/many-flat", measure: |bench| time(bench, &MANY, FLAT, 3.0) },
    Case { name: "read/many-report", measure: |bench| time(bench, &MANY, REPORT, 3.0) },
    Case { name: "read/many-script", measure: |bench| time(bench, &MANY, SCRIPT, 3.0) },
    Case { name: "read/tenfold-flat", measure: |bench| growth(bench, FLAT) },
    Case { name: "read/tenfold-flat-memory", measure: |bench| memory(bench, &TENFOLD, FLAT) },
    Case { name: "read/tenfold-report", measure: |bench| growth(bench, REPORT) },
    Case { name: "read/tenfold-report-memory", measure: |bench| memory(bench, &TENFOLD, REPORT) },
    Case { name: "read/tenfold-script", measure: |bench| growth(bench, SCRIPT) },
    Case { name: "read/tenfold-script-memory", measure: |bench| memory(bench, &TENFOLD, SCRIPT) },
    Case { name: "read/distinct-report", measure: |bench| distinct_memory(bench, REPORT) },
    Case {
        name: "read/distinct-folded",
        measure: |bench| distinct_memory(bench, "export --format folded"),
    },
    Case {
        name: "read/distinct-svg",
        measure: |bench| distinct_memory(bench, "export --format svg"),
    },
    Case { name: "show/html-fivefold-memory", measure: page_memory },
    Case { name: "read/annotate", measure: annotate_time },
    Case { name: "read/annotate-memory", measure: |bench| memory(bench, &HUGE, ANNOTATE) },
];

// perf looks for inlined frames unless it is told not to, and recorder only when it is told to.
const FLAT: &str = "report --stdio --no-inline --no-children -g none";
const REPORT: &str = "report --stdio --no-inline";
const SCRIPT: &str = "script --no-inline";
const ANNOTATE: &str = "annotate --stdio -s huge";

/// A cap on the number of runs, since one run of perf takes many seconds.
pub const MAX_RUNS: u16 = 5;
const MAX_MEGABYTES: f64 = 40.0;

/// A recording, which is made when a case first needs it.
pub struct Input {
    pub file: &'static str,
    flags: &'static str,
    workload: &'static str,
    least_samples: u64,
    tools: &'static [Tool],
}

pub const MILLION: Input = Input {
    file: "million.data",
    flags: "-e page-faults -c 1 -g",
    workload: "exec stacks 1000000",
    least_samples: 999_000,
    tools: &[Tool::Recorder, Tool::Perf],
};

const TENFOLD: Input = Input {
    file: "tenfold.data",
    workload: "exec stacks 10000000",
    least_samples: 9_990_000,
    tools: &[Tool::Recorder],
    ..MILLION
};

pub const FIVEFOLD: Input = Input {
    file: "fivefold.data",
    workload: "exec stacks 5000000",
    least_samples: 4_995_000,
    ..TENFOLD
};

pub const DISTINCT: Input = Input {
    file: "distinct.data",
    flags: "-e page-faults -c 1 -g -m 4096",
    workload: "exec distinct_stacks 1000000",
    tools: &[Tool::Recorder],
    ..MILLION
};

/// Hundreds of short processes, so that most of the work is loading symbols.
const MANY: Input = Input {
    file: "many.data",
    flags: "-e cpu-clock -F 10000 -g",
    workload: "echo 'int main(void) { return 0; }' > empty.c
        for round in $(seq 20); do
            cc -O2 empty.c; readelf -a a.out; objdump -d a.out; perl -MPOSIX -e 1
            /usr/bin/python3 -c 'import ctypes, decimal, json, sqlite3, ssl'
            ls -l /usr/bin | sort | xz; tar -c empty.c | gzip; apt-cache --version
        done",
    least_samples: 5000,
    ..MILLION
};

const HUGE: Input = Input {
    file: "huge.data",
    flags: "-e page-faults -c 1",
    workload: "exec huge_function 20000",
    least_samples: 20_000,
    tools: &[Tool::Recorder],
};

impl Input {
    pub fn make(&self, bench: &Bench) -> Result<()> {
        if bench.scratch().join(self.file).exists() {
            return Ok(());
        }
        let mut record = vec!["record", "-o", self.file];
        record.extend(self.flags.split(' ').chain(["--", "sh", "-ec", self.workload]));
        bench.run(Tool::Recorder, &record, Stdio::null())?;
        let stats = ["report", "--stats", "--json", "-i", self.file];
        let stats: Value =
            serde_json::from_str(&bench.run(Tool::Recorder, &stats, Stdio::piped())?.stdout)?;
        let samples = stats["records"]["SAMPLE"].as_u64().unwrap_or(0);
        ensure!(samples >= self.least_samples, "{} has only {samples} samples", self.file);
        // Sync now, or writeback would compete with the first runs.
        Ok(std::fs::File::open(bench.scratch().join(self.file))?.sync_all()?)
    }
}

/// The runs of one command by each of an input's tools.
struct Series(Vec<Vec<Measurement>>);

impl Series {
    /// Results are cached, so that the rows for time and for memory describe the same runs.
    fn of(bench: &Bench, input: &Input, command: &str) -> Result<Rc<Self>> {
        thread_local!(static MEASURED: RefCell<HashMap<String, Rc<Series>>> = RefCell::default());
        let line = format!("{command} -i {}", input.file);
        if let Some(series) = MEASURED.with_borrow(|measured| measured.get(&line).cloned()) {
            return Ok(series);
        }
        input.make(bench)?;
        let arguments: Vec<_> = line.split(' ').collect();
        let mut runs: Vec<_> = input.tools.iter().map(|_| Vec::new()).collect();
        for _ in 0..bench.runs.min(MAX_RUNS) {
            for (&tool, runs) in input.tools.iter().zip(&mut runs) {
                runs.push(bench.run(tool, &arguments, Stdio::null())?);
            }
        }
        let series = Rc::new(Self(runs));
        MEASURED.with_borrow_mut(|measured| measured.insert(line, Rc::clone(&series)));
        Ok(series)
    }

    fn row(&self, unit: &'static str, target: Target, figure: fn(&Measurement) -> f64) -> Row {
        let spread = |runs: &Vec<_>| Quartiles::of(runs.iter().map(figure).collect());
        Row { unit, target, recorder: spread(&self.0[0]), perf: self.0.get(1).map(spread) }
    }
}

fn time(bench: &Bench, input: &Input, command: &str, speedup: f64) -> Result<Row> {
    let target = Target::MaxRatio(1.0 / speedup);
    Ok(Series::of(bench, input, command)?.row("ms", target, |run| run.wall_ms))
}

fn megabytes(run: &Measurement) -> f64 {
    run.peak_mib * 1.048_576
}

fn distinct_memory(bench: &Bench, command: &str) -> Result<Row> {
    Ok(Series::of(bench, &DISTINCT, command)?.row("MB", Target::MaxValue(250.0), megabytes))
}

fn page_memory(bench: &Bench) -> Result<Row> {
    Ok(Series::of(bench, &FIVEFOLD, "export --format html")?.row(
        "MB",
        Target::MaxValue(100.0),
        megabytes,
    ))
}

fn memory(bench: &Bench, input: &Input, command: &str) -> Result<Row> {
    Ok(Series::of(bench, input, command)?.row("MB", Target::MaxValue(MAX_MEGABYTES), megabytes))
}

/// How many times as long recorder takes for ten times the samples.
fn growth(bench: &Bench, command: &str) -> Result<Row> {
    let small = Series::of(bench, &Input { tools: TENFOLD.tools, ..MILLION }, command)?;
    let large = Series::of(bench, &TENFOLD, command)?;
    let factors = large.0[0].iter().zip(&small.0[0]).map(|(a, b)| a.wall_ms / b.wall_ms);
    let recorder = Quartiles::of(factors.collect());
    Ok(Row { unit: "times", target: Target::MaxValue(11.0), recorder, perf: None })
}

fn annotate_time(bench: &Bench) -> Result<Row> {
    Ok(Series::of(bench, &HUGE, ANNOTATE)?.row("ms", Target::None, |run| run.wall_ms))
}
