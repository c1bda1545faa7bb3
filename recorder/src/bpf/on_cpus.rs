//! Loads the program that picks the target's samples out of a whole CPU's, and reads its counts. See
//! `recorder_common::on_cpus`.

use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::ProgramArray;
use aya::programs::{PerfEvent, ProgramFd};
use recorder_common::kernel::{Architecture, Settings};
use recorder_common::on_cpus::{TargetCounts, TargetTest};
use zerocopy::IntoBytes;

use super::{loader, map_array, objects, program};
use crate::format::attr::{Attr, Flags};
use crate::host::btf::Btf;
use crate::host::cpus::CpuList;
use crate::host::limits;
use crate::perf::shared::SharedMemory;

/// The program of one movable event.
pub struct TargetTester {
    program: ProgramFd,
    counts: SharedMemory,
    /// The kernel empties a map of programs once its descriptor is closed.
    _ebpf: Ebpf,
}

/// `attr` is that of the event's descriptors on tasks.
fn target_test(attr: &Attr, btf: &Btf) -> Option<TargetTest> {
    let members = ["event_entry", "pmu", "parent", "owner", "state", "hw"];
    let [event_entry, pmu, parent, owner, state, hardware] = btf.offsets("perf_event", members)?;
    let timer_expiry = hardware
        + btf.offset("hw_perf_event", "hrtimer")?
        + btf.offset("hrtimer", "_softexpires")?;
    // Before Linux 6.2 a task has one context for hardware events, and then one for the others.
    let has_one_context = btf.size("perf_event_pmu_context").is_some();
    let second_context = if attr.is_clock() && !has_one_context { 8 } else { 0 };
    let excludes = |flag| u64::from(attr.is_clock() && attr.has(flag));
    Some(TargetTest {
        excludes_user: excludes(Flags::EXCLUDE_USER),
        excludes_kernel: excludes(Flags::EXCLUDE_KERNEL),
        context: btf.offset("task_struct", "perf_event_ctxp")? + second_context,
        event_list: btf.offset("perf_event_context", "event_list")?,
        event_entry,
        pmu,
        parent,
        owner,
        state,
        timer_expiry: if attr.is_clock() { timer_expiry } else { 0 },
    })
}

impl TargetTester {
    /// The target's samples go on to `event_program`, if there is one.
    pub fn load(attr: &Attr, event_program: Option<&ProgramFd>, btf: Option<&Btf>) -> Result<Self> {
        let test = btf.and_then(|btf| target_test(attr, btf));
        let test = test.context("the kernel has no BTF that describes perf events")?;
        let settings = Settings { architecture: Architecture::NATIVE, ..Settings::NOTHING };
        let possible_cpus = CpuList::possible()?.index_bound();
        limits::raise_memlock_limit();
        let mut ebpf = loader::without_kernel_btf()
            .override_global("SETTINGS", settings.as_bytes(), true)
            .override_global("TARGET_TEST", test.as_bytes(), true)
            .map_max_entries("AYA_LOGS", 1)
            .map_max_entries("TARGET_COUNTS", possible_cpus)
            .load(objects::PERF_EVENTS.portable)?;
        let tester: &mut PerfEvent = program(&mut ebpf, "test_target")?.try_into()?;
        tester.load()?;
        let program = tester.fd()?.try_clone()?;
        if let Some(next) = event_program {
            let map = ebpf.map_mut("EVENT_PROGRAM").context("the eBPF object lacks a map")?;
            ProgramArray::try_from(map)?.set(0, next, 0)?;
        }
        let bytes = possible_cpus as usize * size_of::<TargetCounts>();
        let counts = map_array(&ebpf, "TARGET_COUNTS", bytes)?;
        Ok(Self { program, counts, _ebpf: ebpf })
    }

    pub fn program(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }

    fn sum(&self, offset: usize) -> u64 {
        self.counts.sum_over::<TargetCounts>(offset)
    }

    /// See [`TargetCounts`] for this method and the next three.
    pub fn count(&self) -> u64 {
        self.sum(offset_of!(TargetCounts, count))
    }

    pub fn missed_ticks(&self) -> u64 {
        self.sum(offset_of!(TargetCounts, missed_ticks))
    }

    pub fn unsure_samples(&self) -> u64 {
        self.sum(offset_of!(TargetCounts, unsure_samples))
    }

    /// The share of the event's samples that were the target's.
    pub fn target_share(&self) -> f64 {
        let all = self.sum(offset_of!(TargetCounts, all_samples));
        self.sum(offset_of!(TargetCounts, target_samples)) as f64 / all.max(1) as f64
    }
}
