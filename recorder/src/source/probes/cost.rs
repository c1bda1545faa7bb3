//! Measures what one hit of a probe costs on this machine, by probing an empty function in the
//! recorder's own binary.

use std::fs::File;
use std::hint::black_box;
use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::bpf::probes::{ProbePrograms, Reach};
use crate::format::Pid;
use crate::host::procfs;
use crate::perf::refusal;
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
/// `role` must be one that ends calls, since its program does little in a thread that is in none.
/// The kernel emulates a no-op, as it does the usual first instruction of a function, but has to
/// single-step a return. So for [`Role::Return`], the result is the mean of both kinds of hit.
pub fn measure(programs: &mut ProbePrograms, role: Role) -> Result<(u64, Vec<OwnedFd>)> {
    let file = File::open("/proc/self/exe")?;
    let start =
        offset_of_empty_function().context("/proc/self/maps does not show the recorder's code")?;
    let offsets = [start].into_iter().chain((role == Role::Return).then_some(start + NO_OP_BYTES));
    let sites = Vec::from_iter(offsets.map(|offset| Site { role, offset, semaphore: 0 }));
    let probes =
        (programs.attach(&file, &sites, Reach::Process(Pid::own(), Pid::own().main_thread())))
            .map_err(|why| why.downcast().map_or_else(|other| other, refusal::probe))?;
    let round = |_| {
        let began = Instant::now();
        for _ in 0..CALLS_PER_ROUND {
            black_box(empty_function as extern "C" fn())();
        }
        began.elapsed()
    };
    let hit =
        (0..ROUNDS).map(round).min().unwrap_or_default() / (CALLS_PER_ROUND * sites.len() as u32);
    Ok((hit.as_nanos() as u64, probes))
}
