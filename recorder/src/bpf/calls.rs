//! Loads the kernel's table of calls, and reads its counts and reports. See
//! `recorder_common::calls`.

use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData, RingBuf};
use recorder_common::calls::{CallCounts, Caller, Ending, Following, MAX_CALLERS, Report};
use recorder_common::kernel::{Architecture, Settings};
use recorder_common::lengths::BUCKETS;
use zerocopy::{FromBytes, IntoBytes};

use super::probes::{MAX_MEMBERS, ProbeSwitch};
use super::settings::task_layout;
use super::{attach_raw_tracepoint, loader, map_array, objects, take_map};
use crate::format::calls::CallFigures;
use crate::host::kernel_types::pid_namespace;
use crate::host::{limits, sys};
use crate::perf::refusal;
use crate::perf::shared::SharedMemory;
use crate::plan::capabilities::Capabilities;

const SHARED_MAPS: [&str; 3] = ["CALLERS", "CALL_REPORTS", "CALL_COUNTS"];
/// Room for over 40,000 reports.
const REPORT_RING_BYTES: u32 = 2 << 20;

/// The eBPF object that keeps the table of calls, before its programs are attached to any probe.
pub struct CallTable {
    pub ebpf: Ebpf,
    pub switch: ProbeSwitch,
}

fn shared_map<'a>(ebpf: &'a Ebpf, name: &str) -> Result<BorrowedFd<'a>> {
    match ebpf.map(name) {
        Some(Map::HashMap(map) | Map::RingBuf(map) | Map::Array(map)) => Ok(map.fd().as_fd()),
        _ => bail!("the eBPF object lacks {name}"),
    }
}

impl CallTable {
    pub fn load(following: Following, machine: &dyn Capabilities) -> Result<Self> {
        if !machine.may_use_ebpf() {
            return Err(refusal::ebpf_privilege("--calls"));
        }
        let task = machine.types().btf().and_then(task_layout);
        let settings = Settings {
            architecture: Architecture::NATIVE,
            pid_namespace: pid_namespace().unwrap_or_default(),
            following,
            task: task.context(
                "--calls needs the kernel's BTF; use a kernel built with CONFIG_DEBUG_INFO_BTF",
            )?,
            ..Settings::NOTHING
        };
        limits::raise_memlock_limit();
        Self::with(&settings).with_context(|| refusal::program("--calls"))
    }

    fn with(settings: &Settings) -> Result<Self> {
        let mut ebpf = loader::without_kernel_btf()
            .override_global("SETTINGS", settings.as_bytes(), true)
            .map_max_entries("CALLERS", MAX_CALLERS)
            .map_max_entries("CALL_REPORTS", REPORT_RING_BYTES)
            .map_max_entries("MEMBERS", MAX_MEMBERS)
            .map_max_entries("AYA_LOGS", 1)
            .load(objects::PROBES.portable)?;
        attach_raw_tracepoint(&mut ebpf, "exit_thread", "sched_process_exit")?;
        if settings.following == Following::Function {
            attach_raw_tracepoint(&mut ebpf, "switch_thread", "sched_switch")?;
        }
        Ok(Self { switch: ProbeSwitch::new(&ebpf)?, ebpf })
    }

    /// Makes another object use this table's maps. None of that object's programs may be loaded
    /// yet.
    ///
    /// aya can share a map only by pinning it in a file system. But until a program is loaded, its
    /// code refers to maps by descriptor number, so `dup3` can point those numbers at the shared
    /// maps.
    pub(super) fn share_with(&self, other: &Ebpf) -> Result<()> {
        for name in SHARED_MAPS {
            sys::redirect(shared_map(other, name)?, shared_map(&self.ebpf, name)?)?;
        }
        Ok(())
    }

    /// Call this once all programs are loaded.
    pub fn into_reader(mut self, threshold_ns: u64) -> Result<CallReader> {
        let counts = map_array(&self.ebpf, "CALL_COUNTS", size_of::<CallCounts>())?;
        counts.word(offset_of!(CallCounts, threshold_ns)).store(threshold_ns, Ordering::SeqCst);
        Ok(CallReader {
            callers: take_map(&mut self.ebpf, "CALLERS")?.try_into()?,
            reports: take_map(&mut self.ebpf, "CALL_REPORTS")?.try_into()?,
            counts,
            switch: self.switch,
            _hooks: self.ebpf,
        })
    }
}

pub struct CallReader {
    callers: HashMap<MapData, u64, [u8; size_of::<Caller>()]>,
    reports: RingBuf<MapData>,
    counts: SharedMemory,
    pub switch: ProbeSwitch,
    _hooks: Ebpf,
}

impl CallReader {
    fn count(&self, offset: usize) -> u64 {
        self.counts.word(offset).load(Ordering::Relaxed)
    }

    /// Returns the reports that have arrived since this was last called.
    pub fn take_reports(&mut self) -> Vec<Report> {
        std::iter::from_fn(|| Report::read_from_bytes(&self.reports.next()?).ok()).collect()
    }

    pub fn lost_reports(&self) -> u64 {
        self.count(offset_of!(CallCounts, lost_reports))
    }

    /// Makes a report for each call that began before `time` and is still going on.
    pub fn open_calls(&self, time: u64) -> Vec<Report> {
        // The kernel restarts the iteration if a thread exits meanwhile, so it needs a bound, and
        // can repeat entries.
        let entries = self.callers.iter().take(2 * MAX_CALLERS as usize).flatten();
        let by_task = std::collections::BTreeMap::from_iter(entries);
        let callers = by_task.into_values().map(|bytes| -> Caller { zerocopy::transmute!(bytes) });
        let report = |Caller { pid, tid, start, .. }| Report {
            pid,
            tid,
            start,
            length: time - start,
            closed_at: u64::MAX,
            ending: Ending::Open as u64,
        };
        callers.filter(|caller| (1..time).contains(&caller.start)).map(report).collect()
    }

    /// The figures that the kernel counts. The others are left at their defaults.
    pub fn figures(&self) -> CallFigures {
        let length = |word| self.count(offset_of!(CallCounts, lengths) + 8 * word);
        CallFigures {
            hits: self.switch.hits(),
            untracked: self.count(offset_of!(CallCounts, untracked)),
            lost_reports: self.lost_reports(),
            endings: std::array::from_fn(|it| self.count(offset_of!(CallCounts, endings) + 8 * it)),
            lengths: (0..BUCKETS).map(|bucket| [2 * bucket, 2 * bucket + 1].map(length)).collect(),
            ..CallFigures::default()
        }
    }
}
