//! Exports, flame graphs, comparisons and the terminal UI.

mod commands;
mod diff;
mod formats;
mod gate;
mod hostile;
mod html;
mod page_and_report;
mod svg;
mod terminal;
mod tmux;
mod trims;

use std::collections::BTreeMap;
use std::fs;

use recorder_tests::faults::KEEP_WANTED;
use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

use super::Counts;
use super::builder::{Recording, Sample};
use super::elf::{X86_64, map_program};

/// Records two threads that each take 100 faults in `touch_wanted` and 300 in `touch_other`.
fn record_faults(sandbox: &Sandbox) {
    let filter = "addr >= 0x200000000000, addr < 0x400000000000";
    sandbox.record(&format!("-e page-faults -c 1 -g --filter '{filter}' -- faults -t 1 100 300"));
}

/// Like [`record_faults`], but keeps only the faults in `touch_wanted`.
fn record_wanted_faults(sandbox: &Sandbox) {
    sandbox.record(&format!("{KEEP_WANTED} -g -- faults -t 1 100 300"));
}

/// Saves a recording whose functions, all called by `main`, have 10, 60, 20 and 10% of the samples.
/// Returns the name of the third, which is very long.
fn save_awkward_names(sandbox: &Sandbox) -> String {
    let long = format!("std::vector<{}>::push_back", "std::pair<int, long>, ".repeat(400));
    let names = ["main", "Matrix::operator+", "Matrix::operator*", &long, "drop<[u8; 4]> 2"];
    let mut recording = Recording::default();
    let functions = names.map(|name| (name.as_bytes(), &[0x90; 16][..]));
    let addresses = map_program(sandbox, &mut recording, X86_64, &functions);
    for (address, samples) in addresses[1..].iter().zip([1, 6, 2, 1]) {
        (0..samples)
            .for_each(|_| recording.sample(Sample::at(1, &[address + 4, addresses[0] + 4])));
    }
    recording.save(sandbox);
    long
}

#[track_caller]
fn read(sandbox: &Sandbox, file: &str) -> String {
    fs::read_to_string(sandbox.path(file)).unwrap()
}

/// Adds up the numbers that have the same key.
fn summed<K: Ord>(pairs: impl IntoIterator<Item = (K, u64)>) -> BTreeMap<K, u64> {
    let mut sums = BTreeMap::new();
    pairs.into_iter().for_each(|(key, number)| *sums.entry(key).or_default() += number);
    sums
}

#[track_caller]
fn folded(sandbox: &Sandbox, arguments: &str) -> Counts {
    let text =
        sandbox.run(&format!("recorder export --format folded {arguments}")).succeeds().stdout;
    let lines = text.lines().map(|line| line.rsplit_once(' ').unwrap());
    summed(lines.map(|(stack, weight)| (stack.to_owned(), weight.parse().unwrap())))
}

fn by_leaf(stacks: &Counts) -> Counts {
    summed(
        stacks
            .iter()
            .map(|(stack, &weight)| (stack.rsplit(';').next().unwrap().to_owned(), weight)),
    )
}

fn counts<const N: usize>(pairs: [(&str, u64); N]) -> Counts {
    pairs.into_iter().map(|(name, count)| (name.to_owned(), count)).collect()
}

/// The threads of a file in the Firefox Profiler's format.
#[track_caller]
fn threads(sandbox: &Sandbox, file: &str) -> Vec<Value> {
    let profile: Value = serde_json::from_str(&read(sandbox, file)).unwrap();
    profile["threads"].as_array().unwrap().clone()
}

/// Returns the value at `index` in a column of one of a thread's tables.
fn cell<'a>(thread: &'a Value, table: &str, column: &str, index: &Value) -> &'a Value {
    &thread[table][column][index.as_u64().unwrap() as usize]
}

fn string<'a>(thread: &'a Value, index: &Value) -> &'a str {
    thread["stringArray"][index.as_u64().unwrap() as usize].as_str().unwrap()
}

/// The function names, root first, and the weight of each of a thread's samples.
fn samples(thread: &Value) -> Vec<(Vec<&str>, u64)> {
    let stacks = thread["samples"]["stack"].as_array().unwrap().iter().enumerate();
    let sample = |(index, mut stack): (usize, _)| {
        let mut names = Vec::new();
        while !Value::is_null(stack) {
            let function =
                cell(thread, "frameTable", "func", cell(thread, "stackTable", "frame", stack));
            names.insert(0, string(thread, cell(thread, "funcTable", "name", function)));
            stack = cell(thread, "stackTable", "prefix", stack);
        }
        (names, thread["samples"]["weight"][index].as_u64().unwrap_or(1))
    };
    stacks.map(sample).collect()
}

/// The self samples of each function, according to `go tool pprof -top`.
#[track_caller]
fn pprof_top(sandbox: &Sandbox, file: &str) -> Counts {
    let flags = "-top -sample_index=samples -nodefraction=0 -symbolize=none -noinlines";
    let table = sandbox.run(&format!("go tool pprof {flags} {file}")).succeeds().stdout;
    let rows = table.lines().skip_while(|line| !line.contains("flat%")).skip(1).map(|row| {
        let name = row.rsplit_once("%  ").unwrap().1;
        (name.to_owned(), row.split_whitespace().next().unwrap().parse().unwrap())
    });
    summed(rows.filter(|(_, samples)| *samples > 0))
}
