//! Loads the eBPF program with one event's filter, and reads what it counts.

mod btf;
mod settings;

use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail};
use aya::maps::Map;
use aya::programs::{PerfEvent, ProgramFd};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use log::{Level, Log, Metadata, Record, debug, log_enabled, trace};
use recorder_common::kernel::DropCounters;
use zerocopy::IntoBytes;

use super::cpus::CpuList;
use super::events::Spec;
use super::shared::SharedMemory;
use super::{limits, refusal};
use crate::filter::Filter;

/// Built from recorder-ebpf by `cargo xtask build-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("recorder.bpf.o");

#[derive(Clone, Copy, Debug, Default)]
pub struct Drops {
    pub samples: u64,
    pub period: u64,
}

pub struct KernelFilter {
    program: ProgramFd,
    counters: SharedMemory,
    cpus: usize,
    /// The stream of reasons for drops, under `-vv`.
    pub reasons: Option<EbpfLogger<Reasons>>,
}

impl KernelFilter {
    /// No other thread may be running.
    pub fn load(filter: &Filter, event: &Spec) -> Result<Self> {
        if !refusal::can_load_ebpf() {
            return Err(refusal::ebpf_privilege("--filter"));
        }
        let cpus = CpuList::possible()?.index_bound();
        let (settings, program) = (settings::for_filter(filter, &event.attr)?, filter.program());
        let explains = log_enabled!(Level::Trace);
        let (level, log_bytes) = if explains { (u8::MAX, 1 << 20) } else { (0, 1) };
        let failed = || {
            format!(
                "the kernel refused the filter of `{}`; it needs CONFIG_BPF_EVENTS, and no user \
                 namespace, seccomp or lockdown policy in the way",
                event.name
            )
        };
        // aya would parse all of the kernel's BTF here, for 40 ms and 20 MB. The object has no use
        // for it, and aya does without when it cannot open the file.
        let mut ebpf = limits::without_new_descriptors(EbpfLoader::new)?
            .override_global("SETTINGS", settings.as_bytes(), true)
            .override_global("PROGRAM", program.as_bytes(), true)
            .override_global(aya_log::LEVEL, &level, true)
            .map_max_entries("DROPS", cpus)
            .map_max_entries("AYA_LOGS", log_bytes)
            .load(OBJECT)
            .with_context(failed)?;
        let program = load_program(&mut ebpf).with_context(failed)?;
        debug!("loaded the filter of {} into the kernel", event.name);

        let Some(Map::Array(map)) = ebpf.map("DROPS") else {
            bail!("the eBPF object lacks its counters")
        };
        let counters =
            SharedMemory::map(map.fd().as_fd(), cpus as usize * size_of::<DropCounters>())?;
        let reasons = explains.then(|| {
            let clauses = filter.clauses.iter().map(|clause| clause.text.clone()).collect();
            EbpfLogger::init_with_logger(&mut ebpf, Reasons { event: event.name.clone(), clauses })
        });
        Ok(Self { program, counters, cpus: cpus as usize, reasons: reasons.transpose()? })
    }

    pub fn program(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }

    pub fn drops(&self) -> Drops {
        let sum = |offset: usize| {
            let of_cpu = |cpu| {
                self.counters.word(cpu * size_of::<DropCounters>() + offset).load(Ordering::Relaxed)
            };
            (0..self.cpus).map(of_cpu).sum()
        };
        Drops {
            samples: sum(offset_of!(DropCounters, samples)),
            period: sum(offset_of!(DropCounters, period)),
        }
    }
}

fn load_program(ebpf: &mut Ebpf) -> Result<ProgramFd> {
    let program = ebpf.program_mut("filter_sample").context("the eBPF object lacks its program")?;
    let program: &mut PerfEvent = program.try_into()?;
    program.load()?;
    Ok(program.fd()?.try_clone()?)
}

/// Prints the program's messages, each of which starts with the number of the clause that failed.
pub struct Reasons {
    event: String,
    clauses: Vec<String>,
}

impl Log for Reasons {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let message = record.args().to_string();
        if let Some((number, sample)) = message.split_once(' ')
            && let Some(clause) =
                number.parse().ok().and_then(|number: usize| self.clauses.get(number))
        {
            trace!("dropped a sample of {} ({sample}): `{clause}` is false", self.event);
        }
    }

    fn flush(&self) {}
}
