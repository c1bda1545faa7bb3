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

/// Each round times the workload alone and under each filter, in an order that rotates.
fn drop_cost(bench: &Bench, by_name: &str) -> Result<Row> {
    let fault_ns = |filter: Option<&str>| -> Result<f64> {
        let recording = Recording {
            flags: "-e page-faults -c 1 -d",
            filter,
            workload: WORKLOAD,
            samples: 0..200,
        };
        let run = match filter {
            Some(_) => bench.record(Tool::Recorder, &recording)?,
            None => bench.measure(
                "env".as_ref(),
                &Vec::from_iter(WORKLOAD.split(' ')),
                Stdio::piped(),
            )?,
        };
        run.stdout.trim().parse().context("the workload did not print its time")
    };
    let filters = [None, Some(by_name), Some("addr < 0x1000")];
    let mut costs = [Vec::new(), Vec::new()];
    for round in 0..usize::from(bench.runs) {
        let mut times = [0.0; 3];
        for turn in (round..round + 3).map(|turn| turn % 3) {
            times[turn] = fault_ns(filters[turn])?;
        }
        for (costs, time) in costs.iter_mut().zip(&times[1..]) {
            costs.push(time - times[0]);
        }
    }
    let [by_name, by_address] = costs.map(Quartiles::of);
    Ok(Row { unit: "ns", target: Target::MaxRatio(1.3), recorder: by_name, perf: Some(by_address) })
}
