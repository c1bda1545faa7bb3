//! What a label costs the workload. Both columns measure recorder.

use anyhow::Result;

use super::Case;
use super::harness::Bench;
use super::names::{added_to_fault, beside_address};
use super::table::{Quartiles, Row, Target};

const NUMBER: &str = "--label n=request";
const TEXT: &str = "--label q=str(query)";
const SHAPE: &str = "--label q=shape(query)";

pub const CASES: &[Case] = &[
    Case { name: "labels/kept-number", measure: |bench| kept(bench, NUMBER) },
    Case { name: "labels/kept-text", measure: |bench| kept(bench, TEXT) },
    Case { name: "labels/kept-shape", measure: |bench| kept(bench, SHAPE) },
    Case {
        name: "labels/drop-number",
        measure: |bench| beside_address(bench, NUMBER, "label.n == 1", 2.0),
    },
    Case {
        name: "labels/drop-prefix",
        measure: |bench| beside_address(bench, TEXT, "label.q ~ UPDATE*", 2.0),
    },
];

/// What a sample with the label costs beyond one that no eBPF program has seen.
fn kept(bench: &Bench, label: &str) -> Result<Row> {
    let flags = format!("-m 4096 {label}");
    let [with, without] = added_to_fault(bench, [(&flags, None), ("-m 4096", None)])?;
    let added = with.iter().zip(without).map(|(with, without)| with - without);
    let recorder = Quartiles::of(added.collect());
    Ok(Row { unit: "ns", target: Target::MaxValue(500.0), recorder, perf: None })
}
