//! The CPU time that sampling Python frames at 1 kHz adds, compared with `py-spy record --native`.

use std::fs;
use std::process::Stdio;

use anyhow::{Result, ensure};

use super::Case;
use super::harness::{Bench, Tool};
use super::table::{Row, Target};
use crate::pythons;

pub const CASES: &[Case] = &[Case { name: "python/cpu-beside-py-spy", measure: added }];

/// A fixed amount of work, thirty calls deep.
const PROGRAM: &str = "
def work(depth):
    return work(depth - 1) if depth else sum(number % 7 for number in range(100_000))
for _ in range(400):
    work(30)
";
const WORKLOAD: &str = "/usr/bin/python3 work.py";

fn added(bench: &Bench) -> Result<Row> {
    let py_spy = pythons::provision()?.join(pythons::PY_SPY);
    fs::write(bench.scratch().join("work.py"), PROGRAM)?;
    bench.compare("ms", Target::MaxRatio(0.5), |tool| {
        let (program, flags) = match tool {
            Tool::Recorder => (bench.program(tool), "record --runtimes -e cpu-clock -F 1000"),
            Tool::Perf => (&*py_spy, "record --native -r 1000 -f raw -o spied"),
        };
        let line = format!("{flags} -- {WORKLOAD}");
        let with = bench.measure(program, &Vec::from_iter(line.split(' ')), Stdio::null())?;
        let stacks = match tool {
            Tool::Recorder => bench.output(tool, "export --format folded")?,
            Tool::Perf => fs::read_to_string(bench.scratch().join("spied"))?,
        };
        ensure!(stacks.contains(";work (") && stacks.contains("<genexpr>"), "no Python frames");
        Ok(with.cpu_ms - bench.cpu_alone(WORKLOAD)?)
    })
}
