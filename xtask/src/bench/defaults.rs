//! The cost of embedding symbols. Both tools run with their defaults, so perf uses its build-id
//! cache.

use std::fs;

use anyhow::{Context, Result};

use super::Case;
use super::harness::{Bench, Recording, Tool};
use super::servers::Server;
use super::table::{Row, Target};

pub const CASES: &[Case] = &[
    Case { name: "defaults/true", measure: time_of_true },
    Case { name: "defaults/memory", measure: memory },
    Case { name: "defaults/million-cpu", measure: cpu_for_a_million },
    Case { name: "defaults/million-memory", measure: memory_for_a_million },
    Case { name: "defaults/thread-start", measure: thread_start },
    Case { name: "defaults/postgresql-names", measure: size_of_names },
];

/// The exec is nearly always sampled, so even this recording needs the kernel's symbols.
const TRUE: Recording = Recording { flags: "", filter: None, workload: "true", samples: 0..1000 };

const MILLION: Recording = Recording {
    flags: "-e page-faults -c 1 -g",
    filter: None,
    workload: "stacks 1000000",
    samples: 990_000..1_001_000,
};

fn time_of_true(bench: &Bench) -> Result<Row> {
    bench.compare("ms", Target::MaxRatio(0.1), |tool| {
        Ok(bench.record_by_default(tool, &TRUE)?.wall_ms)
    })
}

fn memory(bench: &Bench) -> Result<Row> {
    bench.compare("MiB", Target::None, |tool| Ok(bench.record_by_default(tool, &TRUE)?.peak_mib))
}

fn cpu_for_a_million(bench: &Bench) -> Result<Row> {
    bench.compare("ms", Target::MaxRatio(0.5), |tool| {
        Ok(bench.record_by_default(tool, &MILLION)?.own_cpu_ms)
    })
}

fn memory_for_a_million(bench: &Bench) -> Result<Row> {
    bench.compare("MiB", Target::None, |tool| Ok(bench.record_by_default(tool, &MILLION)?.peak_mib))
}

/// Measures the CPU time per short-lived thread. Such a thread causes little but side-band records,
/// each of which wakes recorder.
fn thread_start(bench: &Bench) -> Result<Row> {
    const THREADS: u32 = 20_000;
    let recording =
        Recording { workload: &format!("short_threads {THREADS}"), samples: 1..1 << 20, ..TRUE };
    bench.compare("us", Target::None, |tool| {
        Ok(bench.record_by_default(tool, &recording)?.children_cpu_ms * 1e3 / f64::from(THREADS))
    })
}

fn size_of_names(bench: &Bench) -> Result<Row> {
    let server = Server::postgresql()?;
    let recording = Recording {
        flags: &format!("--call-graph dwarf -p {}", server.pid()),
        filter: None,
        workload: &format!("{} -c 2 -T 10", server.client),
        samples: 10_000..1 << 20,
    };
    bench.record_by_default(Tool::Recorder, &recording)?;
    let file = fs::read(bench.scratch().join("perf.data"))?;
    let bytes = bytes_of_names(&file).context("the recording is malformed")?;
    Ok(Row::single("KB", Target::MaxValue(2000.0), bytes as f64 / 1e3))
}

/// Returns the total size of the notes that embed symbols: kinds 7 to 9 in docs/format.md.
fn bytes_of_names(file: &[u8]) -> Option<usize> {
    let word = |at: usize| Some(u64::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
    let (mut records, mut total) = (file.get(word(40)?..)?.get(..word(48)?)?, 0);
    while let Some(&[.., low, high]) = records.first_chunk::<8>() {
        let record = records.split_off(..usize::from(u16::from_le_bytes([low, high])).max(8))?;
        let is_note = record.starts_with(&[65, 0, 0, 0]) && record[8..].starts_with(b"recorder");
        total += if is_note && matches!(record.get(18), Some(7..=9)) { record.len() } else { 0 };
    }
    Some(total).filter(|&total| total > 0)
}
