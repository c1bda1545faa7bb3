//! The reader, the symbols and the commands that show a recording.

mod annotate;
mod builder;
mod corpus;
mod elf;
mod formats;
mod live;
mod ordering;
mod releases;
mod report_flags;
mod script;
mod showing;
mod symbols;

use std::collections::BTreeMap;
use std::fs;

use recorder_tests::host;
use recorder_tests::process::Outcome;
use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

/// The limit on the peak memory of every command that reads a file, in KiB: 40 MB.
const MAX_PEAK_KIB: u64 = 39_062;

/// Runs a bash script in which every command must succeed, even inside a pipeline.
#[track_caller]
fn shell(sandbox: &Sandbox, commands: &str) -> Outcome {
    sandbox.run_script("bash -eo pipefail", commands).succeeds()
}

/// Whether all the programs are on `PATH`. A missing one counts as a skip.
fn has_tools(sandbox: &Sandbox, programs: &[&str]) -> bool {
    programs.iter().all(|program| {
        let found = sandbox.run(&format!("which {program}")).status.success();
        if !found {
            host::skip(&format!("needs {program}: run `cargo xtask test`"));
        }
        found
    })
}

#[track_caller]
fn json(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&sandbox.run(&format!("recorder {arguments} --json")).succeeds().stdout)
        .unwrap()
}

/// Runs recorder, and returns its output without comments and blank lines, and with single spaces
/// between words.
#[track_caller]
fn lines(sandbox: &Sandbox, arguments: &str) -> Vec<String> {
    squeezed(&sandbox.run(&format!("recorder {arguments}")).succeeds().stdout)
}

fn squeezed(text: &str) -> Vec<String> {
    let lines = text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
    lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// The flags, for recorder and for perf, that give the tables which [`counts_per_event`] reads.
const FLAT: &str = "--stdio -n --no-children -g none -t '|'";

/// Keeps perf from cutting names short in those tables.
const WIDE: &str = "-w 8,12,900,900";

/// The sample count of each row of a report, by the row's sort keys.
type Counts = BTreeMap<String, u64>;

fn counts_per_event(report: &str) -> Vec<Counts> {
    let table = |text: &str| {
        let mut counts = Counts::new();
        for row in text.lines().skip(1).filter(|line| !line.starts_with('#')) {
            if let [_, samples, keys @ ..] = &row.split('|').map(str::trim).collect::<Vec<_>>()[..]
            {
                *counts.entry(keys.join("|")).or_default() += samples.parse::<u64>().unwrap();
            }
        }
        counts
    };
    report.split("# Samples:").skip(1).map(table).filter(|counts| !counts.is_empty()).collect()
}

/// The peak resident memory, in KiB, of a command that ran under `time -f %M -o peak`.
fn peak_kib(sandbox: &Sandbox) -> u64 {
    fs::read_to_string(sandbox.path("peak")).unwrap().trim().parse().unwrap()
}
