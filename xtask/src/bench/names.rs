//! The cost to the workload of dropping a sample by name, compared with dropping it by address.
//!
//! Both columns measure recorder: the second is the drop by address.

use std::process::Stdio;

use anyhow::{Context, Result};

use super::Case;
use super::harness::{Bench, Recording, Tool};
use super::table::{Quartiles, Row, Target};

pub const CASES: &[Case] = &[
    Case { name: "names/sym-beside-addr", measure: |bench| drop_cost(bench, "sym == malloc") },
    Case { name: "names/dso-beside-addr", measure: |bench| drop_cost(bench, "dso != bystander") },
    Case { name: "names/comm-beside-addr", measure: |bench| drop_cost(bench, "comm != bystander") },
];

/// This workload prints the time per fault in its fastest round, which noise affects least.
const WORKLOAD: &str = "bystander faults";

/// What each of two recordings adds to a fault. Each round times the workload alone and under each, in
/// an order that rotates. A recording is given by its flags and its filter, which must drop the faults.
pub fn added_to_fault(
    bench: &Bench,
    recordings: [(&str, Option<&str>); 2],
) -> Result<[Vec<f64>; 2]> {
    let fault_ns = |turn: usize| -> Result<f64> {
        let run = match recordings.get(turn) {
            Some(&(flags, filter)) => {
                let flags = &format!("-e page-faults -c 1 -d {flags}");
                let samples = if filter.is_some() { 0..200 } else { 200_000..201_000 };
                bench.record(
                    Tool::Recorder,
                    &Recording { flags, filter, workload: WORKLOAD, samples },
                )?
            }
            None => bench.measure(
                "env".as_ref(),
                &Vec::from_iter(WORKLOAD.split(' ')),
                Stdio::piped(),
            )?,
        };
        run.stdout.trim().parse().context("the workload did not print its time")
    };
    let mut costs = [Vec::new(), Vec::new()];
    for round in 0..usize::from(bench.runs) {
        let mut times = [0.0; 3];
        for turn in (round..round + 3).map(|turn| turn % 3) {
            times[turn] = fault_ns(turn)?;
        }
        for (costs, time) in costs.iter_mut().zip(times) {
            costs.push(time - times[2]);
        }
    }
    Ok(costs)
}

/// Compares a drop by `filter`, which needs `flags`, with one by address.
pub fn beside_address(bench: &Bench, flags: &str, filter: &str, max_ratio: f64) -> Result<Row> {
    let costs = added_to_fault(bench, [(flags, Some(filter)), ("", Some("addr < 0x1000"))])?;
    let [recorder, by_address] = costs.map(Quartiles::of);
    Ok(Row { unit: "ns", target: Target::MaxRatio(max_ratio), recorder, perf: Some(by_address) })
}

fn drop_cost(bench: &Bench, by_name: &str) -> Result<Row> {
    beside_address(bench, "", by_name, 1.3)
}
