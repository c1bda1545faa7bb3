//! Measures what a hit of a probe costs on this machine, by probing empty functions in the recorder's
//! own binary.

use std::arch::naked_asm;
use std::fs::File;
use std::hint::black_box;
use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::{Context, Result};
use recorder_common::probes::Trap;

use crate::bpf::probes::{ProbePrograms, Reach};
use crate::format::Pid;
use crate::host::procfs;
use crate::perf::refusal;
use crate::symbols::sites::{Role, Site};

/// Rounds are short, so that on a busy host most are not preempted.
const ROUNDS: usize = 28;
const CALLS_PER_ROUND: u32 = 4;

/// Defines a function that starts with one instruction on x86-64 and another on aarch64.
macro_rules! empty_function {
    ($name:ident, $x86_64:literal, $aarch64:literal) => {
        // SAFETY: it changes no register, and returns.
        #[unsafe(naked)]
        extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!($x86_64, "2: ret");
            #[cfg(target_arch = "aarch64")]
            naked_asm!($aarch64, "2: ret");
        }
    };
}

empty_function!(emulated, "jmp 2f", "b 2f");
empty_function!(no_op, ".byte 0x0f, 0x1f, 0x44, 0, 0", "nop");
empty_function!(stepped, "ret", "add x16, x16, #0");

const FUNCTIONS: [(Trap, extern "C" fn()); 3] =
    [(Trap::Emulated, emulated), (Trap::NoOp, no_op), (Trap::Stepped, stepped)];

/// A site at the start of each of [`FUNCTIONS`], in the recorder's binary.
fn own_sites(role: Role) -> Option<Vec<Site>> {
    let own = Pid::own();
    let text = procfs::maps(&[own.main_thread()])?;
    let site = |(trap, function): (Trap, extern "C" fn())| {
        let address = function as usize as u64;
        let mut maps =
            text.split(|&byte| byte == b'\n').filter_map(|line| procfs::parse_map(line, own));
        let map = maps.find(|map| (map.start..map.start + map.len).contains(&address))?;
        Some(Site::at(address - map.start + map.file_offset, role, trap))
    };
    FUNCTIONS.into_iter().map(site).collect()
}

/// The lower quartile of the rounds, since a disturbed one must not put the probes over their budget.
fn call_ns(function: extern "C" fn()) -> u64 {
    let mut rounds = [(); ROUNDS].map(|()| {
        let began = Instant::now();
        (0..CALLS_PER_ROUND).for_each(|_| black_box(function)());
        began.elapsed() / CALLS_PER_ROUND
    });
    rounds.sort_unstable();
    rounds[ROUNDS / 4].as_nanos() as u64
}

/// Returns the nanoseconds that a hit takes for each [`Trap`] with the program of `role`, and the
/// probes that were attached to measure that.
pub fn measure(
    programs: &mut ProbePrograms,
    role: Role,
) -> Result<([u64; Trap::ALL.len()], Vec<OwnedFd>)> {
    let file = File::open("/proc/self/exe")?;
    let sites = own_sites(role).context("/proc/self/maps does not show the recorder's code")?;
    let probes =
        (programs.attach(&file, &sites, Reach::Process(Pid::own(), Pid::own().main_thread())))
            .map_err(|why| why.downcast().map_or_else(|other| other, refusal::probe))?;
    let mut hit_ns = [0; _];
    for (trap, function) in FUNCTIONS {
        hit_ns[trap as usize] = call_ns(function);
    }
    Ok((hit_ns, probes))
}
