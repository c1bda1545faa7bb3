//! Records 100,000 distinct short-lived binaries, and checks that recorder's memory does not grow.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Case;
use super::harness::Bench;
use super::table::{Row, Target};
use crate::shell::Run;

pub const CASES: &[Case] = &[
    Case { name: "binaries/sym", measure: |bench| growth(bench, "-c 1 --filter sym==side_a") },
    Case { name: "binaries/dwarf", measure: |bench| growth(bench, "-c 7 --call-graph dwarf") },
];

const BINARIES: u64 = 100_000;
/// The workload takes a memory reading every 100 binaries, so a step is 10,000 binaries.
const READINGS_PER_STEP: usize = 100;
const READINGS_PER_MEDIAN: usize = 25;

/// Returns by how many percent the largest step's memory exceeds the first's. Memory fluctuates
/// with the samples in flight, so a step's figure is the median of its last readings.
fn growth(bench: &Bench, flags: &str) -> Result<Row> {
    let folder = tempfile::tempdir_in(bench.scratch())?;
    fs::copy(bench.workload("two_sides"), folder.path().join("app"))?;
    let recorder =
        |arguments: &str| bench.recorder().args(arguments.split(' ')).current_dir(&folder).read();
    let printed = recorder(&format!(
        "record -q -e page-faults:u {flags} -- many_binaries run app {BINARIES} delete"
    ))?;
    let mut readings: Vec<f64> =
        printed.lines().map(|kib| Ok(kib.parse::<f64>()? / 1024.0)).collect::<Result<_>>()?;
    let median_of_last = |readings: &mut [f64]| {
        let last = readings.rchunks_mut(READINGS_PER_MEDIAN).next().unwrap_or_default();
        *last.select_nth_unstable_by(last.len() / 2, f64::total_cmp).1
    };
    let resident_mib: Vec<_> = readings.chunks_mut(READINGS_PER_STEP).map(median_of_last).collect();

    let stats: Value = serde_json::from_str(&recorder("report --stats --json")?)?;
    let event = &stats["events"][0];
    let [kept, undecided, lost] =
        ["kept", "undecided", "lost"].map(|key| event[key].as_u64().unwrap_or(0));
    let unread = event["cut_stacks"]["no_binary"].as_u64().unwrap_or(0) + undecided;
    println!("{kept} kept, {unread} without their binary, {lost} lost; MiB: {resident_mib:.1?}");
    ensure!(kept >= 2 * BINARIES && unread + lost <= kept / 100, "the binaries were not read");
    let first = *resident_mib.first().context("the workload printed nothing")?;
    let largest = resident_mib.iter().copied().fold(first, f64::max);
    Ok(Row::single("%", Target::MaxValue(10.0), 100.0 * (largest / first - 1.0)))
}
