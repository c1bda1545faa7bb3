//! The program that decides on each sample, and counts those it drops.

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::bindings::{BPF_F_CURRENT_CPU, BPF_F_MMAPABLE};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_perf_event_output;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray, PerfEventArray, RingBuf};
use aya_log_ebpf::debug;
use recorder_common::kernel::{CpuState, Delivery, Scratch, Settings};
use recorder_common::program::{Program, Verdict};

use crate::context::Context;
use crate::{aggregate, fetch, names};

// The loader replaces both. `black_box` keeps the compiler from assuming the values given here.
#[unsafe(no_mangle)]
static SETTINGS: Settings = Settings::NOTHING;
#[unsafe(no_mangle)]
static PROGRAM: Program = Program::EMPTY;

/// One entry for each possible CPU. Userspace maps it, because the kernel discards samples
/// uncounted while a CPU is inside a map system call, and per-CPU arrays cannot be mapped.
#[map]
static STATES: Array<CpuState> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// On the stack, this would have to be zeroed for each sample.
#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);

/// For each CPU, the event that writes relayed samples.
#[map]
static RELAYS: PerfEventArray<[u64; 2]> = PerfEventArray::new(0);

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
    // Neither lookup can fail: userspace makes an entry for every possible CPU.
    let (Some(scratch), Some(state)) = (SCRATCH.get_ptr_mut(0), STATES.get_ptr_mut(fetch::cpu()))
    else {
        return DROP;
    };
    // SAFETY: the entry belongs to this CPU, where the kernel never nests perf_event programs.
    let scratch = unsafe { &mut *scratch };
    match decide(context, settings, scratch) {
        Verdict::Drop { clause } => return drop_sample(context, state, clause),
        Verdict::Undecided => drop(NUDGES.output::<u64>(0, 0)),
        Verdict::Keep if settings.delivery != Delivery::Aggregated => {}
        Verdict::Keep if aggregate::count(context, settings, scratch, state) => return DROP,
        Verdict::Keep => {}
    }
    if settings.delivery == Delivery::Direct { KEEP } else { relay(context, state) }
}

#[inline(always)]
fn relay(context: Context, state: *mut CpuState) -> u32 {
    let mut raw = [context.period(), context.addr()];
    let relays = (&raw const RELAYS).cast_mut().cast();
    // SAFETY: the data is as large as is said, and the state belongs to this CPU.
    unsafe {
        if bpf_perf_event_output(
            context.pointer,
            relays,
            BPF_F_CURRENT_CPU as u32 as u64,
            raw.as_mut_ptr().cast(),
            16,
        ) != 0
        {
            (*state).lost += 1;
        }
    }
    DROP
}

#[inline(always)]
fn decide(context: Context, settings: &Settings, scratch: &mut Scratch) -> Verdict {
    scratch.generation = names::generation(settings);
    let verdict = evaluate(context, settings, scratch);
    if settings.has_names() && black_box(scratch).generation != names::generation(settings) {
        return Verdict::Undecided;
    }
    verdict
}

#[inline(always)]
fn evaluate(context: Context, settings: &Settings, scratch: &mut Scratch) -> Verdict {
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
fn drop_sample(context: Context, state: *mut CpuState, clause: u32) -> u32 {
    // SAFETY: the state belongs to this CPU.
    unsafe {
        (*state).filtered += 1;
        (*state).filtered_period += context.period();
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
