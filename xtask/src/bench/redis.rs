//! A real server's throughput while it is sampled at 20 kHz, with stacks and a one-thread filter.

use std::fs;

use anyhow::{Context, Result};

use super::Case;
use super::harness::{Bench, Recording};
use super::servers::Server;
use super::table::{Row, Target};

pub const CASES: &[Case] = &[
    Case { name: "redis/main-thread", measure: |bench| throughput(bench, true) },
    Case { name: "redis/other-thread", measure: |bench| throughput(bench, false) },
];

/// The filter keeps either the busy main thread, or one that idles.
fn throughput(bench: &Bench, keeps_main: bool) -> Result<Row> {
    let server = Server::redis(bench)?;
    let pid = server.pid();
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let tids = threads.filter_map(|thread| thread.file_name().to_str()?.parse::<u32>().ok());
    let other = tids.filter(|&tid| tid != pid).max().context("redis has one thread")?;
    let recording = Recording {
        flags: &format!("-e cpu-clock -c 50000 -m 128 -g -p {pid}"),
        filter: Some(&format!("tid == {}", if keeps_main { pid } else { other })),
        workload: &format!("{} -t set -n 500000 -P 32", server.client),
        samples: if keeps_main { 1000..u64::MAX } else { 0..1000 },
    };
    bench.compare("k/s", Target::None, |tool| {
        let table = bench.record(tool, &recording)?.stdout;
        let rate = table.lines().last().and_then(|row| row.split('"').nth(3));
        Ok(rate.context("redis-benchmark printed no rate")?.parse::<f64>()? / 1e3)
    })
}
