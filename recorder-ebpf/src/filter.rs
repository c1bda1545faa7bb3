//! The program that decides on each sample, and counts those it drops.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray, RingBuf};
use aya_log_ebpf::debug;
use recorder_common::kernel::{DropCounters, Scratch, Settings};
use recorder_common::program::{Program, Verdict};

use crate::context::Context;
use crate::{fetch, names};

// The loader replaces both. `black_box` keeps the compiler from assuming the values given here.
#[unsafe(no_mangle)]
static SETTINGS: Settings = Settings::NOTHING;
#[unsafe(no_mangle)]
static PROGRAM: Program = Program::EMPTY;

/// One entry for each possible CPU. Userspace maps it, because the kernel discards samples
/// uncounted while a CPU is inside a map system call, and per-CPU arrays cannot be mapped.
#[map]
static DROPS: Array<DropCounters> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// On the stack, this would have to be zeroed for each sample.
#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);

/// Wakes userspace when a sample was left to it, so that it brings the tables up to date.
#[map]
static NUDGES: RingBuf = RingBuf::with_byte_size(1, 0);

#[inline(always)]
pub fn settings() -> &'static Settings {
    black_box(&SETTINGS)
}

const KEEP: u32 = 1;
const DROP: u32 = 0;

// aya's `#[perf_event]` discards the return value, which would drop every sample.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
fn filter_sample(pointer: *mut c_void) -> u32 {
    let settings = settings();
    let context = Context { pointer, architecture: settings.architecture };
    let Some(scratch) = SCRATCH.get_ptr_mut(0) else { return KEEP };
    // SAFETY: the entry belongs to this CPU, where the kernel never nests perf_event programs.
    match decide(context, settings, unsafe { &mut *scratch }) {
        Verdict::Keep => KEEP,
        Verdict::Undecided => {
            let _ = NUDGES.output::<u64>(0, 0);
            KEEP
        }
        Verdict::Drop { clause } => drop_sample(context, clause),
    }
}

#[inline(always)]
fn decide(context: Context, settings: &Settings, scratch: &mut Scratch) -> Verdict {
    scratch.values.forget();
    fetch::direct_fields(context, settings, &mut scratch.values);
    fetch::prepared_fields(context, settings, &mut scratch.values);
    names::learn(context, settings, &mut scratch.values);
    // Reading the values back from memory hides from the verifier which path set them.
    let verdict = black_box(&PROGRAM).evaluate(black_box(&scratch.values));
    if verdict != Verdict::Undecided || settings.stack_facts.is_empty() {
        return verdict;
    }
    names::learn_stack(context, settings, scratch);
    black_box(&PROGRAM).evaluate(black_box(&scratch.values))
}

#[inline(always)]
fn drop_sample(context: Context, clause: u32) -> u32 {
    // What cannot be counted is not dropped.
    let Some(counters) = DROPS.get_ptr_mut(fetch::cpu()) else { return KEEP };
    // SAFETY: the entry belongs to this CPU, where the kernel never nests perf_event programs.
    unsafe {
        (*counters).samples += 1;
        (*counters).period += context.period();
    }
    // Userspace replaces the leading number with the clause's text.
    debug!(
        &context,
        "{} tid {}, ip 0x{:x}, addr 0x{:x}",
        clause,
        bpf_get_current_pid_tgid() as u32,
        context.ip(),
        context.addr()
    );
    DROP
}
