//! The `faults` workload, whose page faults are known in advance.

use std::ops::{Range, RangeInclusive};

use crate::perf_data::Sample;
use crate::process::Running;

pub const WANTED: Range<u64> = 0x2000_0000_0000..0x3000_0000_0000;
pub const OTHER: Range<u64> = 0x3000_0000_0000..0x4000_0000_0000;
const BYTES_PER_WORKER: u64 = 1 << 34;

/// Flags that sample every fault, and keep those in the [`WANTED`] range.
pub const KEEP_WANTED: &str =
    "-e page-faults -c 1 -d --filter 'addr >= 0x200000000000, addr < 0x300000000000'";

/// The addresses that these workers touch in the [`WANTED`] range, in order. Worker 0 is the main
/// thread, and the children follow the threads.
pub fn wanted_addresses(workers: Range<u64>, pages: u64) -> Vec<u64> {
    let page_size = rustix::param::page_size() as u64;
    let starts = workers.map(|worker| WANTED.start + worker * BYTES_PER_WORKER);
    starts.flat_map(|start| (0..pages).map(move |page| start + page * page_size)).collect()
}

pub fn sorted_addresses<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> Vec<u64> {
    let mut addresses: Vec<_> = samples.into_iter().map(|sample| sample.addr).collect();
    addresses.sort_unstable();
    addresses
}

/// A running `faults -g`, which waits for a line of input before it takes its faults.
pub struct Gated {
    pub process: Running,
    /// The ids of its threads. The first is the pid.
    pub tids: Vec<u64>,
}

impl Gated {
    #[track_caller]
    pub fn new(mut process: Running) -> Self {
        let tids = process.read_line().split_whitespace().map(|tid| tid.parse().unwrap()).collect();
        process.wait_for_state('S');
        Self { process, tids }
    }

    /// Lets the workload take its faults, and waits until it is done. The process keeps running
    /// until its stdin is closed.
    #[track_caller]
    pub fn work(&mut self) {
        self.process.send_line();
        assert_eq!(self.process.read_line(), "done");
        self.process.wait_for_state('S');
    }
}

/// Stops `paced_faults`, and returns for each page the interval in which it was touched.
pub fn paced_times(process: &mut Running) -> Vec<RangeInclusive<u64>> {
    process.send_line();
    let times = |line: String| {
        let (before, after) = line.split_once(' ')?;
        Some(before.parse().unwrap()..=after.parse().unwrap())
    };
    std::iter::from_fn(|| times(process.read_line())).collect()
}
