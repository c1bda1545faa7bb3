//! Acts on a sample's verdict: counts the sample as dropped, adds it to a histogram, or has it
//! written.

use aya_ebpf::bindings::{BPF_F_CURRENT_CPU, BPF_F_MMAPABLE};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_perf_event_output;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerfEventArray, RingBuf};
use aya_log_ebpf::debug;
use recorder_common::kernel::{CpuState, Delivery, Settings};
use recorder_common::program::Verdict;

use crate::decide::scratch;
use crate::labels;
use crate::source::Source;
use crate::{aggregate, stack};

/// One entry for each possible CPU, and as many again for wakers. Userspace reads it through mmap,
/// because the kernel discards samples uncounted while a CPU is inside a map system call. It is a
/// plain array because per-CPU arrays cannot be mapped.
#[map]
pub static STATES: Array<CpuState> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// For each CPU, the event that writes relayed samples.
#[map]
static RELAYS: PerfEventArray<u64> = PerfEventArray::new(0);

/// Wakes userspace when a sample was undecided because the tables lack a name, so that it adds the
/// name.
#[map]
static MISS_WAKEUPS: RingBuf = RingBuf::with_byte_size(1, 0);

/// Returns whether the source has yet to write the sample itself.
#[inline(always)]
pub fn emit<const FULL: bool>(
    source: impl Source,
    verdict: Verdict,
    settings: &Settings,
    state: *mut CpuState,
) -> bool {
    match verdict {
        Verdict::Drop => {
            count_drop(state, source.period());
            explain_drop(source);
            return false;
        }
        _ if !FULL => {}
        Verdict::Undecided if scratch().is_some_and(|scratch| scratch.missed_name == 0) => {}
        Verdict::Undecided => signal_miss(state),
        Verdict::Keep if settings.delivery != Delivery::Aggregated || !source.may_be_merged() => {}
        Verdict::Keep if aggregate::count(source, settings, state) => return false,
        Verdict::Keep => {}
    }
    let has_stack = !FULL || send_stack(source, settings, state);
    if has_stack && settings.delivery == Delivery::Direct {
        return true;
    }
    if !(has_stack && if FULL { relay_with_labels(source) } else { relay(source) }) {
        count_loss(state, source.period());
    }
    false
}

/// Sends the user stack ahead of the sample, if samples come with a copy of it. Returns whether the
/// ring had room.
#[inline(always)]
pub fn send_stack(source: impl Source, settings: &Settings, state: *mut CpuState) -> bool {
    settings.copies_stacks == 0 || stack::send(source, state).is_some()
}

#[inline(always)]
pub fn signal_miss(state: *mut CpuState) {
    // SAFETY: the state belongs to this CPU, and userspace only clears the word.
    unsafe {
        if (*state).has_signalled_miss == 0 {
            (&raw mut (*state).has_signalled_miss).write_volatile(1);
            let _ = MISS_WAKEUPS.output::<u64>(0, 0);
        }
    }
}

/// Has the relay write the sample. Returns whether the ring had room.
#[inline(always)]
pub fn relay(source: impl Source) -> bool {
    source.with_raw(|raw| write(source, (raw.as_ptr().cast_mut(), raw.len() as u64)))
}

/// Like [`relay`], with any labels after the raw data.
#[inline(always)]
pub fn relay_with_labels(source: impl Source) -> bool {
    labels::read(source);
    match source.with_raw(labels::after_raw_data) {
        Some(raw) => write(source, raw),
        None => relay(source),
    }
}

#[inline(always)]
fn write(source: impl Source, (data, len): (*mut u8, u64)) -> bool {
    let (relays, cpu) = ((&raw const RELAYS).cast_mut().cast(), BPF_F_CURRENT_CPU as u32 as u64);
    // SAFETY: the data has the given length, and is only read.
    unsafe { bpf_perf_event_output(source.context(), relays, cpu, data.cast(), len) == 0 }
}

#[inline(always)]
pub fn count_loss(state: *mut CpuState, period: u64) {
    // SAFETY: the state belongs to this CPU.
    unsafe {
        (*state).lost += 1;
        (*state).lost_period += period;
    }
}

#[inline(always)]
pub fn count_drop(state: *mut CpuState, period: u64) {
    // SAFETY: the state belongs to this CPU.
    unsafe {
        (*state).filtered += 1;
        (*state).filtered_period += period;
    }
}

#[inline(always)]
fn explain_drop(source: impl Source) {
    // Userspace replaces the leading number with the clause's text.
    debug!(
        &source,
        "{} tid {}, ip 0x{:x}, addr 0x{:x}",
        scratch().map_or(0, |scratch| scratch.failed_clause),
        bpf_get_current_pid_tgid() as u32,
        source.ip(),
        source.addr()
    );
}
