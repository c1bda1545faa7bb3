//! How often `diff --fail-above 10%` is wrong, on real runs of a program that does a fixed amount of work.

use std::process::Stdio;

use anyhow::{Result, bail};

use super::Case;
use super::harness::{Bench, Tool};
use super::table::{Row, Target};

pub const CASES: &[Case] = &[
    Case { name: "gate/same-build", measure: |bench| wrong_verdicts(bench, 1, 0) },
    Case { name: "gate/regression", measure: |bench| wrong_verdicts(bench, 1, 20) },
    Case { name: "gate/same-build-five-runs", measure: |bench| wrong_verdicts(bench, 5, 0) },
    Case { name: "gate/regression-five-runs", measure: |bench| wrong_verdicts(bench, 5, 20) },
];

const COMPARISONS: usize = 20;
/// A run takes about a second.
const ROUNDS: &str = "80";

/// Each side has `runs` recordings, made in turn. On the later side, a function with 30% of the time does
/// `percent` more.
fn wrong_verdicts(bench: &Bench, runs: usize, percent: u32) -> Result<Row> {
    let files = ["before", "after"]
        .map(|side| Vec::from_iter((0..runs).map(|run| format!("{side}-{run}.data"))));
    let mut wrong = 0;
    for _ in 0..COMPARISONS {
        for run in 0..runs {
            for (files, percent) in files.iter().zip([0, percent]) {
                let record =
                    ["record", "-o", &files[run], "--", "fixed_work", ROUNDS, &percent.to_string()];
                bench.run(Tool::Recorder, &record, Stdio::null())?;
            }
        }
        let mut diff = bench.recorder();
        diff.current_dir(bench.scratch())
            .args(["diff", "--fail-above", "10%", "--before"])
            .args(&files[0])
            .arg("--after")
            .args(&files[1]);
        match diff.output()?.status.code() {
            Some(code @ (0 | 3)) => wrong += u32::from((code == 3) != (percent > 0)),
            code => bail!("diff exited with {code:?}"),
        }
    }
    Ok(Row::single("wrong of 20", Target::MaxValue(0.0), wrong.into()))
}
