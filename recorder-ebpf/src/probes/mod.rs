//! The programs that run on probes.

mod bounds;
mod event;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use recorder_common::calls::ProbeControl;
use recorder_common::waits::WHOLE_PROCESS;

use crate::calls::add;
use crate::decide::settings;
use crate::fetch;

#[map]
static PROBE_CONTROL: Array<ProbeControl> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The target's pids and tids. See [`WHOLE_PROCESS`].
#[map]
static MEMBERS: HashMap<u64, u8> = HashMap::with_max_entries(1, 0);

/// Counts a hit. Returns `None` instead if the probes are off or the running thread is outside the
/// target.
#[inline(always)]
fn count_hit() -> Option<()> {
    // SAFETY: the entry holds only numbers, and programs change only `hits`, by `add`.
    let control = unsafe { &mut *PROBE_CONTROL.get_ptr_mut(0)? };
    (control.is_on != 0).then_some(())?;
    if control.checks_members != 0 {
        let (pid, tid) = fetch::task_ids(settings())?;
        MEMBERS
            .get_ptr(WHOLE_PROCESS | u64::from(pid))
            .or_else(|| MEMBERS.get_ptr(u64::from(tid)))?;
    }
    add(&mut control.hits, 1);
    Some(())
}
