//! Measures what one hit of a probe costs on this machine, by probing an empty function in the
//! recorder's own binary.

use std::fs::File;
use std::hint::black_box;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::format::Pid;
use crate::host::procfs;
use crate::perf::event::EventFd;
use crate::perf::refusal;
use crate::perf::uprobe::Uprobes;
use crate::symbols::sites::{Role, Site};

const ROUNDS: u32 = 7;
const CALLS_PER_ROUND: u32 = 16;
const NO_OP_BYTES: u64 = if cfg!(target_arch = "aarch64") { 4 } else { 1 };

// SAFETY: it changes no register, and returns.
#[unsafe(naked)]
extern "C" fn empty_function() {
    std::arch::naked_asm!("nop", "ret");
}

/// The file offset of [`empty_function`] in the recorder's binary.
fn offset_of_empty_function() -> Option<u64> {
    let own = Pid::own();
    let address = empty_function as extern "C" fn() as usize as u64;
    let text = procfs::maps(&[own.main_thread()])?;
    let mut maps =
        text.split(|&byte| byte == b'\n').filter_map(|line| procfs::parse_map(line, own));
    let map = maps.find(|map| (map.start..map.start + map.len).contains(&address))?;
    Some(address - map.start + map.file_offset)
}

/// Returns the nanoseconds that a hit takes, and the probes that were attached to measure it.
///
/// The kernel emulates a no-op, as it does the usual first instruction of a function, but has to
/// single-step a return. So with `has_returns`, the result is the mean of both kinds of hit.
pub fn measure(program: BorrowedFd, has_returns: bool) -> Result<(u64, Vec<EventFd>)> {
    let uprobes = Uprobes::find()?;
    let file = File::open("/proc/self/exe")?;
    let start =
        offset_of_empty_function().context("/proc/self/maps does not show the recorder's code")?;
    let attach = |offset| {
        let site = Site { role: Role::Return, offset, semaphore: 0 };
        uprobes.attach(&file, site, Some(Pid::own().main_thread()), program).map_err(refusal::probe)
    };
    let offsets = [start].into_iter().chain(has_returns.then_some(start + NO_OP_BYTES));
    let probes: Vec<_> = offsets.map(attach).collect::<Result<_>>()?;
    let round = |_| {
        let began = Instant::now();
        for _ in 0..CALLS_PER_ROUND {
            black_box(empty_function as extern "C" fn())();
        }
        began.elapsed()
    };
    let hit =
        (0..ROUNDS).map(round).min().unwrap_or_default() / (CALLS_PER_ROUND * probes.len() as u32);
    Ok((hit.as_nanos() as u64, probes))
}
