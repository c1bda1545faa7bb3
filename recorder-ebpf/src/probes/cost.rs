//! Counts the hits of probes, and what they cost each thread.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::probes::{COST_SLOTS, Cookie, HitCounts, ProbeControl, ThreadCost};

use super::probe_settings;
use crate::calls::add;
use crate::decide::settings;
use crate::{fetch, task};

/// One hit in this many has its program timed. It is odd, since entries and exits alternate.
const TIMED_ONE_IN: u64 = 17;
/// A program's time is believed up to twice the longest of late, within these bounds. So one that
/// was preempted adds little, while those that are always slow, as with deep stacks, soon count whole.
const BELIEVED_NS: [u64; 2] = [30_000, 10_000_000];
/// A stretch ends once the probes have taken this long in it.
const STRETCH_COST_NS: u32 = 250_000;
/// A stretch in which the thread had more time than this says nothing about the present.
const MAX_STRETCH_NS: u64 = 20_000_000;

/// One entry for each possible CPU.
#[map]
static HIT_COUNTS: Array<HitCounts> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// All sets of probes share it.
#[map]
static THREAD_COSTS: Array<ThreadCost> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// A hit whose program is running.
pub struct Charge {
    counts: &'static mut HitCounts,
    trap_ns: u64,
    /// 0 if the program is not timed.
    began: u64,
}

impl Charge {
    #[inline(always)]
    pub fn begin(control: &ProbeControl, cookie: Cookie) -> Option<Self> {
        // SAFETY: the totals are changed by `add` alone, since a probe's program can be preempted.
        let counts = unsafe { &mut *HIT_COUNTS.get_ptr_mut(fetch::cpu())? };
        counts.turn += 1;
        let began = if counts.turn.is_multiple_of(TIMED_ONE_IN) { fetch::now() } else { 0 };
        Some(Self { counts, trap_ns: control.trap_ns[cookie.trap()], began })
    }

    /// Charges the running thread for the trap and the program.
    #[inline(always)]
    pub fn finish(self, is_counted: bool) {
        let mut cost_ns = self.trap_ns;
        if self.began != 0 {
            let longest = self.counts.longest_ns;
            let believed = (2 * longest).max(BELIEVED_NS[0]).min(BELIEVED_NS[1]);
            let program_ns = (fetch::now() - self.began).min(believed);
            self.counts.longest_ns = program_ns.max(longest - longest / 8);
            cost_ns += TIMED_ONE_IN * program_ns;
        }
        if is_counted {
            add(&mut self.counts.hits, 1);
            add(&mut self.counts.cost_ns, cost_ns);
        }
        charge_thread(cost_ns);
    }
}

/// The time, and the running thread's time on a CPU and in the run queue.
#[inline(always)]
fn clocks() -> [u64; 3] {
    let layout = probe_settings();
    let read = |offset| if offset == 0 { 0 } else { task::member::<u64>(task::current(), offset) };
    [fetch::now(), read(layout.cpu_time), read(layout.queued_time)]
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn charge_thread(cost_ns: u64) -> u64 {
    let tid = bpf_get_current_pid_tgid() as u32;
    // SAFETY: the entry holds only numbers. Threads that share it spoil only an estimate.
    let entry = THREAD_COSTS.get_ptr_mut(tid % COST_SLOTS).map(|entry| unsafe { &mut *entry });
    let Some(thread) = entry else { return 0 };
    if thread.owner != tid {
        (thread.owner, thread.began) = (tid, clocks());
    }
    thread.pending_ns += cost_ns as u32;
    if thread.pending_ns >= STRETCH_COST_NS {
        let now = clocks();
        let [time, cpu, queued] = [0, 1, 2].map(|it| now[it].saturating_sub(thread.began[it]));
        if time.saturating_sub(queued) < MAX_STRETCH_NS {
            thread.probe_ns += u64::from(thread.pending_ns);
            thread.cpu_ns += cpu;
            thread.queued_ns += queued;
        }
        (thread.pending_ns, thread.began) = (0, now);
        let (pid, tid) = fetch::task_ids(settings()).unwrap_or_default();
        thread.ids = u64::from(pid) << 32 | u64::from(tid);
    }
    black_box(0)
}
